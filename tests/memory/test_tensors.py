import threading

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from support import eventually, noise, used
from support.backends import half_backend

X = noise(1000)


async def test_a_scope_frees_what_was_made_in_it_but_for_what_it_keeps(rt):
    before = await rt.put(X, device="simd")
    async with rt.scope():
        with pytest.raises(KeyError):
            async with rt.scope() as inner:
                made = [await rt.zeros([9]), (await rt.run(bricks.Silu(), X, keep=True)).output]
                made += [(await (await rt.start(bricks.Silu(), X, keep=True))).output]
                await rt.free(await rt.put(X))
                kept = inner.keep(await rt.put(X))
                program = await rt.capture(lambda x: x + X, X)
                raise KeyError
        assert (await rt.get(kept) == X).all()
    for tensor in (*made, kept):
        with pytest.raises(hwrt.UseAfterFreeError):
            await rt.get(tensor)
    assert ((await rt.run(program, before)).output == 2 * X).all()


async def test_a_scope_leaves_other_tasks_alone_and_frees_when_cancelled(rt):
    entered, theirs = anyio.Event(), []

    async def other():
        await entered.wait()
        theirs.append(await rt.put(X, device="simd"))
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(other)
        async with rt.scope():
            mine = await rt.put(X, device="simd")
            entered.set()
            await anyio.sleep_forever()
    assert used(rt, "simd") == mine.spec.nbytes
    assert (await rt.get(theirs[0]) == X).all()


async def test_live_tensors_say_where_they_were_made(rt):
    async def make_weights():
        return await rt.put(X, device="simd")

    held = [await make_weights(), await rt.capture(lambda x: x + X, X, device="simd")]
    await rt.free(await rt.zeros([5]))
    weights, constant = rt.live_tensors()
    assert (weights.spec, weights.device_id, weights.size) == (hwrt.Spec([1000]), "simd:0", 4000)
    assert weights.made_at == f"{__file__}:{make_weights.__code__.co_firstlineno + 1} in make_weights"
    assert constant.made_at == "a constant of the program <lambda>"
    held.clear()
    await eventually(lambda: not rt.live_tensors() and not used(rt, "simd"))


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_the_limit_gives_an_error_with_the_sizes_and_counts_what_was_just_dropped(device):
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {device: "10 MB"}})) as rt:
        for _ in range(20):
            await rt.zeros([2_000_000], device=device)
        tensor = await rt.zeros([2_000_000], device=device)
        usage = rt.device(device).status().memory_usage
        assert (usage.total, usage.used, usage.free) == (10_000_000, 8_000_000, 2_000_000)
        with pytest.raises(
            hwrt.OutOfMemoryError, match="8,000,000 more bytes, but 8,000,000 of its 10,000,000"
        ):
            await rt.run(bricks.Silu(), tensor, device=device)
        assert (await rt.run(bricks.Silu(), tensor)).device_id != f"{device}:0"


async def test_more_than_the_host_has_left_is_an_error_before_it_is_touched(rt, monkeypatch):
    monkeypatch.setattr("hwrt.hardware.quota.host_available", lambda promised: 200 << 20)
    with pytest.raises(hwrt.OutOfMemoryError, match="the host has 75,497,472 to spare"):
        await rt.zeros([100 << 20], "uint8")


async def test_placement_reads_the_hosts_memory_again_only_when_it_may_be_scarce(monkeypatch):
    readings = []
    monkeypatch.setattr("hwrt.hardware.quota._RECENT_S", 1000)
    monkeypatch.setattr("hwrt.hardware.quota.host_available", lambda promised: readings.append(1) or 1 << 40)
    config = hwrt.Config(device={"allow": ["cpu"], "memory_limit": {"cpu": 64 << 20}})
    async with hwrt.Runtime(config) as rt:
        x = np.ones(1 << 19, np.float32)
        operation = await rt.capture(bricks.Exp(), x)

        def readings_for_a_placement():
            readings.clear()
            rt.scheduler.schedule_operation(operation, [x])
            return len(readings)

        readings_for_a_placement()
        assert readings_for_a_placement() == 0
        held = await rt.zeros([56 << 20], "uint8")
        assert (held.device_id, readings_for_a_placement()) == ("cpu:0", 1)


