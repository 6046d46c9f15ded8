"""Compile a family of kernels with NVRTC, through a cache on disk.

The result is a cubin, not PTX: a driver that is older than NVRTC refuses its PTX.
"""

import functools
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hwrt import DeviceError
from hwrt.hardware import warn_unwritable

KERNELS = Path(__file__).with_name("kernels")
MAX_CACHED_FILES = 256

_DIGEST_BYTES = 32


def cubin(family: str, architecture: int, cache_dir: Path | None) -> bytes:
    """Return a family's compiled kernels.

    `architecture` is 90 for sm_90. An entry that is damaged is compiled again.
    """
    if cache_dir is None:
        return compile_family(family, architecture)
    path = cache_dir / "cuda" / f"{family}-sm_{architecture}-{_key(family, architecture)}.cubin"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    image, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    if hashlib.sha256(image).digest() != digest:
        image = compile_family(family, architecture)
        try:
            _store(path, image + hashlib.sha256(image).digest())
        except OSError as error:
            warn_unwritable(cache_dir, error.strerror or str(error))
    return image


@functools.cache
def compile_family(family: str, architecture: int) -> bytes:
    from cuda.bindings import nvrtc

    (name, source), *headers = _sources(family)
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            source, name, len(headers), [text for _, text in headers], [n for n, _ in headers]
        )
    )
    try:
        options = _options(architecture)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(
                f"NVRTC cannot compile {family}.cu for sm_{architecture}: {status.name}\n{log[:-1].decode()}"
            )
        image = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, image))
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _sources(family: str) -> list[tuple[bytes, bytes]]:
    paths = [KERNELS / f"{family}.cu", *sorted(KERNELS.glob("*.cuh"))]
    return [(path.name.encode(), path.read_bytes()) for path in paths]


def _options(architecture: int) -> list[bytes]:
    # NVRTC 13.0 takes some lambdas for host code unless told that there is none.
    return [
        b"--gpu-architecture=sm_%d" % architecture,
        b"--std=c++17",
        b"--device-as-default-execution-space",
    ]


def _key(family: str, architecture: int) -> str:
    from cuda.bindings import nvrtc

    inputs = (_sources(family), _options(architecture), nvrtc.nvrtcVersion()[1:])
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _store(path: Path, content: bytes) -> None:
    """Write atomically, since other processes share the cache, and drop the oldest entries past the bound."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_bytes(content)
        os.replace(Path(folder, path.name), path)
    with suppress(FileNotFoundError):  # Another thread or process is dropping them already.
        for old in sorted(path.parent.glob("*.cubin"), key=os.path.getmtime)[:-MAX_CACHED_FILES]:
            old.unlink()


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise DeviceError(f"NVRTC failed with {outcome[0].name}")
    return outcome[-1]
