"""Arming, windows and disarming, and what they refuse."""

import contextlib
import logging
import random
import threading
from dataclasses import dataclass

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import JobStatus, bricks, hardware, routes
from hwrt.routes import Reason, RouteTelemetry
from hwrt.values.route_record import MOST
from support import eventually, noise, used
from support.faults import faulty_backend, only_at, sound
from support.routing import EXPERTS, ROWS, K, batch, counts_of, layer, record_of, routes_of


async def test_it_is_an_operation_whose_calls_keep_their_order_among_the_runs(rt, program):
    telemetry, before = RouteTelemetry(rt, program, request=77), used(rt, "cpu")
    assert isinstance(telemetry, hardware.AsyncHardwareOperation)
    await rt.start(program, *batch(9))
    handle = await telemetry.start(rt.device("cpu"))
    assert await telemetry.status(handle) is JobStatus.RUNNING

    await rt.start(program, *batch(2))
    for _ in range(2):
        window = await telemetry.results(handle)
        assert (window.request, window.epoch, window.rows) == (77, 1, 2)
    await rt.start(program, *batch(3))
    await telemetry.reset_boundary(handle)
    assert list((await telemetry.results(handle)).doubts.values()) == [Reason.EMPTY]
    await rt.start(program, *batch(4))
    window = await telemetry.read_and_reset(handle)
    assert (record_of(window).epoch, window.counts.tolist()) == (2, [counts_of(batch(4)).tolist()])
    assert record_of(await telemetry.results(handle)).epoch == 3

    job = await rt.start(program, *batch(5))
    for _ in range(2):
        await telemetry.cancel(handle)
    assert (await job).output.shape[0] == 5
    assert await telemetry.status(handle) is JobStatus.CANCELLED
    assert used(rt, "cpu") == before
    with pytest.raises(hwrt.JobCancelledError, match="no longer recorded"):
        await telemetry.results(handle)


@pytest.mark.parametrize(
    ("options", "device", "refusal"),
    [
        ({}, "simd", routes.DeviceMismatchError),
        ({"experts": 0}, "cpu", routes.ZeroExpertsError),
        ({"k": 0}, "cpu", routes.TopKRangeError),
        ({"k": EXPERTS + 1}, "cpu", routes.TopKRangeError),
        ({"k": K + 1}, "cpu", routes.TopKMismatchError),
        ({"trace": 10**9}, "cpu", routes.RecordAllocationError),
    ],
)
async def test_a_refusal_has_its_type_and_leaves_the_work_as_it_was(rt, program, options, device, refusal):
    before = (await rt.run(program, *batch(2))).output
    with pytest.raises(refusal):
        await RouteTelemetry(rt, program, **options).start(rt.device(device))
    assert (await rt.run(program, *batch(2))).output.tobytes() == before.tobytes()
    async with routes.record(rt, program):
        pass


async def test_a_device_that_is_full_refuses():
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": "4 MiB"}})) as rt:
        program = await rt.capture(layer, *ROWS, device="cpu")
        with pytest.raises(routes.RecordAllocationError, match="shorter trace"):
            await RouteTelemetry(rt, program, trace=10**6).start(None)
        assert (await rt.run(program, *batch(2))).device_id == "cpu:0"


async def test_the_longest_trace_that_is_granted_leaves_room_for_the_runs():
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": "4 MiB"}})) as rt:
        program = await rt.capture(layer, *ROWS, device="cpu")
        telemetry, handle, trace = None, None, ((4 << 20) - used(rt, "cpu")) // (8 * K) + 100
        while handle is None:
            telemetry = RouteTelemetry(rt, program, trace=(trace := trace - 100))
            with contextlib.suppress(routes.RecordAllocationError):
                handle = await telemetry.start(None)
        await rt.run(program, *batch(64))
        assert trace > 50_000 and (await telemetry.results(handle)).rows == 64
        with pytest.raises(routes.AlreadyArmedError):
            await telemetry.start(None)


async def test_work_that_holds_arrays_is_told_from_its_like(rt):
    @dataclass
    class Gate:
        weight: np.ndarray

        def __call__(self, x):
            return bricks.TopKRouter(2)(bricks.Linear()(x, self.weight))

    armed, other = Gate(noise(8, 4)), Gate(noise(8, 4, seed=1))
    async with routes.record(rt, armed, noise(1, 4)) as recorder:
        await rt.run(armed, noise(2, 4))
        await rt.run(other, noise(3, 4))
    assert (recorder.last.rows, recorder.last.decision) == (2, "hot_set")


async def test_arguments_of_the_wrong_kind_are_named(rt, program):
    with pytest.raises(hwrt.InvalidInputError, match="is the runtime"):
        routes.record(program, layer)
    with pytest.raises(hwrt.InvalidInputError, match="expected a device"):
        await RouteTelemetry(rt, program).start(1)
    async with routes.record(rt, program, trace=4) as recorder:
        await rt.run(program, *batch(2))
    for arguments in ([recorder], [recorder.last, routes.Lru], [recorder.last, [routes.Lru], 2]):
        with pytest.raises(hwrt.InvalidInputError, match=r"expected a window|must be a list"):
            routes.replay(*arguments)


