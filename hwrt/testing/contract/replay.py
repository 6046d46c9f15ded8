"""Capturing a program once, and running it many times."""

import copy
import functools
import itertools
from dataclasses import replace
from typing import Any

import anyio
import numpy as np

from hwrt import Array, InvalidInputError, JobStatus, Spec, Tensor, bricks
from hwrt.graph.tracing import trace
from hwrt.hardware import Feature
from hwrt.testing.contract.registry import check
from hwrt.testing.device_under_test import DeviceUnderTest, in_order
from hwrt.testing.results import expect, expect_error, expect_same, needs
from hwrt.testing.workloads import runs
from hwrt.values.arrays import widen


async def _read(it: DeviceUnderTest, output: Any) -> list[Array]:
    outputs = output if isinstance(output, tuple) else (output,)
    expect(all(isinstance(each, Tensor) and each.device_id == it.id for each in outputs), "it kept no tensor")
    return [await it.rt.get(each) for each in outputs]


@check()
async def each_replay_reads_its_own_input(it: DeviceUnderTest) -> None:
    program = await it.rt.capture(it.workload.apply, it.workload.first, device=it.id)
    x = it.workload.input(0)
    tensor = await it.rt.put(x, device=it.id)
    for number in range(4):
        x[...] = it.workload.input(number)
        await it.rt.write(tensor, x)
        it.judge(number, (await it.rt.run(program, x)).output, f"replay {number} on one array")
        it.judge(number, (await it.rt.run(program, tensor)).output, f"replay {number} on one tensor")


@check()
async def an_output_outlasts_later_replays(it: DeviceUnderTest) -> None:
    program = await it.rt.capture(it.workload.apply, it.workload.first, device=it.id)
    results = [await it.rt.run(program, it.workload.input(number), keep=number > 2) for number in range(6)]
    for number, result in enumerate(results):
        output = await _read(it, result.output) if number > 2 else result.output
        it.judge(number, output, "an earlier run's output, read after later runs,")


@check()
async def a_program_sees_writes_to_its_constants(it: DeviceUnderTest) -> None:
    workload = it.workload
    needs(workload.rest, "a brick with two inputs")
    tensors = [await it.rt.put(each, device=it.id) for each in workload.rest]
    program = await it.rt.capture(lambda x: workload.brick(x, *tensors), workload.first, device=it.id)
    await it.rt.run(program, workload.first)
    changed = replace(workload, rest=[np.roll(each, 1) for each in workload.rest])
    for tensor, before, after in zip(tensors, workload.rest, changed.rest, strict=True):
        expect_same(await it.rt.get(tensor), before, "a constant that has been linked")
        await it.rt.write(tensor, after)
    output = (await it.rt.run(program, workload.first)).output
    changed.judge(it.has, workload.first, output, "a replay after its constants were written")


@check()
async def inner_values_last_until_their_last_use(it: DeviceUnderTest) -> None:
    """Two chains that take turns, with a value from the middle of one among the outputs."""
    workload = it.workload
    needs(workload.is_exact, "a brick that can take its own output")

    def braid(step: Any, a: Any, b: Any) -> list[Any]:
        outputs = []
        for turn in range(5):
            a, b = step(a), step(b)
            outputs += [a] * (turn == 1)
        return [*outputs, a, b]

    inputs = workload.input(0), workload.input(1)
    program = await it.rt.capture(lambda a, b: braid(workload.apply, a, b), *inputs, device=it.id)
    expected = braid(lambda x: workload.reference(x)[0].astype(x.dtype), *inputs)
    for _ in range(2):
        for at, found in enumerate((await it.rt.run(program, *inputs)).output):
            expect(np.array_equal(found, expected[at]), f"output {at} of a graph of 10 nodes is wrong")


@check()
async def programs_run_side_by_side(it: DeviceUnderTest) -> None:
    workloads = [
        it.workload,
        replace(it.workload.with_rows(24), rest=[np.roll(x, 1) for x in it.workload.rest]),
    ]
    programs = [await it.rt.capture(each.apply, each.first, device=it.id) for each in workloads]
    inputs = [workloads[number % 2].input(number) for number in range(12)]
    results = await in_order(*(it.rt.run(programs[number % 2], x) for number, x in enumerate(inputs)))
    for number, (x, result) in enumerate(zip(inputs, results, strict=True)):
        workloads[number % 2].judge(it.has, x, result.output, "one of 12 concurrent runs of two programs")


@check()
async def an_input_that_does_not_fit_is_refused(it: DeviceUnderTest) -> None:
    linked, x = await it.link(), it.workload.first
    shorter = x.ravel()[:-1]
    await expect_error(InvalidInputError, "a run on too small an array", it.launch(linked, shorter))
    await expect_error(
        InvalidInputError, "a run on too small a tensor", it.launch(linked, await it.store(shorter))
    )
    it.judge(0, (await it.launch(linked, x)).outputs, "a run after a refused one")


