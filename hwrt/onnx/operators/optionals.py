"""Optional values inside a graph. One that is there is just its value, and one that is not is `None`."""

import numpy as np

from hwrt import InvalidInputError
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import Like, Value


@operator("Optional")
def optional(x: Value | None = None, *, type: str = "") -> Value | None:
    return x


@operator("OptionalHasElement")
def has_element(x: Like = None) -> Value:
    return np.array(x is not None)


@operator("OptionalGetElement")
def get_element(x: Value | None = None) -> Value:
    if x is None:
        raise InvalidInputError("the optional value is empty")
    return x
