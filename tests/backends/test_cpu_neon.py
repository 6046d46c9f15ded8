"""The ARM build, under qemu. The other tests of `cpu` run again, on its NEON kernels."""

import subprocess
import sys
from contextlib import closing

import pytest

import hwrt
from hwrt import bricks
from hwrt.testing.cases import Case
from hwrt.testing.checking import check
from hwrt_cpu import library
from support import ROOT, emulated, noise

pytestmark = pytest.mark.slow

MODELS = "what_transformers_gives and cpu"
SAMPLE = "(not slow or float16-cpu-None or shards-cpu-None or granitemoe-cpu-None)"
"""The quick tests' models, and three with their weights as stored."""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return emulated.build(tmp_path_factory.mktemp("aarch64"))


@pytest.mark.parametrize(
    ("processor", "cap", "path"),
    [("neoverse-n1", None, "neon"), ("neoverse-n1", "scalar", "scalar"), ("cortex-a72", "neon", "scalar")],
)
async def test_neon_is_chosen_only_where_the_processor_has_dot_products(
    built, monkeypatch, caplog, processor, cap, path
):
    with closing(emulated.Library(built, processor)) as guest:
        monkeypatch.setattr(library, "load", lambda: guest)
        async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"isa": cap}})) as rt:
            assert path in rt.device("cpu").capabilities.features
            await check(
                rt, "cpu", Case(bricks.Linear(), [noise(5, 256), hwrt.convert(noise(40, 256), "q4_k")])
            )
    assert not caplog.messages


def run_emulated(built, keywords, *tests):
    chosen = ["-m", "not exhaustive", "-k", keywords]
    command = ["pytest", "-x", "-q", f"--cpu-library={built}", "--emulate=neoverse-n1", *chosen, *tests]
    subprocess.run([sys.executable, "-m", *command], check=True, cwd=ROOT / "tests")


def test_the_neon_kernels_agree_with_the_references(built):
    tests = [
        f"backends/test_{name}.py"
        for name in (
            "kernels",
            "cpu_bits",
            "cpu_decoding",
            "cpu_experts",
            "cpu_functions",
            "cpu_integers",
            "cpu_shapes",
        )
    ]
    run_emulated(built, f"(neon and not drawn) or ({MODELS} and {SAMPLE})", *tests, "llm/test_tiny_models.py")


@pytest.mark.exhaustive
def test_the_other_tiny_models_agree_with_transformers_on_neon(built):
    run_emulated(built, f"{MODELS} and not {SAMPLE}", "llm/test_tiny_models.py")