async def test_work_without_a_router_is_refused(rt):
    with pytest.raises(routes.ZeroExpertsError, match="has no experts"):
        await RouteTelemetry(rt, bricks.Add()).start(None, [noise(2), noise(2)])


async def test_a_device_without_pointer_cells_refuses_and_what_runs_there_fails_closed():
    async with hwrt.Runtime(backends=[faulty_backend(sound)]) as rt:
        program = await rt.capture(layer, *ROWS)
        with pytest.raises(routes.StaleCaptureError):
            await RouteTelemetry(rt, program).start(rt.device("faulty"))
        async with routes.record(rt, program) as recorder:
            for device in ("cpu", "faulty"):
                await rt.run(program, *batch(2), device=device)
        assert list(recorder.last.doubts.values()) == [Reason.INCOMPLETE]


async def test_a_run_that_is_tried_again_after_it_marked_fails_its_window_closed(rt, monkeypatch):
    program, cpu = await rt.capture(layer, *ROWS, device="cpu", fallback=True), rt.device("cpu")
    submit = cpu.submit

    async def fail_afterwards(call, cancellable=True):
        result = await submit(call, cancellable)
        if call.priority is None:
            return result
        raise hwrt.DeviceError("a planted fault")

    async with routes.record(rt, program) as recorder:
        with monkeypatch.context() as patch:
            patch.setattr(cpu, "submit", fail_afterwards)
            assert (await rt.run(program, *batch(2))).device_id != "cpu:0"
        spoiled = await recorder.window()
        await rt.run(program, *batch(3))
    assert list(spoiled.doubts.values()) == [Reason.INCOMPLETE]
    assert (recorder.last.rows, recorder.last.decision) == (3, "hot_set")


async def test_work_is_armed_once_at_a_time(rt, program):
    async with routes.record(rt, program):
        for work, inputs in ((program, ()), (layer, batch(1))):
            with pytest.raises(routes.AlreadyArmedError):
                await RouteTelemetry(rt, work).start(None, inputs)


async def test_a_window_cannot_end_during_a_capture(rt):
    tracing, go_on = threading.Event(), threading.Event()

    def slow(logits):
        if logits.shape[0] == 5:
            tracing.set()
            go_on.wait(20)
        return bricks.TopKRouter(2)(logits)

    telemetry = RouteTelemetry(rt, slow)
    handle = await telemetry.start(None, [noise(1, 4)])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rt.capture, slow, noise(5, 4))
        await eventually(tracing.is_set)
        try:
            with pytest.raises(routes.CaptureInProgressError):
                await telemetry.reset_boundary(handle)
        finally:
            go_on.set()
    assert (await telemetry.read_and_reset(handle)).epoch == 1


async def test_the_last_epoch_cannot_be_reset(rt, program):
    telemetry = RouteTelemetry(rt, program)
    handle = await telemetry.start(None)
    handle.epoch = MOST - 1
    await telemetry.reset_boundary(handle)
    await rt.run(program, *batch(1))
    with pytest.raises(routes.EpochExhaustedError):
        await telemetry.read_and_reset(handle)
    window = await telemetry.results(handle)
    assert (record_of(window).epoch, window.decision) == (MOST, "hot_set")


async def test_a_call_with_another_number_of_experts_runs_unrecorded_and_its_window_fails_closed(rt):
    router = bricks.TopKRouter(2)
    async with routes.record(rt, router, noise(1, 8)) as recorder:
        await rt.run(router, noise(3, 8))
        experts, _ = (await rt.run(router, noise(3, 70))).output
        mixed = await recorder.window()
        await rt.run(router, noise(3, 8))
    assert experts.tolist() == np.argsort(-noise(3, 70))[:, :2].tolist()
    assert (list(mixed.doubts.values()), mixed.rows) == ([Reason.INCOMPLETE], 3)
    assert recorder.last.decision == "hot_set"


async def test_records_that_are_lost_fail_closed_and_the_runs_go_on(rt, device, caplog):
    router, logits = bricks.TopKRouter(2), noise(3, 8)
    expected = (await rt.run(router, logits, device=device)).output
    telemetry = RouteTelemetry(rt, router)
    async with routes.RouteRecorder(telemetry, [logits]) as recorder:
        await rt.run(router, logits, device=device)
        await rt.device(device).reset()
        np.testing.assert_array_equal((await rt.run(router, logits, device=device)).output, expected)
        with caplog.at_level(logging.WARNING, "hwrt.routes"):
            window = await recorder.window()
        assert await telemetry.status(recorder._handle) is JobStatus.FAILED
    assert [*window.doubts.values(), *recorder.last.doubts.values()] == [Reason.UNREADABLE] * 2
    assert "cannot be read" in caplog.text


