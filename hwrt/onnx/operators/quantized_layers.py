"""The quantised forms of ONNX Runtime's fused layers, built on their float forms."""

from typing import Literal

from hwrt.bricks import require
from hwrt.onnx.operators.fused_attention import packed_attention
from hwrt.onnx.operators.fused_layers import embed_layer_norm
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.quantization import dequantize, quantize_dynamically
from hwrt.onnx.operators.quantized_products import product_to_floats
from hwrt.onnx.operators.recurrent import Direction, lstm
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import Indices, Value, broadcast_to, reshape, sliced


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


def _gate_weights(weight: Value, scale: Value, zero: Value) -> Value:
    """From (directions, inputs, gates), with a scale for each direction or gate, to what `LSTM` takes."""
    directions, inputs, gates = weight.shape
    shape = (directions, scale.size // directions, 1)
    scale, zero = (broadcast_to(reshape(x, shape), (directions, gates, 1)) for x in (scale, zero))
    return dequantize(turned(weight), scale, zero, axis=2, block_size=inputs)


@operator("com.microsoft.DynamicQuantizeLSTM", outputs=3)
def dynamic_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    first_h: Value | None,
    first_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
) -> tuple[Value, ...]:
    return lstm(
        dequantize(*quantize_dynamically(x)),
        _gate_weights(w, w_scale, w_zero),
        _gate_weights(r, r_scale, r_zero),
        bias,
        lengths,
        first_h,
        first_c,
        peepholes,
        direction=direction,
        hidden_size=hidden_size,
    )
