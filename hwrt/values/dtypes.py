"""Element types: NumPy's, bfloat16, and formats that store values in blocks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from hwrt.values import blocks
from hwrt.values.errors import InvalidInputError

Array: TypeAlias = NDArray[Any]
_Codec: TypeAlias = Callable[[Array], Array]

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
    encode: _Codec | None = field(default=None, kw_only=True)
    """Float32 values of shape (..., block) to records of shape (...). Block formats only."""
    decode: _Codec | None = field(default=None, kw_only=True)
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
    def is_narrow_float(self) -> bool:
        """Whether it is a float that is less precise than float32, in which it is computed."""
        return self.epsilon > float32.epsilon

    @property
    def is_integer(self) -> bool:
        return self.storage.kind in "iu"

    @staticmethod
    def of(like: "DType | DTypeLike") -> "DType":
        """Return the dtype in which hwrt holds values of `like`: its own, but int32 for int16 and uint16."""
        if isinstance(like, DType):
            return like
        try:
            return _KNOWN.get(like) or _KNOWN[np.dtype(like).newbyteorder("=")]
        except (KeyError, TypeError, ValueError):
            names = ", ".join(key for key in _KNOWN if isinstance(key, str) and key != "opaque")
            raise InvalidInputError(f"dtype {like} is not supported. Use one of: {names}") from None


def _in_blocks(
    name: str, record: np.dtype[Any], block: int, steps: float, reach: int, encode: _Codec
) -> DType:
    """Define a block format.

    A block's largest value is `steps` steps from zero, and at most `reach` times a float16.
    """
    return DType(name, record, 1 / steps, block, encode=encode, decode=blocks.decode, largest=reach * 65504)


float64 = DType("float64", np.dtype(np.float64), 2.0**-52)
float32 = DType("float32", np.dtype(np.float32), 2.0**-23)
float16 = DType("float16", np.dtype(np.float16), 2.0**-10)
bfloat16 = DType("bfloat16", np.dtype(ml_dtypes.bfloat16), 2.0**-7)
int64 = DType("int64", np.dtype(np.int64))
int32 = DType("int32", np.dtype(np.int32))
uint64 = DType("uint64", np.dtype(np.uint64))
uint32 = DType("uint32", np.dtype(np.uint32))
int8 = DType("int8", np.dtype(np.int8))
uint8 = DType("uint8", np.dtype(np.uint8))
bool_ = DType("bool", np.dtype(np.bool_))
opaque = DType("opaque", np.dtype([("value", object)]))
"""One Python object that only a backend understands, such as an array of strings, or one of any shape."""
q8_0 = _in_blocks("q8_0", blocks.Q8_0, 32, 127, 127, blocks.encode_q8_0)
q4_0 = _in_blocks("q4_0", blocks.Q4_0, 32, 8, 8, blocks.encode_q4_0)
q5_0 = _in_blocks("q5_0", blocks.Q5_0, 32, 16, 16, blocks.encode_q5_0)
q4_k = _in_blocks("q4_k", blocks.Q4_K, 256, 7.5, 63, blocks.encode_q4_k)
q5_k = _in_blocks("q5_k", blocks.Q5_K, 256, 15.5, 63, blocks.encode_q5_k)
q6_k = _in_blocks("q6_k", blocks.Q6_K, 256, 32, 32 * 127, blocks.encode_q6_k)

BLOCK_FORMATS = (q8_0, q4_0, q5_0, q4_k, q5_k, q6_k)
BUILT_IN_DTYPES = frozenset(
    {float32, float16, bfloat16, int64, int32, uint32, int8, uint8, bool_, *BLOCK_FORMATS}
)
"""What a device holds unless it says otherwise."""
WIDE_DTYPES = frozenset({float64, uint64})
"""What a device or a kernel gets only if it declares them."""

_KNOWN |= {np.dtype(np.int16): int32, np.dtype(np.uint16): int32}


def precision_of(dtypes: Iterable[DType]) -> DType | None:
    """Return the floats in which work on these dtypes is computed, or `None` if none is a float."""
    floats = {dtype for dtype in dtypes if dtype.is_float}
    return float64 if float64 in floats else float32 if floats else None
