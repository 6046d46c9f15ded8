"""Placement that learns, on simulated devices and a virtual clock."""

from dataclasses import replace

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks, hardware
from hwrt.scheduling import history
from support.simulation import SimulatedDevice, on_virtual_clock, simulated

SMALL, MEDIUM, LARGE = (np.ones(size, np.float32) for size in (100, 20_000, 100_000))


def near_and_far():
    """The far one is 20 times as fast, and wins from about 53,000 values. The heuristics say 10,000."""
    return SimulatedDevice("near:0", 20), SimulatedDevice("far:0", 1, latency_us=1000, kind="gpu")


async def seconds_for(rt, load, device=None):
    start = anyio.current_time()
    for x in load:
        await rt.run(bricks.Add(), x, x, device=device)
    return anyio.current_time() - start


@on_virtual_clock
async def test_learned_placement_beats_every_fixed_choice_and_the_heuristics():
    load = [SMALL, MEDIUM, MEDIUM, LARGE] * 60
    async with simulated(*near_and_far(), scheduler={"mode": "fixed"}) as rt:
        others = [await seconds_for(rt, load, device) for device in ("near", "far", None)]
    async with simulated(*near_and_far()) as rt:
        learned = await seconds_for(rt, load)  # with all its trials
        homes = [(await rt.run(bricks.Add(), x, x)).device_id for x in (SMALL, MEDIUM, LARGE)]
    assert learned < 0.8 * min(others)
    assert homes == ["near:0", "near:0", "far:0"]


@on_virtual_clock
async def test_it_follows_a_device_that_slows_down_and_one_that_recovers():
    near, far = near_and_far()
    async with simulated(near, far) as rt:

        async def homes(count):
            return [(await rt.run(bricks.Add(), MEDIUM, MEDIUM)).device_id for _ in range(count)]

        assert set((await homes(40))[20:]) == {"near:0"}
        near.ns_per_value *= 5
        assert set((await homes(30))[5:]) == {"far:0"}
        near.ns_per_value /= 5
        assert (await homes(800))[-100:].count("near:0") > 90


@on_virtual_clock
async def test_it_notices_that_a_fast_run_has_slowed_though_few_are_recorded():
    a, b = SimulatedDevice("a:0", 100), SimulatedDevice("b:0", 300)
    async with simulated(a, b) as rt:
        await seconds_for(rt, [SMALL] * 50)
        a.ns_per_value *= 5
        await seconds_for(rt, [SMALL] * 400)
        assert (await rt.run(bricks.Add(), SMALL, SMALL)).device_id == "b:0"


@on_virtual_clock
async def test_trials_of_a_hopeless_device_cost_little():
    fast, slow = SimulatedDevice("fast:0", 10), SimulatedDevice("slow:0", 1000)
    async with simulated(fast, slow) as rt:
        await seconds_for(rt, [MEDIUM] * 500)
    assert 1 <= len(slow.ran) <= 3


@on_virtual_clock
async def test_independent_jobs_run_on_both_devices_at_once():
    a, b = SimulatedDevice("a:0", 10), SimulatedDevice("b:0", 20)
    async with simulated(a, b) as rt:
        await seconds_for(rt, [LARGE] * 20)
        start = anyio.current_time()
        for job in [await rt.start(bricks.Add(), LARGE, LARGE) for _ in range(60)]:
            await job
        assert anyio.current_time() - start == pytest.approx(0.040, rel=0.1)  # a alone would take 0.060


@on_virtual_clock
async def test_a_burst_that_was_placed_on_guesses_is_placed_again():
    fast, slow = SimulatedDevice("fast:0", 10), SimulatedDevice("slow:0", 500)
    async with simulated(fast, slow) as rt:
        for job in [await rt.start(bricks.Add(), MEDIUM, MEDIUM) for _ in range(200)]:
            await job
    assert (len(slow.ran) < 12, len(fast.ran) + len(slow.ran)) == (True, 200)


@on_virtual_clock
async def test_an_urgent_call_does_not_wait_for_a_running_kernel_while_another_device_is_idle():
    async with simulated(SimulatedDevice("a:0", 1000), SimulatedDevice("b:0", 2000)) as rt:
        await seconds_for(rt, [SMALL, LARGE] * 15)
        await rt.start(bricks.Add(), LARGE, LARGE, device="a")
        await anyio.sleep(0.001)
        assert (await rt.run(bricks.Add(), SMALL, SMALL, priority=1)).device_id == "b:0"


@on_virtual_clock
async def test_priority_then_deadline_order_the_queue():
    device = SimulatedDevice("a:0", 10_000)
    async with simulated(device) as rt:
        await rt.run(bricks.Silu(), SMALL)
        calls = [{}] * 7 + [{"priority": -1}, {"deadline": 9}, {"deadline": 0.001}, {"priority": 5}, {}]
        jobs = []
        for number, options in enumerate(calls):
            jobs.append(await rt.start(bricks.Silu(), SMALL * number, **options))
            await anyio.sleep(1e-6)
        results = [await job for job in jobs]
    assert [x[0] for x in device.ran[1:]] == [0, 10, 9, 8, 1, 2, 3, 4, 5, 6, 11, 7]
    assert [result.deadline_met for result in results[7:10]] == [None, True, False]