async def test_a_processor_behind_opencl_is_held_to_the_hosts_memory(opencl, monkeypatch):
    async with hwrt.Runtime(hwrt.Config(backends={"opencl": {"kind": "cpu"}})) as rt:
        monkeypatch.setattr("hwrt.hardware.quota.host_available", lambda promised: 200 << 20)
        with pytest.raises(hwrt.OutOfMemoryError, match="the host has 75,497,472 to spare"):
            await rt.zeros([100 << 20], "uint8", device="opencl")


async def test_an_allocation_that_fails_is_advised_only_what_would_be_enough(monkeypatch):
    async def advice(rt, size):
        with pytest.raises(hwrt.OutOfMemoryError, match=f"^cpu:0 needs {size:,} more bytes, but") as caught:
            await rt.zeros([size], "uint8", device="cpu")
        return str(caught.value)

    monkeypatch.setattr("hwrt.hardware.quota.host_available", lambda promised: 200 << 20)
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": 1000}})) as rt:
        held = await rt.zeros([600], "uint8", device="cpu")
        assert (await advice(rt, 1 << 30)).endswith(". Work in smaller pieces")
        assert "free tensors" not in await advice(rt, 1001)
        message = await advice(rt, 900)
        assert "free tensors that hold 500 bytes" in message
        await rt.free(held)
        await rt.zeros([900], "uint8", device="cpu")
    limit = int(message.rpartition("raise device.memory_limit for cpu:0 to at least ")[2])
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": limit}})) as rt:
        held = [await rt.zeros([size], "uint8", device="cpu") for size in (600, 900)]
        assert used(rt, "cpu") == limit


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_the_limit_that_a_failed_run_advises_is_enough_for_all_of_it(device):
    x, weight = noise(2, 256, 256)

    async def run(limit):
        async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {device: limit}})) as rt:
            await rt.run(
                lambda a: bricks.Softmax()(bricks.Relu()(a @ weight) @ a) @ weight.T, x, device=device
            )

    with pytest.raises(hwrt.OutOfMemoryError) as caught:
        await run(100_000)
    await run(int(str(caught.value).rpartition("at least ")[2]))


async def test_a_device_without_the_kernel_does_not_hide_that_the_others_are_full():
    limits = {"memory_limit": {"cpu": 100_000, "simd": 100_000}}
    config = hwrt.Config(device=limits, plugins={"disable": ["cuda", "opencl", "dask", "ort"]})
    async with hwrt.Runtime(config) as rt:
        assert rt.device("minimal")
        with pytest.raises(hwrt.OutOfMemoryError):
            await rt.run(bricks.MatMul(), *noise(2, 256, 256))


async def test_memory_needs_are_told_whatever_is_free():
    weight = hwrt.Spec((1000, 1000))
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": 1000}, "prefer": "cpu"})) as rt:
        needs = await rt.memory_needs(lambda x: x @ weight, hwrt.Spec((2, 1000)))
        assert (needs.placement.devices, needs.working) == (("cpu:0",), 8000)
        assert weight.nbytes + 8000 <= needs.total["cpu:0"] <= weight.nbytes + 16_000
        assert list((await rt.memory_needs(lambda x: x @ weight, X[None], device="simd")).total) == ["simd:0"]


async def test_idle_shapes_give_up_their_scratch_memory():
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": "3 MB"}})) as rt:
        program = await rt.capture(lambda x: bricks.Silu()(x + x) * x, X, device="cpu")
        for size in range(100_000, 100_012):
            assert (await rt.run(program, np.ones(size, np.float32))).output.shape == (size,)


async def test_a_device_that_copies_its_inputs_counts_them():
    config, x = hwrt.Config(device={"memory_limit": {"half": 5000}}), np.ones((8, 256), np.float16)
    async with hwrt.Runtime(config, backends=[half_backend()]) as rt:
        with pytest.raises(hwrt.OutOfMemoryError, match="8,448 more bytes"):
            await rt.run(bricks.MatMul(), x, x.T, device="half")


async def test_another_task_allocates_while_one_is_capturing(rt):
    tracing, allocated = threading.Event(), threading.Event()

    def function(x):
        tracing.set()
        assert allocated.wait(20)
        return x + X

    async def allocate():
        await eventually(tracing.is_set)
        assert (await rt.get(await rt.put(X)) == X).all()
        allocated.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(allocate)
        program = await rt.capture(function, X)
    assert ((await rt.run(program, X)).output == 2 * X).all()
