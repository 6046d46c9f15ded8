import anyio
import pytest

import hwrt


async def test_waiters_get_in_by_their_order_and_no_newcomer_passes_them():
    limiter, entered = hwrt.Limiter(1), []

    async def enter(name, order):
        await limiter.acquire((order,))
        entered.append(name)
        limiter.release()

    async with anyio.create_task_group() as group:
        async with limiter:
            for name, order in (("last", 2), ("first", 1), ("second", 1)):
                group.start_soon(enter, name, order)
                await anyio.wait_all_tasks_blocked()
        assert not limiter.try_acquire()
    assert (entered, limiter.taken) == (["first", "second", "last"], 0)


@pytest.mark.parametrize("is_granted", [False, True])
async def test_a_cancelled_waiter_holds_nothing(is_granted):
    limiter = hwrt.Limiter(1)

    async def hold():
        async with limiter:
            await anyio.sleep_forever()

    await limiter.acquire()
    async with anyio.create_task_group() as group:
        group.start_soon(hold)
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
        if is_granted:
            limiter.release()
    assert limiter.taken == (not is_granted)


async def test_with_a_refusal_nobody_waits():
    limiter = hwrt.Limiter(1, lambda: hwrt.QueueFullError("it is full"))
    async with limiter:
        with pytest.raises(hwrt.QueueFullError, match="it is full"):
            await limiter.acquire()
    assert limiter.taken == 0
