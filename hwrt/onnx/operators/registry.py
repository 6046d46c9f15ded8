"""An operator's signature says all that is checked at load, and all that the docs list.

Positional parameters are its inputs, and the model is cut before one typed `Known` if the run computes it.
Keyword-only ones are its attributes, with the types or the `Literal` values that it takes. Two of those come
from the node itself: `opset`, and the count of its `outputs`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import numpy as np

from hwrt.onnx.tensors import STORAGE
from hwrt.onnx.values import Value

F = TypeVar("F", bound=Callable[..., Any])
Flag = Literal[0, 1]
Type = np.dtype[Any]
"""An attribute that holds the number of an element type."""
Key: TypeAlias = Annotated[Value | None, "key"]
"""The last input of an operator that draws random numbers. The run supplies it, and not the file."""
Refused: TypeAlias = Annotated[None, "refused"]
"""An optional input that hwrt lacks. A node that has it is refused at load."""


class Operator:
    """One ONNX operator, with the inputs and attributes that its function takes."""

    def __init__(
        self,
        function: Callable[..., Any],
        outputs: int | None,
        on_host: float | None = None,
    ) -> None:
        self.on_host = on_host
        """If set, the host computes it when a `Known` input comes from the run. Up to so many values of
        input, that is done on the event loop."""
        self.gives_sequence = get_origin(inspect.signature(function).return_annotation) is list
        self.function, self.outputs = function, outputs
        """How many it gives, or `None` for as many as the node names."""
        parameters = inspect.signature(function).parameters.values()
        positional = [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        self.inputs = [each.name for each in positional]
        self.attributes = {each.name: each for each in parameters if each.kind == each.KEYWORD_ONLY}
        self.types = {name for name, each in self.attributes.items() if Type in _choices(each)}
        self.float_defaults: dict[str, Any] = {
            name: float(np.float32(each.default))
            for name, each in self.attributes.items()
            if isinstance(each.default, float)
        }
        """ONNX's attributes are float32, which shows in a float64 model."""
        self.known = {at: each.name for at, each in enumerate(positional) if _is_marked(each, "known")}
        self.like = {at for at, each in enumerate(positional) if _is_marked(each, "like")}
        self.indices = [at for at, each in enumerate(positional) if _is_marked(each, "indices")]
        self.refused = {at: each.name for at, each in enumerate(positional) if _is_marked(each, "refused")}
        self.key = next((at for at, each in enumerate(positional) if _is_marked(each, "key")), None)
        self._required = [
            at
            for at, each in enumerate(positional)
            if each.default is each.empty and type(None) not in _choices(each)
        ]
        self._is_variadic = any(each.kind == each.VAR_POSITIONAL for each in parameters)

    def takes(self, name: str, value: Any) -> bool:
        return name in self.attributes and any(
            _is_of(value, hint) for hint in _choices(self.attributes[name])
        )

    def misfit(self, inputs: Sequence[object], attributes: Mapping[str, Any]) -> str | None:
        required = range(max(len(self._required), len(inputs))) if self._is_variadic else self._required
        if any(at >= len(inputs) or inputs[at] is None for at in required):
            return "lacks an input"
        if len(inputs) > len(self.inputs) and not self._is_variadic:
            return f"has {len(inputs)} inputs, but takes ({', '.join(self.inputs)})"
        missing = (name for name, each in self.attributes.items() if each.default is each.empty)
        return next((f"lacks the attribute {name}" for name in missing if name not in attributes), None)


OPERATORS: dict[str, Operator] = {}


def operator(name: str, outputs: int | None = 1, on_host: float | None = None) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS[name] = Operator(function, outputs, on_host)
        return function

    return register


def _choices(parameter: inspect.Parameter) -> tuple[Any, ...]:
    hint = parameter.annotation
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _is_marked(parameter: inspect.Parameter, mark: str) -> bool:
    return any(get_origin(hint) is Annotated and mark in hint.__metadata__ for hint in _choices(parameter))


def _is_of(value: Any, hint: Any) -> bool:
    origin = get_origin(hint)
    if origin is Literal:
        return isinstance(value, int | str) and value in get_args(hint)
    if origin is tuple:
        return isinstance(value, tuple) and all(type(each) is get_args(hint)[0] for each in value)
    if origin is np.dtype:
        return isinstance(value, int) and value in STORAGE
    return isinstance(value, hint if hint in (int, float, str, type(None)) else np.ndarray)
