"""Check a call's inputs against what a program takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.graph.tracing import name_of
from hwrt.runtime.tensors import Tensors
from hwrt.values.arrays import as_array
from hwrt.values.dtypes import Array
from hwrt.values.errors import InvalidInputError, locate
from hwrt.values.memory import Tensor
from hwrt.values.spec import Spec

Operand = Array | Tensor | Spec


class Inputs(NamedTuple):
    """A call's inputs, in the program's order. A `Spec` stands for one that has no values yet."""

    operands: tuple[Operand, ...]
    specs: tuple[Spec, ...]
    rows: dict[str, int]
    """The count of each ragged axis."""


class Signature:
    """The inputs' names and ragged axes, as the `example` call shows them."""

    def __init__(self, work: Callable[..., Any], example: Sequence[Any] | None) -> None:
        self._work = work
        self.keywords: tuple[str, ...] | None = None
        """The names under which the function gets its inputs, if it was captured with a mapping."""
        self._axes: tuple[str | None, ...] | None = None
        if example is not None:
            if _is_mapping(example) and not isinstance(work, Brick):
                self.keywords = tuple(example[0])
            self._axes = tuple(x.ragged if isinstance(x, Spec) else None for x in self._in_order(example))

    def bind(self, given: Sequence[Any]) -> Inputs:
        operands = tuple(self._operand(at, x) for at, x in enumerate(self._in_order(given)))
        axes = (None,) * len(operands) if self._axes is None else self._axes
        if len(operands) != len(axes):
            names = f": {list(self.keywords)}" if self.keywords else ""
            raise InvalidInputError(
                f"{name_of(self._work)} takes {len(axes)} inputs, not {len(operands)}{names}"
            )
        specs, rows = [], dict[str, int]()
        for operand, axis in zip(operands, axes, strict=True):
            spec = spec_of(operand)
            if spec.ragged != axis:
                spec = spec.with_rows(spec.shape[0], axis) if spec.shape else Spec((), spec.dtype, axis)
            if axis is not None and rows.setdefault(axis, spec.shape[0]) != spec.shape[0]:
                raise InvalidInputError(
                    f"inputs that share the ragged axis {axis!r} have {rows[axis]} and {spec.shape[0]} rows"
                )
            specs.append(spec)
        return Inputs(operands, tuple(specs), rows)

    def _operand(self, at: int, given: Any) -> Operand:
        try:
            return given if isinstance(given, Tensor | Spec) else as_array(given)
        except InvalidInputError as error:
            if self.keywords and at < len(self.keywords):
                locate(error, f"the input {self.keywords[at]!r}")
            raise

    def _in_order(self, given: Sequence[Any]) -> Sequence[Any]:
        if not _is_mapping(given):
            return given
        named: Mapping[str, Any] = given[0]
        names = self.keywords
        if names is None:
            function = self._work.infer if isinstance(self._work, Brick) else self._work
            names = tuple(inspect.signature(function).parameters)[: (self._axes and len(self._axes)) or None]
        if set(named) != set(names):
            faults = [f"{name!r} is missing" for name in names if name not in named]
            faults += [f"{name!r} is not one of them" for name in named if name not in names]
            raise InvalidInputError(
                f"{name_of(self._work)} takes the inputs {list(names)}, but {' and '.join(faults)}"
            )
        return [named[name] for name in names]


async def share_inputs(given: Sequence[Any], tensors: Tensors) -> Sequence[Any]:
    """The inputs, with a tensor in place of each that another library holds on a device."""
    if _is_mapping(given):
        return [{name: await tensors.shared(value) for name, value in given[0].items()}]
    return [value if type(value) is np.ndarray else await tensors.shared(value) for value in given]


def spec_of(operand: Operand) -> Spec:
    if isinstance(operand, Spec):
        return operand
    return operand.spec if isinstance(operand, Tensor) else Spec.of(operand)


def _is_mapping(inputs: Sequence[Any]) -> bool:
    return len(inputs) == 1 and isinstance(inputs[0], Mapping)
