"""Element types: NumPy's, bfloat16, and formats that store values in blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from hwrt.values.errors import InvalidInputError

Array: TypeAlias = NDArray[Any]

_KNOWN: dict[object, "DType"] = {}


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. The set is open: making a `DType` registers its name and its storage.

    A block format packs `block` neighbours of the last axis into one record of a structured NumPy
    dtype, so its host array has a last axis `block` times shorter than the values that it stands for.
    """

    name: str
    storage: np.dtype[Any]
    epsilon: float = 0.0
    """The spacing of values, relative to their size (or to their block's largest). Zero for integers."""
    block: int = 1
    encode: Callable[[Array], Array] | None = field(default=None, kw_only=True)
    """Float32 values of shape (..., block) to records of shape (...). Block formats only."""
    decode: Callable[[Array], Array] | None = field(default=None, kw_only=True)
    largest: float = field(default=3.4e38, kw_only=True)
    """The largest size that a block format holds."""

    def __post_init__(self) -> None:
        _KNOWN[self.name] = _KNOWN[self.storage] = self

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Callable[[str], "DType"], tuple[str]]:
        return DType.of, (self.name,)

    @property
    def is_float(self) -> bool:
        return self.epsilon > 0

    @property
    def is_integer(self) -> bool:
        return self.storage.kind in "iu"

    @staticmethod
    def of(like: "DType | DTypeLike") -> "DType":
        """The dtype in which hwrt holds values of `like`: float32 for float64, int32 for int16."""
        if isinstance(like, DType):
            return like
        try:
            return _KNOWN.get(like) or _KNOWN[np.dtype(like).newbyteorder("=")]
        except (KeyError, TypeError, ValueError):
            names = ", ".join(key for key in _KNOWN if isinstance(key, str))
            raise InvalidInputError(f"dtype {like} is not supported. Use one of: {names}") from None


_Q8_0_RECORD = np.dtype([("scale", "<f2"), ("values", "i1", (32,))])
# The low halves of the bytes are the block's first 16 values, plus 8, and the high halves its last 16.
_Q4_0_RECORD = np.dtype([("scale", "<f2"), ("values", "u1", (16,))])


def _encode_q8_0(blocks: Array) -> Array:
    """GGUF's rounding, to the bit: the largest value maps to ±127, and halves round away from zero."""
    scale = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    scaled = blocks * np.divide(1, scale, out=np.zeros_like(scale), where=scale > 1e-30)
    scaled += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), scaled)
    records = np.empty(blocks.shape[:-1], _Q8_0_RECORD)
    records["scale"], records["values"] = scale[..., 0], scaled
    return records


def _decode_q8_0(records: Array) -> Array:
    values: Array = records["values"] * records["scale"].astype(np.float32)[..., None]
    return values


def _encode_q4_0(blocks: Array) -> Array:
    """GGUF's rounding, to the bit: the value furthest from zero maps to -8."""
    scale = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / np.float32(-8)
    scaled = blocks * np.divide(1, scale, out=np.zeros_like(scale), where=np.abs(scale) > 1e-30)
    nibbles = np.minimum((scaled + np.float32(8.5)).astype(np.uint8), 15)
    records = np.empty(blocks.shape[:-1], _Q4_0_RECORD)
    records["scale"], records["values"] = scale[..., 0], nibbles[..., :16] | nibbles[..., 16:] << 4
    return records


def _decode_q4_0(records: Array) -> Array:
    nibbles = np.concatenate([records["values"] & 15, records["values"] >> 4], -1).view(np.int8)
    values: Array = (nibbles - 8) * records["scale"].astype(np.float32)[..., None]
    return values


float32 = DType("float32", np.dtype(np.float32), 2.0**-23)
float16 = DType("float16", np.dtype(np.float16), 2.0**-10)
bfloat16 = DType("bfloat16", np.dtype(ml_dtypes.bfloat16), 2.0**-7)
int64 = DType("int64", np.dtype(np.int64))
int32 = DType("int32", np.dtype(np.int32))
uint32 = DType("uint32", np.dtype(np.uint32))
int8 = DType("int8", np.dtype(np.int8))
uint8 = DType("uint8", np.dtype(np.uint8))
bool_ = DType("bool", np.dtype(np.bool_))
q8_0 = DType(
    "q8_0", _Q8_0_RECORD, 1 / 127, block=32, encode=_encode_q8_0, decode=_decode_q8_0, largest=127 * 65504
)
q4_0 = DType(
    "q4_0", _Q4_0_RECORD, 1 / 8, block=32, encode=_encode_q4_0, decode=_decode_q4_0, largest=8 * 65504
)

BUILT_IN = frozenset({float32, float16, bfloat16, int64, int32, uint32, int8, uint8, bool_, q8_0, q4_0})

_KNOWN |= {
    np.dtype(np.longdouble): float32,
    np.dtype(np.float64): float32,
    np.dtype(np.int16): int32,
    np.dtype(np.uint16): int32,
    np.dtype(np.uint64): int64,
}