@check()
async def an_index_out_of_range_is_an_error(it: DeviceUnderTest) -> None:
    table, tried = np.arange(160, dtype=np.float32).reshape(5, 32), False
    lookups = (lambda ids: bricks.Embedding()(ids, table), lambda ids: bricks.Take(0)(table, ids))
    for lookup, dtype in itertools.product(lookups, ("int32", "int64")):
        graph = trace(lookup, [Spec((2,), dtype)]).graph
        brick = graph.nodes[0].brick
        if runs(it.device, graph):
            linked, tried = await it.link(graph), True
            for index in (5, -6, np.iinfo(dtype).max):
                launching = it.launch(linked, np.array([0, index], dtype))
                await expect_error(InvalidInputError, f"{brick.name} of row {index} among 5", launching)
            [rows] = (await it.launch(linked, np.array([4, 0], dtype))).outputs
            expect_same(np.asarray(rows), table[[4, 0]], f"{brick.name} after a bad index")
    needs(tried, "Embedding or Take")


@check()
async def a_subclass_does_not_get_its_parents_kernel(it: DeviceUnderTest) -> None:
    """Its reference may differ. A device declines it, or runs that reference."""
    parent: Any = type(it.workload.brick)

    class Rolled(parent):  # type: ignore[misc]
        expand = None

        def reference(self, first: Array, *rest: Array) -> Any:
            return super().reference(np.roll(first, 1), *rest)

    brick = copy.copy(it.workload.brick)
    object.__setattr__(brick, "__class__", Rolled)
    rolled = replace(it.workload, brick=brick)
    if runs(it.device, rolled.graph()):
        launch = await it.launch(await it.link(rolled.graph()), rolled.first)
        rolled.judge(it.has, rolled.first, launch.outputs, f"a subclass of {parent.__name__}")


@check()
async def ragged_rows_replay_at_any_count(it: DeviceUnderTest) -> None:
    needs(Feature.RAGGED in it.has.features, 'the feature "ragged"')
    for workload in it.workloads():
        try:
            graph = workload.graph(ragged="rows")
        except InvalidInputError:  # The brick does not work row by row.
            continue
        if runs(it.device, graph):
            linked, most = await it.link(graph), len(workload.first)
            for number, rows in enumerate((most, 1, 0, most // 2 + 1, most)):
                x = workload.input(number)[:rows]
                launch = await it.launch(linked, x, rows={"rows": rows})
                workload.judge(it.has, x, launch.outputs, f"a run on {rows} of {most} rows")
            return
    expect(False, 'it claims the feature "ragged", but runs no brick on ragged rows')


@check()
async def a_timed_run_times_each_node(it: DeviceUnderTest) -> None:
    needs(Feature.TIMED in it.has.features, 'the feature "timed"')
    linked = await it.link(it.workload.graph(3))
    plain, timed = [await it.launch(linked, it.workload.first, timed=each) for each in (False, True)]
    times = np.asarray(timed.node_us)
    expect(times.shape == (3,) and (times >= 0).all(), f"a timed run of 3 nodes gave the times {times}")
    expect(0 < times.sum() <= 2 * timed.run_us, f"its nodes took {times} µs of a run of {timed.run_us} µs")
    for pair in zip(timed.outputs, plain.outputs, strict=True):
        one, other = (widen(np.asarray(each), np.float64) for each in pair)
        expect(np.allclose(one, other, rtol=0.01), "a timed run gives other outputs")


@check()
async def a_paused_run_keeps_its_values(it: DeviceUnderTest) -> None:
    """An urgent call preempts a run of the same program, so the two must not share scratch memory."""
    needs(Feature.PAUSABLE in it.has.features, 'the feature "pausable"')
    needs(it.workload.is_exact, "a brick that can take its own output")
    for rows in (16, 256, 2048):
        workload = it.workload.with_rows(rows)

        def chain(x: Any, step: Any = workload.apply) -> Any:
            return functools.reduce(lambda y, _: step(y), range(32), x)

        program = await it.rt.capture(chain, workload.first, device=it.id)
        inputs = workload.input(0), workload.input(1)
        alone = [await it.rt.run(program, x) for x in inputs]
        if alone[1].run_us > 5000:
            break
    for _ in range(3):
        job = await it.rt.start(program, inputs[0])
        while job.status is JobStatus.QUEUED:
            await anyio.sleep(0.0005)
        urgent = await it.rt.run(program, inputs[1], priority=1)
        expect_same(urgent.output, alone[1].output, "a run that preempted another")
        expect_same((await job).output, alone[0].output, "a run that was paused")
