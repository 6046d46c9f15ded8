"""The steps that encoders need besides those of `hwrt.bricks.layers`."""

from collections.abc import Iterable, Iterator
from typing import Any

from hwrt.bricks import Embedding, FusedLinear, Gelu, LayerNorm, Relu, Silu, Symbol, Tanh
from hwrt.bricks.layers import Rotation, Weights
from hwrt.llm.architectures.inputs import Batch
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.architectures.rotation import Rotations

ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(("gelu", "gelu_python"), Gelu()),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Gelu("tanh")),
    **dict.fromkeys(("silu", "swish"), Silu()),
    "relu": Relu(),
}
"""By transformers' names."""
HEAD_ACTIVATIONS = ACTIVATIONS | {"tanh": Tanh()}
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


def shapes_of(
    part: str, shape: tuple[int, ...], has_bias: bool = True
) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield f"{part}.weight", shape
    if has_bias:
        yield f"{part}.bias", shape[:1]


def part_of(w: Any, name: str) -> Any:
    """Return a part by a name that may have dots."""
    for step in name.split("."):
        w = w[step]
    return w


def layer_norm(x: Any, w: Weights, eps: float, name: str) -> Any:
    return LayerNorm(eps)(x, w.weight, *([w.bias] if "bias" in w else []), name=w.step(name))


def biased_linear(x: Any, w: Weights, name: str, *residual: Any, activation: Any = None) -> Any:
    """Project rows and add the bias and any residual, in one step with the activation."""
    return FusedLinear(activation)(x, w.weight, w.bias, *residual, name=w.step(name))


def rotations(batch: Batch, ropes: Iterable[RopeSettings], head_size: int) -> dict[Any, Rotation]:
    """Return the angles of the rows for each of the settings."""
    distinct = Rotations(ropes, head_size)
    return distinct.angles(distinct.frequencies(), batch)


def wanted_rows(wanted: Symbol | None, *values: Any) -> list[Any]:
    """Keep only the wanted rows. The last layer may after its attention, as no later step mixes rows."""
    return [each if wanted is None else Embedding()(wanted, each, name="wanted_rows") for each in values]
