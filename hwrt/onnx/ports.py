"""A model's inputs and outputs, and the check of a call against them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt import Array, DType, InvalidInputError, Spec
from hwrt.bricks import require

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
    storage: np.dtype[Any] | None = None
    """NumPy's dtype, if it is a tensor."""
    dtype: DType = OPAQUE

    def array_of(self, given: Any) -> Array:
        """Return an input as the tensor that the port declares. A value that does not fit is an error."""
        fault = f"the input {self.name!r} does not fit {self}"
        try:
            array = np.asarray(given, object if self.storage == np.dtype(object) else None)
            with np.errstate(all="ignore"):
                typed = array.astype(self.storage, copy=False)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"{fault}: {error}") from None
        if typed.dtype.hasobject:
            require(
                all(isinstance(x, str) for x in typed.flat), f"{fault}: it takes str, in lists of one length"
            )
        elif typed.dtype.kind in "iu" and array.size:
            require(array.dtype.kind in "iub" and (typed == array).all(), f"{fault}: it has other values")
        require(_has_shape(self, typed.shape), f"{fault}: its shape is {list(typed.shape)}")
        return typed

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return printable(f"{self.name}: {self.type}{sizes}")


Input = Port | OpaquePort
Output = Port | OpaquePort | UntypedPort


def printable(text: str) -> str:
    """Return a name from a file, fit for a terminal."""
    text = text if len(text) <= 300 else f"{text[:300]}…"
    return text if text.isprintable() else repr(text)[1:-1]


def _has_shape(port: Input, shape: Sequence[int]) -> bool:
    pairs = zip(port.shape or (), shape, strict=False)
    return port.shape is None or (
        len(port.shape) == len(shape)
        and not any(isinstance(axis, int) and axis != size for axis, size in pairs)
    )


def require_fit(ports: Sequence[Input], specs: Sequence[Spec]) -> None:
    """Check the inputs' ranks, fixed sizes and types. Those that were too wide have been narrowed already."""
    for port, x in zip(ports, specs, strict=True):
        if isinstance(port, OpaquePort):
            continue
        if not _has_shape(port, x.shape):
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
