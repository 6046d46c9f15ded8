"""A long program gives way at a node boundary, and its results do not show it."""

import asyncio

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from support import eventually, noise, stepped, used
from support.bricks import Increment

X = noise(4)
ON = {"device": "stepped"}


def queued(rt, device="stepped"):
    return len(rt.device(device).worker.calls)


async def started(rt, controls, **options):
    """Start a program of five nodes, and wait until it is inside its first."""
    await rt.run(bricks.Add(), X, X, **ON)
    controls.kernels.clear()
    job = await rt.start(stepped.powers(5), X, **ON, **options)
    await eventually(lambda: controls.kernels)
    return job


@pytest.mark.parametrize(
    ("long", "short", "position"),
    [
        ({}, {"priority": 1}, 1),
        ({}, {"deadline": 30}, 1),
        ({"deadline": 60}, {"deadline": 30}, 1),
        ({}, {}, 1),
        ({"priority": 1}, {}, 5),
        ({"priority": 1}, {"deadline": 30}, 5),
    ],
)
async def test_a_more_urgent_or_far_shorter_call_runs_at_the_next_node(long, short, position):
    async with stepped.runtime() as (rt, controls):
        job = await started(rt, controls, **long)
        await anyio.sleep(0.05)
        other = await rt.start(bricks.Add(), X, X, **ON, **short)
        await eventually(lambda: queued(rt) == 2)
        controls.finish()
        np.testing.assert_array_equal((await other).output, X + X)
        np.testing.assert_array_equal((await job).output, X * X * X * X * X * X)
        assert controls.kernels.index("Add") == position


async def test_a_driver_that_cannot_pause_finishes_its_program_first():
    async with stepped.runtime(links=True) as (rt, controls):
        job = await started(rt, controls)
        urgent = await rt.start(bricks.Add(), X, X, **ON, priority=1)
        await eventually(lambda: queued(rt) == 2)
        controls.finish()
        await urgent, await job
        assert controls.kernels == ["Multiply"] * 5 + ["Add"]


async def test_a_cancelled_job_stops_at_the_next_node_and_frees_its_memory():
    async with stepped.runtime() as (rt, controls):
        job = await started(rt, controls)
        assert job.cancel()
        await eventually(lambda: rt.device("stepped").worker.queue.running.is_cancelled)
        controls.finish()
        await rt.run(bricks.Add(), X, X, **ON)
        assert controls.kernels == ["Multiply", "Add"]
        await eventually(lambda: not used(rt, "stepped"))


async def test_the_time_that_a_job_is_paused_is_not_part_of_its_run():
    async with stepped.runtime() as (rt, controls):
        job = await started(rt, controls)
        controls.add = lambda *_: anyio.run(anyio.sleep, 0.5)
        urgent = await rt.start(bricks.Add(), X, X, **ON, priority=1)
        await eventually(lambda: queued(rt) == 2)
        controls.finish()
        paused_us, result = (await urgent).run_us, await job
        assert result.queued_us >= paused_us >= 5e5


def products(weight, count=40):
    def program(y):
        for _ in range(count):
            y = bricks.Tanh()(y @ weight)
        return y

    return program


async def count_overtaking(rt, job, work, *inputs, **options):
    """Make urgent calls until the job ends, and return those that ended before it."""
    results = []
    while job.status in (hwrt.JobStatus.QUEUED, hwrt.JobStatus.RUNNING):
        results.append(await rt.run(work, *inputs, priority=1, **options))
    return results[:-1]


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_a_program_that_preempts_itself_gives_the_same_bits(rt, device):
    weight, x, other = noise(256, 256) / 16, noise(256, 256, seed=1), noise(256, 256, seed=2)
    program = await rt.capture(products(weight), x, device=device)
    expected, expected_other = [(await rt.run(program, each)).output for each in (x, other)]
    with anyio.fail_after(20):
        overtaking = []
        while not overtaking:
            job = await rt.start(program, x)
            await eventually(lambda job=job: job.status is not hwrt.JobStatus.QUEUED)
            overtaking = await count_overtaking(rt, job, program, other)
            np.testing.assert_array_equal((await job).output, expected)
    for result in overtaking:
        np.testing.assert_array_equal(result.output, expected_other)


