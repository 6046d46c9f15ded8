"""Bricks as ONNX's operators, a family to a file. Nothing here imports `onnx`, which is slow to import."""

from hwrt.onnx.exporter import (  # noqa: F401
    attention,
    elementwise,
    experts,
    foreign,
    indexing,
    layout,
    normalization,
    products,
    quantized,
    recurrent,
    reductions,
    windows,
)
from hwrt.onnx.exporter.translations import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
