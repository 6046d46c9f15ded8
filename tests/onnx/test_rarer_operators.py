"""Old forms and rarer operators, with drawn attributes and values where the node cases try only a few."""

import io
import itertools
import typing

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import hwrt
from hwrt.onnx.operators.gguf_blocks import Format
from support.onnx_files import normal, one_node, parse

pytestmark = pytest.mark.slow


async def run(rt, model, *inputs):
    program = await hwrt.onnx.load(rt, model.SerializeToString())
    return list((await rt.run(program, *inputs, device="cpu", fallback=True)).output.values())


def image(draw, rank=2):
    return normal(2, 4, *draw.integers(5, 9, rank))


def upsample(draw, opset):
    scales = [1.0, 1.0, *draw.choice([1, 1.5, 2, 3.3] + [0.5, 0.7] * (opset == 10), 2).tolist()]
    options = {"mode": draw.choice(["nearest", "linear"]), "opset": opset}
    if opset < 9:
        return [image(draw)], [], options | {"scales": scales}
    return [image(draw)], [np.float32(scales)], options


def old_pad(draw):
    options = {"mode": draw.choice(["constant", "reflect", "edge"]), "value": draw.choice([None, 1.5])}
    return [normal(5, 6)], [], options | {"pads": draw.integers(0, 3, 4).tolist(), "opset": 7}


def old_batch_norm(draw):
    x, spatial = image(draw), int(draw.integers(2))
    own = normal(*x.shape[1 : 2 if spatial else None])
    return [x], [own, own[::-1], -own, own**2 + 1], {"spatial": spatial, "opset": 7}


def window(draw, rank):
    taps = draw.integers(1, 4, rank)
    return {
        "kernel_shape": taps.tolist(),
        "strides": draw.integers(1, 4, rank).tolist(),
        "dilations": draw.choice([1, 1, 2], rank).tolist(),
        "pads": draw.integers(0, [*taps, *taps]).tolist(),
    }


def max_pool(draw):
    """With ties, of which the first counts."""
    rank = draw.integers(1, 4)
    options = {"storage_order": int(draw.integers(2)), "ceil_mode": int(draw.integers(2))}
    return [image(draw, rank).round()], [], window(draw, rank) | options | {"outputs": ("float32", "int64")}


def lp_pool(draw):
    rank = draw.integers(1, 4)
    return [image(draw, rank)], [], window(draw, rank) | {"p": int(draw.integers(1, 4))}


