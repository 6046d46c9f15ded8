import re
import runpy
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT

pytestmark = pytest.mark.cuda


def with_dependencies(requirements):
    for each in map(Requirement, requirements):
        if each.marker is None or each.marker.evaluate({"extra": ""}):
            yield canonicalize_name(each.name)
            yield from with_dependencies(requires(each.name) or ())


def test_the_wheels_for_a_machine_without_a_network_leave_out_only_numpy():
    recipe = re.search(r"^gpu-wheels:.*?\n\n", (ROOT / "Makefile").read_text(), re.M | re.S)[0]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = with_dependencies([*project["dependencies"], "pytest-asyncio", "hypothesis"])
    assert set(needed) - set(map(canonicalize_name, recipe.split())) == {"numpy"}


async def test_the_gpu_benchmark_and_its_peer_compute_the_same_model(rt):
    pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")
    benchmark = runpy.run_path(str(ROOT / "benchmarks/versus_pytorch.py"))
    shape = benchmark["llama"](hidden=64, inner=96, layers=2, heads=4, kv_heads=2, vocabulary=300, tied=False)
    figures = await benchmark["compare"](rt, shape, "cpu", prompt=20, generate=3, rounds=1)
    assert figures["cosine"] > 0.999
    assert min(figures["prefill"] + figures["decode"] + [figures["timed decode"]]) > 0


@pytest.mark.parametrize(("experts", "k"), [(1, 1), (4, 2)])
async def test_the_benchmark_of_products_counts_only_the_chosen_weights(rt, experts, k):
    benchmark = runpy.run_path(str(ROOT / "benchmarks/gpu_products.py"))
    us, read, operations = await benchmark["measure"](
        rt, benchmark["Shape"](64, 32, experts, k), "float16", 1, 2
    )
    assert [read * us / 1e6, operations * us / 1e6] == pytest.approx([k * 3 * 64 * 32 * 2] * 2)
