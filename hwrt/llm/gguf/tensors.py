"""The tensors of a GGUF file, and their types."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from hwrt import Array, DType, ModelError, Spec, convert
from hwrt.llm.checkpoints.files import damaged
from hwrt.llm.checkpoints.reading import read_bytes
from hwrt.llm.checkpoints.tensor import StoredTensor
from hwrt.llm.gguf.header import Header, TensorInfo

FALLBACK = "q8_0"
"""Holds each type that hwrt has no dtype for. None of them has more than 32 steps in a group."""

_DTYPES = {0: "float32", 1: "float16", 30: "bfloat16"}
_DTYPES |= {8: "q8_0", 2: "q4_0", 6: "q5_0", 12: "q4_k", 13: "q5_k", 14: "q6_k"}


@dataclass(frozen=True)
class Encoding:
    """A tensor type of GGUF."""

    number: int
    name: str
    block: int
    block_bytes: int

    @property
    def is_native(self) -> bool:
        return self.number in _DTYPES

    @staticmethod
    def numbered(number: int) -> "Encoding":
        """Look a type up by its number. Raise `ValueError`, with the type's name, if it cannot be decoded."""
        if number in _DTYPES:
            dtype = DType.of(_DTYPES[number])
            return Encoding(number, dtype.name, dtype.block, dtype.storage.itemsize)
        import gguf  # The common files start sooner without it.

        if number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"type {number}")
        kind = gguf.GGMLQuantizationType(number)
        encoding = Encoding(number, kind.name, *gguf.GGML_QUANT_SIZES[kind])
        try:
            encoding.decode(np.zeros((1, encoding.block_bytes), np.uint8))
        except NotImplementedError:
            raise ValueError(kind.name) from None
        return encoding

    def decode(self, data: Array) -> Array:
        """Decode rows of bytes to an array of the same dtype if hwrt has it, and else of float32."""
        if self.is_native:
            return data.view(DType.of(self.name).storage)
        import gguf

        with np.errstate(all="ignore"):
            return gguf.dequantize(data, gguf.GGMLQuantizationType(self.number))


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    """A tensor in a GGUF file."""

    encoding: Encoding
    offset: int
    factors: tuple[float, ...] = ()
    """What its decoded values are multiplied by: one factor, or one for each expert."""

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.encoding.name if self.encoding.is_native else FALLBACK)

    @property
    def foreign_type(self) -> str | None:
        return None if self.encoding.is_native else self.encoding.name

    @property
    def nbytes(self) -> int:
        return self._bytes_of(math.prod(self.shape))

    def chunks(self, times: int = 1) -> list[range]:
        return super().chunks(times) if self.shape[1:] else [range(self.shape[0])]

    def read(self, rows: range) -> Array:
        """Read some rows. A vector is read whole."""
        part = self.part(rows)
        data = read_bytes(self.path, part.offset, part.nbytes, self.name)
        values = self.encoding.decode(data.reshape(*part.shape[:-1], self._bytes_of(part.shape[-1])))
        return (
            values * np.array(part.factors, np.float32).reshape(-1, *[1] * (values.ndim - 1))
            if self.factors
            else values
        )

    def part(self, rows: range) -> "FileTensor":
        skipped = self._bytes_of(rows.start * math.prod(self.shape[1:]))
        factors = self.factors[rows.start : rows.stop] if self.factors[1:] else self.factors
        return replace(
            self, shape=(len(rows), *self.shape[1:]), offset=self.offset + skipped, factors=factors
        )

    def _bytes_of(self, values: int) -> int:
        return values // self.encoding.block * self.encoding.block_bytes


def tensors_of(header: Header) -> list[FileTensor]:
    """List a file's tensors.

    Each is known to lie inside the file and apart from the others, so together they are no larger.
    """
    tensors = sorted((_tensor(header, entry) for entry in header.entries), key=lambda each: each.offset)
    for tensor, following in pairwise(tensors):
        if tensor.offset + tensor.nbytes > following.offset:
            raise damaged(header.path, f"{tensor.name} overlaps {following.name}")
    return tensors


def _tensor(header: Header, entry: TensorInfo) -> FileTensor:
    path, name = header.path, entry.name
    try:
        encoding = Encoding.numbered(entry.type)
    except ValueError as error:
        raise ModelError(f"{path}: {name} is stored as {error}, which hwrt does not implement") from None
    if not all(entry.shape) or entry.shape[-1] % encoding.block:
        raise damaged(path, f"{name} has the shape {entry.shape}, which is not rows of {encoding.name}")
    tensor = FileTensor(name, path, entry.shape, encoding, entry.offset)
    if (end := tensor.offset + tensor.nbytes) > header.file_size:
        raise damaged(path, f"{name} reaches to byte {end:,}, past its end at byte {header.file_size:,}")
    return tensor


def with_factors(tensors: Mapping[str, FileTensor], has_values: bool = True) -> dict[str, FileTensor]:
    """Attach scale factors to their matrices.

    NVFP4 keeps a matrix's factor in a tensor beside it. Any that does not fit stays, and is refused.

    The others are for hardware that rounds activations or its KV cache to the same few bits.
    """
    kept = {n: t for n, t in tensors.items() if not n.endswith((".input_scale", ".k_scale", ".v_scale"))}
    for name, matrix in tensors.items():
        scale = kept.get(name.removesuffix(".weight") + ".scale")
        if (
            scale
            and name.endswith(".weight")
            and matrix.foreign_type
            and scale.shape == (matrix.shape[:-2] or (1,))
        ):
            del kept[scale.name]
            if has_values:
                factors = convert(scale.read(range(scale.shape[0])), "float32")
                kept[name] = replace(matrix, factors=tuple(factors.tolist()))
    return kept
