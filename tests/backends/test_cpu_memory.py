"""`cpu` uses freed host memory again, and never while anything can still see it."""

import mmap
from pathlib import Path

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from hwrt_cpu.memory import MemoryPool
from support import eventually, noise

MB = 1 << 20
ONE_MB = Spec([MB // 4])


def pooled(rt):
    return rt.device("cpu").status().memory_usage.pooled


async def negated(rt, x):
    return (await rt.run(bricks.Negative(), x, device="cpu")).output


async def test_a_dropped_output_is_reported_and_used_again(rt):
    x = noise(MB // 4)
    address = (await negated(rt, x)).ctypes.data
    await eventually(lambda: pooled(rt) == MB)
    again = await negated(rt, x)
    assert (again.ctypes.data, pooled(rt)) == (address, 0)


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: x[5:][::2],
        lambda x: x.view(np.int32),
        memoryview,
        np.from_dlpack,
        lambda x: x.base,
    ],
    ids=["array", "slice", "view", "memoryview", "dlpack", "base"],
)
def test_memory_stays_lent_while_anything_holds_it(hold):
    pool = MemoryPool(8 * MB)
    make = pool.maker(ONE_MB)
    array = make()
    array[:] = 1
    held = hold(array)
    before = bytes(held)
    del array
    assert pool.idle_bytes == 0
    make()[:] = 2
    assert bytes(held) == before
    del held
    assert pool.idle_bytes == 2 * MB


def test_the_pool_is_bounded_and_can_be_emptied():
    pool = MemoryPool(3 * MB)
    arrays = [pool.maker(spec)() for spec in (*[ONE_MB] * 5, Spec([MB]))]
    arrays.clear()
    assert pool.idle_bytes == 3 * MB
    pool.trim()
    assert pool.idle_bytes == 0


def test_a_small_array_does_not_tie_up_a_large_block():
    pool = MemoryPool(8 * MB)
    pool.maker(Spec([MB]))()
    small = pool.maker(ONE_MB)()
    assert (small.base.nbytes, pool.idle_bytes) == (MB, 4 * MB)


async def test_a_freed_tensor_is_used_again_as_zeros(rt):
    device = rt.device("cpu")
    first = await device.allocate_tensor(ONE_MB)
    await device.write(first, noise(MB // 4))
    await device.free_memory(first)
    await eventually(lambda: pooled(rt) == MB)
    second = await device.allocate_tensor(ONE_MB)
    assert pooled(rt) == 0
    assert not (await device.read(second)).any()


async def test_a_cache_is_committed_as_it_is_written_also_after_another_was_freed(rt):
    statm = Path("/proc/self/statm")
    if not statm.exists():
        pytest.skip("needs Linux's /proc")
    device, before = rt.device("cpu"), int(statm.read_text().split()[1])
    for _ in range(2):
        cache = await device.allocate_tensor(Spec([200, MB // 4]))
        await device.write(cache, noise(1, MB // 4))
        assert (int(statm.read_text().split()[1]) - before) * mmap.PAGESIZE < 50 * MB
        await device.free_memory(cache)
        assert pooled(rt) == 0


async def test_the_pool_gives_way_to_an_allocation_near_the_limit():
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": 4 * MB}})) as rt:
        await negated(rt, noise(MB // 2))
        await eventually(lambda: pooled(rt) == 2 * MB)
        await rt.device("cpu").allocate_memory(3 * MB)
        assert pooled(rt) == 0


async def test_an_output_outlives_its_runtime():
    x = noise(MB // 4)
    async with hwrt.Runtime() as rt:
        output = await negated(rt, x)
    np.testing.assert_array_equal(output, -x)
