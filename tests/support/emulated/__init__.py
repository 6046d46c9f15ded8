"""The `cpu` backend's library, built for 64-bit ARM and run by qemu, behind the calls that ctypes would make.

Python and the references stay on the host. Each call copies the memory that it names into the emulator, and
back. That shows whether the kernels are right, never how fast they are, and it does not count as hardware.
"""

import ctypes
import shutil
import struct
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from hwrt import Spec
from hwrt.hardware import DTYPE_CODES
from hwrt_cpu import library
from support import ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
RESERVE, RELEASE, WRITE, READ, CALL = range(5)


def build(folder):
    """Cross-compile the library as an install would, with the guest beside it."""
    if not all(map(shutil.which, (COMPILER, EMULATOR, "cmake"))):
        pytest.skip("needs cmake, and Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    for command in (
        ["cmake", "-S", ROOT, "-B", folder, "-C", Path(__file__).with_name("aarch64.cmake")],
        ["cmake", "--build", folder, "--parallel", "2"],
        [COMPILER, "-O2", Path(__file__).with_name("guest.c"), "-o", folder / "guest"],
    ):
        subprocess.run(command, check=True)
    return folder / "libhwrt_cpu.so"


class Library:
    """What `hwrt_cpu.library.load()` gives. `processor` is one of `qemu-aarch64 -cpu help`."""

    def __init__(self, path, processor):
        libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True).strip()
        command = [
            EMULATOR,
            "-cpu",
            processor,
            "-L",
            Path(libc).resolve().parents[1],
            path.with_name("guest"),
            path,
        ]
        self._guest = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lock, self._reserved = threading.RLock(), []

    def close(self):
        self._guest.communicate()

    def hwrt_kernels(self, name):
        with self._turn():
            return self._call("hwrt_kernels", self._put(name + b"\0"))

    def hwrt_find_kernel(self, name):
        with self._turn():
            return ctypes.c_int(self._call("hwrt_find_kernel", self._put(name + b"\0"))).value

    def hwrt_open(self, threads):
        with self._turn():
            return self._call("hwrt_open", threads)

    def hwrt_close(self, context):
        with self._turn():
            self._call("hwrt_close", context)

    def hwrt_repack(self, data, dtype, panels, columns, pack, spare):
        size = Spec((library.LANES, columns), DTYPE_CODES[dtype]).nbytes
        with self._turn():
            there = self._put(_view(data, panels * size))
            self._call("hwrt_repack", there, dtype, panels, columns, pack, self._put(bytes(size)))
            self._fetch(there, _view(data, panels * size))

    def hwrt_run(self, reference):
        run = reference._obj
        steps = _view(run.steps, run.count * library.STEP.itemsize).view(library.STEP)
        operands = steps["operands"][np.arange(library.MAX_OPERANDS) < steps["count"][:, None]]
        used = set(operands["slot"].tolist())
        slots = _view(run.slots, 16 * (max(used, default=0) + 1)).view(np.int64).reshape(-1, 2).copy()
        with self._turn():
            shared = {}  # For each piece of the host's memory, its copy.

            def share(address, size):
                if (address, size) not in shared:
                    shared[address, size] = self._put(_view(address, size))
                return shared[address, size]

            for slot in used:  # The guest's array objects are no more than the address of their memory.
                array = ctypes.cast(int(slots[slot, 0]), ctypes.py_object).value
                slots[slot, 0] = self._put(struct.pack("q", share(array.ctypes.data, array.nbytes)))
            twin = library.RunArguments.from_buffer_copy(run)
            twin.steps, twin.slots, twin.address_field = self._put(steps), self._put(slots), 0
            twin.rows = share(run.rows, 8 * (int(operands["axis"].max(initial=-1)) + 1))
            twin.ends = run.ends and share(run.ends, 8 * (run.count + 1))
            twin.interrupt = run.interrupt and share(run.interrupt, 4)
            there = self._put(bytes(twin))
            status = self._call("hwrt_run", there)
            for piece, copy in shared.items():
                if piece[0] != run.interrupt:  # The host may have set it meanwhile.
                    self._fetch(copy, _view(*piece))
            self._fetch(there, _view(ctypes.addressof(twin), ctypes.sizeof(twin)))
        run.fault, run.next = twin.fault, twin.next
        return ctypes.c_int(status).value

    @contextmanager
    def _turn(self):
        with self._lock:
            yield
            while self._reserved:
                self._send(RELEASE, *self._reserved.pop())

    def _call(self, name, *arguments):
        self._send(CALL, self._put(name.encode() + b"\0"), 0, struct.pack("6q", *(*arguments, *[0] * 6)[:6]))
        return struct.unpack("q", self._receive(8))[0]

    def _put(self, data):
        data = bytes(data)
        self._send(RESERVE, 0, len(data))
        (address,) = struct.unpack("q", self._receive(8))
        self._reserved.append((address, len(data)))
        self._send(WRITE, address, len(data), data)
        return address

    def _fetch(self, address, into):
        """What the guest left as it was is not written, since it may be read-only."""
        self._send(READ, address, len(into))
        found = np.frombuffer(self._receive(len(into)), np.uint8)
        np.copyto(into, found, where=into != found)

    def _send(self, request, address, size, data=b""):
        self._guest.stdin.write(struct.pack("3q", request, address, size) + data)

    def _receive(self, size):
        self._guest.stdin.flush()
        data = self._guest.stdout.read(size)
        assert len(data) == size, f"the emulator ended with status {self._guest.wait()}"
        return data


def _view(address, size):
    return (
        np.frombuffer((ctypes.c_char * size).from_address(address or 0), np.uint8)
        if size
        else np.empty(0, np.uint8)
    )