@on_virtual_clock
async def test_a_placement_has_each_candidate_with_its_estimate_and_source():
    async with simulated(*near_and_far()) as rt:
        first = (await rt.run(bricks.Add(), MEDIUM, MEDIUM)).placement
        await seconds_for(rt, [MEDIUM] * 20)
        winner, loser = (await rt.place(bricks.Add(), MEDIUM, MEDIUM)).candidates
    assert first.reasons[0] == "far:0: Add of 20,000 values prefers a GPU"
    assert {each.source for each in first.candidates} == {"nominal limits"}
    assert (winner.device_id, winner.finish_us) == ("near:0", pytest.approx(400))
    assert (loser.transfer_us, loser.run_us) == pytest.approx((1000, 20))
    assert loser.source.startswith("history of")
    assert loser.verdict == "it would finish in 1,020 µs, not 400 µs"


@on_virtual_clock
async def test_requirements_and_priorities_outweigh_speed():
    near, far = near_and_far()
    far.capabilities = hardware.HardwareCapabilities("", features=frozenset({"ecc"}))
    async with simulated(near, far) as rt:
        needs = hardware.OperationRequirements(capabilities=frozenset({"ecc"}))
        program = await rt.capture(bricks.Silu(), SMALL, requirements=needs)
        assert {(await rt.run(program, SMALL)).device_id for _ in range(30)} == {"far:0"}
        with pytest.raises(hwrt.UnsupportedError, match="ecc"):
            await rt.run(program, SMALL, device="near")
    async with simulated(*near_and_far(), device={"priority": {"far": 2}}) as rt:
        assert {(await rt.run(bricks.Silu(), SMALL)).device_id for _ in range(30)} == {"far:0"}


@on_virtual_clock
async def test_rules_choose_by_brick_size_and_dtype():
    rules = [
        {"bricks": ["silu"], "dtypes": ["float16"], "deny": "near"},
        {"Bricks": "Add", "min_size": 50, "max_size": 200, "use": "far"},
    ]
    async with simulated(*near_and_far(), device={"rules": rules}) as rt:
        for work, inputs, expected in (
            (bricks.Silu(), [SMALL], "near:0"),
            (bricks.Silu(), [SMALL.astype(np.float16)], "far:0"),
            (bricks.Add(), [SMALL, SMALL], "far:0"),
            (bricks.Add(), [SMALL[:9], SMALL[:9]], "near:0"),
        ):
            assert (await rt.run(work, *inputs)).device_id == expected
        assert "rule 2" in (await rt.place(bricks.Add(), SMALL, SMALL)).reasons[0]


@on_virtual_clock
async def test_in_fixed_mode_neither_times_nor_queues_move_work():
    async with simulated(*near_and_far(), scheduler={"mode": "fixed"}) as rt:
        jobs = [await rt.start(bricks.Add(), MEDIUM, MEDIUM) for _ in range(50)]
        assert {(await job).device_id for job in jobs} == {"far:0"}


def test_the_history_is_bounded():
    kept = history.History()
    for kind in range(history.MAX_KINDS + 50):
        kept.of(str(kind))
    for _ in range(100):
        kept.of("one").record("a:0", 500, 1)
    assert len(kept) == history.MAX_KINDS
    assert kept.of("one").learned()["a:0"].samples < 10


def test_once_settled_every_slow_run_is_recorded_and_one_fast_run_in_100():
    for run_us, expected in ((100, 1000), (99, 10)):
        kind = history.KindHistory()
        assert all(kind.record("a:0", run_us, None) for _ in range(20))
        kind.is_settled = True
        assert sum(kind.record("a:0", run_us, None) for _ in range(1000)) == expected


@on_virtual_clock
async def test_a_device_that_loses_for_want_of_a_history_is_not_called_slower():
    a, b = SimulatedDevice("a:0", 1000), SimulatedDevice("b:0", 1000)
    async with simulated(a, b) as rt:
        await seconds_for(rt, [LARGE] * 20, "a")
        placement = await rt.place(bricks.Add(), LARGE, LARGE)
    assert placement.devices == ("a:0",)
    assert placement.reasons[1].endswith("but it has not been timed on this work")


async def test_a_program_that_has_vector_kernels_is_neither_tried_nor_queued_on_the_references(rt):
    if hardware.Feature.VECTOR not in rt.device("cpu").capabilities.features:
        pytest.skip("this processor has no vector kernels")
    weight, placements = np.eye(64, dtype=np.float32), []
    program = await rt.capture(lambda x: bricks.Tanh()(x @ weight).sum(0), hwrt.Spec((2, 64)))

    async def call_often():
        for rows in range(500, 540):
            placements.append((await rt.run(program, np.ones((rows, 64), np.float32))).placement)

    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(call_often)
    assert {each.devices for each in placements} == {("cpu:0",)}
    assert "simd:0: it is a slower kind of device" in placements[-1].reasons


async def test_a_program_that_has_vector_kernels_is_not_partitioned_with_the_references(rt):
    if hardware.Feature.VECTOR not in rt.device("cpu").capabilities.features:
        pytest.skip("this processor has no vector kernels")
    # As when BLAS was timed a little faster than the kernels, though it is slower in all else.
    measured = replace(await rt.limits("cpu"), throughput=1e10, bandwidth=1e10, hop_us=1)
    await rt.limits("simd")
    rt._session.devices["cpu:0"].limits = measured
    rt._session.devices["simd:0"].limits = replace(measured, throughput=1.5e10, bandwidth=1e9)
    x = np.ones((512, 512), np.float32)
    program = await rt.capture(lambda x: bricks.Softmax()(bricks.Tanh()(x + 1).T) @ x, x)
    placement = (await rt.run(program, x)).placement
    assert placement.devices == ("cpu:0",)
    assert [each.device_id for each in placement.candidates if "simd:0" in each.device_id] == ["simd:0"]
