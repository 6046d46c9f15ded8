import importlib
import sys
import time
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT
from support.checkpoints import GRANITE, write_checkpoint


@pytest.fixture
def script(monkeypatch):
    """Imports a script from the folder of benchmarks."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def with_dependencies(requirements):
    for each in map(Requirement, requirements):
        if each.marker is None or each.marker.evaluate({"extra": ""}):
            yield canonicalize_name(each.name)
            yield from with_dependencies(requires(each.name) or ())


def test_the_wheels_for_a_machine_without_a_network_leave_out_only_numpy(script):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = with_dependencies([*project["dependencies"], "pytest-asyncio", "pytest-xdist", "hypothesis"])
    assert set(needed) - set(map(canonicalize_name, script("gpu_wheels").PACKAGES)) == {"numpy"}


def test_the_check_reports_each_stage_and_goes_on_after_a_failure(script, tmp_path):
    gpu_check, report = script("gpu_check"), tmp_path / "report.md"
    stages = [
        gpu_check.Stage("first", 1, [sys.executable, "-c", "raise SystemExit('a wrong value')"]),
        gpu_check.Stage("second", 1, [sys.executable, "-c", "print('a figure')"]),
    ]
    assert not gpu_check.check(stages, time.monotonic() + 600, {}, report)
    _, first, second = report.read_text().split("## ")
    assert first.startswith("first: FAILED") and "a wrong value" in first
    assert second.startswith("second: passed") and "a figure" in second
    assert gpu_check.check(stages[1:], time.monotonic() + 600, {}, report)


FAILS_AND_THEN_HANGS = """
import pathlib, signal, time

def test_wrong():
    assert 1 + 1 == 3

def test_hangs():
    signal.signal(signal.SIGINT, signal.{handler})
    pathlib.Path(__file__).with_suffix(".hanging").touch()
    time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["default_int_handler", "SIG_IGN"])
def test_a_stage_that_runs_out_of_time_keeps_its_failures(script, tmp_path, monkeypatch, handler):
    gpu_check, report, tests = script("gpu_check"), tmp_path / "report.md", tmp_path / "test_it.py"
    tests.write_text(FAILS_AND_THEN_HANGS.format(handler=handler))
    wait = gpu_check.subprocess.Popen.wait

    def wait_until_it_hangs(process, timeout=None):
        while not tests.with_suffix(".hanging").exists() and process.poll() is None:
            time.sleep(0.05)
        return wait(process, timeout and 1)

    monkeypatch.setattr(gpu_check.subprocess.Popen, "wait", wait_until_it_hangs)
    command = [sys.executable, "-m", "pytest", "-q", "-pconftest", "--failures-at-once", str(tests)]
    environment = {"PYTHONPATH": str(ROOT / "tests"), "PYTHONUNBUFFERED": "1"}
    stages = [gpu_check.Stage("tests", 1, command)]
    assert not gpu_check.check(stages, time.monotonic() + 600, environment, report)
    for expected in ("tests: RAN OUT OF TIME", "test_wrong", "assert (1 + 1) == 3"):
        assert expected in report.read_text()


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("weights", ["bfloat16", "q4_k_m"])
async def test_the_gpu_benchmark_and_its_peer_compute_the_same_model(rt, script, weights):
    pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")
    benchmark = script("versus_pytorch")
    shape = benchmark.llama(hidden=256, inner=256, layers=2, heads=4, kv_heads=2, vocabulary=300, tied=False)
    workloads = [
        benchmark.Workload(20, steps=0),
        benchmark.Workload(0, steps=2, times_bricks=True),
        benchmark.Workload(18, streams=3, steps=2),
    ]
    rows = [row async for row in benchmark.compare(rt, shape, weights, workloads, "cuda", "cpu", rounds=1)]
    assert [work for work, _ in rows] == workloads
    for _, figures in rows:
        assert figures.correlation > 0.999
        assert min(figures.ours, figures.peer) > 0


@pytest.mark.cuda
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (4, 2)])
async def test_the_benchmark_of_products_counts_only_the_chosen_weights(rt, script, experts, k):
    benchmark = script("gpu_products")
    us, read, operations = await benchmark.measure(rt, benchmark.Shape(64, 32, experts, k), "float16", 1, 2)
    assert [read * us / 1e6, operations * us / 1e6] == pytest.approx([k * 3 * 64 * 32 * 2] * 2)


@pytest.mark.exhaustive
@pytest.mark.cuda
async def test_the_benchmark_of_experts_runs_one_model_in_three_ways(rt, script, tmp_path):
    found = await script("gpu_experts").compare(rt, write_checkpoint(tmp_path, **GRANITE), 8, 4)
    on_cpu, halved, on_gpu = found.values()
    assert (on_cpu.traffic, on_gpu.traffic) == (None, None)
    assert 0 < halved.traffic.hit_rate < 1
    for each in (halved, on_gpu):
        assert each.logprobs == pytest.approx(on_cpu.logprobs, abs=0.002)
