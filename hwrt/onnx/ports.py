"""A model's inputs and outputs, and the check of a call against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hwrt import DType, InvalidInputError
from hwrt.bricks import Symbol


@dataclass(frozen=True)
class Port:
    """An input or an output, as the file declares it."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    """A dynamic axis has a name, and inputs that share one have the same size there. `None` is any rank."""

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return printable(f"{self.name}: {self.dtype}[{sizes}]")


@dataclass(frozen=True)
class UntypedPort:
    """An output whose type the file does not declare, as with many inner values. It is given as computed."""

    name: str
    dtype: None = None
    shape: None = None

    def __str__(self) -> str:
        return printable(self.name)


def printable(text: str) -> str:
    """Return a name from a file, fit for a terminal."""
    text = text if len(text) <= 300 else f"{text[:300]}…"
    return text if text.isprintable() else repr(text)[1:-1]


def admit(ports: Sequence[Port], given: Mapping[str, Symbol]) -> list[Symbol]:
    """Return the inputs in the file's order and dtypes."""
    sizes: dict[str, tuple[int, str]] = {}
    for port in ports:
        x = given[port.name]
        if port.shape is None:
            continue
        pairs = list(zip(port.shape, x.shape, strict=False))
        if len(port.shape) != x.ndim or any(isinstance(axis, int) and axis != size for axis, size in pairs):
            raise InvalidInputError(f"the input {port.name!r} is {x.spec}, but the model takes {port}")
        for axis, size in pairs:
            if isinstance(axis, str) and sizes.setdefault(axis, (size, port.name))[0] != size:
                first, other = sizes[axis]
                raise InvalidInputError(
                    f"the axis {axis!r} is {size} in the input {port.name!r}, but {first} in {other!r}"
                )
    return [_converted(port, given[port.name]) for port in ports]


def _converted(port: Port, x: Symbol) -> Symbol:
    """Widen an input. The program has narrowed those that are too wide, after checking their values."""
    if x.dtype == port.dtype:
        return x
    if port.dtype.is_float == x.dtype.is_float and (
        x.dtype.is_float or np.can_cast(x.dtype.storage, port.dtype.storage)
    ):
        return x.astype(port.dtype)
    raise InvalidInputError(f"the input {port.name!r} is {x.spec}, but the model takes {port}; convert it")
