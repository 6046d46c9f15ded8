"""Each family of operators agrees with ONNX Runtime at changing sizes, and one symbolic trace serves them."""

import numpy as np
import pytest

from support.onnx_files import normal, one_node, parse
from support.onnx_peer import assert_agrees, count_traces

pytestmark = pytest.mark.slow

SIZES = [(2, 9, 14), (3, 12, 17), (4, 21, 10), (5, 15, 23), (2, 30, 11), (3, 18, 26), (6, 11, 20)]
"""Of a batch, and of two other axes."""
ANGLES = normal(70, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


def images(b, h, w):
    return [normal(b, 4, h, w)]


def signals(b, h, w):
    return [normal(b, 4, h + w)]


def tokens(b, t, s):
    return [normal(b, t, 32)]


def by_head(b, t, s):
    return [normal(b, 4, t, 8), normal(b, 2, s, 8), -normal(b, 2, s, 8)]


def with_past(b, t, s):
    past = normal(b, 2, s, 8)
    return [*by_head(b, t, t), normal(b, 1, t, s + t), past, -past]


def padding(b, t):
    return np.int32(np.arange(t) < t - np.arange(b)[:, None])


def grouped_queries(b, t, s):
    """Each sequence has a length of its own."""
    new, past = normal(b, 1, 32), normal(b, 2, s, 16)
    return [normal(b, 1, 64), new, -new, past, -past, np.int32(s - np.arange(b)), np.array(s + 1, np.int32)]


def grouped_prompt(b, t, s):
    new, past = normal(b, t, 32), normal(b, 2, 0, 16)
    return [normal(b, t, 64), new, -new, past, past, np.full(b, t - 1, np.int32), np.array(t, np.int32)]


def classes(b, h, w):
    return [normal(b, h, w), np.arange(b * w).reshape(b, w) % h]


def node(kind, inputs, *constants, **attributes):
    attributes.setdefault("opset", 23)
    return one_node(kind, inputs(*SIZES[0]), constants, **attributes), inputs


def resize(scale, **attributes):
    return node("Resize", images, None, np.float32([1, 1, scale, scale]), **attributes)


def sized_by_another(body):
    ports = "(float[b, 4, h, w] x, float[b, 4, i, j] other) => (float[?, ?, ?, ?] y)"
    model = parse(f"g {ports} {{ s = Shape(other) {body} }}", 21, theta=normal(1, 2, 3), one=np.array([1, 1]))
    return model, lambda b, h, w: [normal(b, 4, h, w), normal(b, 4, 2 * h + w, 2 * w + 1)]


THREE = ["float32"] * 3
GROUPED = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": THREE}
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}
MODELS = {
    "causal attention": node("Attention", by_head, is_causal=1),
    "attention with a past": node("Attention", with_past, is_causal=1, outputs=THREE),
    "capped attention": node("Attention", by_head, softcap=2.0),
    "rotary": node(
        "RotaryEmbedding", lambda b, t, s: [normal(b, 2, t, 16), *[normal(b, t, 8)] * 2], interleaved=1
    ),
    "projected attention": node(
        "com.microsoft.Attention",
        lambda b, t, s: [normal(b, t, 32), normal(32, 96) / 5, normal(96), padding(b, t)],
        num_heads=4,
        unidirectional=1,
    ),
    "multi-head attention": node(
        "com.microsoft.MultiHeadAttention",
        lambda b, t, s: [normal(b, t, 32), normal(b, s, 32), -normal(b, s, 32), normal(96), padding(b, s)],
        num_heads=4,
    ),
    "grouped queries, decoding": node(
        "com.microsoft.GroupQueryAttention", grouped_queries, COS, SIN, **GROUPED
    ),
    "grouped queries, prompt": node("com.microsoft.GroupQueryAttention", grouped_prompt, COS, SIN, **GROUPED),
    "fused rotary": node("com.microsoft.RotaryEmbedding", tokens, np.array([3]), COS, SIN),
    "embeddings": node(
        "com.microsoft.EmbedLayerNormalization",
        lambda b, t, s: [padding(b, t), padding(b, t)],
        *(normal(9, 8), ANGLES, normal(2, 8), normal(8), normal(8)),
        outputs=["float32", "int32"],
    ),
    "skip norm": node("com.microsoft.SkipLayerNormalization", lambda *n: tokens(*n) * 2, normal(32)),
    "layer norm": node("LayerNormalization", tokens, normal(32), outputs=THREE),
    "RMS norm": node("RMSNormalization", tokens, normal(32)),
    "batch norm": node("BatchNormalization", images, *[normal(4) ** 2] * 4),
    "instance norm": node("InstanceNormalization", images, normal(4), normal(4)),
    "group norm": node("GroupNormalization", images, normal(4), normal(4), num_groups=2),
    "Lp norm": node("LpNormalization", images, axis=2),
    "local response": node("LRN", images, size=3),
    "mean and variance": node("MeanVarianceNormalization", images),
    "flat softmax": node("Softmax", images, axis=2, opset=11),
    "hardmax": node("Hardmax", images, axis=2),
    "max pool": node("MaxPool", images, pads=[1] * 4, **WINDOW),
    "max pool, rounded up": node("MaxPool", images, ceil_mode=1, **WINDOW),
    "max pool, uneven pads": node("MaxPool", images, pads=[0, 1, 2, 0], **WINDOW),
    "max pool, same": node("MaxPool", images, auto_pad="SAME_UPPER", **WINDOW),
    "max pool, indices": node("MaxPool", images, outputs=["float32", "int64"], **WINDOW),
    "average pool": node("AveragePool", images, pads=[1] * 4, **WINDOW),
    "average pool, one axis": node("AveragePool", signals, kernel_shape=[3], strides=[2], pads=[1, 1]),
    "Lp pool": node("LpPool", images, **WINDOW),
    "global Lp pool": node("GlobalLpPool", images, opset=21),
    "nearest": resize(2),
    "linear": resize(1.5, mode="linear"),
    "cubic": resize(0.7, mode="cubic", coordinate_transformation_mode="asymmetric"),
    "antialias": resize(0.25, mode="linear", antialias=1),
    "upsample": node("Upsample", images, np.float32([1, 1, 2, 3]), opset=9),
    "resize to a shape": sized_by_another('y = Resize<mode = "linear">(x, "", "", s)'),
    "crop to a shape": sized_by_another("y = CenterCropPad(x, s)"),
    "affine grid": sized_by_another(
        "t = Shape<start = 2>(x)  u = Concat<axis = 0>(one, t)  y = AffineGrid(theta, u)"
    ),
    "columns": sized_by_another(
        """t = Shape<start = 2>(x)  k = Constant<value_ints = [0, 4, -1]>()  c = Reshape(x, k)
        two = Add(one, one)  u = Add(t, one)  y = Col2Im(c, u, two)"""
    ),
    "grid sample": node("GridSample", lambda b, h, w: [*images(b, h, w), normal(b, w, h, 2)]),
    "reflected grid": node(
        "GridSample", lambda b, h, w: [*images(b, h, w), normal(b, w, h, 2)], padding_mode="reflection"
    ),
    "deformable": node(
        "DeformConv", lambda b, h, w: [*images(b, h, w), normal(6, 4, 2, 2), normal(b, 8, h - 1, w - 1)]
    ),
    "boxes": node(
        "RoiAlign",
        lambda b, h, w: [*images(b, h, w), np.sort(9 * normal(h, 4)), np.arange(h) % b],
        output_height=2,
        opset=16,
    ),
    "einsum": node(
        "Einsum", lambda b, t, s: [normal(b, t, 4, 8), normal(b, s, 4, 8)], equation="bthd,bshd->bhts"
    ),
    "einsum over a size": node(
        "Einsum", lambda b, t, s: [normal(b, t, t), normal(t, s)], equation="bii,is->bs"
    ),
    "gemm": node("Gemm", lambda b, t, s: [normal(t, b), normal(t, s), normal(s)], transA=1, alpha=0.5),
    "loss": node("SoftmaxCrossEntropyLoss", classes, ignore_index=1),
    "reversal": node("ReverseSequence", lambda b, t, s: [normal(t, b, s), t - np.arange(b)]),
    "sinh": node("Sinh", images),
}
KINDS_OF_SIZES = {"max pool, same": 4}
"""Its padding depends on whether each side is odd."""


@pytest.mark.parametrize("name", MODELS)
async def test_new_sizes_agree_with_onnx_runtime_and_are_not_traced_again(rt, monkeypatch, name):
    """The first call is traced with numbers, and the second with symbolic sizes."""
    (model, inputs), traces = MODELS[name], count_traces(monkeypatch)
    await assert_agrees(rt, model, [inputs(*sizes) for sizes in SIZES], ["cpu"], 1e-4)
    assert len(traces) <= 1 + KINDS_OF_SIZES.get(name, 1)
