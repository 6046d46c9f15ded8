"""Operators as they were before opset 11, and those that the standard has dropped since.

An attribute that a later opset made an input of the same name needs nothing here. The parser moves it.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import clip
from hwrt.onnx.operators.layout import pad
from hwrt.onnx.operators.normalization import batch_norm
from hwrt.onnx.operators.registry import OPERATORS, F, Flag, Operator, operator
from hwrt.onnx.operators.resizing import resize
from hwrt.onnx.values import Ints, Known, Value, add, along, apply, as_matrix, multiply, padded, reshape

_OLD_FORMS: dict[str, tuple[int, Operator]] = {}

OPERATORS["DynamicSlice"] = OPERATORS["Slice"]
OPERATORS["Scatter"] = OPERATORS["ScatterElements"]


def operator_in(opset: int, kind: str) -> Operator:
    """Return an operator in the form that it has in this opset."""
    until, old = _OLD_FORMS.get(kind, (0, OPERATORS[kind]))
    return old if opset < until else OPERATORS[kind]


def _before(opset: int, name: str, outputs: int = 1) -> Callable[[F], F]:
    def register(function: F) -> F:
        _OLD_FORMS[name] = opset, Operator(function, outputs)
        return function

    return register


@_before(11, "Clip")
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return clip(x, *(None if limit is None else np.array(limit, np.float32) for limit in (min, max)))


@_before(11, "Pad")
def pad_by_attributes(
    x: Value, pads: Known, *, mode: Literal["constant", "reflect", "edge"] = "constant", value: float = 0.0
) -> Value:
    return pad(x, pads, np.array(value, np.float32) if value else None, mode=mode)


@_before(11, "Resize")
@operator("Upsample")
def upsample(x: Value, scales: Known, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest") -> Value:
    """As in ONNX Runtime, the nearest entry is the one before, but on an axis that shrinks the one after."""
    if mode != "nearest":
        return resize(x, None, scales, coordinate_transformation_mode="asymmetric", mode="linear")
    x = resize(
        x, None, np.minimum(scales, 1), coordinate_transformation_mode="asymmetric", nearest_mode="ceil"
    )
    return resize(
        x, None, np.maximum(scales, 1), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


@_before(9, "BatchNormalization", outputs=3)
def batch_norm_by_place(
    x: Value,
    scale: Value,
    bias: Value,
    centre: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Flag = 1,
    opset: int,
    outputs: int,
) -> tuple[Value, ...]:
    """Unless `spatial`, each place in each channel has statistics of its own."""
    vectors = (reshape(each, (each.size,)) for each in (scale, bias, centre, variance))
    result, *running = batch_norm(
        x if spatial else as_matrix(x, 1),
        *vectors,
        epsilon=epsilon,
        momentum=momentum,
        opset=opset,
        outputs=outputs,
    )
    return reshape(result, x.shape), *(reshape(each, centre.shape) for each in running)


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return add(multiply(x, alpha), beta)


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return multiply(apply(bricks.Tanh(), multiply(x, beta)), alpha)


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return multiply(apply(bricks.Softplus(), multiply(x, beta)), alpha)


@operator("ImageScaler")
def image_scaler(x: Value, *, bias: tuple[float, ...] = (), scale: float = 1.0) -> Value:
    require(x.ndim == 4 and len(bias) in (0, x.shape[1]), "it needs images, and a bias for each channel")
    return add(multiply(x, scale), along(np.array(bias or [0], np.float32), 1, 4))


@operator("Crop")
def crop(x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is a height and a width, in place of the last two."""
    require(x.ndim == len(border) == 4 and len(scale) in (0, 2), "it needs images, and four borders")
    for axis, before, after in ((2, border[1], border[3]), (3, border[0], border[2])):
        after = x.shape[axis] - before - scale[axis - 2] if scale else after
        require(before >= 0 and after >= 0, "the part is not inside the image")
        x = padded(x, axis, -before, -after)
    return x
