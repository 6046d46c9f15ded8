"""ONNX Runtime's own float operators, with inputs and attributes drawn at random."""

import math

import numpy as np
import pytest

import hwrt
from support import oracle
from support.onnx_files import normal, one_node, save

pytestmark = pytest.mark.slow

HEADS, WIDTH = 4, 16
ROW = HEADS * WIDTH


def floats(count):
    return {"outputs": ("float32",) * count}


def maybe(draw, x, chance=0.5):
    return x if draw.random() < chance else None


def padding(draw, batch, queries, keys, forms):
    ends = draw.integers(1, keys + 1, batch)
    masks = [
        None,
        ends,
        draw.random((batch, keys)) * np.arange(keys) < 1,
        draw.random((batch, queries, keys)) * np.arange(keys) < 1,
        np.concatenate([ends, draw.integers(0, ends)]),
    ]
    mask = masks[draw.integers(forms)]
    return None if mask is None else mask.astype(np.int32)


def attention_options(draw):
    options = {"num_heads": HEADS, "unidirectional": int(draw.integers(2))}
    return options | {"scale": maybe(draw, 0.3), "mask_filter_value": maybe(draw, -3.0, 0.8)}


def attention(draw):
    batch, queries, seen = draw.integers(1, 4), draw.choice([1, 5]), draw.choice([0, 0, 3])
    sizes = [ROW, ROW, ROW if seen or draw.random() < 0.5 else 2 * ROW]
    rest = [
        padding(draw, batch, queries, seen + queries, 5),
        normal(2, batch, HEADS, seen, WIDTH) if seen else None,
        None if seen else maybe(draw, normal(draw.choice([1, batch]), HEADS, queries, queries)),
    ]
    options = attention_options(draw) | {"qkv_hidden_sizes": maybe(draw, sizes, 0.3 + (sizes[2] > ROW))}
    inputs = [normal(batch, queries, 24)]
    return inputs, [normal(24, sum(sizes)) / 5, normal(sum(sizes)), *rest], options | floats(1 + (seen > 0))


def multi_head_attention(draw):
    batch, queries, seen = draw.integers(1, 4), draw.choice([1, 5]), draw.choice([0, 0, 3])
    options, is_cached = attention_options(draw), not seen and draw.random() < 0.3
    new = queries if seen or options["unidirectional"] else 7
    shape = (batch, HEADS, new, WIDTH) if is_cached else (batch, new, ROW)
    bias = normal(3 * ROW) * np.float32(np.arange(3 * ROW) < (ROW if is_cached else 3 * ROW))
    past = normal(batch, HEADS, seen, WIDTH)
    rest = [
        maybe(draw, bias),
        padding(draw, batch, queries, seen + new, 4),
        maybe(draw, normal(1, draw.choice([1, HEADS]), queries, seen + new)),
        *([past, -past] if seen else []),
    ]
    inputs = [normal(batch, queries, ROW), normal(*shape)[::-1] / 2, normal(*shape)]
    return inputs, rest, options | floats(1 if is_cached else draw.choice([3, 4] if seen else [1, 3, 4]))