def deformable(draw):
    x, options = image(draw), window(draw, 2)
    taps, strides, dilations, pads = map(np.array, options.values())
    windows = (x.shape[2:] + pads[:2] + pads[2:] - dilations * (taps - 1) - 1) // strides + 1
    group, offset_group = draw.integers(1, 3, 2).tolist()
    offsets = 2 * normal(2, offset_group * taps.prod() * 2, *windows)
    mask = offsets[:, ::2] if draw.random() < 0.5 else None
    options |= {"group": group, "offset_group": offset_group}
    return [x, normal(6, 4 // group, *taps), offsets], [normal(6), mask], options


def roi_align(draw):
    corners, options = draw.uniform(-3, 10, (7, 2)), {"opset": int(draw.choice([10, 16]))}
    boxes = np.float32(np.hstack([corners, corners + draw.uniform(0, 25, (7, 2))]))
    options |= {"mode": draw.choice(["avg", "max"]), "sampling_ratio": int(draw.integers(3))}
    options |= {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    return [image(draw), boxes, draw.integers(0, 2, 7)], [], options


def max_roi_pool(draw):
    corners = draw.uniform(-3, 10, (7, 2))
    boxes = np.float32(
        np.hstack([draw.integers(0, 2, (7, 1)), corners, corners + draw.uniform(0, 12, (7, 2))])
    )
    return [image(draw), boxes], [], {"pooled_shape": [2, 3], "spatial_scale": 0.5}


def crop_and_resize(draw):
    region = np.float32([0, 0, *draw.uniform(-0.2, 0.4, 2), 1, 1, *draw.uniform(0.5, 1.2, 2)])
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    options["mode"] = draw.choice(["nearest", "linear", "cubic"])
    return [image(draw)], [region, None, [2, 4, *draw.integers(9, 14, 2)]], options


def ngrams(draw):
    pairs = draw.permutation(list(itertools.product(range(3), repeat=2)))[:4]
    least, most = sorted(draw.integers(1, 4, 2).tolist())
    options = {"min_gram_length": least, "max_gram_length": most, "max_skip_count": int(draw.integers(3))}
    options |= {"mode": draw.choice(["TF", "IDF", "TFIDF"]), "weights": draw.random(7).tolist()}
    options |= {"pool_int64s": [2, 0, *pairs.ravel().tolist(), 1, 0, 2], "ngram_counts": [0, 2, 10]}
    options |= {"ngram_indexes": draw.permutation(7).tolist(), "outputs": ["float32"]}
    return [draw.integers(0, 3, (3, 20))], [], options


def trees(draw):
    """Three full trees of seven nodes each."""
    own, first = np.tile(np.arange(7), 3), np.repeat(7 * np.arange(3), 7)
    is_last = own > 2
    left = np.where(is_last, first // 7 * 8 + 2 * (own - 3), first + 2 * own + 1)
    modes = draw.integers(0, 7, 21).astype(np.uint8)
    sets = [[*draw.permutation(5)[: draw.integers(1, 5)], np.nan] for _ in range((modes == 6).sum())]
    options = {
        "nodes_modes": modes,
        "nodes_splits": np.float32(draw.integers(0, 5, 21)),
        "leaf_weights": normal(24),
        "membership_values": np.float32(np.concatenate(sets)) if sets else None,
    }
    options = {name: numpy_helper.from_array(x) for name, x in options.items() if x is not None}
    lists = {"nodes_truenodeids": left, "nodes_falsenodeids": left + 1, "tree_roots": first[::7]}
    lists |= {
        "nodes_trueleafs": is_last,
        "nodes_falseleafs": is_last,
        "leaf_targetids": draw.integers(0, 3, 24),
    }
    lists |= {
        "nodes_featureids": draw.integers(0, 4, 21),
        "nodes_missing_value_tracks_true": draw.random(21) < 0.5,
    }
    options |= {name: x.astype(int).tolist() for name, x in lists.items()}
    options |= {"aggregate_function": int(draw.integers(4))}
    x = np.float32(draw.choice([0, 1, 2, 3, 4, np.nan], (30, 4)))
    return [x], [], options | {"n_targets": 3, "version": 5}


def loss(draw):
    options = {"reduction": draw.choice(["none", "sum", "mean"]), "ignore_index": draw.choice([None, 1])}
    weight = normal(4) ** 2 if draw.random() < 0.5 else None
    return [normal(5, 4, 3), draw.integers(0, 4, (5, 3))], [weight], options


def plain(*constants, opset=7, **options):
    return lambda draw: ([image(draw)], constants, options | {"opset": opset})


DRAW = {
    "Upsample 7": lambda draw: upsample(draw, 7),
    "Upsample 9": lambda draw: upsample(draw, 9),
    "Resize 10": lambda draw: upsample(draw, 10),
    "Pad 7": old_pad,
    "BatchNormalization 7": old_batch_norm,
    "Clip 7": plain(min=-0.5, max=0.25),
    "Clip 10": plain(max=0.25, opset=10),
    "Slice 7": plain(starts=[1, -4], ends=[1000, -1], axes=[1, 3]),
    "TopK 7": plain(k=3, axis=2, outputs=("float32", "int64")),
    "Split 7": plain(axis=1, split=[1, 3], outputs=("float32",) * 2),
    "Softmax 7": plain(axis=2),
    "LogSoftmax 7": plain(),
    "Hardmax 7": plain(axis=2),
    "Dropout 7": plain(ratio=0.3),
    "Unsqueeze 7": plain(axes=[0, 3]),
    "ReduceMean 7": plain(axes=[1, 3], keepdims=0),
    "PRelu 7": plain(normal(4, 1, 1)),
    "Scatter 9": lambda draw: ([normal(4, 3)], [draw.integers(0, 4, (1, 3)), normal(1, 3)], {"opset": 9}),
    "ImageScaler 7": plain(scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
    "Affine 7": plain(alpha=0.5, beta=2.0),
    "ScaledTanh 7": plain(alpha=0.5, beta=2.0),
    "ParametricSoftplus 7": plain(alpha=0.5, beta=2.0),
    "Crop 7": plain(border=[1, 2, 0, 1]),
    "Crop 8": plain(border=[1, 2, 0, 0], scale=[2, 3], opset=8),
    "MeanVarianceNormalization": plain(axes=[1, 3], opset=13),
    "MaxPool": max_pool,
    "LpPool": lp_pool,
    "DeformConv": deformable,
    "RoiAlign": roi_align,
    "MaxRoiPool": max_roi_pool,
    "Resize": crop_and_resize,
    "TfIdfVectorizer": ngrams,
    "ai.onnx.ml.TreeEnsemble": trees,
    "SoftmaxCrossEntropyLoss": loss,
}


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(5), id="few"), pytest.param(range(5, 40), id="many", marks=pytest.mark.exhaustive)],
)
@pytest.mark.parametrize("name", DRAW)
async def test_drawn_nodes_give_what_onnx_runtime_gives(rt, name, seeds):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    for seed in seeds:
        inputs, constants, attributes = DRAW[name](np.random.default_rng(seed))
        model = one_node(name.split()[0], inputs, constants, **attributes)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        outputs = session.run(None, {f"x{at}": x for at, x in enumerate(inputs)})
        for found, expected in zip(await run(rt, model, *inputs), outputs, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=f"seed {seed}", strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", ["Expm1", "Log1p", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
async def test_a_function_is_precise_from_the_smallest_values_to_the_largest(rt, kind, dtype):
    sizes = np.concatenate(
        [np.logspace(-30, 38, 300), 1 + np.logspace(-7, 0, 30), 1 - np.logspace(-7, 0, 30)]
    )
    x = np.concatenate([sizes, -sizes, [1, -1, 89, np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, kind.lower().replace("a", "arc", kind[0] == "A"))(x.astype(float)).astype(
            dtype
        )
    [found] = await run(rt, one_node(kind, [x], opset=29), x)
    np.testing.assert_allclose(found, expected, rtol=16 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("name", typing.get_args(Format))
async def test_packed_weights_are_decoded_as_the_standard_does(rt, name):
    if not onnx.defs.has("DequantizePacked"):
        pytest.skip("this release of onnx has no DequantizePacked")
    from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

    values, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    x = np.random.default_rng(0).integers(0, 256, 6 * size, np.uint8)
    model = one_node(
        "DequantizePacked", [x], opset=29, outputs=["float32"], format=name, shape=[3, 2 * values]
    )
    with np.errstate(all="ignore"):
        [expected] = ReferenceEvaluator(model).run(None, {"x0": x})
    np.testing.assert_allclose((await run(rt, model, x))[0], expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("kind", [1, 2, 3])
async def test_the_scores_of_trees_are_transformed_by_the_standards_numbers(rt, kind):
    """ONNX Runtime swaps the softmax and the logistic function."""
    inputs, _, options = trees(np.random.default_rng(0))
    [plain] = await run(rt, one_node("ai.onnx.ml.TreeEnsemble", inputs, **options), *inputs)
    [found] = await run(
        rt, one_node("ai.onnx.ml.TreeEnsemble", inputs, post_transform=kind, **options), *inputs
    )
    powers = np.exp(plain) * ((plain != 0) | (kind != 3))
    np.testing.assert_allclose(
        found, powers / (1 + powers if kind == 2 else powers.sum(1, keepdims=True)), 1e-5
    )


async def test_a_box_of_any_size_takes_no_longer_than_the_image(rt):
    x, boxes = np.ones((1, 1, 4, 4), np.float32), np.float32([[-500, -500, 500, 500], [0, 0, 1e30, 1e30]])
    inputs = x, np.vstack([boxes, np.float32([[0, 0, np.inf, np.nan]])]), np.zeros(3, int)
    [found] = await run(rt, one_node("RoiAlign", inputs), *inputs)
    np.testing.assert_allclose(found.ravel(), [36e-6, 0, 0], atol=1e-9)


async def test_an_optional_value_is_there_or_not(rt):
    text = """g (float[2] x) => (bool a, bool b, float[2] y) {
        full = Optional(x)  empty = Optional<type = float[2]>()
        a = OptionalHasElement(full)  b = OptionalHasElement(empty)  y = OptionalGetElement(full)
    }"""
    model = parse(text.replace("<type = float[2]>", ""))
    model.graph.node[1].attribute.append(onnx.helper.make_attribute("type", model.graph.input[0].type))
    assert [each.tolist() for each in await run(rt, model, np.float32([1, 2]))] == [True, False, [1, 2]]


def encoded(size, kind):
    pillow, file = pytest.importorskip("PIL.Image"), io.BytesIO()
    pillow.new("1", size).save(file, kind)
    return np.frombuffer(file.getvalue(), np.uint8)


def cyclic_tree():
    inputs, constants, options = trees(np.random.default_rng(0))
    options["nodes_truenodeids"][1] = options["nodes_falsenodeids"][1] = 0
    return "ai.onnx.ml.TreeEnsemble", inputs, constants, options


BAD = {
    "a tree has a cycle": cyclic_tree,
    "not an image in BMP": lambda: ("ImageDecoder", [encoded((4, 4), "GIF")], [], {"opset": 20}),
    "at most 67,108,864 pixels": lambda: ("ImageDecoder", [encoded((9000, 9000), "PNG")], [], {"opset": 20}),
    "index 2 is out of range": lambda: (
        "RoiAlign",
        [normal(2, 1, 3, 3), normal(1, 4), np.array([2])],
        [],
        {},
    ),
    "out of range": lambda: ("ReverseSequence", [normal(3, 2), np.array([1, -1])], [], {}),
    "do not hold that count": lambda: ("Unpack", [np.uint8([1])], [9], {"bits": 1, "opset": 29}),
    "differ in width": lambda: ("BitCast", [normal(2)], [], {"to": 7, "opset": 26, "outputs": ["int64"]}),
}


@pytest.mark.parametrize("message", BAD)
async def test_bad_input_is_refused_with_its_cause(rt, message):
    kind, inputs, constants, attributes = BAD[message]()
    with pytest.raises(hwrt.InvalidInputError, match=message):
        await run(rt, one_node(kind, inputs, constants, **attributes), *inputs)
