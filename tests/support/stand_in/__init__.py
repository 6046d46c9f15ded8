"""A stand-in for NVIDIA's driver and NVML, so that the unchanged backend runs without a GPU.

It goes through the real bindings, and runs the real .cu sources on the host, with a fiber for each
thread. Work is put off until a wait, new memory and shared memory are NaN, and each allocation ends at a
guard page. It cannot show every race, the inline assembly, the GPU's rounding, or speed, so it never counts
as a GPU.
"""

import ctypes
import functools
import hashlib
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from hwrt_cuda import api
from hwrt_cuda.compiler import KERNELS
from support import ROOT, built_once

HERE = Path(__file__).parent
CACHE_DIR = ROOT / "build" / "cache"
"""The tests' `cache_dir`, which keeps the compiled kernels from one run to the next."""

forced = False
"""Whether to use the stand-in even where there is a GPU. `pytest --stand-in` sets it."""

_PROBE = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"


def require_extra():
    if not find_spec("cuda") or not find_spec("pynvml"):
        pytest.skip("needs the extra `cuda`")


@functools.cache
def has_real_gpu():
    if forced:
        return False
    # In another process: once this one has loaded a driver without a GPU, it cannot load the stand-in.
    return subprocess.run([sys.executable, "-c", _PROBE], capture_output=True).returncode == 0


@functools.cache
def build():
    """The folder that has libcuda.so.1 and libnvidia-ml.so.1."""
    require_extra()
    if not shutil.which("g++") or (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the stand-in driver needs g++ on x86-64 Linux")
    sources = sorted([*KERNELS.iterdir(), *HERE.glob("*.cpp"), *HERE.glob("*.h"), Path(__file__)])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    return built_once(ROOT / "build" / f"stand-in-{digest}", _compile)


def _compile(scratch):
    compiler = ["g++", "-std=c++17", "-O2", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none"]
    # A load that is not aligned as its type demands is a fault on a GPU, so it traps here.
    as_kernel = [
        "-x",
        "c++",
        "-include",
        HERE / "cuda_language.h",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]

    def translate(source):
        output = scratch / f"{source.stem}.o"
        subprocess.run(
            [*compiler, *as_kernel * (source.suffix == ".cu"), "-c", source, "-o", output], check=True
        )
        if source.suffix == ".cu":  # A kernel's only static variables are its shared memory.
            subprocess.run(["objcopy", "--rename-section", ".bss=shared_memory", output], check=True)
        return output

    with ThreadPoolExecutor(2) as threads:
        objects = list(
            threads.map(translate, [*KERNELS.glob("*.cu"), HERE / "driver.cpp", HERE / "fibers.cpp"])
        )
    for name, inputs in (("libcuda.so.1", objects), ("libnvidia-ml.so.1", [HERE / "nvml.cpp"])):
        subprocess.run(
            [*compiler, "-shared", f"-Wl,-soname,{name},-Bsymbolic", *inputs, "-ldl", "-o", scratch / name],
            check=True,
        )


class StandIn:
    """The loaded stand-in, and its controls."""

    def __init__(self):
        self._library = ctypes.CDLL(str(build() / "libcuda.so.1"))
        ctypes.CDLL(str(build() / "libnvidia-ml.so.1"))
        self._library.stand_in_get.restype = ctypes.c_int64

    def __getitem__(self, key):
        """A setting, a count such as "live", or how often a function has been called."""
        return self._library.stand_in_get(key.encode())

    def __setitem__(self, key, value):
        self._library.stand_in_set(key.encode(), ctypes.c_int64(value))

    @contextmanager
    def changed(self, settings):
        before = {key: self[key] for key in (*settings, "sticky")}
        try:
            for key, value in settings.items():
                self[key] = value
            yield
        finally:
            for key, value in before.items():
                self[key] = value


@functools.cache
def load():
    return StandIn()


@functools.cache
def _retain_context():
    """Keep the first GPU's primary context for the whole process. Each test would else create it again."""
    api.count_gpus()
    api.call("cuDevicePrimaryCtxRetain", api.call("cuDeviceGet", 0))


def provide_driver():
    """See that this process has a driver with a GPU: the real one, or else the stand-in."""
    require_extra()
    if has_real_gpu():
        _retain_context()
    else:
        load()
