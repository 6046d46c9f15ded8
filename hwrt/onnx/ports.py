"""A model's inputs and outputs, and the check of a call against them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwrt import DType, InvalidInputError, Spec

OPAQUE = DType.of("opaque")


@dataclass(frozen=True)
class Port:
    """An input or an output, as the file declares it."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    """A dynamic axis has a name. `None` is any rank."""

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {axis: size for axis, size in enumerate(self.shape or ()) if isinstance(size, str)}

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


@dataclass(frozen=True)
class OpaquePort:
    """An input or an output that only a backend's nodes touch, such as strings or a list of dicts."""

    name: str
    type: str
    """As ONNX writes it, such as "tensor(string)" or "seq(map(int64,tensor(float)))"."""
    shape: tuple[int | str, ...] | None = None
    dtype: DType = OPAQUE

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return printable(f"{self.name}: {self.type}{sizes}")


Input = Port | OpaquePort
Output = Port | OpaquePort | UntypedPort


def printable(text: str) -> str:
    """Return a name from a file, fit for a terminal."""
    text = text if len(text) <= 300 else f"{text[:300]}…"
    return text if text.isprintable() else repr(text)[1:-1]


def require_fit(ports: Sequence[Input], specs: Sequence[Spec]) -> None:
    """Check the inputs' ranks, fixed sizes and types. Those that were too wide have been narrowed already."""
    for port, x in zip(ports, specs, strict=True):
        if isinstance(port, OpaquePort):
            continue
        pairs = zip(port.shape or (), x.shape, strict=False)
        if port.shape is not None and (
            len(port.shape) != x.ndim or any(isinstance(axis, int) and axis != size for axis, size in pairs)
        ):
            raise InvalidInputError(f"the input {port.name!r} is {x}, but the model takes {port}")
        is_widened = port.dtype.is_float == x.dtype.is_float and (
            x.dtype.is_float or np.can_cast(x.dtype.storage, port.dtype.storage)
        )
        if not is_widened:
            raise InvalidInputError(f"the input {port.name!r} is {x}, but the model takes {port}; convert it")


def disagreement(ports: Sequence[Input], specs: Sequence[Spec], word: str = "") -> str | None:
    """Describe an axis with `word` in its name that has two sizes."""
    sizes: dict[str, tuple[int, str]] = {}
    for port, x in zip(ports, specs, strict=True):
        for axis, size in zip(port.shape or (), x.shape, strict=False):
            if isinstance(axis, str) and word in axis.lower():
                first, other = sizes.setdefault(axis, (size, port.name))
                if size != first:
                    return f"the axis {axis!r} is {size} in the input {port.name!r}, but {first} in {other!r}"
    return None
