"""The other tests of `cpu` run again, on a build with ASan and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.slow

TESTS = [
    "backends/test_kernels.py",
    "backends/test_cpu_bits.py",
    "backends/test_cpu_decoding.py",
    "backends/test_cpu_functions.py",
    "backends/test_cpu_integers.py",
    "backends/test_cpu_ragged_attention.py",
    "backends/test_cpu_shapes.py",
    "runtime/test_ragged.py",
    "llm/test_tiny_models.py",
]


@pytest.mark.parametrize("markers", ["not slow", pytest.param("slow", marks=pytest.mark.exhaustive)])
def test_the_kernels_are_clean_under_asan_and_ubsan(tmp_path, markers):
    gcc = shutil.which("gcc")
    runtime = gcc and subprocess.check_output([gcc, "-print-file-name=libasan.so"], text=True).strip()
    if not runtime or not Path(runtime).is_absolute():
        pytest.skip("needs gcc with its sanitizers")
    sanitize = "--config-settings=cmake.define.HWRT_SANITIZE=ON"
    build = ["pip", "install", "--no-deps", "--no-compile", "--target", tmp_path, sanitize, ROOT]
    subprocess.run([sys.executable, "-m", *build], check=True, env=os.environ | {"CC": gcc})
    library = tmp_path / "hwrt_cpu" / "libhwrt_cpu.so"
    assert b"__asan_report_load" in library.read_bytes()
    assert b"__ubsan_handle" in library.read_bytes()

    # ASan intercepts C++ exceptions, and must find the library that throws them when it starts.
    cxx = subprocess.check_output([gcc, "-print-file-name=libstdc++.so.6"], text=True).strip()
    sanitized = {"LD_PRELOAD": f"{runtime} {cxx}", "ASAN_OPTIONS": "detect_leaks=0"}
    chosen = ["-m", markers, "-k", "not simd and not cuda"]
    command = ["pytest", "-x", "-q", "--capture=sys", f"--cpu-library={library}", *chosen, *TESTS]
    subprocess.run(
        [sys.executable, "-m", *command], check=True, cwd=ROOT / "tests", env=os.environ | sanitized
    )
