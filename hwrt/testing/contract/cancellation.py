"""A caller may give up at any moment, by a cancel scope or by `Task.cancel`, which cuts through shields."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import anyio

from hwrt import JobCancelledError
from hwrt.hardware import DeviceMemory
from hwrt.testing.contract.registry import check
from hwrt.testing.device_under_test import LONG_S, TRIES, DeviceUnderTest
from hwrt.testing.results import expect, expect_error

T = TypeVar("T")

_MOMENTS = [(turns, pause) for turns in (1, 2, 4, 8) for pause in (0, 0.002)] + [(1, 0.02)]
"""Turns of the loop before the cancellation, and the seconds that the device gets in each."""


async def _cancelled(call: Coroutine[Any, Any, T], turns: int, pause: float) -> T | None:
    """Return the call's result, if that came before its cancellation."""
    task = asyncio.ensure_future(call)
    for _ in range(turns):
        await asyncio.sleep(0)
        time.sleep(pause)  # The device goes on, and the loop does not hear of it yet.
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


@check()
async def a_run_whose_on_start_raises_is_not_made(it: DeviceUnderTest) -> None:
    def refuse() -> None:
        raise JobCancelledError("it was cancelled while it was queued")

    linked, before = await it.link(), await it.device.metrics()
    launching = it.launch(linked, it.workload.first, on_start=refuse)
    await expect_error(JobCancelledError, "a launch whose on_start raises that", launching)
    await it.device.synchronize()
    expect((await it.device.metrics()).operations_done == before.operations_done, "the run was made anyway")
    await it.expect_working("after on_start raised")


@check()
async def a_cancelled_caller_returns_at_once(it: DeviceUnderTest) -> None:
    launch, seconds = await it.long_run()
    for _ in range(TRIES):
        start = time.perf_counter()
        with anyio.move_on_after(seconds / 10):
            await launch()
        waited = time.perf_counter() - start
        await it.device.synchronize()
        whole = time.perf_counter() - start
        if waited < max(0.6 * whole, LONG_S / 4):
            return
    expect(False, f"a caller that gave up waited {1e3 * waited:.0f} ms, of the run's {1e3 * whole:.0f} ms")


@check()
async def cancelled_calls_leave_no_memory_behind(it: DeviceUnderTest) -> None:
    graph = it.workload.graph(3)
    constants = await it.constants_of(graph)
    linked = await it.device.link(graph, constants)
    await it.launch(linked, it.workload.first)
    calls: dict[str, Callable[[], Coroutine[Any, Any, Any]]] = {
        "allocations": lambda: it.device.allocate_memory(1000),
        "links": lambda: it.device.link(graph, constants),
        "runs that keep their outputs": lambda: it.launch(linked, it.workload.first, keep=True),
    }
    for what, call in calls.items():
        before = await it.used()
        for moment in _MOMENTS:
            if made := await _cancelled(call(), *moment):
                for memory in [made] if isinstance(made, DeviceMemory) else made.outputs:
                    await it.device.free_memory(memory)
        await it.expect_used(before, f"after {what} were cancelled")


@check()
async def cancelling_does_not_undo_a_free(it: DeviceUnderTest) -> None:
    linked = await it.link()
    await it.launch(linked, it.workload.first)
    before = await it.used()
    for moment in _MOMENTS:
        memory = await it.store_bytes(1, 1000)
        ahead = asyncio.gather(*(it.launch(linked, it.workload.first) for _ in range(4)))
        await _cancelled(it.device.free_memory(memory), *moment)
        await ahead
    await it.expect_used(before, "after frees were cancelled")


@check()
async def a_cancelled_run_harms_no_other(it: DeviceUnderTest) -> None:
    linked = await it.link()
    for number, moment in enumerate(_MOMENTS):
        memory = await it.store(it.workload.input(number + 20))
        await _cancelled(it.launch(linked, memory), *moment)
        await it.device.free_memory(memory)
        launch = await it.launch(linked, it.workload.input(number))
        it.judge(number, launch.outputs, "the run after a cancelled one")
