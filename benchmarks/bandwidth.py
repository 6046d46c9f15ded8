"""The rate at which some threads can read memory, measured with none of hwrt's kernels."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

BYTES = 1 << 30
STREAMS = (1, 4, 8)
PASSES = 3


class Bandwidth:
    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            source, library = Path(__file__).with_name("read_memory.c"), Path(scratch, "read_memory.so")
            subprocess.run(["cc", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
            self._read = ctypes.CDLL(str(library)).read_memory
        self._read.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
        self._parts = [np.ones(BYTES // threads, np.uint8) for _ in range(threads)]

    def measure(self) -> float:
        """Bytes a second, with the best number of streams for each thread."""
        return max(map(self._rate, STREAMS))

    def _rate(self, streams: int) -> float:
        def read(index: int) -> None:
            for _ in range(PASSES):
                self._read(self._parts[index].ctypes.data, self._parts[index].nbytes, streams)

        with ThreadPoolExecutor(len(self._parts)) as threads:
            start = time.perf_counter()
            list(threads.map(read, range(len(self._parts))))
            return PASSES * BYTES / (time.perf_counter() - start)
