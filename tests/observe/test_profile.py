import json
import time
from itertools import pairwise

import pytest

import hwrt
from hwrt import bricks
from hwrt.observe import BrickBenchmark, BrickTime, Profile, benchmark, profile
from support import noise
from support.backends import RemoteBackend
from support.checkpoints import IDS, write_checkpoint
from support.faults import faulty_backend, only_at

X = noise(8, 64)


def slow(node, kernel, *_):
    time.sleep(0.03)
    kernel()


def layer(x):
    return bricks.Softmax()(bricks.Linear()(bricks.Silu()(x, name="first"), X, name="second"), name="third")


async def test_a_planted_slow_kernel_is_the_bottleneck(tmp_path):
    async with hwrt.Runtime(backends=[faulty_backend(only_at("layer1_rope_q", slow))]) as rt:
        model = await hwrt.llm.load(rt, write_checkpoint(tmp_path, num_hidden_layers=3), device="faulty")
        with model.program.attach(result := Profile()):
            await model.generate(IDS[:5], max_tokens=5, ignore_eos=True)
    worst = result.bottleneck
    assert (worst.name, worst.brick, worst.status, len(result)) == ("layer1_rope_q", "Rope", "red", 5)
    assert worst.measured_us >= 30_000
    assert result.slowest("layer1") == worst != result.slowest("layer2")
    assert "layer*_rope_q" in str(result)
    assert sum(step.share for step in result.folded) == pytest.approx(1)


@pytest.mark.parametrize("device", ["cpu", "simd", "remote"])
async def test_each_brick_of_a_program_is_timed_whether_or_not_its_device_can(device):
    async with hwrt.Runtime(backends=[RemoteBackend()]) as rt:
        program = await rt.capture(layer, X, device=device)
        assert [step.name for step in (await profile(rt, program, X, runs=3)).steps] == [
            "first",
            "second",
            "third",
        ]
        with program.attach(one := Profile()):
            result = await rt.run(program, X)
    assert all(step.measured_us > 0 < step.least_us < step.budget_us for step in one.steps)
    assert sum(step.measured_us for step in one.steps) <= result.run_us * (1 + 1e-9)
    assert sum(step.budget_us for step in one.steps) == pytest.approx(result.budget.us_per_token)


async def test_the_export_is_in_the_trace_event_format(rt, tmp_path):
    (await profile(rt, layer, X, device="cpu", runs=2)).export(tmp_path / "trace.json")
    track, *slices = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (track["ph"], track["args"]) == ("M", {"name": "cpu:0"})
    assert [(each["ph"], each["tid"], each["name"]) for each in slices] == [
        ("X", track["tid"], name) for name in ("first", "second", "third") * 2
    ]
    assert all(0 <= a["ts"] <= a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))


def test_the_colour_is_green_within_budget_and_yellow_up_to_one_and_a_half():
    colours = [BrickTime("", "", "", us, 1, 100, 1).status for us in (100, 101, 150, 151)]
    assert colours == ["green", "yellow", "yellow", "red"]


async def test_a_benchmark_takes_100_samples_after_10_warm_ups(rt):
    result = await benchmark(rt, bricks.Silu(), X, device="simd")
    assert (len(result.samples), (await rt.device("simd").metrics()).operations_done) == (100, 110)
    steady, noisy = (BrickBenchmark("", "", 100, (100 - spread, 100 + spread) * 50) for spread in (4.9, 5.1))
    assert (steady.median_us, steady.p99_us, steady.is_noisy, noisy.is_noisy) == (100, 104.9, False, True)
