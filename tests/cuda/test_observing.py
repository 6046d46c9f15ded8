"""Per-brick times, traces and measured limits."""

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks, observe
from hwrt.observe.parity import DRIFT
from hwrt_cuda import lowering
from hwrt_cuda.steps import MAX_OPERANDS
from support import noise, used
from support.checkpoints import IDS, write_checkpoint

pytestmark = pytest.mark.cuda

NORM, GATE, UP, DOWN = noise(64) + 1, noise(96, 64), noise(96, 64, seed=1), noise(64, 96)


def block(x):
    normed = bricks.RmsNorm()(x, NORM, name="norm")
    inner = bricks.GatedLinear()(normed, GATE, UP, name="gate")
    added = bricks.Add()(x, bricks.Linear()(inner, DOWN, name="down"), name="residual")
    return bricks.Tanh()(added, name="squash")


async def test_a_fused_kernels_time_goes_to_its_product(rt):
    profile = await observe.profile(rt, block, noise(2, 64), runs=3, warmups=1)
    assert {step.device_id for step in profile.steps} == {"cuda:0"}
    timed = {step.name: step.measured_us > 0 for step in profile.steps}
    assert timed == {"norm": False, "gate": True, "down": True, "residual": False, "squash": True}


async def test_a_node_gets_the_time_from_its_first_launch_to_the_next_nodes(driver, rt):
    """With a clock that ticks once a launch, a node's time counts its launches."""

    def work(x):
        inner = bricks.Linear()(x, hwrt.convert(GATE, "q8_0"), name="rounds first")
        joined = bricks.Concatenate()(*[inner] * (2 * MAX_OPERANDS), name="in three parts")
        return bricks.Relu()(joined, name="last")

    with driver.changed({"tick": 7000}):
        profile = await observe.profile(rt, work, noise(2, 64), runs=2, warmups=0)
    times = {step.name: step.measured_us for step in profile.steps}
    assert times == {"rounds first": 14, "in three parts": 21, "last": 7}


@pytest.mark.parametrize("keep", [False, True])
async def test_a_timed_run_gives_the_same_bits(rt, keep):
    program, profile = await rt.capture(block, Spec((4, 64), ragged="rows")), observe.Profile()
    for rows in (3, 0, 4):
        with program.attach(profile):
            timed = (await rt.run(program, noise(rows, 64), keep=keep)).output
        plain = (await rt.run(program, noise(rows, 64))).output
        np.testing.assert_array_equal(await rt.get(timed) if keep else timed, plain)
    assert len(profile) == 3


async def test_a_timed_run_still_names_a_bad_index(rt):
    with pytest.raises(hwrt.InvalidInputError, match="lookup: index 96 is out of range"):
        await observe.profile(rt, lambda at: bricks.Embedding()(at, GATE, name="lookup"), np.array([96]))


async def test_a_timed_run_is_one_launch_and_one_copy_each_way(driver, rt):
    program = await rt.capture(block, noise(2, 64))
    calls = (
        "cuGraphLaunch",
        "cuMemcpyHtoDAsync",
        "cuMemcpyDtoHAsync",
        "cuEventSynchronize",
        "cuLaunchKernel",
    )
    with program.attach(observe.Profile()):
        await rt.run(program, noise(2, 64))
        before = [driver[name] for name in calls]
        await rt.run(program, noise(2, 64))
    assert [driver[name] - count for name, count in zip(calls, before, strict=True)] == [1, 1, 1, 1, 0]


async def test_a_models_profile_has_every_step(rt, tmp_path):
    model, profile = await hwrt.llm.load(rt, write_checkpoint(tmp_path)), observe.Profile()
    with model.program.attach(profile):
        await model.next_logprobs(IDS[:3], decoded=3)
    untimed = {step.brick for step in profile.steps if not step.measured_us}
    assert untimed == {"RmsNorm", "Add"}
    assert {"PagedAttention", "StoreKv", "QkvProjection"} <= {step.brick for step in profile.steps}
    assert sum(step.share for step in profile.steps) == pytest.approx(1)


async def test_parity_finds_nothing_between_cuda_and_simd(rt):
    comparison = await observe.parity(rt, block, noise(3, 64), devices=["cuda", "simd"])
    assert (comparison.diffs, comparison.steps) == ((), 6)


async def compare_models(rt, folder, peer="simd", **options):
    traces = [
        await observe.trace_model(rt, await hwrt.llm.load(rt, folder, device=name, **options), IDS[:20])
        for name in ("cuda", peer)
    ]
    return observe.BrickTracer.compare(*traces, DRIFT)


@pytest.mark.parametrize(("weights", "peer"), [("float32", "simd"), ("bfloat16", "cpu")])
async def test_a_tiny_model_traces_as_it_does_on_the_host(rt, tmp_path, weights, peer):
    comparison = await compare_models(rt, write_checkpoint(tmp_path), peer, weights=weights)
    assert comparison.is_equivalent(), str(comparison)
    assert comparison.steps > 60


async def test_a_q8_0_model_traces_as_on_a_cpu_that_rounds_activations_in_the_same_blocks(rt, tmp_path):
    """The `avx2` path has smaller blocks, so its rounding is independent of cuda's."""
    async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"isa": "scalar"}})) as scalar:
        comparison = await compare_models(scalar, write_checkpoint(tmp_path), "cpu", weights="q8_0")
    assert comparison.is_equivalent(), str(comparison)
    assert comparison.steps > 60


async def test_a_q8_0_model_at_most_drifts_from_the_fastest_cpu_path(rt, tmp_path):
    comparison = await compare_models(rt, write_checkpoint(tmp_path), "cpu", weights="q8_0")
    assert {diff.verdict for diff in comparison.diffs} <= {"drift"}, str(comparison)
    assert comparison.steps > 60


async def test_every_step_of_a_q4_0_model_is_right_by_itself(rt, tmp_path):
    model = await hwrt.llm.load(rt, write_checkpoint(tmp_path), weights="q4_0")
    events = (await observe.trace_model(rt, model, IDS[:20])).events
    assert {(event.device_id, event.is_checked, event.fault) for event in events} == {("cuda:0", True, None)}


async def test_a_trace_names_a_kernel_that_is_wrong(rt, tmp_path, monkeypatch):
    sound = lowering.LOWERINGS[bricks.Rope].lower

    def in_the_other_convention(node, target):
        wrong = node.name.startswith("layer1")
        return [launch._replace(options=[wrong]) for launch in sound(node, target)]

    monkeypatch.setitem(lowering.LOWERINGS, bricks.Rope, hwrt.hardware.Lowering(in_the_other_convention))
    first = (await compare_models(rt, write_checkpoint(tmp_path))).first_divergence()
    assert (first.name, first.verdict, first.wrong_on) == ("layer1_rope_q", "wrong", ("cuda:0",))


async def test_its_limits_are_measured_and_the_probes_leave_nothing_behind(rt):
    assert (await rt.limits("cuda")).source == "declared"
    limits = await rt.limits("cuda", again=True)
    assert (limits.source, limits.borrows) == ("measured", False)
    assert set(limits.narrow) == {"float16", "bfloat16", "q8_0", "q4_0"}
    assert min(limits.throughput, limits.bandwidth, limits.fill, limits.transfer, limits.launch_us) > 0
    assert used(rt, "cuda") == 0
