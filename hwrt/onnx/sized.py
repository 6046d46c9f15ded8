"""A small host array whose items may be symbolic sizes, such as the result of `Shape`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hwrt import Array, Spec, bricks
from hwrt.bricks import Symbol


class Sized:
    """It stands in for a NumPy array. Reading its items keeps them symbolic, and any other use fixes them.

    With a float dtype, each symbolic item is a whole number that the dtype holds exactly.
    """

    def __init__(self, items: Sequence[Any], shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        self.items, self.shape, self.dtype = tuple(items), tuple(shape), dtype
        self.ndim, self.size = len(self.shape), len(self.items)
        self.spec = Spec(self.shape, dtype)

    def item(self) -> Any:
        [item] = self.items
        return item

    def as_symbol(self) -> Symbol:
        """Return it as an input of the graph, which the host fills in for each run."""
        symbol: Symbol = bricks.array_from_sizes(np.reshape, self.spec, self.items, self.shape)
        return symbol

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        items = [int(item) if type(item) is bricks.Size else item for item in self.items]
        return np.array(items, dtype or self.dtype).reshape(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.item())


def items_of(x: "Array | Sized") -> Sequence[Any]:
    """Return the items as Python numbers and sizes, in one flat sequence."""
    return x.items if isinstance(x, Sized) else x.ravel().tolist()
