"""A traced function gives what the same function gives on NumPy's arrays."""

import operator

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from support import noise

X, W, B = noise(3, 4), noise(4, 5), noise(5)
CUBE = noise(3, 4, 5)
WHOLE = np.arange(-5, 7, dtype=np.int32).reshape(3, 4)

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


@pytest.fixture
def rt(module_rt):
    return module_rt


async def assert_like_numpy(rt, function, *inputs, floats=None):
    """`floats` is the dtype that is expected in place of NumPy's float64."""
    with np.errstate(all="ignore"):
        expected = function(*inputs)
    found = (await rt.run(function, *inputs, device="simd")).output
    pairs = zip(found, expected, strict=True) if isinstance(expected, list) else [(found, expected)]
    for at, (ours, theirs) in enumerate(pairs):
        theirs = np.asarray(theirs)
        theirs = theirs.astype(floats) if floats and theirs.dtype == np.float64 else theirs
        assert hwrt.Spec.of(ours) == hwrt.Spec.of(theirs), f"result {at}"
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, err_msg=f"result {at}")


async def test_a_layer_is_written_with_operators(rt):
    await assert_like_numpy(rt, lambda x, w, b: x @ w + b, X, W, B)
    await assert_like_numpy(rt, lambda x: B + x @ W, X)
    await assert_like_numpy(rt, lambda w: [X @ w, X[0] @ w, w @ B], W)
    await assert_like_numpy(rt, lambda w: X.tolist() @ w, W, floats="float32")


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int32", "int64", "uint8"])
async def test_an_operator_takes_arrays_and_scalars_on_either_side(rt, name, dtype):
    apply, x = getattr(operator, name), (np.abs(WHOLE) + 1).astype(dtype)

    def beside(*others):
        return lambda x: [apply(x, x), *(apply(x, y) for y in others), *(apply(y, x) for y in others)]

    typed = np.float32(3), np.float64(3), np.int64(2), x[1], np.abs(X[:, :1])
    await assert_like_numpy(rt, beside(*typed), x)
    floats = "float32" if dtype in ("float32", "uint8") else None
    await assert_like_numpy(rt, beside(2, 1.5, True, [1, 2, 3, 4]), x, floats=floats)


@pytest.mark.parametrize("name", ["and_", "or_", "xor"])
async def test_a_bitwise_operator_takes_integers_and_bools(rt, name):
    apply = getattr(operator, name)
    await assert_like_numpy(
        rt, lambda n: [apply(n, 6), apply(6, n), apply(WHOLE[0], n), apply(n > 0, ~(n > 3))], WHOLE
    )
    await assert_like_numpy(rt, lambda b: [apply(b, True), apply(False, b), apply(b, 1)], WHOLE > 0)


