"""Calls take effect in the order in which they were made, and none of them blocks the loop."""

import time
from functools import partial

import anyio
import numpy as np

from hwrt.testing.contract.registry import check
from hwrt.testing.device_under_test import LONG_S, TRIES, DeviceUnderTest, in_order
from hwrt.testing.results import expect


async def _write_and_read_in_turns(it: DeviceUnderTest) -> None:
    memory, fills = await it.store_bytes(0, 1 << 16), range(1, 13)
    calls = [
        call
        for fill in fills
        for call in (it.device.write(memory, np.full(1 << 16, fill, np.uint8)), it.device.read(memory))
    ]
    seen = [np.unique(each).tolist() for each in (await in_order(*calls))[1::2]]
    expect(seen == [[fill] for fill in fills], f"reads between writes of 1 to 12 saw {seen}")


@check()
async def a_read_sees_the_write_before_it(it: DeviceUnderTest) -> None:
    await _write_and_read_in_turns(it)


@check(queue_depth=2)
async def calls_wait_in_order_at_a_full_queue(it: DeviceUnderTest) -> None:
    await _write_and_read_in_turns(it)


@check()
async def a_run_sees_the_write_before_it_and_not_the_next(it: DeviceUnderTest) -> None:
    linked, memory = await it.link(), await it.store(it.workload.input(9))
    calls = [
        call
        for number in range(8)
        for call in (it.device.write(memory, it.workload.input(number)), it.launch(linked, memory))
    ]
    for number, launch in enumerate((await in_order(*calls))[1::2]):
        it.judge(number, launch.outputs, f"run {number}, between writes to its input,")


@check()
async def runs_start_in_order(it: DeviceUnderTest) -> None:
    linked, started = await it.link(), list[int]()
    await in_order(
        *(it.launch(linked, it.workload.first, on_start=partial(started.append, n)) for n in range(8))
    )
    expect(started == list(range(8)), f"runs 0 to 7 called on_start as {started}")


@check(queue_depth=4)
async def a_free_waits_for_earlier_work(it: DeviceUnderTest) -> None:
    """Half of it is queued, and half waits for room."""
    linked, memory = await it.link(), await it.store(it.workload.first)
    runs = [it.launch(linked, memory) for _ in range(8)]
    *launches, _, _ = await in_order(*runs, it.device.free_memory(memory), it.device.free_memory(linked))
    for launch in launches:
        it.judge(0, launch.outputs, "a run that was queued before its input was freed")


@check()
async def synchronize_waits_for_earlier_work(it: DeviceUnderTest) -> None:
    linked, started = await it.link(), list[int]()

    async def count_after_synchronizing() -> int:
        await it.device.synchronize()
        return len(started)

    runs = [it.launch(linked, it.workload.first, on_start=partial(started.append, n)) for n in range(8)]
    *_, count = await in_order(*runs, count_after_synchronizing())
    expect(count == 8, f"`synchronize` returned when only {count} of 8 earlier runs had started")


@check()
async def a_run_does_not_block_the_loop(it: DeviceUnderTest) -> None:
    """A busy machine stalls a loop now and then, so one good try is enough."""
    launch, _ = await it.long_run()

    async def tick(moments: list[float]) -> None:
        while True:
            moments.append(time.perf_counter())
            await anyio.sleep(0.001)

    for _ in range(TRIES):
        moments = [time.perf_counter()]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(tick, moments)
            await launch()
            moments.append(time.perf_counter())
            tasks.cancel_scope.cancel()
        stall, seconds = float(np.diff(moments).max()), moments[-1] - moments[0]
        if stall < max(seconds / 2, LONG_S / 4):
            return
    expect(False, f"the loop stood still for {1e3 * stall:.0f} ms of a run of {1e3 * seconds:.0f} ms")
