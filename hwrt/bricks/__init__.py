"""Bricks: operations that know their output shapes and their right answer."""

from hwrt.bricks.activations import (
    Elu,
    Gelu,
    Hardsigmoid,
    Hardswish,
    LeakyRelu,
    Relu,
    Sigmoid,
    Silu,
    Softplus,
)
from hwrt.bricks.arithmetic import (
    Add,
    Divide,
    FloorDivide,
    Maximum,
    Minimum,
    Multiply,
    Power,
    Remainder,
    Subtract,
)
from hwrt.bricks.assertions import Assertion, bounds, budget_met, custom, equiv_scalar, no_inf, no_nan
from hwrt.bricks.attention import MultiHeadAttention, ScaledDotProductAttention
from hwrt.bricks.base import Brick, BrickVerification, Portion
from hwrt.bricks.budget import Cost, TokenBudget
from hwrt.bricks.casts import Cast, Quantize
from hwrt.bricks.chain import ElementwiseChain
from hwrt.bricks.cumulative import CumProd, CumSum
from hwrt.bricks.experts import ExpertFeedForward, ExpertGatedLinear, ExpertLinear
from hwrt.bricks.fourier import Fft
from hwrt.bricks.functions import (
    Abs,
    Ceil,
    Clip,
    Cos,
    Erf,
    Exp,
    Floor,
    Log,
    Negative,
    Reciprocal,
    Round,
    Rsqrt,
    Sign,
    Sin,
    Sqrt,
    Square,
    Tanh,
)
from hwrt.bricks.fused import FusedConv1d, FusedConv2d, FusedLinear
from hwrt.bricks.fused_projection import FusedProjection
from hwrt.bricks.gated import GatedFeedForward, GatedLinear
from hwrt.bricks.indexing import Embedding, Scatter, Take, TakeAlongAxis
from hwrt.bricks.layout import BroadcastTo, Concatenate, Reshape, Slice, Transpose
from hwrt.bricks.linear_attention import LinearAttention
from hwrt.bricks.logic import (
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    Equal,
    Greater,
    GreaterEqual,
    Invert,
    Less,
    LessEqual,
    LogicalAnd,
    LogicalNot,
    LogicalOr,
    NotEqual,
    Where,
)
from hwrt.bricks.naming import scope
from hwrt.bricks.noise import RandomNormal, RandomUniform
from hwrt.bricks.normalization import BatchNorm, LayerNorm, LogSoftmax, RmsNorm, Softmax
from hwrt.bricks.operands import broadcast as broadcast_shapes
from hwrt.bricks.packed_linear import PackedLinear
from hwrt.bricks.paged_attention import PagedAttention, StoreKv
from hwrt.bricks.products import Dot, MatMul
from hwrt.bricks.projections import GroupedLinear, Linear, QkvProjection
from hwrt.bricks.quantization import DequantizeLinear, DynamicQuantizeLinear, QuantizedAdd, QuantizeLinear
from hwrt.bricks.quantized_products import QuantizedConv, QuantizedLinear
from hwrt.bricks.quantized_rnn import QuantizedLstm
from hwrt.bricks.ragged import DisentangledAttention, RaggedAttention, RaggedPool
from hwrt.bricks.recurrent import CausalConv1d, GatedDeltaRule
from hwrt.bricks.reductions import Argmax, Argmin, Max, Mean, Min, Sum
from hwrt.bricks.regions import RoiAlign
from hwrt.bricks.rnn import RNN_ACTIVATIONS, Gru, Lstm, Rnn
from hwrt.bricks.rotary import Rope, RopeAngles
from hwrt.bricks.routing import TopGroups, TopKRouter
from hwrt.bricks.sizing import array_from_sizes, has_sizes, map_sizes, size_from_sizes
from hwrt.bricks.sorting import TopK
from hwrt.bricks.symbol import Symbol
from hwrt.bricks.transformer_layer import TransformerLayer
from hwrt.bricks.windows import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from hwrt.values.errors import require
from hwrt.values.pacing import give_way
from hwrt.values.sizes import Size, guarding_text, surely_equal

__all__ = [
    "RNN_ACTIVATIONS",
    "Abs",
    "Add",
    "Argmax",
    "Argmin",
    "Assertion",
    "AvgPool2d",
    "BatchNorm",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "Brick",
    "BrickVerification",
    "BroadcastTo",
    "Cast",
    "CausalConv1d",
    "Ceil",
    "Clip",
    "Concatenate",
    "Conv1d",
    "Conv2d",
    "Cos",
    "Cost",
    "CumProd",
    "CumSum",
    "DequantizeLinear",
    "DisentangledAttention",
    "Divide",
    "Dot",
    "DynamicQuantizeLinear",
    "ElementwiseChain",
    "Elu",
    "Embedding",
    "Equal",
    "Erf",
    "Exp",
    "ExpertFeedForward",
    "ExpertGatedLinear",
    "ExpertLinear",
    "Fft",
    "Floor",
    "FloorDivide",
    "FusedConv1d",
    "FusedConv2d",
    "FusedLinear",
    "FusedProjection",
    "GatedDeltaRule",
    "GatedFeedForward",
    "GatedLinear",
    "Gelu",
    "Greater",
    "GreaterEqual",
    "GroupedLinear",
    "Gru",
    "Hardsigmoid",
    "Hardswish",
    "Invert",
    "LayerNorm",
    "LeakyRelu",
    "Less",
    "LessEqual",
    "Linear",
    "LinearAttention",
    "Log",
    "LogSoftmax",
    "LogicalAnd",
    "LogicalNot",
    "LogicalOr",
    "Lstm",
    "MatMul",
    "Max",
    "MaxPool2d",
    "Maximum",
    "Mean",
    "Min",
    "Minimum",
    "MultiHeadAttention",
    "Multiply",
    "Negative",
    "NotEqual",
    "PackedLinear",
    "PagedAttention",
    "Portion",
    "Power",
    "QkvProjection",
    "Quantize",
    "QuantizeLinear",
    "QuantizedAdd",
    "QuantizedConv",
    "QuantizedLinear",
    "QuantizedLstm",
    "RaggedAttention",
    "RaggedPool",
    "RandomNormal",
    "RandomUniform",
    "Reciprocal",
    "Relu",
    "Remainder",
    "Reshape",
    "RmsNorm",
    "Rnn",
    "RoiAlign",
    "Rope",
    "RopeAngles",
    "Round",
    "Rsqrt",
    "ScaledDotProductAttention",
    "Scatter",
    "Sigmoid",
    "Sign",
    "Silu",
    "Sin",
    "Size",
    "Slice",
    "Softmax",
    "Softplus",
    "Sqrt",
    "Square",
    "StoreKv",
    "Subtract",
    "Sum",
    "Symbol",
    "Take",
    "TakeAlongAxis",
    "Tanh",
    "TokenBudget",
    "TopGroups",
    "TopK",
    "TopKRouter",
    "TransformerLayer",
    "Transpose",
    "Where",
    "array_from_sizes",
    "bounds",
    "broadcast_shapes",
    "budget_met",
    "custom",
    "equiv_scalar",
    "give_way",
    "guarding_text",
    "has_sizes",
    "map_sizes",
    "no_inf",
    "no_nan",
    "require",
    "scope",
    "size_from_sizes",
    "surely_equal",
]
