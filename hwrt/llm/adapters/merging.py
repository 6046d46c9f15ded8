"""Merge an adapter into a model's tensors, one chunk of rows at a time and in float32.

The adapter's tensors are renamed, split and stacked as the architecture does that to safetensors files. They
then line up with the weights of any format, GGUF included.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hwrt import Array, DType, ModelError, convert
from hwrt.llm.adapters.adapter import Adapter
from hwrt.llm.adapters.config import LAYER
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.checkpoints.tensor import Derived, StoredTensor

logger = logging.getLogger("hwrt.llm")

Tensors: TypeAlias = dict[str, StoredTensor]
Arrange: TypeAlias = Callable[[Tensors], Tensors]
"""Brings tensors from their names and shapes in transformers to those that an architecture reads."""


def merge(tensors: Tensors, adapter: Adapter, arrange: Arrange, model: Path) -> Tensors:
    """Return the tensors of `model` with the adapter in them. No value is read until theirs are.

    If the embedding and the head are one tensor, a change to one does not reach the other, as in PEFT's
    forward pass. Only new values of the shared tensor and trained tokens do.
    """
    tied = (EMBEDDING, HEAD) if HEAD in tensors and tensors[HEAD] is tensors.get(EMBEDDING) else ()
    merged = dict(tensors)

    def base_of(name: str, change: StoredTensor, first_axis: int = 0) -> StoredTensor:
        if name not in merged:
            raise ModelError(f"{change.path} has {change.name}, but {model} has no weight {name} for it")
        if (base := merged[name]).shape[first_axis:] != change.shape[first_axis:]:
            raise ModelError(
                f"{change.path} is for another model than {model}: {change.name} is for a weight of the "
                f"shape {change.shape}, and {name} is {base.shape}"
            )
        return base

    for name, values in arrange(adapter.replaced).items():
        merged |= dict.fromkeys(tied if name in tied else [name], _replaced(merged.get(name), values))
    for name, values in arrange(adapter.copies).items():
        merged[name] = _replaced(merged.get(name), values)
    for theirs, rows in adapter.tokens.items():
        for name in arrange({theirs: rows}):
            base, indices = base_of(name, rows, 1), adapter.config.tokens_of(theirs.removesuffix(".weight"))
            is_shared = name in tied and len(adapter.tokens) == 1 and all(merged[n] is base for n in tied)
            merged |= dict.fromkeys(tied if is_shared else [name], _with_rows(base, indices, rows))
    for name, delta in arrange(adapter.deltas).items():
        merged[name] = _plus(base_of(name, delta), delta)
    outputs = arrange(adapter.outputs)
    for name, magnitudes in arrange(adapter.magnitudes).items():
        merged[name] = _rescaled(merged[name], magnitudes, outputs[name])
    if tied and adapter.config.ensure_weight_tying and merged[HEAD] is tensors[HEAD]:
        merged[HEAD] = merged[EMBEDDING]
    if all(merged[name] is tensors.get(name) for name in merged):
        raise ModelError(f"{adapter.folder} changes only parts of {model} that hwrt does not run")
    return merged


def require_fit(
    before: Tensors, shapes: Mapping[str, tuple[int, ...]], adapter: Adapter, arrange: Arrange, model: Path
) -> None:
    """Refuse an adapter unless it turns the tensors `before` into ones of these `shapes`."""
    merged = merge(before, adapter, arrange, model)
    for name, tensor in merged.items():
        if name not in shapes:
            raise ModelError(f"{tensor.path} has {tensor.name}, but {model} has no such weight")
        if tensor.shape != shapes[name]:
            raise ModelError(
                f"{adapter.folder} is for another model than {model}: with it {name} has the shape "
                f"{tensor.shape}, and needs {shapes[name]}"
            )
    adapted = arrange(adapter.deltas)
    parts = {LAYER.sub(".", name, 1) for name in adapted}
    last, deepest = (
        _last_layer(n for n in names if LAYER.sub(".", n, 1) in parts) for names in (adapted, shapes)
    )
    if last < deepest and adapter.config.targets_every_layer:
        logger.warning(
            "%s ends at layer %d, but %s goes on to layer %d, so it may be for another model",
            *(adapter.folder, last, model, deepest),
        )


def _last_layer(names: Iterable[str]) -> int:
    return max((int(found[1]) for found in map(LAYER.search, names) if found), default=0)


def stand_ins(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Return tensors of zeros, to check an adapter against a model whose weights are not at hand."""
    return {name: _zeros(name, path, shape) for name, shape in shapes.items()}


def _zeros(name: str, path: Path, shape: tuple[int, ...]) -> Derived:
    def compute(rows: range) -> Array:
        return np.zeros((len(rows), *shape[1:]), np.float32)

    return Derived(name, path, shape, DType.of("float32"), compute, None)


def _changed(base: StoredTensor, source: StoredTensor, compute: Callable[[range], Array]) -> Derived:
    """Return a tensor that is held in the base's type, or in Q8_0 if that has narrower blocks.

    Rounding to four or five bits a second time would lose most of an adapter.
    """
    dtype = base.spec.dtype if base.spec.dtype.block == 1 else DType.of("q8_0")
    return Derived(source.name, source.path, source.shape, dtype, compute, base.foreign_type)


def _read(tensor: StoredTensor, rows: range) -> Array:
    return convert(tensor.read(rows), "float32")


def _replaced(base: StoredTensor | None, values: StoredTensor) -> StoredTensor:
    return _changed(base, values, values.read) if base and base.shape[1:] == values.shape[1:] else values


def _plus(base: StoredTensor, delta: StoredTensor) -> StoredTensor:
    return _changed(base, delta, lambda rows: _read(base, rows) + delta.read(rows))


def _with_rows(base: StoredTensor, indices: list[int], values: StoredTensor) -> StoredTensor:
    if max(indices) >= base.shape[0]:
        raise ModelError(
            f"{values.path.parent}: trainable_token_indices has {max(indices):,}, "
            f"but the model has only {base.shape[0]:,} tokens"
        )
    targets = np.array(indices)

    def compute(rows: range) -> Array:
        chunk = _read(base, rows).copy()
        for at in np.flatnonzero((targets >= rows.start) & (targets < rows.stop)):
            chunk[targets[at] - rows.start] = values.read(range(at, at + 1))[0]
        return chunk

    return _changed(base, base, compute)


def _rescaled(weight: StoredTensor, magnitudes: StoredTensor, outputs: StoredTensor) -> StoredTensor:
    """Give each output's weights the length that DoRA learned for them.

    An output is a column in an embedding, and in a matrix that the architecture transposes.
    """

    @cache
    def column_squares() -> Array:
        sums = [np.square(weight.read(rows), dtype=float).sum(0) for rows in weight.chunks()]
        return np.asarray(np.sum(sums, 0))

    def compute(rows: range) -> Array:
        values, numbers = weight.read(rows), outputs.read(rows)
        if (numbers == numbers[..., :1]).all():
            squares = np.square(values).sum(-1, keepdims=True)
        else:
            squares = np.square(values).sum(-2, keepdims=True) if values.ndim > 2 else column_squares()
        lengths = np.sqrt(squares, dtype=np.float32)
        scaled: Array = values / np.where(lengths, lengths, 1) * magnitudes.read(rows)
        return scaled

    return _changed(weight, weight, compute)
