"""Constants that fusion works out from others."""

import weakref
from collections.abc import Callable, Hashable

import numpy as np

from hwrt.graph.tracing import array_identity
from hwrt.values.dtypes import Array


class Folds:
    """A cache of folded constants.

    A program's traces get the same array for the same fold, so that all its plans share one copy.
    """

    def __init__(self) -> None:
        self._known = weakref.WeakValueDictionary[Hashable, Array]()

    def vector(self, values: Array) -> Array | None:
        """Return float64 values as float32, unless that leaves a value that is not finite."""
        return self._fold(values.tobytes(), lambda: values.astype(np.float32))

    def filled(self, shape: tuple[int, ...], value: float) -> Array:
        return self._known.setdefault((shape, value), np.full(shape, value, np.float32))

    def scaled(self, weight: Array, factors: Array) -> Array | None:
        """Return `weight` times one factor for each entry of its first axis."""
        by_output = factors.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
        return self._fold((_Held(weight), by_output.tobytes()), lambda: weight * by_output)

    def shared(self, values: Array | np.generic) -> Array:
        """Return one array for all that have these values."""
        array = np.array(values)
        return self._known.setdefault((array.dtype, array.shape, array.tobytes()), array)

    def derived(self, source: Array, label: str, make: Callable[[], Array]) -> Array:
        """Return what `make` gives, which follows from `source` and the label alone."""
        known = self._known.get(key := (_Held(source), label))
        return self._known.setdefault(key, make()) if known is None else known

    def _fold(self, key: Hashable, make: Callable[[], Array]) -> Array | None:
        if (known := self._known.get(key)) is not None:
            return known
        made = make()
        return self._known.setdefault(key, made) if np.isfinite(made).all() else None


class _Held:
    """An array as a key. It is kept alive, so that no other takes its address."""

    def __init__(self, array: Array) -> None:
        self._array, self._identity = array, array_identity(array)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and self._identity == other._identity
