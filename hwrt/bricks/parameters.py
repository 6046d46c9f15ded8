"""Find the parameters of a brick that a backend was not written for, and would silently ignore."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

from hwrt.bricks.base import Brick
from hwrt.values.spec import Spec

API_1_PARAMETERS: Mapping[str, tuple[str, ...]] = {
    "Argmax": ("axis", "keepdims"),
    "Argmin": ("axis", "keepdims"),
    "AvgPool2d": ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"),
    "BatchNorm": ("eps",),
    "BroadcastTo": ("shape",),
    "Cast": ("dtype",),
    "Clip": ("min", "max"),
    "Concatenate": ("axis",),
    "Conv2d": ("stride", "padding", "dilation", "groups"),
    "ElementwiseChain": ("steps",),
    "Elu": ("alpha",),
    "FusedConv2d": ("stride", "padding", "dilation", "groups", "activation"),
    "FusedLinear": ("activation",),
    "Gelu": ("approximate",),
    "LayerNorm": ("eps", "normalized_shape"),
    "LeakyRelu": ("negative_slope",),
    "LogSoftmax": ("axis",),
    "Max": ("axis", "keepdims"),
    "MaxPool2d": ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "Mean": ("axis", "keepdims"),
    "Min": ("axis", "keepdims"),
    "MultiHeadAttention": ("heads", "scale"),
    "PagedAttention": ("scale",),
    "RaggedAttention": ("heads", "scale"),
    "RaggedPool": ("mode",),
    "Reshape": ("shape",),
    "RmsNorm": ("eps",),
    "Rope": ("pairs",),
    "ScaledDotProductAttention": ("is_causal", "scale"),
    "Slice": ("_parts",),
    "Softmax": ("axis",),
    "Sum": ("axis", "keepdims"),
    "Take": ("axis",),
    "TopKRouter": ("k", "normalize"),
    "Transpose": ("axes",),
}
"""The parameters that each built-in brick had in version 1 of the plugin API. Never add to this table.

A backend that declares nothing is taken to handle these. So a parameter that a brick gains later needs no
entry anywhere: it reaches such a backend only at its default value.
"""


def unhandled_parameter(
    brick: Brick, declared: Mapping[str, Collection[str]], inputs: Sequence[Spec] = ()
) -> str | None:
    """Name a parameter that is not at its default and that a backend does not handle, if there is one.

    `declared` has the parameters that the backend handles, by the name of the brick's class. Bricks that are
    parameters of this one, as in a fused brick, are checked too. So are the brick's `later_features`, if its
    `inputs` are given.
    """
    kind = type(brick)
    handled = declared.get(kind.__name__, _assumed(kind))
    for feature in brick.later_features(*inputs) if inputs else ():
        if feature not in (handled or ()):
            return f"{kind.__name__}.{feature}"
    for field in _fields(kind):
        value = getattr(brick, field.name)
        if handled is not None and field.name not in handled and not _is_default(field, value):
            return f"{kind.__name__}.{field.name}"
    return next(filter(None, (unhandled_parameter(inner, declared) for inner in brick.inner_bricks())), None)


@functools.cache
def _fields(kind: type) -> "tuple[dataclasses.Field[object], ...]":
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()


@functools.cache
def _assumed(kind: type[Brick]) -> Collection[str] | None:
    """Return what a backend that declares nothing handles. `None` means all parameters."""
    if kind.__module__.startswith("hwrt.bricks."):
        return API_1_PARAMETERS.get(kind.__name__, ())
    return kind.original_parameters


def _is_default(field: "dataclasses.Field[object]", value: object) -> bool:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return value is default or (isinstance(value, int | float | str | tuple | Brick) and value == default)
