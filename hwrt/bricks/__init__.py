"""Bricks: operations that know their output shapes and their right answer."""

from hwrt.bricks.assertions import Assertion, bounds, budget_met, custom, equiv_scalar, no_inf, no_nan
from hwrt.bricks.attention import PagedAttention, StoreKv
from hwrt.bricks.base import Brick, BrickVerification
from hwrt.bricks.budget import Cost, TokenBudget
from hwrt.bricks.elementwise import Add, Multiply, Silu
from hwrt.bricks.indexing import Embedding
from hwrt.bricks.normalization import LogSoftmax, RmsNorm, Softmax
from hwrt.bricks.products import GatedFeedForward, GatedLinear, Linear, MatMul, QkvProjection
from hwrt.bricks.rotary import Rope, RopeAngles
from hwrt.bricks.symbol import Symbol
from hwrt.values.errors import require

__all__ = [
    "Add",
    "Assertion",
    "Brick",
    "BrickVerification",
    "Cost",
    "Embedding",
    "GatedFeedForward",
    "GatedLinear",
    "Linear",
    "LogSoftmax",
    "MatMul",
    "Multiply",
    "PagedAttention",
    "QkvProjection",
    "RmsNorm",
    "Rope",
    "RopeAngles",
    "Silu",
    "Softmax",
    "StoreKv",
    "Symbol",
    "TokenBudget",
    "bounds",
    "budget_met",
    "custom",
    "equiv_scalar",
    "no_inf",
    "no_nan",
    "require",
]
