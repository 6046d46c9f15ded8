"""The quantised operators, one node at a time with attributes drawn at random, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import hwrt
from support.onnx_files import normal, one_node, save

pytestmark = pytest.mark.slow

BYTES = (np.uint8, np.int8)


def _integers(draw, dtype, *shape):
    held = ml_dtypes.iinfo(dtype)
    return np.asarray(draw.integers(held.min, held.max + 1, shape)).astype(dtype)


def _weights(draw, dtype, *shape):
    """Without VNNI, ONNX Runtime's sums saturate where int8 weights have more than 7 bits."""
    return np.asarray(_integers(draw, dtype, *shape) // (2 if dtype == np.int8 else 1))


def _scales(draw, size, *shape):
    return np.asarray(draw.uniform(0.5, 2, shape) * size, np.float32)


def _coded(draw, dtype, *shape):
    return [_integers(draw, dtype, *shape), _scales(draw, 0.02), _integers(draw, dtype)]


def _pick(draw, *options):
    return options[draw.integers(len(options))]


def _affine(draw, dtype):
    shape, axis = (5, 34, 6), int(draw.integers(-3, 3))
    blocks = np.where(np.arange(3) == axis % 3, -(-np.array(shape) // 4), shape)
    covered, options = _pick(draw, ((), {}), ((shape[axis],), {}), (blocks, {"block_size": 4}))
    return shape, [_scales(draw, 0.1, *covered), _integers(draw, dtype, *covered)], options | {"axis": axis}


def _dequantize(draw, kind):
    dtype = _pick(draw, *BYTES, np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2)
    shape, parameters, options = _affine(draw, dtype)
    return [], [_integers(draw, dtype, *shape), *parameters[: draw.integers(1, 3)]], options, np.float32


def _quantize(draw, kind):
    dtype = _pick(draw, *BYTES)
    shape, parameters, options = _affine(draw, dtype)
    return [5 * normal(*shape)], parameters, options, dtype


def _matrices(draw):
    """Return two operands, their zero points, and the shape of a parameter that goes by column."""
    a, b = _pick(draw, (np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    left, right = _pick(draw, ((2, 9), ()), ((30,), ()), ((), ()), ((2, 1, 5), (3,)))
    columns = () if right else _pick(draw, (), (19,))
    operands = _integers(draw, a, *left, 70), _weights(draw, b, *right, 70, 19)
    return *operands, _integers(draw, a), _weights(draw, b, *columns), columns


def _product(draw, kind):
    a, b, a_zero, b_zero, columns = _matrices(draw)
    a_scale, b_scale, bias = _scales(draw, 0.02), _scales(draw, 0.02, *columns), normal(19)
    if kind == "MatMulInteger":
        return [a], [b, a_zero, b_zero][: draw.integers(1, 4)], {}, np.int32
    if kind == "QLinearMatMul":
        return [a], [a_scale, a_zero, b, b_scale, b_zero, _scales(draw, 2), a_zero], {}, a.dtype
    if kind == "DynamicQuantizeMatMul":
        return [normal(*a.shape)], [b, b_scale, b_zero, bias][: draw.integers(2, 5)], {}, np.float32
    return [a], [b, a_scale, b_scale, a_zero, b_zero, bias][: draw.integers(3, 7)], {}, np.float32


def _gemm(draw, kind):
    dtype, columns = _pick(draw, *BYTES), _pick(draw, (), (19,))
    turns = {"transA": int(draw.integers(2)), "transB": int(draw.integers(2))}
    a, *of_a = _coded(draw, np.uint8, *(7, 40)[:: 1 - 2 * turns["transA"]])
    b = _weights(draw, dtype, *(40, 19)[:: 1 - 2 * turns["transB"]])
    c = _pick(draw, None, *(draw.integers(-9999, 9999, x, np.int32) for x in [(19,), (7, 19), (7, 1)]))
    output = _pick(draw, [], [_scales(draw, 1), _integers(draw, np.uint8)])
    constants = [*of_a, b, _scales(draw, 0.02, *columns), _weights(draw, dtype, *columns), c, *output]
    return [a], constants, turns | {"alpha": 0.7}, np.uint8 if output else np.float32


def _convolution(draw, kind):
    rank, groups = draw.integers(1, 4), _pick(draw, 1, 1, 2, 6)
    a, b = _pick(draw, (np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    x, *of_x = _coded(draw, a, 2, 6, *draw.integers(5, 9, rank))
    weight = _weights(draw, b, 18, 6 // groups, *draw.integers(1, 4, rank))
    padding = {
        "pads": draw.integers(0, 3, 2 * rank).tolist(),
        "dilations": draw.integers(1, 3, rank).tolist(),
    }
    options = _pick(draw, padding, padding, {"auto_pad": "SAME_UPPER"})
    options |= {"group": groups, "strides": draw.integers(1, 3, rank).tolist()}
    if kind == "ConvInteger":
        return [x], [weight, of_x[1], _weights(draw, b)][: draw.integers(1, 4)], options, np.int32
    of_weight = _scales(draw, 0.02, *_pick(draw, (), (18,))), _weights(draw, b)
    bias = _pick(draw, [], [draw.integers(-9999, 9999, 18, np.int32)])
    if kind.startswith("com"):
        x, options = np.moveaxis(x, 1, -1).copy(), options | {"channels_last": 1}
    return [x], [*of_x, weight, *of_weight, _scales(draw, 1), of_x[1], *bias], options, a


def _elementwise(draw, kind):
    dtype = _pick(draw, *BYTES)
    (x, *of_x), output = _coded(draw, dtype, 2, 6, 7, 8), [_scales(draw, 0.02), _integers(draw, dtype)]
    other = _coded(draw, dtype, *_pick(draw, x.shape, (6, 1, 8), ()))
    if kind in ("QLinearAdd", "QLinearMul"):
        return [x], [*of_x, *other, *output], {}, dtype
    if kind == "QLinearWhere":
        return [normal(*x.shape) > 0], [x, *of_x, *other, *output], {}, dtype
    if kind == "QLinearConcat":
        return [output[0]], [output[1], x, *of_x, *_coded(draw, dtype, 2, 6, 3, 8)], {"axis": -2}, dtype
    if kind == "QLinearSoftmax":
        output = [np.float32(1 / _pick(draw, 256, 255, 200.7)), dtype(np.iinfo(dtype).min)]
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
    if kind == "NhwcMaxPool":
        return [x], [], window, dtype
    last = {"channels_last": int(draw.integers(2))}
    options = {
        "QLinearLeakyRelu": {"alpha": 0.3},
        "QLinearSoftmax": {"axis": int(draw.integers(-3, 4)), "opset": _pick(draw, 11, 13)},
        "QLinearGlobalAveragePool": last,
        "QLinearAveragePool": window | last | {"count_include_pad": int(draw.integers(2))},
    }
    return [x], [*of_x, *output], options.get(kind, {}), dtype


def _packed_product(draw, kind):
    bits, block, depth = _pick(draw, 4, 4, 8, 2), _pick(draw, 16, 32, 128), _pick(draw, 96, 200, 384)
    blocks, level = -(-depth // block), _pick(draw, 0, 1, 4)
    packed, floats = _integers(draw, np.uint8, 21, -(-blocks * bits // 8)), _scales(draw, 3, 21, blocks)
    zeros = _pick(draw, None, packed, *[floats, packed.ravel()] * (bits == 4))
    # With zero points and groups together, ONNX Runtime does not give each input the zero of its group.
    is_grouped = bits == 4 and level < 4 and depth == 384 and zeros is None
    groups = draw.permutation(np.arange(depth, dtype=np.int32) // block) if is_grouped else None
    weight = _integers(draw, np.uint8, 21, blocks, block * bits // 8)
    constants = [weight, _scales(draw, 0.02, 21, blocks), zeros, groups, _pick(draw, None, normal(21))]
    options = {"K": depth, "N": 21, "bits": bits, "block_size": block, "accuracy_level": level}
    return [normal(*_pick(draw, (1,), (2, 9)), depth)], constants, options, np.float32


def _codebook_product(draw, kind):
    options = {"K": 37, "N": 19, "block_size": 32, "quant_type": int(draw.integers(2))}
    return [normal(3, 37)], [_integers(draw, np.uint8, 352), _scales(draw, 1, 22)], options, np.float32


def _gather(draw, kind):
    dtype = _pick(draw, np.uint8, ml_dtypes.int4, ml_dtypes.uint4)
    bits, (axis, blocked) = (_pick(draw, 4, 8), (0, 1)) if dtype == np.uint8 else (4, draw.integers(0, 2, 2))
    packing, covered = 8 // bits if dtype == np.uint8 else 1, (40, 4) if blocked else (3, 64)
    zeros = _pick(draw, [], [_integers(draw, dtype, covered[0], covered[1] // packing)])
    constants = [draw.integers(-45, 45, (2, 9)), _scales(draw, 1, *covered), *zeros]
    options = {"bits": bits, "block_size": 16, "gather_axis": int(axis), "quantize_axis": int(blocked)}
    return [], [_integers(draw, dtype, 40, 64 // packing), *constants], options, np.float32


def _lstm(draw, kind):
    """With one sequence, since ONNX Runtime rounds the states of as many together as a thread has."""
    direction, dtype = _pick(draw, "forward", "reverse", "bidirectional"), _pick(draw, *BYTES)
    ways, hidden = 1 + (direction == "bidirectional"), _pick(draw, 5, 32)
    covered = _pick(draw, (ways,), (ways, 4 * hidden))
    w, r = (_weights(draw, dtype, ways, size, 4 * hidden) for size in (12, hidden))
    coding = [_scales(draw, 0.003, *covered), np.full(covered, 128 * (dtype == np.uint8), dtype)]
    state, peepholes = normal(ways, 1, hidden), _pick(draw, None, normal(ways, 3 * hidden))
    optional = [_pick(draw, None, normal(ways, 8 * hidden)), None, *_pick(draw, [None] * 2, [state, -state])]
    options = {"direction": direction, "hidden_size": hidden} | _pick(draw, {}, {"clip": 0.9})
    return [normal(4, 1, 12)], [w, r, *optional, peepholes, *coding, *coding], options, np.float32


def _attention(draw, kind):
    dtype, columns = _pick(draw, *BYTES), _pick(draw, (), (72,))
    x, x_scale, x_zero = _coded(draw, np.uint8, 2, 5, 20)
    mask, zero = _pick(draw, None, np.int32([5, 3])), np.full(columns, 128 * (dtype == np.uint8), dtype)
    constants = [_weights(draw, dtype, 20, 72), normal(72), x_scale, _scales(draw, 0.002, *columns), mask]
    options = {"num_heads": 3, "unidirectional": int(draw.integers(2))}
    return [x], [*constants, x_zero, zero], options, np.float32


def _embedding(draw, kind):
    dtype = _pick(draw, *BYTES)
    coded = [_coded(draw, dtype, *shape) for shape in ((30, 16), (9, 16), (2, 16), (16,), (16,))]
    tables, scales, zeros = zip(*coded, strict=True)
    ids = [draw.integers(0, size, (2, 7), np.int32) for size in (30, 2)]
    return ids, [*tables, None, *scales, *zeros], {}, [np.float32, np.int32]


STANDARD = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    **dict.fromkeys(("MatMulInteger", "QLinearMatMul"), _product),
    **dict.fromkeys(("ConvInteger", "QLinearConv"), _convolution),
}
ROUNDED_ONCE = "Add Mul Where Concat Sigmoid LeakyRelu Softmax GlobalAveragePool AveragePool"
MICROSOFT = {
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _product),
    **dict.fromkeys([*(f"QLinear{name}" for name in ROUNDED_ONCE.split()), "NhwcMaxPool"], _elementwise),
    "com.microsoft.QLinearConv": _convolution,
    "QGemm": _gemm,
    "DynamicQuantizeLSTM": _lstm,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embedding,
    "MatMulNBits": _packed_product,
    "MatMulBnb4": _codebook_product,
    "GatherBlockQuantized": _gather,
}


@pytest.mark.parametrize(
    "draws", [range(3), pytest.param(range(3, 60), marks=pytest.mark.exhaustive)], ids=["few", "many"]
)
@pytest.mark.parametrize("kind", [*STANDARD, *MICROSOFT])
async def test_a_node_gives_what_onnx_runtime_does(rt, tmp_path, kind, draws):
    runtime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    runtime.disable_telemetry_events()
    for number in draws:
        draw = np.random.default_rng(number)
        inputs, constants, options, dtype = (STANDARD | MICROSOFT)[kind](draw, kind)
        name = f"com.microsoft.{kind.rpartition('.')[2]}" if kind in MICROSOFT else kind
        model = one_node(name, inputs, constants, 25, dtype if isinstance(dtype, list) else [dtype])
        model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*pair) for pair in options.items())
        feed = {f"x{at}": x for at, x in enumerate(inputs)}
        expected, *_ = runtime.InferenceSession(model.SerializeToString()).run(None, feed)
        program = await hwrt.onnx.load(rt, save(tmp_path, model))
        for device in ("cpu", "simd"):
            found, what = (await rt.run(program, feed, device=device)).output["y"], f"{number} on {device}"
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
            errors = np.abs(found.astype(float) - expected)
            if found.dtype.kind == "f":
                share = 2e-2 if options.get("accuracy_level") == 4 else 2e-6
                assert errors.max() <= share * np.abs(expected).max(), what
            elif MICROSOFT.get(kind) is _elementwise:  # A value that is nearly midway may round either way.
                assert errors.max() <= 1 and errors.mean() < 0.01, what
            else:
                assert not errors.any(), what
