"""Bring the tensors of a model's files to the names and shapes that its architecture reads."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwrt import Array, ModelError
from hwrt.llm.checkpoints.tensor import StoredTensor, in_float32, taken

_IN_LAYER = re.compile(r"(model\.layers\.(\d{1,10})\.)(.+)")


class _Entry(NamedTuple):
    stored_name: str
    make: Callable[[], StoredTensor]


class Arrangement:
    """A model's tensors by name, which an architecture renames, splits and converts.

    A `part` is a name within a layer, such as "self_attn.qkv_proj". It stands for that name in every layer,
    with whatever follows it after a dot, such as "weight" and "bias". Outside the layers it is a whole name
    or its start. A step that finds no such tensor does nothing.

    The steps work on the names alone, so they can also check a list of names before the files exist. Shapes
    are looked at by `tensors`, and values only when those are read.
    """

    def __init__(self, path: Path, names: Iterable[str], find: Callable[[str], StoredTensor]) -> None:
        self.path = path
        self._entries = {name: _Entry(name, partial(find, name)) for name in names}

    def stored_names(self) -> dict[str, str]:
        """Return each name, with that of a tensor in the files that it comes from."""
        return {name: entry.stored_name for name, entry in self._entries.items()}

    def tensors(self) -> dict[str, StoredTensor]:
        return {name: entry.make() for name, entry in self._entries.items()}

    def ignore(self, *parts: str) -> None:
        """Leave out tensors that the model has no use for."""
        for part in parts:
            for name, *_ in self._matches(part):
                del self._entries[name]

    def ignore_layers(self, numbers: range) -> None:
        for name in list(self._entries):
            if (found := _IN_LAYER.fullmatch(name)) and int(found[2]) in numbers:
                del self._entries[name]

    def rename(self, parts: Mapping[str, str], layers: Callable[[int], bool] | None = None) -> None:
        """Give each part in turn its new name, in all layers or in those for which `layers` is true."""
        for old, new in parts.items():
            moved = {
                before + new + after: self._entries.pop(name)
                for name, before, after in self._matches(old, layers)
            }
            for name, entry in moved.items():
                self._add(name, entry)

    def rename_each(self, new_name: Callable[[str], str]) -> None:
        entries, self._entries = self._entries, {}
        for name, entry in entries.items():
            self._add(new_name(name), entry)

    def split(self, part: str, pieces: Mapping[str, int], repeats: int = 1, axis: int = 0) -> None:
        """Split a part along an axis that holds the `pieces`, with these sizes, `repeats` times over."""
        for name, before, after in self._matches(part):
            whole = self._entries.pop(name)
            for index, piece in enumerate(pieces):
                cut = partial(_piece, list(pieces.values()), index, repeats, axis)
                self._add(before + piece + after, _changed(whole, cut))

    def halve(self, part: str, first: str, second: str, axis: int = 0) -> None:
        """Split a part into its two halves along an axis."""
        for name, before, after in self._matches(part):
            whole = self._entries.pop(name)
            for index, piece in enumerate((first, second)):
                self._add(before + piece + after, _changed(whole, partial(_half, index, axis)))

    def change(self, part: str, change: Callable[[StoredTensor], StoredTensor]) -> None:
        """Replace a part by one of the tensors of `hwrt.llm.checkpoints.tensor` that is derived from it."""
        for name, *_ in self._matches(part):
            self._entries[name] = _changed(self._entries[name], change)

    def change_values(self, parts: Iterable[str], change: Callable[[Array], Array]) -> None:
        """Apply a function to each value of some small tensors, in float32."""
        for part in parts:
            self.change(part, lambda tensor: in_float32(tensor, change, tensor.shape))

    def join(self, name: str, sources: Sequence[str], join: Callable[..., StoredTensor]) -> None:
        """Replace the tensors with these whole names by one that is a function of them."""
        if missing := [source for source in sources if source not in self._entries]:
            raise ModelError(f"{self.path} lacks the tensor {missing[0]}")
        entries = [self._entries.pop(source) for source in sources]
        self._add(name, _Entry(entries[0].stored_name, lambda: join(*(entry.make() for entry in entries))))

    def _add(self, name: str, entry: _Entry) -> None:
        if (first := self._entries.setdefault(name, entry)) is not entry:
            raise ModelError(f"{self.path}: {entry.stored_name} and {first.stored_name} are the same weight")

    def _matches(
        self, part: str, layers: Callable[[int], bool] | None = None
    ) -> Iterator[tuple[str, str, str]]:
        """Yield each name that a part stands for, with what comes before and after the part in it."""
        for name in [name for name in self._entries if part in name]:
            found = _IN_LAYER.fullmatch(name)
            before, rest = (found[1], found[3]) if found else ("", name)
            if f"{rest}.".startswith(f"{part}.") and (not layers or (found and layers(int(found[2])))):
                yield name, before, rest[len(part) :]


def _changed(entry: _Entry, change: Callable[[StoredTensor], StoredTensor]) -> _Entry:
    return entry._replace(make=lambda: change(entry.make()))


def _piece(sizes: Sequence[int], index: int, repeats: int, axis: int, whole: StoredTensor) -> StoredTensor:
    starts, length = [0, *accumulate(sizes)], repeats * sum(sizes)
    _require_axis(whole, axis, f"one with {length} along axis {axis}", lambda size: size == length)
    indices = np.arange(length).reshape(repeats, -1)[:, starts[index] : starts[index + 1]]
    return taken(whole, indices.reshape(-1), axis)


def _half(index: int, axis: int, whole: StoredTensor) -> StoredTensor:
    _require_axis(whole, axis, f"one with two halves along axis {axis}", lambda size: size % 2 == 0)
    return _piece([whole.shape[axis] // 2] * 2, index, 1, axis, whole)


def _require_axis(tensor: StoredTensor, axis: int, expected: str, fits: Callable[[int], bool]) -> None:
    """Refuse a tensor that cannot be cut along an axis. Blocks run along the last one."""
    axes = len(tensor.shape) - (tensor.spec.dtype.block > 1)
    tensor.require_shape(expected, axis < axes and all(tensor.shape) and fits(tensor.shape[axis]))
