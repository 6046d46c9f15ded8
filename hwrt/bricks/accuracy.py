"""How far a backend declares that its kernel for a brick may err beyond the brick's own tolerance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array
from hwrt.values.errors import require

if TYPE_CHECKING:
    from hwrt.bricks.base import Brick


@dataclass(frozen=True)
class Accuracy:
    """What every check allows a kernel on top of its brick's tolerance."""

    relative: float = 0.0
    absolute: float = 0.0
    drops_nan: bool = False
    """Whether it may give a number where the reference gives NaN."""
    largest_input: float = math.inf
    """If it is finite, the kernel is not held to runs with a larger input, an infinity or NaN."""

    def __post_init__(self) -> None:
        require(
            all(isinstance(x, int | float) and 0 <= x < math.inf for x in (self.relative, self.absolute)),
            f"the errors of {self} must be finite numbers from 0 up",
        )
        require(self.largest_input > 0, f"the largest_input of {self} must be above 0")

    def covers(self, inputs: Sequence[Array]) -> bool:
        """Whether a run with these inputs is to be judged."""
        sizes = (np.abs(widen(x, np.float64).astype(np.float64)) for x in inputs)
        return self.largest_input == math.inf or all((x <= self.largest_input).all() for x in sizes)

    def __add__(self, other: "Accuracy") -> "Accuracy":
        return Accuracy(
            self.relative + other.relative,
            self.absolute + other.absolute,
            self.drops_nan or other.drops_nan,
            min(self.largest_input, other.largest_input),
        )

    @property
    def is_lossy(self) -> bool:
        """Whether it errs by more than float32 rounding, so that its device must be named for such work."""
        is_limited = self.drops_nan or self.largest_input < math.inf
        return is_limited or self.relative > _MOST_RELATIVE or self.absolute > _MOST_ABSOLUTE


_MOST_RELATIVE, _MOST_ABSOLUTE = 1e-5, 4e-6
"""About what a brick's own tolerance allows in float32, for a value of size 1."""
_AS_THE_BRICK = Accuracy()


def accuracy_of(brick: "Brick", declared: Mapping[str, Accuracy]) -> Accuracy:
    """Return what is declared for a brick, plus what is declared for the bricks among its parameters."""
    if not declared:
        return _AS_THE_BRICK
    inner = (accuracy_of(each, declared) for each in brick.inner_bricks())
    return sum(inner, declared.get(type(brick).__name__, _AS_THE_BRICK))
