"""Shapes that a file computes from its inputs' shapes stay symbolic, and agree with ONNX's reference."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hwrt
from support import noise
from support.onnx_files import parse

SIZES = [(4, 9), (5, 12), (3, 6), (6, 6), (7, 31), (2, 8), (9, 17)]
CONSTANTS = {
    **{name: np.int64(value) for value, name in enumerate(["zero", "one", "two", "three"])},
    "hundred": np.int64(100),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "last": np.int64([-1]),
    "end": np.int64([2**63 - 1]),
    "before": np.int64([-(2**63)]),
    "ones": np.int64([1, 1]),
    "scale": np.float32(1.5),
    "signed": np.float32([2, -4]),
    "table": noise(1, 40),
}
PROLOGUE = """
    shape = Shape(x)
    rows = Gather(shape, zero)
    columns = Gather(shape, one)
    n = Unsqueeze(columns, first)
"""
FLOATS = {
    "a reshape": "s = Concat<axis=0>(n, last) y = Reshape(x, s)",
    "a product of sizes": "s = ReduceProd(shape) y = Reshape(x, s)",
    "halves": "h = Div(n, two) y = Slice(x, h, end, second)",
    "a remainder": "r = Mod(n, three) y = Slice(x, r, n, second)",
    "a flip": "y = Slice(x, last, before, second, last)",
    "a slice of a constant": "t = Slice(table, first, n, second) y = Add(x, t)",
    "PyTorch's expand": """
        s = Concat<axis=0>(n, last, last) k = Shape(s) o = ConstantOfShape<value=int64[1] {1}>(k)
        m = Neg(o) e = Equal(s, m) w = Where(e, o, s) y = Expand(x, w)""",
    "a size as data": "f = Cast<to=1>(columns) r = Sqrt(f) y = Div(x, r)",
    "a size through floats": """
        f = Cast<to=1>(n) g = Div(f, scale) c = Ceil(g) k = Cast<to=7>(c) y = Slice(x, first, k, second)""",
    "a size from a range": """
        r = Range(zero, columns, one) l = Gather(r, last) k = Add(l, one)
        s = Concat<axis=0>(k, last) y = Reshape(x, s)""",
    "a range of floats": """
        f = Cast<to=1>(columns) z = Cast<to=1>(zero) y = Range(z, f, scale)""",
    "a causal mask": "s = Concat<axis=0>(n, n) o = ConstantOfShape<value=float[1] {1}>(s) y = Trilu(o, one)",
    "pads": 'h = Div(n, three) p = Concat<axis=0>(first, h, second, second) y = Pad<mode="reflect">(x, p)',
    "tiles": "s = Concat<axis=0>(n, second) y = Tile(x, s)",
    "a split": "k = Sub(n, two) r = Sub(n, k) s = Concat<axis=0>(k, r) y, z = Split<axis=1>(x, s)",
    "a scatter into a shape": "s = ScatterElements(ones, first, n) y = Tile(x, s)",
    "a branch that all take": """
        c = Greater(columns, one)
        y = If(c) <then_branch = a () => (float[] u) {u = Neg(x)},
                   else_branch = b () => (float[] v) {v = Abs(x)}>""",
}
INTEGERS = {
    "the shape itself": "y = Identity(shape)",
    "negative quotients": "m = Sub(three, shape) k = Sub(m, three) y = Div(k, two)",
    "positions": "e = Add(rows, columns) y = Range(rows, e, one)",
    "a quotient of floats, rounded up": """
        f = Cast<to=1>(shape) q = Div(f, signed) c = Ceil(q) g = Mul(c, signed) y = Cast<to=7>(g)""",
    "a quotient, rounded down": "f = Cast<to=1>(shape) q = Div(f, signed) c = Floor(q) y = Cast<to=7>(c)",
    "a quotient of floats, truncated": "f = Cast<to=1>(shape) q = Div(f, signed) y = Cast<to=7>(q)",
    "a root": "f = Cast<to=1>(columns) r = Sqrt(f) k = Cast<to=7>(r) y = Mul(shape, k)",
    "a size that wraps": "big = Mul(shape, hundred) b = Cast<to=3>(big) y = Cast<to=7>(b)",
}


@pytest.mark.parametrize("name", FLOATS | INTEGERS)
async def test_each_size_is_right_and_none_but_the_first_two_is_traced(module_rt, name):
    kind = "float" if name in FLOATS else "int64"
    model = parse(
        f"m (float[a, b] x) => ({kind}[] y) {{ {PROLOGUE} {(FLOATS | INTEGERS)[name]} }}", **CONSTANTS
    )
    program, reference = await hwrt.onnx.load(module_rt, model.SerializeToString()), ReferenceEvaluator(model)
    for shape in SIZES:
        x = noise(*shape)
        found = (await module_rt.run(program, x)).output["y"]
        np.testing.assert_allclose(found, reference.run(None, {"x": x})[0], 1e-6, strict=True)
    assert len(program.graphs) == 2


async def test_a_size_beyond_what_a_guard_allows_is_traced_again(module_rt):
    body = "t = Slice(table, first, n, second) y = Max(shape, three) z = Shape(t)"
    model = parse(f"m (float[a, b] x) => (int64[2] y, int64[2] z) {{ {PROLOGUE} {body} }}", **CONSTANTS)
    program = await hwrt.onnx.load(module_rt, model.SerializeToString())
    for rows, columns in [(4, 9), (5, 12), (2, 41), (7, 40), (0, 90), (8, 1), (2, 39)]:
        output = (await module_rt.run(program, noise(rows, columns))).output
        assert output["y"].tolist() == [max(rows, 3), max(columns, 3)]
        assert output["z"].tolist() == [1, min(columns, 40)]