async def test_windows_are_iterated_until_the_block_ends(rt, program):
    windows = []

    async def collect(recorder):
        async for window in recorder.windows(every=0.002):
            windows.append(window)

    async with anyio.create_task_group() as tasks, routes.record(rt, program) as recorder:
        tasks.start_soon(collect, recorder)
        await rt.run(program, *batch(3))
        await eventually(lambda: len(windows) > 1)
        await rt.run(program, *batch(4))
    assert sum(window.rows for window in windows) == 7
    assert [window.epoch for window in windows] == list(range(1, len(windows) + 1))
    with pytest.raises(hwrt.RuntimeStateError, match="read `last`"):
        await recorder.window()


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_block_that_is_cancelled_has_its_last_window(loop):
    async def main():
        async with hwrt.Runtime() as rt:
            with anyio.CancelScope() as scope:
                async with routes.record(rt, layer, *batch(1)) as recorder:
                    await rt.run(layer, *batch(3))
                    scope.cancel()
                    await anyio.sleep_forever()
            assert (recorder.last.rows, recorder.last.decision) == (3, "hot_set")

    anyio.run(main, backend=loop)


async def test_the_windows_end_if_the_runtime_closes_while_the_block_is_left():
    go_on, windows = threading.Event(), []

    def stall(node, kernel, inputs, outputs):
        go_on.wait(20)
        kernel()

    async def collect(recorder):
        windows.extend([window async for window in recorder.windows(every=60)])
        go_on.set()

    with anyio.fail_after(20):
        async with anyio.create_task_group() as tasks:
            config, backend = hwrt.Config(drain_timeout=0), faulty_backend(only_at("TopKRouter", stall))
            async with hwrt.Runtime(config, backends=[backend]) as rt:
                recorder = await routes.record(rt, layer, *batch(1)).__aenter__()
                tasks.start_soon(collect, recorder)
                await rt.start(layer, *batch(1), device="faulty")
                tasks.start_soon(recorder.__aexit__)
                await eventually(lambda: recorder._handle is None)
    assert windows == [recorder.last]
    assert list(recorder.last.doubts.values()) == [Reason.UNREADABLE]


@pytest.mark.sample(5)
@pytest.mark.parametrize("seed", range(3))
async def test_no_mark_is_lost_or_counted_twice_whatever_several_tasks_do(rt, device, seed):
    """A run's label says which window took it. One that is cancelled, or meets a switch, may be in none."""
    program, choice = await rt.capture(layer, *ROWS, device=device), random.Random(seed)
    telemetry = RouteTelemetry(rt, layer, trace=2000)
    handle, switching, switches = None, anyio.Lock(), 0
    batches, windows, must, may = {}, [], set(), set()

    async def run(work, patience=None):
        name, rows = str(len(batches)), choice.randint(1, 4)
        batches[name], before = batch(rows, seed=len(batches)), None if switching.locked() else switches
        with anyio.move_on_after(patience) as waiting, routes.labelled([name] * rows, range(rows)):
            await rt.run(work, *batches[name], device=device)
        is_steady = before == switches and not switching.locked()
        if handle or not is_steady:
            may.add(name)
        if handle and is_steady and not waiting.cancelled_caught:
            must.add(name)

    async def end_window(patience=None):
        if handle and not switching.locked():
            with anyio.move_on_after(patience):
                windows.append(await telemetry.read_and_reset(handle))

    async def switch():
        nonlocal handle, switches
        async with switching:
            switches += 1
            if handle is None:
                handle = await telemetry.start(rt.device(device), batch(1))
            else:
                windows.append(await telemetry.read_and_reset(handle))
                await telemetry.cancel(handle)
                handle = None

    actions = {
        lambda: run(program): 8,
        lambda: run(layer): 1,
        lambda: run(program, patience=choice.random() / 1000): 2,
        end_window: 2,
        lambda: end_window(patience=choice.random() / 1000): 1,
        switch: 0.5,
    }

    async def act():
        for action in choice.choices(list(actions), actions.values(), k=25):
            await action()

    await switch()
    with anyio.fail_after(120):
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(act)
        if handle:
            await switch()

    seen = [name for window in windows for name in window.trace.request_ids]
    assert len(seen) == len(set(seen))
    assert must and must <= set(seen) <= may
    for window in windows:
        taken = [batches[name] for name in window.trace.request_ids]
        assert window.counts.tolist() == [counts_of(*taken).tolist()]
        assert window.trace.experts.tolist() == (routes_of(*taken).tolist() if taken else [])
    for request in {window.request for window in windows}:
        epochs = sorted(window.epoch for window in windows if window.request == request)
        assert epochs == list(range(1, len(epochs) + 1))
