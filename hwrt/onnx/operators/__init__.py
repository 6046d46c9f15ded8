"""ONNX's operators as functions of bricks, a family to a file."""

from hwrt.onnx.operators import (  # noqa: F401
    attention,
    elementwise,
    fused_attention,
    fused_layers,
    grid_sample,
    indexing,
    layout,
    normalization,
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
    suppression,
    windows,
)
from hwrt.onnx.operators.registry import OPERATORS, Operator

OLDEST_OPSET = 11
NEWEST_OPSET = 29
"""An operator that a later opset changes is refused there."""

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "OPERATORS", "Operator"]
