"""ONNX's operators as functions of bricks, a family to a file."""

from hwrt.onnx.operators import (  # noqa: F401
    attention,
    bits,
    categories,
    cropping,
    elementwise,
    features,
    fused_attention,
    fused_experts,
    fused_layers,
    gguf_blocks,
    grid_sample,
    grouped_queries,
    images,
    indexing,
    layout,
    linear_attention,
    linear_models,
    listed_trees,
    normalization,
    optionals,
    packed_weights,
    pooling,
    products,
    quantization,
    quantized_layers,
    quantized_products,
    random,
    recurrent,
    reductions,
    resizing,
    selection,
    sequences,
    signals,
    sorting,
    support_vectors,
    suppression,
    training,
    transcendental,
    trees,
    windows,
)
from hwrt.onnx.operators.old_forms import operator_in
from hwrt.onnx.operators.registry import OPERATORS, Operator

OLDEST_OPSET = 7
NEWEST_OPSET = 29
"""An operator that a later opset changes is refused there."""

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "OPERATORS", "Operator", "operator_in"]
