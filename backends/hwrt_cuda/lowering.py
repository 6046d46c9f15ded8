"""Which nodes have kernels. Each family's own module has its launches."""

from collections.abc import Callable

from hwrt import bricks
from hwrt.graph import Node
from hwrt.hardware import Lowering, LoweringTable
from hwrt_cuda import (
    along_axis,
    attention,
    elementwise,
    experts,
    fourier,
    layout,
    noise,
    normalization,
    products,
    projections,
    quantized,
    ragged,
    recurrent,
    reductions,
    regions,
    rnn,
    windows,
)
from hwrt_cuda.epilogues import FUSED_PRODUCTS, apart
from hwrt_cuda.steps import KernelLaunch, Lower, Target

_REFUSALS: dict[type[bricks.Brick], Callable[[Node], str | None]] = {
    bricks.CausalConv1d: recurrent.refusal,
    bricks.GatedDeltaRule: recurrent.refusal,
    bricks.PagedAttention: attention.cache_refusal,
    bricks.Slice: layout.slice_refusal,
    bricks.StoreKv: attention.cache_refusal,
    bricks.TopKRouter: experts.router_refusal,
    **dict.fromkeys(windows.LOWERINGS, windows.refusal),
}
_LAYER = ("direction", "batch_first", "activations", "clip")
_SLIDING = ("stride", "padding", "dilation", "groups")
_PARAMETERS: dict[type[bricks.Brick], tuple[str, ...]] = {
    bricks.CausalConv1d: ("activation",),
    bricks.Conv1d: _SLIDING,
    **dict.fromkeys((bricks.CumProd, bricks.CumSum), ("axis", "exclusive", "reverse")),
    bricks.DequantizeLinear: ("axis", "block"),
    bricks.DisentangledAttention: ("heads", "scale"),
    bricks.ExpertGatedLinear: ("activation", "limit", "biases"),
    bricks.ExpertLinear: ("biases",),
    bricks.Fft: ("length", "inverse", "onesided"),
    bricks.FusedConv1d: (*_SLIDING, "activation", "input_slope"),
    bricks.FusedProjection: ("projection", "eps", "adds_residual", "biases"),
    bricks.GatedDeltaRule: ("sharing",),
    bricks.GatedLinear: ("activation", "limit", "biases"),
    bricks.Gru: (*_LAYER, "linear_before_reset"),
    bricks.LinearAttention: ("scale", "keeps_states"),
    bricks.Lstm: (*_LAYER, "input_forget"),
    bricks.MultiHeadAttention: ("heads", "scale", "fill", "softmax"),
    bricks.PackedLinear: ("bits", "block", "rounds", "activation"),
    bricks.PagedAttention: ("scale", "window", "softcap", "sinks", "value_dim"),
    bricks.QkvProjection: ("biases",),
    bricks.QuantizedAdd: ("limits",),
    bricks.QuantizedConv: (*_SLIDING, "activation", "channels_last"),
    bricks.QuantizedLinear: ("activation",),
    bricks.QuantizedLstm: (*_LAYER, "input_forget"),
    bricks.QuantizeLinear: ("axis", "block", "limits"),
    bricks.RaggedAttention: ("heads", "scale", "is_causal", "window", "kv_heads"),
    bricks.RandomNormal: ("shape",),
    bricks.RandomUniform: ("shape",),
    bricks.Rnn: _LAYER,
    bricks.RoiAlign: ("output_size", "spatial_scale", "sampling_ratio", "aligned", "mode"),
    bricks.Rope: ("pairs", "head_dim"),
    bricks.ScaledDotProductAttention: ("is_causal", "scale", "fill", "softmax"),
    bricks.Scatter: ("axis", "reduction"),
    bricks.StoreKv: ("value_dim",),
    bricks.TakeAlongAxis: ("axis",),
    bricks.TopGroups: ("groups", "keep"),
    bricks.TopK: ("k", "axis", "largest"),
    bricks.TopKRouter: ("k", "normalize", "scores"),
}
_FAMILIES = (
    *(along_axis, attention, elementwise, experts, fourier, layout, noise, normalization, products),
    *(projections, quantized, ragged, recurrent, reductions, regions, rnn, windows),
)


def _in_parts(node: Node, target: Target) -> list[KernelLaunch]:
    parts = apart(node, target)
    return [launch for part in parts for launch in LOWERINGS[type(part.brick)].lower(part, target)]


LOWERINGS: LoweringTable[Lower] = LoweringTable(
    (kind, Lowering(lower, _PARAMETERS.get(kind), _REFUSALS.get(kind)))
    for table in (*(family.LOWERINGS for family in _FAMILIES), dict.fromkeys(FUSED_PRODUCTS, _in_parts))
    for kind, lower in table.items()
)


def refusal(node: Node, target: Target) -> str | None:
    if "float64" in node.dtypes and node.brick != bricks.Cast("float32"):
        return "it can only round float64 to float32"
    if type(node.brick) in FUSED_PRODUCTS:
        return next(filter(None, (refusal(part, target) for part in apart(node, target))), None)
    reason = LOWERINGS.refusal(node)
    return reason or (
        projections.refusal(node, target) if type(node.brick) in projections.LOWERINGS else None
    )
