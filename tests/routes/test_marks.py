"""What each backend records, through the runtime."""

import numpy as np
import pytest

from hwrt import bricks, routes
from hwrt.routes import HotSet, Reason, cpu_bitmap
from hwrt.values import route_record
from support import noise
from support.routing import EXPERTS, ROWS, K, batch, counts_of, layer, record_of, routes_of


def test_the_bitmap_has_a_bit_for_each_expert_and_none_for_an_id_out_of_range():
    bitmap, poison = cpu_bitmap([0, 31, 32, 32, 69], 70)
    assert (bitmap.tolist(), bitmap.dtype, poison) == ([0x80000001, 1, 32], np.uint32, False)
    for stray in (-1, 70):
        bitmap, poison = cpu_bitmap([1, stray], 70)
        assert (bitmap.tolist(), poison) == ([2, 0, 0], True)


async def test_replays_accumulate_in_a_program_that_was_captured_before_arming(rt, device):
    program, batches = await rt.capture(layer, *ROWS, device=device), [batch(rows) for rows in (1, 7, 2, 1)]
    plain = [(await rt.run(program, *each)).output.tobytes() for each in batches]
    async with routes.record(rt, program, trace=20) as recorder:
        armed = [(await rt.run(program, *each)).output.tobytes() for each in batches]
    assert armed == plain == [(await rt.run(program, *each)).output.tobytes() for each in batches]

    window, expected = recorder.last, routes_of(*batches)
    assert record_of(window).bitmap.tolist() == cpu_bitmap(expected, EXPERTS)[0].tolist()
    assert (record_of(window).count, window.rows) == (11 * K, 11)
    assert list(window.decisions.values()) == [HotSet(frozenset(expected.ravel().tolist()))]
    assert window.counts.tolist() == [counts_of(*batches).tolist()]

    trace = window.trace
    assert trace.experts.tolist() == expected.tolist()
    assert trace.step.tolist() == [0, *[1] * 7, 2, 2, 3]
    assert trace.position.tolist() == [0, *range(7), 0, 1, 0]
    chosen = np.exp(np.take_along_axis(np.vstack([logits for logits, _ in batches]), expected, -1))
    np.testing.assert_allclose(trace.weights, chosen / chosen.sum(-1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(("experts", "k", "rows"), [(1, 1, 3), (32, 8, 5), (33, 33, 2), (200, 4, 700)])
async def test_eager_calls_of_a_brick_accumulate(rt, device, experts, k, rows):
    router, logits = bricks.TopKRouter(k), noise(rows, experts)
    async with routes.record(rt, router, logits) as recorder:
        for _ in range(3):
            await rt.run(router, logits, device=device)
    expected = np.argsort(-logits)[:, :k]
    (snapshot,) = (each[f"{device}:0"] for each in recorder.last.records.values())
    assert snapshot.bitmap.tolist() == cpu_bitmap(expected, experts)[0].tolist()
    assert snapshot.counts.tolist() == (3 * np.bincount(expected.ravel(), minlength=experts)).tolist()
    assert recorder.last.decision == "hot_set"


async def test_a_full_trace_keeps_the_first_rows_and_counts_the_rest(rt, device):
    program, batches = await rt.capture(layer, *ROWS, device=device), [batch(4, seed) for seed in range(3)]
    async with routes.record(rt, program, trace=6) as recorder:
        for each in batches:
            await rt.run(program, *each)
        full = await recorder.window()
        await rt.run(program, *batches[2])
    assert (full.trace.experts.tolist(), full.trace.dropped) == (routes_of(*batches)[:6].tolist(), 6)
    assert full.counts.tolist() == [counts_of(*batches).tolist()]
    after = recorder.last.trace
    assert (after.experts.tolist(), after.dropped) == (routes_of(batches[2]).tolist(), 0)


async def test_a_trace_of_runs_on_two_devices_has_no_gap(rt):
    program, batches = await rt.capture(layer, *ROWS), [batch(4, seed) for seed in range(4)]
    async with routes.record(rt, program, trace=6) as recorder:
        for device, each in zip(("simd", "cpu", "cpu", "simd"), batches, strict=True):
            await rt.run(program, *each, device=device)
    trace = recorder.last.trace
    assert (trace.experts.tolist(), trace.dropped) == (routes_of(*batches)[:6].tolist(), 10)
    assert recorder.last.counts.tolist() == [counts_of(*batches).tolist()]


async def test_a_row_without_experts_poisons_its_window_and_no_other(rt, device):
    program, good, bad = await rt.capture(layer, *ROWS, device=device), batch(2), batch(1)
    bad[0][0, 5] = np.nan
    async with routes.record(rt, program) as recorder:
        for each in (bad, good):
            await rt.run(program, *each)
        poisoned = await recorder.window()
        await rt.run(program, *good)
    assert list(poisoned.doubts.values()) == [Reason.POISON]
    assert record_of(poisoned).bitmap.tolist() == cpu_bitmap(routes_of(good), EXPERTS)[0].tolist()
    assert recorder.last.decision == "hot_set"


async def test_the_count_saturates_and_then_overflows(rt, device):
    program = await rt.capture(layer, *ROWS, device=device)
    telemetry = routes.RouteTelemetry(rt, program, counts=False)
    handle = await telemetry.start(rt.device(device))
    (words,) = handle._hook.records.values()
    await rt.write(words, np.array([route_record.MOST - K], np.uint32), at=route_record.COUNT)
    for overflow in (False, True, True):
        await rt.run(program, *batch(1))
        window = await telemetry.results(handle)
        assert (record_of(window).count, record_of(window).overflow) == (route_record.MOST, overflow)
    assert list(window.doubts.values()) == [Reason.OVERFLOW]


async def test_labels_name_the_rows_of_a_trace(rt, program):
    async with routes.record(rt, program, counts=False, trace=9) as recorder:
        with routes.labelled(["a", "b", "a"], [7, 0, 8]):
            await rt.run(program, *batch(3))
        await rt.run(program, *batch(1))
    trace = recorder.last.trace
    assert (trace.request_ids, trace.request.tolist()) == (("a", "b"), [0, 1, 0, -1])
    assert trace.position.tolist() == [7, 0, 8, 0]
    assert list(trace.columns) == ["step", "request", "position", "layer", "experts", "weights"]
    assert recorder.last.counts is None