async def test_a_long_job_ends_although_urgent_calls_are_always_waiting(rt):
    x, small = noise(256, 256), noise(200, 200)
    program = await rt.capture(products(x / 16, 100), x, device="cpu")
    await rt.run(bricks.MatMul(), small, small, device="cpu")
    job = await rt.start(program, x)
    await eventually(lambda: job.status is not hwrt.JobStatus.QUEUED)
    with anyio.fail_after(20):
        async with anyio.create_task_group() as group:
            for _ in range(8):
                group.start_soon(
                    lambda: count_overtaking(rt, job, bricks.MatMul(), small, small, device="cpu")
                )
    await job


async def test_a_cancelled_job_makes_all_of_its_writes_or_none(rt):
    class BuiltInIncrement(Increment):
        __module__ = "hwrt.stand_in"

    x = noise(256, 256) / 16
    first, last = [await rt.zeros((1,), device="simd") for _ in range(2)]

    def program(y):
        y = products(x, 20)(y)
        BuiltInIncrement()(first)
        y = products(x, 20)(y)
        BuiltInIncrement()(last)
        return y

    captured = await rt.capture(program, x, device="simd")
    whole_s, tries = (await rt.run(captured, x)).run_us / 1e6, 0
    for share in np.linspace(0, 1, 12):
        with anyio.move_on_after(share * whole_s):
            tries += 1
            await rt.run(captured, x)
        assert await rt.get(first) == await rt.get(last)
    assert await rt.get(first) <= tries


async def test_a_call_that_would_not_fit_beside_a_paused_run_waits_for_its_end():
    x = noise(1 << 16)
    async with stepped.runtime(device={"memory_limit": {"stepped": 5 * x.nbytes}}) as (rt, controls):
        await rt.run(bricks.Add(), x, x, **ON)
        job = await rt.start(stepped.powers(5), x, **ON)
        await eventually(lambda: "Multiply" in controls.kernels)
        urgent = await rt.start(bricks.Add(), x, x, **ON, priority=1)
        await eventually(lambda: queued(rt) == 2)
        controls.finish()
        await urgent, await job
        assert controls.kernels == ["Add"] + ["Multiply"] * 5 + ["Add"]


async def test_a_copy_preempts_a_run_even_after_another_job_was_cancelled():
    async with stepped.runtime() as (rt, controls):
        job = await started(rt, controls)
        other = await rt.start(bricks.Add(), X, X, **ON, priority=-1)
        await eventually(lambda: queued(rt) == 2)
        other.cancel()
        # The cancelled job leaves a call in the queue that waits for the end of the run.
        await eventually(lambda: any(call.can_be_passed for call in rt.device("stepped").worker.calls))
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: rt.zeros((4,), **ON))
            await eventually(lambda: queued(rt) == 3)
            controls.step()
        assert job.status is hwrt.JobStatus.RUNNING
        job.cancel()


async def test_no_link_or_copy_preempts_a_run_of_a_high_priority():
    async with stepped.runtime() as (rt, controls):
        job = await started(rt, controls, priority=9)
        await anyio.sleep(0.1)
        other = await rt.start(lambda x: x + x + x, X, **ON)
        await eventually(lambda: queued(rt) == 2)
        assert not rt.device("stepped").worker.queue.running.interrupt.value
        controls.finish()
        await job, await other


async def test_a_bad_call_during_a_run_fails_alone():
    async with stepped.runtime() as (rt, controls):
        job = await started(rt, controls)
        await anyio.sleep(0.05)
        bad = asyncio.ensure_future(rt.device("stepped").allocate_tensor("no spec"))
        await eventually(lambda: queued(rt) == 2)
        controls.finish()
        with anyio.fail_after(10):
            await job
            with pytest.raises(hwrt.DeviceError):
                await bad


async def test_a_device_that_is_lost_frees_a_paused_runs_buffers_before_it_closes(monkeypatch):
    def lose(*buffers):
        raise hwrt.DeviceLostError("it fell off the bus")

    events = []
    monkeypatch.setattr(stepped.MinimalDriver, "free", lambda *_: events.append("free"))
    monkeypatch.setattr(stepped.MinimalDriver, "close", lambda *_: events.append("close"))
    async with stepped.runtime() as (rt, controls):
        job, controls.add = await started(rt, controls), lose
        urgent = await rt.start(bricks.Add(), X, X, **ON, priority=1)
        await eventually(lambda: queued(rt) == 2)
        controls.finish()
        for each in (urgent, job):
            with pytest.raises(hwrt.DeviceError):
                await each
    assert "free" not in events[events.index("close") :]
