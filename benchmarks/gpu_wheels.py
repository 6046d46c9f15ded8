#!/usr/bin/env python3
"""Collect in .wheels what `gpu_check.py` needs on a machine without a network.

    gpu_wheels.py [PYTHON_VERSION]

The other machine must be x86-64 Linux with PyTorch, NumPy, and the packages of the extras `cuda` and `llm`
other than gguf. hwrt's own wheel goes along, so that the machine need not compile the `cpu` kernels.
"""

import hashlib
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS, SITE = ROOT / ".wheels", ROOT / "build/site"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PACKAGES = """
    annotated-doc annotated-types anyio execnet filelock gguf hypothesis idna iniconfig markdown-it-py mdurl
    ml_dtypes packaging pathspec platformdirs pluggy pydantic pydantic_core pygments pytest pytest-asyncio
    pytest-xdist pyyaml rich scikit_build_core shellingham sortedcontainers typer typing-inspection
    typing_extensions xxhash
""".split()  # noqa: SIM905
PLATFORMS = ("manylinux2014", "manylinux_2_17", "manylinux_2_27", "manylinux_2_28")


def own_wheel_folder() -> Path:
    """The folder of hwrt's wheel. Its name changes with the platform and with anything that is compiled."""
    native = sorted(ROOT.glob("backends/**/*.[ch]"))
    sources = b"".join(map(Path.read_bytes, [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *native]))
    return WHEELS / f"{sysconfig.get_platform()}-{hashlib.sha256(sources).hexdigest()[:12]}"


def collect(python_version: str = "3.12") -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    target = [f"--python-version={python_version}", *(f"--platform={name}_x86_64" for name in PLATFORMS)]
    download = ["download", "--no-deps", "--only-binary=:all:", f"--constraint={ROOT / 'constraints.txt'}"]
    subprocess.run([*PIP, *download, *target, f"--dest={WHEELS}", *PACKAGES], check=True)
    subprocess.run([*PIP, "wheel", "--no-deps", f"--wheel-dir={own_wheel_folder()}", str(ROOT)], check=True)


def install(environment: dict[str, str]) -> None:
    """Install the wheels into `SITE`, which must be on the environment's PYTHONPATH.

    The checkout's Python and CUDA sources replace those of hwrt's wheel, so an edit needs no new wheel.
    If the C sources have changed since the wheel was built, they are compiled here.
    """
    shutil.rmtree(SITE, ignore_errors=True)
    command = [*PIP, "install", "--no-index", "--no-deps", "--no-compile", f"--target={SITE}"]
    own = [*own_wheel_folder().glob("*.whl")]
    subprocess.run([*command, *map(str, [*WHEELS.glob("*.whl"), *own])], check=True, env=environment)
    if not own:
        subprocess.run([*command, "--no-build-isolation", str(ROOT)], check=True, env=environment)
    for package in (ROOT / "hwrt", *ROOT.glob("backends/hwrt_*")):
        shutil.copytree(package, SITE / package.name, dirs_exist_ok=True)


if __name__ == "__main__":
    collect(*sys.argv[1:2])
