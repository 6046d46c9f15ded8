"""A captured function is traced once for all sizes, and gives what NumPy gives at each."""

import gc
import json
from dataclasses import dataclass

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.observe import BrickTracer
from support import noise
from support.faults import faulty_backend, sound

WEIGHT, TABLE = noise(8, 8), noise(40, 8)
SHAPES = [(2, 5), (3, 7), (2, 2), (8, 8), (5, 3), (4, 40), (7, 11), (2, 5), (9, 2)]


def positions(n):
    return bricks.array_from_sizes(np.arange, hwrt.Spec((n,), "float32"), n)


def attention(x):
    batch, tokens, _ = x.shape
    heads = (x @ WEIGHT).reshape(batch, tokens, 2, 4).transpose(0, 2, 1, 3)
    scores = heads @ heads.transpose(0, 1, 3, 2) / 2
    weights = 2.0 ** (scores - scores.max(axis=-1, keepdims=True))
    mixed = (weights / weights.sum(axis=-1, keepdims=True)) @ heads
    return mixed.transpose(0, 2, 1, 3).reshape(batch * tokens, 8)


FOR_ALL_SIZES = {
    "attention": attention,
    "a size as a number": lambda x: x.sum(axis=1) / x.shape[1] + x.shape[0],
    "slices": lambda x: x[:, x.shape[1] // 2 :][::-1, -1] - x[:, 1:][:, ::2].sum(axis=1),
    "a table of sizes": lambda x: x * positions(x.shape[1]).reshape(-1, 1),
    "an unknown size": lambda x: (x + 1).reshape(-1, 4 * x.shape[0]).T,
}
FOR_SOME_SIZES = {
    "a branch": lambda x: x + 1 if x.shape[1] > 6 else x * 2,
    "a loop": lambda x: sum(x[:, at] * at for at in range(x.shape[1])),
    "NumPy": lambda x: x + TABLE[: x.shape[1]] * np.sqrt(x.shape[0], dtype=np.float32),
    "text": lambda x: x * len(f"{x.shape[1]}"),
    "a set": lambda x: x * (x.shape[1] in {5, 11}),
    "len": lambda x: x + len(x),
    "code that takes only a real int": lambda x: x * len(json.dumps(x.shape)),
}


def counted(function):
    def traced(*inputs):
        traced.count += 1
        return function(*inputs)

    traced.count = 0
    return traced


async def expect_numpys_results(rt, program, function, **options):
    for shape in SHAPES:
        x = noise(*shape, 8)
        found = (await rt.run(program, x, **options)).output
        np.testing.assert_allclose(found, function(x), 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("device", ["cpu", "simd"])
@pytest.mark.parametrize("name", FOR_ALL_SIZES)
async def test_one_more_trace_serves_all_later_sizes(module_rt, name, device):
    function = counted(FOR_ALL_SIZES[name])
    program = await module_rt.capture(function, noise(2, 5, 8), device=device)
    await expect_numpys_results(module_rt, program, FOR_ALL_SIZES[name])
    assert function.count == 2


@pytest.mark.parametrize("name", FOR_SOME_SIZES)
async def test_a_function_that_looks_at_its_sizes_is_right_at_each(module_rt, name):
    program = await module_rt.capture(FOR_SOME_SIZES[name], noise(2, 5, 8), device="cpu")
    await expect_numpys_results(module_rt, program, FOR_SOME_SIZES[name])


async def test_sizes_of_0_and_1_and_inputs_that_stop_agreeing_are_right(module_rt):
    program = await module_rt.capture(lambda a, b: (a + b).sum(axis=0), noise(3, 4), noise(3, 4))
    for first, second in [(5, 5), (6, 6), (1, 1), (0, 0), (1, 7), (7, 1), (4, 4), (1, 0)]:
        a, b = noise(first, 4), noise(second, 4, seed=1)
        np.testing.assert_allclose(
            (await module_rt.run(program, a, b)).output, (a + b).sum(axis=0), 1e-5, 1e-5
        )
    with pytest.raises(hwrt.InvalidInputError, match=r"\(5, 4\) and \(6, 4\) do not broadcast"):
        await module_rt.run(program, noise(5, 4), noise(6, 4))


async def test_a_brick_that_hides_a_size_in_a_closure_is_right_at_each(module_rt):
    @dataclass(frozen=True)
    class Apply(hwrt.Brick):
        function: object

        def infer(self, x):
            return x

        def reference(self, x):
            return self.function(x)

    def scale(x):
        rows = x.shape[0]
        return Apply(lambda values: values * rows)(x)

    program = await module_rt.capture(scale, noise(2, 3))
    for rows in (3, 4, 5):
        np.testing.assert_allclose(
            (await module_rt.run(program, noise(rows, 3))).output, noise(rows, 3) * rows
        )


async def test_the_ints_of_a_static_input_become_symbolic(module_rt):
    function = counted(lambda x, count: x[:count] * count)
    program = await module_rt.capture(function, TABLE, hwrt.Static(2))
    for count in (3, 9, 4, 30, 2):
        result = await module_rt.run(program, TABLE, hwrt.Static(count))
        np.testing.assert_array_equal(result.output, TABLE[:count] * count)
    assert function.count == 2


async def test_a_backend_that_needs_fixed_shapes_gets_them_without_new_traces():
    shapes = set()

    def plant(node, *rest):
        shapes.update(type(size) for spec in node.input_specs for size in spec.shape)
        assert not bricks.has_sizes(node.brick) and node.environment is None
        sound(node, *rest)

    async with hwrt.Runtime(backends=[faulty_backend(plant)]) as rt:
        for expected in FOR_ALL_SIZES.values():
            program = await rt.capture(function := counted(expected), noise(2, 5, 8), device="faulty")
            await expect_numpys_results(rt, program, expected)
            assert function.count == 2
    assert shapes == {int}


async def test_concurrent_calls_keep_their_own_sizes(rt):
    program, results = await rt.capture(attention, noise(2, 5, 8), device="cpu"), {}

    async def call(tokens):
        results[tokens] = (await rt.run(program, noise(2, tokens, 8), priority=tokens % 3)).output

    async with anyio.create_task_group() as tasks:
        for tokens in range(2, 60):
            tasks.start_soon(call, tokens)
    for tokens in range(2, 60):
        np.testing.assert_allclose(results[tokens], attention(noise(2, tokens, 8)), 1e-4, 1e-4)


async def test_graphs_and_observers_show_the_sizes_of_the_run(rt):
    program = await rt.capture(lambda x: x @ WEIGHT, noise(2, 8))
    for rows in (3, 4, 5):
        await rt.run(program, noise(rows, 8))
    assert (await rt.trace(program)).outputs[0].spec.shape == (5, 8)
    with program.attach(tracer := BrickTracer()):
        await rt.run(program, noise(6, 8))
    assert [event.shape for event in tracer.events] == [(6, 8)]


async def test_a_slower_device_is_not_tried_again_at_each_size(rt):
    weight = noise(256, 256)
    program = await rt.capture(lambda x: bricks.Gelu()(x @ weight), noise(8, 256))
    rows = np.tile(np.geomspace(16, 1024, 13).astype(int), 12)
    trials = [(await rt.run(program, noise(n, 256))).placement for n in rows]
    assert sum(each.is_trial and each.device_id == "simd:0" for each in trials) <= 8


@pytest.mark.exhaustive
async def test_ever_new_sizes_leave_no_objects_behind(rt):
    program, counts = await rt.capture(FOR_ALL_SIZES["a table of sizes"], noise(2, 2, 8), device="cpu"), []
    for first in (2, 72, 142):
        for batch in range(first, first + 70):
            for tokens in range(2, 72):
                await rt.run(program, np.ones((batch, tokens, 8), np.float32))
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert len(program.graphs) <= 4 and counts[2] - counts[1] < 1000
