"""A fused brick and the simpler bricks that it expands to give one result."""

import numpy as np
import pytest

from hwrt import Spec, bricks
from hwrt.bricks.assertions import Evidence
from hwrt.testing.cases import CASES, case
from hwrt.values.arrays import as_plain
from support import noise


@pytest.fixture
def rt(module_rt):
    return module_rt


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", [name for name in CASES if getattr(bricks, name).expand])
async def test_an_expansion_agrees_with_the_reference(rt, name):
    expanded = 0
    for number in range(12):
        brick, inputs = case(name, number)
        if name in ("Dot", "ElementwiseChain") and any(x.dtype.kind == "f" for x in inputs):
            inputs = [x.astype(np.float32) for x in inputs]  # A long integer would make the work float64.

        def expand(*symbols, brick=brick):
            parts = brick.expand(*symbols)
            return [] if parts is NotImplemented else parts if isinstance(parts, tuple) else [parts]

        if outputs := tuple((await rt.run(expand, *inputs, device="simd")).output):
            expanded += 1
            assert tuple(map(Spec.of, outputs)) == brick.output_specs(*map(Spec.of, inputs))
            bricks.equiv_scalar().check(Evidence(brick, tuple(map(as_plain, inputs)), outputs))
    assert expanded


async def test_a_dot_product_of_ragged_rows_may_be_empty(rt):
    a, b = noise(3, 0, 4), noise(2, 4, 5)
    program = await rt.capture(bricks.Dot(), Spec((6, 0, 4), ragged="rows"), b, device="simd")
    assert (await rt.run(program, a, b)).output.shape == np.dot(a, b).shape


@pytest.mark.parametrize(("queries", "keys", "width"), [(3, 0, 4), (0, 5, 4), (3, 5, 0)])
async def test_attention_over_ragged_rows_expands_with_an_empty_axis(rt, queries, keys, width):
    shapes = (queries, 8), (keys, 8), (keys, width)
    specs = [Spec((4, *shape), ragged="batch") for shape in shapes]
    brick = bricks.MultiHeadAttention(2)
    program = await rt.capture(lambda q, k, v: brick.expand(q, k, v), *specs, device="simd")
    result = await rt.run(program, *(np.ones((2, *shape), np.float32) for shape in shapes))
    np.testing.assert_array_equal(result.output, np.zeros((2, queries, width), np.float32), strict=True)
