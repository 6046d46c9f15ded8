"""Tiny work that runs on the loop's own thread."""

import asyncio
import threading
import time

import numpy as np
import pytest

import hwrt
from hwrt import bricks, hardware
from hwrt.scheduling import history
from hwrt_simd.driver import SimdDriver
from support import noise
from support.bricks import Cube

X = noise(8)


@pytest.fixture
async def spied(monkeypatch):
    """A runtime with a device that notes the thread of each run, and any length of run counts as tiny."""
    monkeypatch.setattr(history, "FAST_US", 5000)

    class Spy(SimdDriver):
        def lower(self, node):
            kernel = super().lower(node)
            return lambda *buffers: (
                rt.on_loop.append(threading.get_ident() == loop),
                time.sleep(rt.delay) if rt.delay else None,
                kernel(*buffers),
            )

    loop, backend = threading.get_ident(), hardware.DriverBackend("spy", "1", Spy)
    async with hwrt.Runtime(hwrt.Config(device={"allow": "spy"}), backends=[backend]) as rt:
        rt.on_loop, rt.delay = [], 0
        yield rt


async def test_only_what_has_measured_cheap_runs_inline_and_overruns_suspend_it(spied):
    async def on_loop(count):
        spied.on_loop.clear()
        for _ in range(count):
            assert ((await spied.run(bricks.Negative(), X)).output == -X).all()
        return spied.on_loop.copy()

    first = await on_loop(300)
    assert (first[0], first[-1]) == (False, True)
    spied.delay = 0.025
    slow = await on_loop(6)  # Jitter in the runs just before may count toward the three that it takes.
    assert slow in [[True] * count + [False] * (6 - count) for count in (1, 2, 3)]
    spied.delay = 0
    assert (await on_loop(700))[-1]
    assert spied.scheduler.statistics().total_operations == 1006


def test_it_takes_three_overruns_to_suspend_it():
    timings, verdicts = history.Timings(), []
    for run_us in [10] * 20 + [1000] * 3:
        timings.add(run_us, None)
        verdicts.append(timings.is_cheaper_than(100))
    assert verdicts[-4:] == [True, True, True, False]


async def test_a_users_reference_never_runs_on_the_loop(spied):
    for _ in range(30):
        await spied.run(Cube(), X)
    assert not any(spied.on_loop)


async def test_a_stream_of_tiny_runs_lets_other_tasks_run_and_can_be_cancelled(spied):
    async def stream():
        while True:
            await spied.run(bricks.Negative(), X)

    task = asyncio.create_task(stream())
    while len(spied.on_loop) < 1000:
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_repeat_sees_all_that_a_first_run_would(spied):
    rt, table = spied, await spied.put(noise(4, 2))
    program = await rt.capture(lambda ids: bricks.Embedding()(ids, table), np.zeros(2, np.int32))

    async def settle():
        for _ in range(30):
            await rt.run(program, np.array([1, 2], np.int32))
        assert program._dispatcher.fast_path.calls

    await settle()
    await rt.write(table, np.ones((1, 2)), at=1)
    assert (await rt.run(program, np.array([1, 9, 1, 9], np.int32)[::2])).output.tolist() == [[1, 1]] * 2
    with pytest.raises(hwrt.InvalidInputError, match="out of range"):
        await rt.run(program, np.array([1, 9], np.int32))
    await settle()
    with program.attach(tracer := hwrt.observe.BrickTracer()):
        await rt.run(program, np.array([1, 2], np.int32))
    assert len(tracer.events) == 1
    await settle()
    await rt.free(table)
    with pytest.raises(hwrt.UseAfterFreeError):
        await rt.run(program, np.array([1, 2], np.int32))


@pytest.mark.parametrize("device", ["cpu", "simd"])
@pytest.mark.parametrize("dtype", ["f8", ">f4", "f4", "f2", "i2", "u2", ">i4", "i8", "u8", "?"])
async def test_a_repeat_converts_its_inputs_as_the_first_run_did(rt, monkeypatch, device, dtype):
    monkeypatch.setattr(history, "FAST_US", 50_000)
    x = np.arange(6).astype(dtype)
    example = x.astype("f4") if dtype == "f8" else x
    program = await rt.capture(bricks.Multiply(), example, example, device=device)
    for _ in range(20):
        assert (await rt.run(program, x, x)).output.tolist() == (x * x).tolist()
    assert program._dispatcher.fast_path.calls
    if dtype == "f8":
        with pytest.raises(hwrt.InvalidInputError, match="does not fit"):
            await rt.run(program, x * 1e39, x)
