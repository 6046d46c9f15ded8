import threading

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import JobStatus, bricks
from support import eventually, noise, used
from support.bricks import Gate, Increment


async def hold(rt, *inputs, **options):
    """A job that is running on `simd`, and stays so until its gate is opened."""
    gate = Gate()
    job = await rt.start(gate, *inputs or [noise(3)], **options)
    await eventually(lambda: gate.entered.is_set() and job.status is JobStatus.RUNNING)
    return gate, job


async def test_a_job_has_each_of_the_five_statuses(rt):
    gate, running = await hold(rt)
    cancelled = await rt.start(bricks.Silu(), noise(3), device="simd")
    failing = await rt.start(bricks.Embedding(), [7], noise(3, 3), device="simd")
    assert [job.status for job in (running, cancelled, failing)] == ["running", "queued", "queued"]
    assert rt.device("simd").status().busy
    assert cancelled.cancel()
    gate.opened.set()
    assert await running is await running
    with pytest.raises(hwrt.JobCancelledError):
        await cancelled
    with pytest.raises(hwrt.InvalidInputError) as caught:
        await failing
    assert failing.error is caught.value
    assert not running.cancel()
    assert [job.status for job in (running, cancelled, failing)] == ["completed", "cancelled", "failed"]


async def test_work_that_is_cancelled_in_the_queue_never_runs(rt):
    counter = await rt.zeros((1,), device="simd")
    await rt.run(Increment(), counter)
    gate, _ = await hold(rt)
    with anyio.move_on_after(0.05) as scope:
        await rt.run(Increment(), counter)
    job = await rt.start(Increment(), counter)
    await anyio.sleep(0.05)
    job.cancel()
    gate.opened.set()
    assert scope.cancelled_caught
    assert await rt.get(counter) == [1]


async def test_cancelling_frees_nothing_that_the_device_still_uses(rt):
    tensor = await rt.put(noise(1000), device="simd")
    gate, job = await hold(rt, tensor, keep=True)
    job.cancel()
    with pytest.raises(hwrt.JobCancelledError):
        await job
    with anyio.move_on_after(0.1) as scope:
        await rt.free(tensor)
    assert scope.cancelled_caught
    assert used(rt, "simd") == 4000
    gate.opened.set()
    await eventually(lambda: used(rt, "simd") == 0)  # the input, and the output that nobody took


async def test_a_caller_that_gives_up_on_a_job_leaves_it_running(rt):
    gate, job = await hold(rt)
    with anyio.move_on_after(0.01):
        await job
    gate.opened.set()
    assert ((await job).output == noise(3)).all()


async def test_cancelling_at_any_moment_leaks_nothing(rt):
    x = noise(200, 200)
    program = await rt.capture(bricks.MatMul(), x, x, device="cpu")
    expected = (await rt.run(program, x, x)).output
    for step in range(200):
        with anyio.move_on_after(step % 20 * 1e-4):
            await rt.run(program, await rt.put(x), x, keep=True)
    assert ((await rt.run(program, x, x)).output == expected).all()
    await eventually(lambda: used(rt, "cpu") == 0)


async def test_writes_and_frees_keep_their_order_with_jobs_that_span_devices(rt):
    weight, gate = await rt.put([1.0], device="cpu"), Gate()
    program = await rt.capture(lambda x: bricks.Add()(gate(x), weight), [0.0], device="cpu", fallback=True)
    before = await rt.start(program, [0.0])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rt.write, weight, [2.0])
        await anyio.sleep(0.05)
        after = await rt.start(program, [0.0])
        tasks.start_soon(rt.free, weight)
        await anyio.sleep(0.05)
        gate.opened.set()
    assert [(await job).output.item() for job in (before, after)] == [1, 2]


async def test_waiting_in_the_queue_holds_no_thread():
    async with hwrt.Runtime() as rt:
        await rt.run(bricks.Silu(), noise(3), device="simd")
        gate, _ = await hold(rt)
        threads = threading.active_count()
        jobs = [await rt.start(bricks.Silu(), noise(3), device="simd") for _ in range(100)]
        await anyio.sleep(0.05)
        assert rt.health()["simd:0"].jobs == 101
        assert threading.active_count() <= threads
        assert (await rt.run(bricks.Silu(), noise(3), device="cpu")).device_id == "cpu:0"
        gate.opened.set()
        assert len([await job for job in jobs]) == 100


async def test_tracing_is_off_the_loop_and_others_may_allocate_meanwhile(rt):
    gate = Gate()

    def function(x):
        gate.reference(np.ones(1))
        return bricks.Silu()(x)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rt.capture, function, noise(3))
        await eventually(gate.entered.is_set)
        assert (await rt.get(await rt.put(noise(3))) == noise(3)).all()
        gate.opened.set()


async def test_closing_cancels_jobs_waits_for_kernels_and_leaves_no_thread():
    before = set(threading.enumerate())
    async with hwrt.Runtime(hwrt.Config(drain_timeout=0)) as rt:
        gate, running = await hold(rt)
        queued = await rt.start(bricks.Silu(), noise(3), device="simd")
        opener = threading.Timer(0.1, gate.opened.set)
        opener.start()
    assert gate.opened.is_set()
    assert running.status == queued.status == "cancelled"
    assert set(threading.enumerate()) <= {*before, opener}
    with pytest.raises(hwrt.RuntimeStateError, match="not open"):
        await rt.run(bricks.Silu(), noise(3))


async def test_an_error_or_a_cancellation_in_the_block_closes_the_runtime_and_passes_through():
    with pytest.raises(KeyError):
        async with hwrt.Runtime() as rt:
            devices = rt.devices
            raise KeyError
    with anyio.CancelScope() as scope:
        async with hwrt.Runtime() as rt:
            devices += rt.devices
            scope.cancel()
            await anyio.sleep_forever()
    assert not any(device.is_available() for device in devices)


async def test_a_cancelled_write_does_not_let_later_calls_pass_earlier_ones(rt):
    tensor, gate = await rt.put([1.0], device="cpu"), Gate()
    program = await rt.capture(lambda x: bricks.Add()(gate(x), tensor), [0.0], device="cpu", fallback=True)
    reader = await rt.start(program, [0.0])
    with anyio.move_on_after(0.01):
        await rt.write(tensor, [2.0])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rt.write, tensor, [3.0])
        await anyio.sleep(0.03)
        gate.opened.set()
    assert ((await reader).output.item(), (await rt.get(tensor)).item()) == (1, 3)


async def test_past_the_most_jobs_callers_wait_or_are_refused():
    for when_full in ("wait", "refuse"):
        async with hwrt.Runtime(hwrt.Config(scheduler={"max_jobs": 2, "when_full": when_full})) as rt:
            gate, _ = await hold(rt)
            second = await rt.start(bricks.Silu(), noise(3), device="simd")
            with (
                pytest.raises(TimeoutError if when_full == "wait" else hwrt.QueueFullError),
                anyio.fail_after(0.05),
            ):
                await rt.start(bricks.Silu(), noise(3))
            gate.opened.set()
            await second
            await rt.run(bricks.Silu(), noise(3))


async def test_callers_own_blocking_work_does_not_hold_up_runs(rt):
    release = threading.Event()
    async with anyio.create_task_group() as tasks:
        for _ in range(12):
            tasks.start_soon(rt.to_thread, release.wait, 20)
        await anyio.sleep(0.01)
        with anyio.fail_after(10):
            assert (await rt.run(bricks.Add(), [1], [2])).output == [3]
        release.set()
