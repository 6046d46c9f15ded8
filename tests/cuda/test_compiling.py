import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import hwrt
from hwrt_cpu.driver import CpuDriver
from hwrt_cuda import compiler
from hwrt_cuda.driver import CudaDriver
from support import stand_in

pytestmark = pytest.mark.cuda

FAMILIES = sorted(path.stem for path in compiler.KERNELS.glob("*.cu"))


@pytest.fixture(autouse=True)
def _nvrtc():
    stand_in.provide_driver()  # NVRTC looks for a driver once, and the process then keeps what it found.


def test_cuda_has_a_kernel_for_every_brick_that_cpu_has():
    assert set(CudaDriver.operations) >= set(CpuDriver.operations)


@pytest.mark.parametrize(
    ("architecture", "level"),
    [
        (75, "unoptimized"),
        pytest.param(75, "optimized", marks=pytest.mark.exhaustive),
        pytest.param(80, "optimized", marks=pytest.mark.exhaustive),
        (90, "optimized"),
    ],
)
def test_nvrtc_compiles_every_kernel(architecture, level, monkeypatch):
    if level == "unoptimized":  # It takes a quarter of the time, and still refuses what the GPU lacks.
        options = [*compiler._options(architecture), b"--Ofast-compile=max"]
        monkeypatch.setattr(compiler, "_options", lambda _: options)
        monkeypatch.setattr(compiler, "compile_family", compiler.compile_family.__wrapped__)
    with ThreadPoolExecutor() as threads:
        images = threads.map(
            lambda family: compiler.cubin(family, architecture, stand_in.CACHE_DIR), FAMILIES
        )
    for family, image in zip(FAMILIES, images, strict=True):
        names = set(re.findall(r"^KERNEL\((\w+)", (compiler.KERNELS / f"{family}.cu").read_text(), re.M))
        names -= {"wide_tiles_bfloat16", "narrow_tiles_bfloat16"} if architecture == 75 else set()
        found = re.findall(rb"\0\.nv\.constant0\.(\w+)", image)  # Each kernel's parameters have a section.
        assert set(map(bytes.decode, found)) == names != set()


def test_the_cache_is_used_mended_and_keyed_by_source_and_architecture(tmp_path, monkeypatch):
    compiled, compile_family = [], compiler.compile_family.__wrapped__
    monkeypatch.setattr(compiler, "compile_family", lambda *key: compiled.append(key) or compile_family(*key))
    monkeypatch.setattr(compiler, "KERNELS", shutil.copytree(compiler.KERNELS, tmp_path / "kernels"))
    monkeypatch.setattr(compiler, "MAX_CACHED_FILES", 2)

    first = compiler.cubin("indexing", 90, tmp_path)
    assert (compiler.cubin("indexing", 90, tmp_path), len(compiled)) == (first, 1)
    [entry] = (tmp_path / "cuda").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert (compiler.cubin("indexing", 90, tmp_path), len(compiled)) == (first, 2)
    assert compiler.cubin("indexing", 80, tmp_path) != first

    header = compiler.KERNELS / "prelude.cuh"
    header.write_text(header.read_text() + "\n")
    compiler.cubin("indexing", 90, tmp_path)
    assert (len(compiled), len(list((tmp_path / "cuda").iterdir()))) == (4, 2)
    header.write_text("nonsense")
    with pytest.raises(hwrt.DeviceError, match=r"(?s)cannot compile indexing\.cu for sm_90.*nonsense"):
        compiler.cubin("indexing", 90, tmp_path)


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert all(compiler.cubin(family, 90, tmp_path / "file") for family in ("indexing", "rounding"))
    [message] = caplog.messages
    assert f"the cache {tmp_path / 'file'} cannot be written" in message
