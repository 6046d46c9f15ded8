import subprocess
import sys

import hwrt
from hwrt.values import errors


def test_importing_hwrt_loads_no_backend_and_no_extra():
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import sys, hwrt; print(*sys.modules)"], text=True
    ).split()
    heavy = {
        "hwrt_cpu",
        "hwrt_cuda",
        "hwrt_simd",
        "hwrt.llm",
        "hwrt.cli",
        "tokenizers",
        "huggingface_hub",
        "jinja2",
        "typer",
        "rich",
        "trio",
    }
    assert "hwrt.runtime" in loaded
    assert not heavy.intersection(loaded)


def test_every_error_is_public_and_an_hwrt_error():
    for name, error in vars(errors).items():
        if name.endswith("Error"):
            assert issubclass(getattr(hwrt, name), hwrt.HwrtError)
            assert getattr(hwrt, name) is error
