import asyncio
import threading
from functools import partial

import anyio
import pytest

import hwrt
from hwrt.hardware import Worker


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


async def started(*calls):
    tasks = list(map(asyncio.ensure_future, calls))
    await anyio.wait_all_tasks_blocked()
    return tasks


async def test_nothing_overtakes_a_call_that_waits_for_room(gate):
    worker, made = Worker("test", depth=1), []
    ways = (
        worker.call,
        worker.call_uncancellable,
        worker.call,
        worker.call,
        worker.call_uncancellable,
        worker.call,
    )
    tasks = await started(
        worker.call(gate.wait), *(way(partial(made.append, n)) for n, way in enumerate(ways))
    )
    for number in (2, 4):  # Only the one that is insisted on is made anyway.
        tasks[1 + number].cancel()
    await asyncio.wait([tasks[3], tasks[5]])
    worker.stop(last=partial(made.append, "last"))
    gate.set()
    await worker.join()
    assert made == [0, 1, 3, 4, 5, "last"]


async def test_those_that_wait_for_room_fail_with_an_abandoned_worker(gate):
    worker = Worker("test", depth=1)
    tasks = await started(worker.call(gate.wait), worker.call(int), worker.call_uncancellable(int))
    error = hwrt.DeviceLostError("it hangs")
    worker.abandon(error, int)
    assert await asyncio.gather(*tasks, return_exceptions=True) == [error] * 3


async def test_a_pool_that_stops_refuses_those_that_wait_for_room(gate):
    worker = Worker("test", threads=2, depth=1)
    running, waiting = await started(worker.call(gate.wait), worker.call(int))
    worker.stop()
    with pytest.raises(hwrt.DeviceUnavailableError, match="has been shut down"):
        await waiting
    gate.set()
    assert await running
    await worker.join()