def group_query_attention(draw):
    batch, queries, seen = [(2, 5, 0), (3, 1, 6), (1, 4, 3)][draw.integers(3)]
    total, room = seen + queries, draw.choice([seen, seen + queries + 2])
    lengths = np.int32([total, *draw.integers(1, total + 1, batch - 1)])
    parts = [normal(batch, queries, ROW), normal(batch, queries, ROW // 2), -normal(batch, queries, ROW // 2)]
    inputs = parts if draw.random() < 0.5 else [np.concatenate(parts, 2)]
    past, angles, rotates = normal(batch, 2, room, WIDTH), normal(20, WIDTH // 2), int(draw.integers(2))
    rest = [
        *[None] * (3 - len(inputs)),
        *(past, past[::-1] / 2, lengths - 1, np.int32(total)),
        *([np.cos(angles), np.sin(angles)] if rotates else [None, None]),
        maybe(draw, draw.integers(0, 15, (batch, queries)), 0.3 * rotates),
        maybe(draw, normal(batch, 1, queries, total), 0.3),
        maybe(draw, normal(HEADS), 0.2),
    ]
    window = maybe(draw, 2, 0.4 * (lengths >= queries).all())  # Rows of padding have no defined result.
    options = {"num_heads": HEADS, "kv_num_heads": 2, "do_rotary": rotates, "scale": maybe(draw, 0.3)}
    options |= {"rotary_interleaved": int(draw.integers(2)), "local_window_size": window}
    options |= {"softcap": maybe(draw, 1.5, 0.2), "smooth_softmax": maybe(draw, 1, 0.2)}
    shown = maybe(draw, int(draw.integers(1, 3)), 0.3)
    return inputs, rest, options | {"qk_output": shown} | floats(3 + bool(shown))


def sliding_cache(draw):
    """The end of the cache that holds no token is undefined, so here each sequence fills it."""
    batch, queries, seen = [(2, 9, 0), (3, 1, 13), (1, 7, 3), (1, 2, 11)][draw.integers(4)]
    total = seen + queries
    room = draw.choice([room for room in range(4, total + 1) if (total - room) % (room - 3) == 0])
    past, lengths = (
        normal(batch, 2, room, WIDTH),
        np.int32([total, *[total if queries > 1 else room] * (batch - 1)]),
    )
    inputs = [
        normal(batch, queries, ROW),
        normal(batch, queries, ROW // 2),
        -normal(batch, queries, ROW // 2),
    ]
    options = {"num_heads": HEADS, "kv_num_heads": 2, "local_window_size": 4, "sliding_window_cache": 1}
    return inputs, [past, -past / 2, lengths - 1, np.int32(total)], options | floats(3)


def multimodal_rotary_embedding(draw):
    (x, _), angles, options = rotary_embedding(draw)
    sections = [2, 1, 1] if options["rotary_embedding_dim"] else [4, 1, 3]
    options |= {"num_heads": HEADS, "mrope_section": sections, "mrope_layout": int(draw.integers(2))}
    return [x, draw.integers(0, 20, (3, 2, 5))], angles, options


def experts(draw):
    activation = draw.choice(["relu", "gelu", "silu", "identity", "swiglu", "swiglu"])
    options = {"activation_type": activation, "k": 2, "normalize_routing_weights": int(draw.integers(2))}
    if activation == "swiglu":
        options |= {"swiglu_fusion": 1, "swiglu_limit": maybe(draw, 1.0)}
        options |= {"activation_alpha": maybe(draw, 1.702), "activation_beta": maybe(draw, 1.0)}
    hidden = 24 if activation == "swiglu" else 12
    weights = [
        normal(4, hidden, 8) / 3,
        maybe(draw, normal(4, hidden)),
        normal(4, 8, 12),
        maybe(draw, normal(4, 8)),
    ]
    return [normal(2, 5, 8), normal(10, 4)], weights, options


def linear_attention(draw):
    queries, keys, heads = [(4, 2, 2), (2, 2, 4), (2, 2, 2)][draw.integers(3)]
    rule = draw.choice(["linear", "gated", "delta", "gated_delta"])
    inputs = [normal(2, 5, queries * 8), -normal(2, 5, keys * 8) / 3, normal(2, 5, heads * 6)]
    rest = [
        maybe(draw, normal(2, heads, 8, 6)),
        -(normal(2, 5, heads * draw.choice([1, 8])) ** 2) if "gated" in rule else None,
        normal(2, 5, draw.choice([1, heads])) / 3 if "delta" in rule else None,
    ]
    return inputs, rest, {"q_num_heads": queries, "kv_num_heads": heads, "update_rule": rule} | floats(2)


def causal_conv(draw):
    options = {"activation": draw.choice(["none", "silu"]), "state_window": 0} | floats(2)
    rest = [normal(6, 1, 4), maybe(draw, normal(6)), maybe(draw, normal(2, 6, 3))]
    return [normal(2, 6, draw.choice([1, 7]))], rest, options


def rotary_embedding(draw):
    rotated = maybe(draw, 8)
    x, angles = (
        normal(*[(2, 5, ROW), (2, HEADS, 5, WIDTH)][draw.integers(2)]),
        normal(20, (rotated or WIDTH) // 2),
    )
    positions = draw.integers(0, 15, [(1,), (2, 5)][draw.integers(2)])
    options = {
        "interleaved": int(draw.integers(2)),
        "rotary_embedding_dim": rotated,
        "scale": maybe(draw, 2.0),
    }
    return [x, positions], [np.cos(angles), np.sin(angles)], options | {"num_heads": rotated and HEADS}


def embed_layer_norm(draw):
    ids, has_segments = draw.integers(0, 9, (2, 5), np.int32), draw.random() < 0.5
    rest = [
        ids % 2 if has_segments else None,
        *(normal(9, ROW), normal(12, ROW), normal(2, ROW) if has_segments else None),
        *(normal(ROW), normal(ROW)[::-1]),
        maybe(draw, np.int32(draw.random((2, 5)) < 0.7)),
        maybe(draw, draw.integers(0, 12, (draw.integers(1, 3), 5), np.int32)),
    ]
    return [ids], rest, {"epsilon": maybe(draw, 0.1), "outputs": ("float32", "int32", "float32")}


def skip_norm(vectors, draw):
    skip = normal(*[(2, 5, ROW), (1, 5, ROW), (5, ROW)][draw.integers(3)]) / 2
    rest = [normal(ROW), *(maybe(draw, normal(ROW) + at) for at in range(vectors))]
    return [normal(2, 5, ROW), skip], rest, {"epsilon": maybe(draw, 0.1)} | floats(draw.choice([1, 4]))


def fused_matrix_product(draw):
    options = {name: int(draw.integers(2)) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    return [normal(3, 3, 3, 3), normal(3, 3, 3, 3)[::-1]], [], options | {"alpha": maybe(draw, 0.5)}


def fused_gemm(draw):
    activation, *numbers = [
        ("Relu",),
        ("Tanh",),
        ("LeakyRelu", 0.3),
        ("HardSigmoid", 0.3, 0.4),
        ("Selu", 1.5, 0.0, 2.0),
    ][draw.integers(5)]
    options = dict(zip(("activation_alpha", "activation_beta", "activation_gamma"), numbers, strict=False))
    return [normal(3, 5)], [normal(4, 5), normal(4)], options | {"activation": activation, "transB": 1}


def fused_conv(draw):
    activation, *numbers = [
        ("Relu",),
        ("Sigmoid",),
        ("LeakyRelu", 0.3),
        ("HardSigmoid", 0.3, 0.4),
        ("Clip", -1.0, 2.0),
    ][draw.integers(5)]
    options = {"activation": activation, "activation_params": numbers or None, "pads": [1] * 4}
    return [normal(2, 3, 5, 6)], [normal(4, 3, 3, 3), normal(4), maybe(draw, normal(2, 4, 5, 6))], options


DRAW = {
    "com.microsoft.Attention": attention,
    "com.microsoft.MultiHeadAttention": multi_head_attention,
    "com.microsoft.GroupQueryAttention": group_query_attention,
    "com.microsoft.GroupQueryAttention sliding": sliding_cache,
    "com.microsoft.MRotaryEmbedding": multimodal_rotary_embedding,
    "com.microsoft.MoE": experts,
    "com.microsoft.LinearAttention": linear_attention,
    "com.microsoft.CausalConvWithState": causal_conv,
    "com.microsoft.LinearAttentionGate": lambda draw: (
        [normal(2, 5, 4)],
        [normal(4), -normal(4), -normal(2, 5, 4)],
        floats(2),
    ),
    "com.microsoft.GatedRMSNorm": lambda draw: (
        [normal(2, 5, 12)],
        [normal(4), -normal(2, 5, 12)],
        {"activation": maybe(draw, "sigmoid")},
    ),
    "com.microsoft.GatedAdd": lambda draw: ([normal(3, 7), -normal(3, 7), normal(3, 1)], [], {}),
    "com.microsoft.RotaryEmbedding": rotary_embedding,
    "com.microsoft.EmbedLayerNormalization": embed_layer_norm,
    "com.microsoft.SkipLayerNormalization": lambda draw: skip_norm(2, draw),
    "com.microsoft.SkipSimplifiedLayerNormalization": lambda draw: skip_norm(1, draw),
    "SimplifiedLayerNormalization": lambda draw: (
        [normal(2, 5, 7)],
        [normal(7)],
        floats(draw.integers(1, 3)),
    ),
    "com.microsoft.FusedMatMul": fused_matrix_product,
    "com.microsoft.FusedGemm": fused_gemm,
    "com.microsoft.FusedConv": fused_conv,
    "com.microsoft.Gelu": lambda draw: ([normal(3, 7)], [], {}),
    "com.microsoft.BiasGelu": lambda draw: ([normal(3, 7)], [normal(7)], {}),
    "com.microsoft.FastGelu": lambda draw: ([normal(3, 7)], [maybe(draw, normal(7))], {}),
    "com.microsoft.QuickGelu": lambda draw: ([normal(3, 7)], [], {"alpha": maybe(draw, 1.0)}),
}


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(8), id="few"), pytest.param(range(8, 150), id="many", marks=pytest.mark.exhaustive)],
)
@pytest.mark.parametrize("kind", DRAW)
async def test_drawn_nodes_give_what_onnx_runtime_gives(rt, tmp_path, kind, seeds):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    for seed in seeds:
        inputs, constants, attributes = DRAW[kind](np.random.default_rng(seed))
        path = save(tmp_path, one_node(kind.split()[0], inputs, constants, **attributes))
        outputs = onnxruntime.InferenceSession(path).run(None, {f"x{at}": x for at, x in enumerate(inputs)})
        result = await rt.run(await hwrt.onnx.load(rt, path), *inputs, device="cpu")
        shapes = [np.shape(x) for x in (*inputs, *constants)]
        for at, (found, expected) in enumerate(zip(result.output.values(), outputs, strict=True)):
            message = f"seed {seed}, output {at}: {attributes}, {shapes}"
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=message, strict=True)


def by_definition(kind, x):
    """Return a node's inputs, its attributes and its result. ONNX Runtime has it only for GPUs."""
    erf = np.vectorize(math.erf)
    bias, images = normal(8), x.reshape(2, 3, 2, 8)
    groups = (images + bias + images[::-1]).reshape(2, 6, 2, 4)
    groups = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    normed, summed = groups.reshape(images.shape) * bias - bias, x + bias
    product = x @ normal(8, 5)
    match kind:
        case "BiasAdd":
            return [x, bias, x], {}, summed + x
        case "BiasSplitGelu":
            return [x, bias], {}, summed[..., :4] * summed[..., 4:] * (1 + erf(summed[..., 4:] / 2**0.5)) / 2
        case "BiasSoftmax":
            powers = np.exp(x + x[:, :1])
            return [x, x[:, :1]], {"axis": 2, "is_inner_broadcast": 1}, powers / powers.sum(2, keepdims=True)
        case "GemmFastGelu":
            inner = (2 / np.pi) ** 0.5 * (product + 0.044715 * product**3)
            return [x, normal(8, 5)], {}, product * (1 + np.tanh(inner)) / 2
        case "NhwcConv":
            return [images, normal(8, 5).T[:, None, None]], {}, product.reshape(2, 3, 2, 5)
        case "GroupNorm":
            return [images + bias + images[::-1], bias, -bias], {"groups": 2, "activation": 0}, normed
    inputs = [images, bias, -bias, images[::-1], bias]
    return inputs, {"groups": 2, "activation": 1}, normed / (1 + np.exp(-normed))


@pytest.mark.parametrize(
    "kind",
    ["BiasAdd", "BiasSplitGelu", "BiasSoftmax", "GemmFastGelu", "NhwcConv", "GroupNorm", "SkipGroupNorm"],
)
async def test_a_node_that_is_only_for_gpus_gives_what_its_definition_does(rt, kind):
    inputs, attributes, expected = by_definition(kind, normal(2, 6, 8))
    program = await hwrt.onnx.load(
        rt, one_node(f"com.microsoft.{kind}", inputs, **attributes).SerializeToString()
    )
    np.testing.assert_allclose(
        (await rt.run(program, *inputs, device="cpu")).output["y"], expected, atol=1e-5
    )


@pytest.mark.parametrize("is_bidirectional", [0, 1])
async def test_relative_positions_fall_into_t5s_buckets(rt, is_bidirectional):
    oracle.import_transformers()
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    table, ahead = normal(32, 2), torch.arange(150) - torch.arange(140)[:, None]
    buckets = T5Attention._relative_position_bucket(ahead, bool(is_bidirectional), 32, 100).numpy()
    options = {"max_distance": 100, "is_bidirectional": is_bidirectional}
    model = one_node("com.microsoft.RelativePositionBias", [table], [140, 150], **options)
    result = await rt.run(await hwrt.onnx.load(rt, model.SerializeToString()), table, device="cpu")
    np.testing.assert_array_equal(result.output["y"][0], table.reshape(2, 32)[:, buckets])
