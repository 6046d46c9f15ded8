"""The quantised forms of ONNX Runtime's fused layers, built on their float forms."""

from typing import Literal

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.fused_attention import packed_attention
from hwrt.onnx.operators.fused_layers import embed_layer_norm
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.quantization import dequantize
from hwrt.onnx.operators.quantized_products import dynamic_product, product_to_floats
from hwrt.onnx.operators.recurrent import Activations, Direction, activations_of, run_layer
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import Indices, Value, add, broadcast_to, remembered, reshape, sliced


def _third(x: Value, at: int) -> Value:
    """Return the queries', keys' or values' part of a parameter. Of a constant this is a view."""
    if x.size == 1:
        return x
    require(x.shape[-1] % 3 == 0, "its weights do not divide into queries, keys and values")
    width = x.shape[-1] // 3
    return sliced(x, x.ndim - 1, slice(at * width, (at + 1) * width))


@operator("com.microsoft.QAttention", outputs=2)
def attention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Flag = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Value, Value]:
    def projection(at: int) -> Value:
        zero = None if weight_zero is None else _third(weight_zero, at)
        return product_to_floats(
            x, _third(weight, at), x_scale, _third(weight_scale, at), x_zero, zero, _third(bias, at)
        )

    return packed_attention(
        list(map(projection, range(3))),
        mask_index,
        past,
        num_heads=num_heads,
        do_rotary=do_rotary,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@operator("com.microsoft.QEmbedLayerNormalization", outputs=2)
def embedding(
    ids: Indices,
    segments: Indices | None,
    words: Value,
    places: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    words_scale: Value,
    places_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    words_zero: Value,
    places_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    """Fusion moves each table's dequantisation after its lookup."""
    if segment_table is not None:
        require(segment_scale is not None, "its segments' table has no scale")
        assert segment_scale is not None
        segment_table = dequantize(segment_table, segment_scale, segment_zero)
    return embed_layer_norm(
        ids,
        segments,
        dequantize(words, words_scale, words_zero),
        dequantize(places, places_scale, places_zero),
        segment_table,
        dequantize(gamma, gamma_scale, gamma_zero),
        dequantize(beta, beta_scale, beta_zero),
        mask,
        epsilon=epsilon,
    )[:2]


def _by_gate(parameter: Value, ways: int, gates: int) -> Value:
    """Return a scale or a zero point for each gate of each direction, where one may cover a direction."""
    require(parameter.size in (ways, ways * gates), "it needs a scale and a zero for each direction or gate")
    return reshape(
        broadcast_to(reshape(parameter, (ways, parameter.size // ways)), (ways, gates)), (ways * gates,)
    )


def _gate_rows(
    w: Value, w_scale: Value, w_zero: Value, r: Value, r_scale: Value, r_zero: Value, bias: Value | None
) -> dict[str, Value]:
    """Return the weights with a row for each gate, their scales and zeros, and the sum of both biases."""
    ways, _, gates = w.shape
    rows = {"w": w, "r": r}
    rows = {name: reshape(turned(x), (ways * gates, x.shape[1])) for name, x in rows.items()}
    parameters = {"w_scale": w_scale, "w_zero": w_zero, "r_scale": r_scale, "r_zero": r_zero}
    rows |= {name: _by_gate(x, ways, gates) for name, x in parameters.items()}
    if bias is not None:
        require(bias.shape == (ways, 2 * gates), f"the bias must be ({ways}, {2 * gates})")
        rows["bias"] = reshape(
            add(*(sliced(bias, 1, slice(at, at + gates)) for at in (0, gates))), (ways * gates,)
        )
    return rows


@operator("com.microsoft.DynamicQuantizeLSTM", outputs=3)
def dynamic_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Indices | None,
    first_h: Value | None,
    first_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: Activations = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Flag = 0,
) -> tuple[Value, ...]:
    functions = activations_of(activations, activation_alpha, activation_beta)
    brick = bricks.QuantizedLstm(direction, False, functions, clip, bool(input_forget))
    require(x.ndim == w.ndim == r.ndim == 3, "the input and the weights must have three axes")
    require(
        hidden_size in (0, r.shape[1]), f"hidden_size is {hidden_size}, but the weights have {r.shape[1]}"
    )
    rows = remembered(_gate_rows, w, w_scale, w_zero, r, r_scale, r_zero, bias)
    given = dynamic_product(x, turned(rows["w"]), rows["w_scale"], rows["w_zero"], rows.get("bias"))
    weights = rows["r"], rows["r_scale"], rows["r_zero"]
    return run_layer(brick, r.shape[1], given, weights, lengths, [first_h, first_c], peepholes)
