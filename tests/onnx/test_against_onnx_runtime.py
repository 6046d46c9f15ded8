"""Operators with many attributes, drawn at random, where the node cases try only a few combinations."""

import numpy as np
import pytest

import hwrt
from support.onnx_files import normal, one_node, save

pytestmark = pytest.mark.slow

DRAWS = 25


def _window(draw, rank):
    taps = draw.integers(1, 4, rank)
    attributes = {"kernel_shape": taps.tolist(), "strides": draw.integers(1, 4, rank).tolist()}
    if draw.random() < 0.3:  # With a stride beyond the kernel, ONNX Runtime parts from the specification.
        attributes["strides"] = np.minimum(attributes["strides"], taps).tolist()
        return taps, attributes | {"auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    pads = draw.integers(0, [*taps, *taps]).tolist()
    pads = pads[:rank] * 2 if draw.random() < 0.4 else pads
    return taps, attributes | {"pads": pads, "dilations": draw.choice([1, 1, 2], rank).tolist()}


def _convolution(draw, kind):
    rank, groups = draw.integers(1, 4), int(draw.integers(1, 3))
    taps, attributes = _window(draw, rank)
    weight = normal(4, 6 // groups, *taps) if kind == "Conv" else normal(6, 4 // groups, *taps)
    if kind == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = draw.integers(0, attributes["strides"]).tolist()
    return [normal(2, 6, *draw.integers(5, 9, rank))], [weight, normal(4)], attributes | {"group": groups}


def _pool(draw, kind):
    rank = draw.integers(1, 4)
    _, attributes = _window(draw, rank)
    if "pads" in attributes:
        attributes["ceil_mode"] = int(draw.integers(2))
    if kind == "AveragePool" and max(attributes.get("dilations", [1])) == 1:
        attributes["count_include_pad"] = int(draw.integers(2))
    return [normal(2, 3, *draw.integers(5, 9, rank))], [], attributes


def _resize(draw, kind):
    mode = draw.choice(["nearest", "linear", "cubic"])
    coordinates = draw.choice(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attributes["nearest_mode"] = draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    sizes, scales = (
        [2, 3, *draw.integers(2, 20, 2)],
        np.float32([1, 1, *draw.choice([0.5, 0.7, 1.5, 2, 3], 2)]),
    )
    target = [None, None, sizes] if draw.random() < 0.5 else [None, scales]
    return [normal(2, 3, *draw.integers(4, 12, 2))], target, attributes


def _slice(draw, kind):
    ends = [*range(-7, 8), -(2**63), 2**63 - 2]
    return (
        [normal(5, 3, 4)],
        [draw.choice(ends, 2), draw.choice(ends, 2), [-1, 0], draw.choice([-2, -1, 1, 3], 2)],
        {},
    )


def _pad(draw, kind):
    return [normal(5, 6)], [draw.integers(-1, 3, 4)], {"mode": draw.choice(["constant", "reflect", "edge"])}


def _einsum(draw, kind):
    sizes = dict(zip("abcde", draw.integers(1, 5, 5), strict=True))
    terms = [
        "".join(draw.choice(list(sizes), draw.integers(1, 4), False)) for _ in range(draw.integers(1, 4))
    ]
    wanted = "".join(x for x in draw.permutation(sorted(set("".join(terms)))) if draw.random() < 0.6)
    return [normal(*map(sizes.get, term)) for term in terms], [], {"equation": f"{','.join(terms)}->{wanted}"}


def _integers(draw, kind):
    return (
        [draw.integers(-20, 20, 9), draw.choice([-7, -2, -1, 1, 3], 9)],
        [],
        {"fmod": 1} if kind == "Mod" else {},
    )


def _grid_sample(draw, kind):
    mode, rank = [("nearest", 2), ("linear", 2), ("cubic", 2), ("linear", 3)][draw.integers(4)]
    padding = draw.choice(["zeros", "border", "reflection"])
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": int(draw.integers(2)), "opset": 22}
    return [normal(2, 3, *draw.integers(2, 7, rank)), 1.5 * normal(2, *[4] * rank, rank)], [], attributes


def _columns(draw, kind):
    rank = 2  # For other ranks ONNX Runtime parts from the specification, and the node cases judge.
    sizes, taps, pads = draw.integers(5, 9, rank), draw.integers(1, 4, rank), draw.integers(0, 3, 2 * rank)
    strides, dilations = draw.integers(1, 4, rank), draw.integers(1, 3, rank)
    windows = (sizes + pads[:rank] + pads[rank:] - dilations * (taps - 1) - 1) // strides + 1
    attributes = {"pads": pads.tolist(), "strides": strides.tolist(), "dilations": dilations.tolist()}
    return [normal(2, 3 * taps.prod(), windows.prod())], [sizes, taps], attributes


def _scatter(draw, kind):
    indices = draw.integers(-4, 4, (6, 3) if kind == "ScatterElements" else (6, 1))
    return [normal(4, 3)], [indices, normal(6, 3)], {"reduction": draw.choice(["add", "mul", "max", "min"])}


def _top(draw, kind):
    """With many ties, and counts on both sides of where the method changes."""
    x = draw.integers(-4, 4, (2, draw.integers(1, 90), 3)).astype(draw.choice(["float32", "int64"]))
    if x.dtype.kind == "f":
        x[np.abs(x) == 3] *= np.inf
    attributes = {"axis": 1, "largest": int(draw.integers(2)), "outputs": (x.dtype, "int64")}
    return [x], [[draw.integers(1, x.shape[1] + 1)]], attributes


def _activations(draw, kind, ways):
    """Each is bounded where it is a gate. ONNX Runtime's RNN wants an alpha and a beta for each."""
    gates = {"Sigmoid": 0, "HardSigmoid": 2, "Softsign": 0, "ScaledTanh": 2}
    others = {"Tanh": 0, "Relu": 0, "LeakyRelu": 1, "Elu": 1, "Affine": 2, "Softplus": 0}
    pools = {"LSTM": [gates, others, others], "GRU": [gates, others], "RNN": [gates | others]}[kind] * ways
    names = [str(draw.choice(list(pool))) for pool in pools]
    counts = [sum((gates | others)[name] > nth for name in names) for nth in range(2)]
    parameters = zip(("activation_alpha", "activation_beta"), counts, strict=True)
    return {"activations": names} | {key: draw.uniform(0.2, 0.8, n).tolist() for key, n in parameters if n}


def _recurrent(draw, kind):
    direction, steps = draw.choice(["forward", "reverse", "bidirectional"]), draw.integers(1, 7)
    ways, states = 1 + (direction == "bidirectional"), 1 + (kind == "LSTM")
    gates = 5 * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    optional = [normal(ways, 2 * gates), draw.integers(0, steps + 1, 3, np.int32), normal(ways, 3, 5)]
    attributes = {"direction": direction, "hidden_size": 5, "outputs": ("float32",) * (1 + states)}
    if kind == "LSTM":
        optional += [-normal(ways, 3, 5), normal(ways, 15)]
        attributes["input_forget"] = int(draw.integers(2))
    elif kind == "GRU":
        attributes["linear_before_reset"] = int(draw.integers(2))
    if draw.random() < 0.5:
        attributes |= _activations(draw, kind, ways)
    if draw.random() < 0.3:
        attributes["clip"] = 0.7
    weights = [normal(ways, gates, 4), normal(ways, gates, 5) / 2]
    return [normal(steps, 3, 4)], weights + [x if draw.random() < 0.6 else None for x in optional], attributes


def _fourier(draw, kind):
    onesided, samples = int(draw.integers(2)), int(draw.integers(20, 45))
    parts = 1 if onesided else draw.integers(1, 3)
    if kind == "STFT":
        length = draw.integers(2, 20)
        window = normal(length) if draw.random() < 0.5 else None
        return [normal(2, samples, 1)], [draw.integers(1, 9), window, length], {"onesided": onesided}
    attributes = {"onesided": onesided, "inverse": int(not onesided and draw.integers(2))}
    length = draw.integers(2, 50) if draw.random() < 0.5 else None
    return [normal(2, samples, 7, parts) / 8], [length], attributes | {"axis": int(draw.choice([1, 2, -2]))}


def _angles(draw, kind):
    x = np.float32([*draw.uniform(-1, 1, 50), 0, 1, -1, 2, np.inf, -np.inf, np.nan])
    return [x * np.float32(10.0 ** draw.integers(-2, 4) if kind == "Atan" else 1)], [], {}


DRAW = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Resize": _resize,
    "Slice": _slice,
    "Pad": _pad,
    "Einsum": _einsum,
    "Div": _integers,
    "Mod": _integers,
    "GridSample": _grid_sample,
    "Col2Im": _columns,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "TopK": _top,
    "LSTM": _recurrent,
    "GRU": _recurrent,
    "RNN": _recurrent,
    "DFT": _fourier,
    "STFT": _fourier,
    "Atan": _angles,
    "Asin": _angles,
    "Acos": _angles,
}


@pytest.mark.parametrize("kind", DRAW)
async def test_drawn_attributes_give_what_onnx_runtime_gives(rt, tmp_path, kind):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    for seed in range(DRAWS):
        inputs, constants, attributes = DRAW[kind](np.random.default_rng(seed), kind)
        path = save(tmp_path, one_node(kind, inputs, constants, **attributes))
        outputs = onnxruntime.InferenceSession(path).run(None, {f"x{at}": x for at, x in enumerate(inputs)})
        result = await rt.run(await hwrt.onnx.load(rt, path), *inputs, device="cpu")
        for found, expected in zip(result.output.values(), outputs, strict=True):
            np.testing.assert_allclose(
                found, expected, atol=1e-4, err_msg=f"{seed}: {attributes}", strict=True
            )