async def test_signs_follow_numpy(rt):
    await assert_like_numpy(rt, lambda x, n: [-x, +x, abs(x), -n, abs(n), ~n, n // -4, n % -4], X, WHOLE)


async def test_a_python_integer_is_compared_beyond_the_range_of_a_dtype(rt):
    await assert_like_numpy(
        rt, lambda n: [n < 300, n == -1, n / 1000], WHOLE.astype(np.uint8), floats="float32"
    )


async def test_a_python_number_of_any_size_meets_floats(rt):
    await assert_like_numpy(rt, lambda x: [x * 10**20, x < 10**20, x + float("inf")], X)


async def test_an_operator_in_place_leaves_the_input_alone(rt):
    def doubled(x):
        x += x
        return x

    x = X.copy()
    np.testing.assert_array_equal((await rt.run(doubled, x)).output, 2 * X)
    np.testing.assert_array_equal(x, X)


KEYS = [
    np.s_[1],
    np.s_[-1, 2, np.int64(3)],
    np.s_[1:],
    np.s_[::-1, 1:3, ::2],
    np.s_[..., -2],
    np.s_[None, :, None, 1],
    np.s_[2:1],
    np.s_[-99:99],
    np.s_[...],
    np.s_[()],
    np.s_[[2, 0, -1]],
    np.s_[[]],
    np.s_[:, np.array([[0, 1], [3, 3]])],
    np.s_[1:, [3, 0], ::2],
    np.s_[..., [4, 0]],
    np.s_[..., [1], 1:],
    np.s_[[1], ..., :2],
    np.s_[np.array(1)],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
async def test_indexing_follows_numpy(rt, key):
    await assert_like_numpy(rt, lambda x: x[key], CUBE)


async def test_a_symbol_indexes_another(rt):
    await assert_like_numpy(rt, lambda x, at: [x[at], x[:, at], x[x.sum((1, 2)).argmax()]], CUBE, WHOLE % 3)


@pytest.mark.parametrize("method", ["sum", "mean", "max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("x", [CUBE, WHOLE, WHOLE > 0], ids=lambda x: x.dtype.name)
async def test_a_reduction_is_a_method(rt, method, x):
    def reduce(x):
        reduce = getattr(x, method)
        return [reduce(), reduce(0), reduce(axis=-1, keepdims=True), reduce(keepdims=True)]

    await assert_like_numpy(rt, reduce, x, floats="float32" if x.dtype == bool else None)


async def test_shapes_and_dtypes_change_by_methods(rt):
    def change(x):
        turned = [x.T, x.transpose(), x.transpose(1, 0, 2), x.transpose((-1, 0, 1)), x[0, 0].transpose(0)]
        shaped = [x.reshape(-1), x.reshape(len(x), -1), x.reshape((2, 30)), x.reshape(x.size, 1)]
        return [*turned, *shaped, x.astype(np.int32), x.astype("float16"), x.astype(bool), *x]

    await assert_like_numpy(rt, change, CUBE)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x + B, r"shapes \(3, 4\) and \(5,\) do not broadcast"),
        (lambda x: x @ x, "inner sizes 4 and 3 differ"),
        (lambda x: x @ 2, "a scalar has no matrix product"),
        (lambda x: x & x, "integers and bools only"),
        (lambda x: -(x > 0), "does not take bools"),
        (lambda x: x + "one", "array of numbers"),
        (lambda x: x.astype("uint8") + 300, "300 does not fit uint8"),
        (lambda x: x[3], "index 3 is out of bounds"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[::0], "step cannot be zero"),
        (lambda x: x[0.5], "a slice takes integers"),
        (lambda x: x[x > 0], "mask .* use Where"),
        (lambda x: x[[0], [1]], "index in two steps"),
        (lambda x: x[[0], :, :], "too many indices"),
        (lambda x: x[[3]], "index 3 is out of range"),
        (lambda x: x.reshape(5, -1), "cannot reshape"),
        (lambda x: x.transpose(0, 0), "each of the 2 axes once"),
        (lambda x: x.sum(2), "axis 2 is not one of the 2 axes"),
        (lambda x: x[:0].max(), "at least one value"),
        (lambda x: x.astype(complex), "not supported"),
    ],
)
async def test_a_misused_operator_says_what_is_wrong(rt, function, cause):
    with pytest.raises(hwrt.InvalidInputError, match=cause):
        await rt.run(function, X, device="simd")


@pytest.mark.parametrize("function", [np.exp, np.asarray, float, lambda x: x if x.sum() > 0 else -x])
async def test_a_symbol_has_no_values_for_numpy_or_if(rt, function):
    with pytest.raises(hwrt.TraceError, match="has no values yet"):
        await rt.run(lambda x: function(x), X)


async def test_a_layer_is_its_bricks_in_llamas_order(rt):
    shapes = [(8,), (8, 8), (4, 8), (4, 8), (8, 8), (8,), (6, 8), (6, 8), (8, 6)]
    weights = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    attn_norm, query, key, value, output, ffn_norm, gate, up, down = weights
    x, cos, sin = noise(3, 8), *bricks.RopeAngles().reference(np.arange(3), np.array([1, 0.1]))
    pools = [await rt.put(np.zeros(shape, np.float32), device="simd") for shape in [(1, 1, 4, 4)] * 2]
    cache = (*pools, np.arange(3), np.zeros(3, int), np.zeros((1, 1), int))
    result = await rt.run(lambda x: bricks.TransformerLayer()(x, *weights, cos, sin, *cache), x)

    h = bricks.RmsNorm().reference(x, attn_norm)
    q, k = (bricks.Rope().reference(h @ weight.T, cos, sin) for weight in (query, key))
    heads = (each.reshape(3, -1, 4).swapaxes(0, 1) for each in (q, k, h @ value.T))
    mixed = bricks.ScaledDotProductAttention(is_causal=True).reference(*heads)
    x = x + mixed.swapaxes(0, 1).reshape(3, 8) @ output.T
    x = x + bricks.GatedFeedForward().reference(bricks.RmsNorm().reference(x, ffn_norm), gate, up, down)
    np.testing.assert_allclose(result.output, x, rtol=1e-4, atol=1e-4)
