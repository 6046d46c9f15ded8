"""The bricks of a graph as placement rules see them, at the sizes of one call."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from hwrt.hardware.types import BrickUse
from hwrt.values.sizes import Sizes
from hwrt.values.spec import Spec

Signature = tuple[str, tuple[Spec, ...]]
"""A brick's name and the specs of its inputs."""


class BrickUses(Sequence[BrickUse]):
    """Each different use once, in the given order of `signatures`.

    Most placements read only the first. The rest are made on demand, since they would be hundreds of objects
    for each size that a program has seen, and so would bring on full garbage collections.
    """

    def __init__(self, signatures: Sequence[Signature], order: tuple[int, ...], rows: dict[str, int]) -> None:
        self._signatures, self._order, self._rows = signatures, order, rows
        self._first = tuple(map(self._use, order[:1]))

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, at: Any) -> Any:
        return (self._first if at in (0, slice(1)) else self._all)[at]

    @cached_property
    def _all(self) -> tuple[BrickUse, ...]:
        return tuple(dict.fromkeys(map(self._use, self._order)))

    def _use(self, at: int) -> BrickUse:
        (name, specs), rows = self._signatures[at], self._rows
        sizes = (rows.of(x.size) if isinstance(rows, Sizes) else x.live(rows).size for x in specs)
        return BrickUse(name, frozenset(spec.dtype.name for spec in specs), max(sizes, default=0))
