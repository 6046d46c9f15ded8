"""Run hooks, locks on tensors, and what a pinned program skips."""

import traceback

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.scheduling.scheduler import Scheduler
from support import noise

X = noise(8)


class Log(hwrt.RunHook):
    def __init__(self):
        self.events = []

    def before_run(self, run):
        self.events.append("before")

    def after_run(self, run, result):
        self.events.append(result.device_id)

    def on_error(self, run, error):
        self.events.append(type(error))


async def test_a_hook_sees_every_run_while_it_is_attached_even_of_a_brick_on_the_fast_path(rt):
    async def run_many():
        for _ in range(50):
            await rt.run(bricks.Add(), X, X, device="cpu")
        await rt.run(bricks.Multiply(), X, X, device="cpu")

    await run_many()
    with rt.attach(log := Log(), bricks.Add()):
        assert (rt.hooks(bricks.Add()), rt.hooks(bricks.Multiply())) == ([log], [])
        await run_many()
    await run_many()
    assert log.events == ["before", "cpu:0"] * 50


async def test_a_hook_on_a_program_sees_its_failures_and_no_other_program_of_the_function(rt):
    def take(at):
        return bricks.Take()(X, at)

    at = np.array([1], np.int32)
    program, other = [await rt.capture(take, at, device="cpu") for _ in range(2)]
    with rt.attach(log := Log(), program):
        await rt.run(other, at)
        with pytest.raises(hwrt.HwrtError) as raised:
            await rt.run(program, at + 100)
    assert log.events == ["before", raised.type]


@pytest.mark.parametrize("method", ["before_run", "after_run", "on_error"])
async def test_a_hook_that_raises_fails_the_call_and_holds_nothing(rt, method):
    hook, table = hwrt.RunHook(), await rt.put(X, device="cpu")
    setattr(hook, method, lambda *_: 1 / 0)
    at = np.array([100 if method == "on_error" else 1], np.int32)
    with rt.attach(hook, bricks.Take()), pytest.raises(ZeroDivisionError):
        await rt.run(bricks.Take(), table, at)
    with anyio.fail_after(10):
        await rt.write(table, X)
        await rt.drain()


async def test_a_lock_comes_after_earlier_calls_and_before_later_ones(rt):
    tensor = await rt.put(X, device="cpu")
    earlier = await rt.start(bricks.Add(), tensor, tensor)
    lock = rt.lock(tensor)
    later = await rt.start(bricks.Add(), tensor, tensor)
    async with lock:
        await lock.write(tensor, (await lock.read(tensor) + 1).tolist())
    np.testing.assert_array_equal((await earlier).output, X + X)
    np.testing.assert_array_equal((await later).output, (X + 1) + (X + 1))
    with pytest.raises(hwrt.InvalidInputError, match="not held"):
        await lock.read(tensor)


@pytest.mark.parametrize("device", ["cpu", None])
async def test_a_program_with_one_possible_device_is_placed_once_even_if_hooks_come_and_go(
    monkeypatch, device
):
    x, placed, schedule = noise(64, 64), [], Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda *args: placed.append(1) or schedule(*args))
    async with hwrt.Runtime(hwrt.Config(scheduler={"learn": False})) as rt:  # A new estimate places it again.
        program = await rt.capture(lambda y: y @ x @ x, x, device=device, fallback=False)
        for _ in range(200):
            with rt.attach(hwrt.RunHook(), program):
                await rt.run(program, x)
    assert (len(placed) == 1) if device else (len(placed) > 1)


async def test_an_error_reporter_can_print_the_locals_of_a_call_that_was_refused(rt):
    with pytest.raises(hwrt.InvalidInputError) as raised:
        await rt.run(bricks.Add(), X, "text")
    report = traceback.TracebackException.from_exception(raised.value, capture_locals=True).format()
    assert "<run of Add>" in "".join(report)


async def test_a_call_from_before_a_hook_does_not_put_later_ones_on_the_fast_path(rt):
    program = await rt.capture(bricks.Add(), X, X, device="cpu")
    for _ in range(50):
        await rt.run(program, X, X)
    earlier = await rt.start(program, X, X)
    with rt.attach(log := Log(), program):
        await earlier
        for _ in range(50):
            await rt.run(program, X, X)
    assert log.events.count("before") == 50
