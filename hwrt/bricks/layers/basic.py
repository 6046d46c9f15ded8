"""Layers of a single step. The `name` of each is that of its node, after the label of its weights."""

from typing import Any

from hwrt.bricks.arithmetic import Add
from hwrt.bricks.layers.weights import Weights, weights_then_biases
from hwrt.bricks.layout import Reshape
from hwrt.bricks.normalization import RmsNorm
from hwrt.bricks.projections import Linear


def linear(x: Any, w: Weights, name: str) -> Any:
    """Project rows by `w.weight`, and add `w.bias` if there is one."""
    return Linear()(x, *weights_then_biases(w), name=w.step(name))


def rms_norm(x: Any, w: Weights, eps: float, name: str) -> Any:
    return RmsNorm(eps)(x, w.weight, name=w.step(name))


def norm_heads(x: Any, w: Weights, eps: float, name: str) -> Any:
    """Apply `rms_norm` to each part of a row that is as long as the weight."""
    width, size = x.shape[1], w.weight.shape[0]
    heads = Reshape((-1, width // size, size))(x, name=w.step(f"{name}_heads"))
    return Reshape((-1, width))(rms_norm(heads, w, eps, f"{name}_norm"), name=w.step(f"{name}_rows"))


def residual(x: Any, added: Any, w: Weights, name: str) -> Any:
    return Add()(x, added, name=w.step(name))
