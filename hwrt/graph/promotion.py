"""The dtypes to which a brick's operands are converted before it is applied, by NumPy 2's rules.

Python numbers and lists are weakly typed: they take the precision of the arrays that they are combined with.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from hwrt.bricks.base import Brick
from hwrt.values.dtypes import DType, float32, float64, uint64
from hwrt.values.spec import Spec


class Floats(StrEnum):
    """How one trace chooses between float32 and float64."""

    SINGLE = "single"
    """Arrays keep their precision, and floats that no array gives a precision are float32."""
    DOUBLE = "double"
    """The same, but those floats are float64, since they may meet float64 later."""
    ROUNDED = "rounded"
    """Every float64 is rounded to float32, for a device that has no float64 arithmetic."""

    @classmethod
    def on_a_device(cls, specs: Iterable[Spec]) -> "Floats":
        """Return the mode for work that is already typed, and must gain no float64."""
        return cls.DOUBLE if any(spec.dtype is float64 for spec in specs) else cls.ROUNDED

    @property
    def default(self) -> DType:
        return float64 if self is Floats.DOUBLE else float32


class Promoted(NamedTuple):
    """The conversions that a brick's operands need."""

    dtypes: dict[int, DType]
    """The dtype that an operand is to have, by position. The others stay as they are."""
    is_weak: bool
    """Whether the results are weakly typed too."""


def promote_operands(
    brick: Brick, specs: Sequence[Spec], weak: Sequence[bool], short: Sequence[bool], floats: Floats
) -> Promoted:
    """Choose the dtype of each operand.

    `short` marks the int32 operands that stand for integers of 16 bits, which float32 holds exactly.
    """
    if not brick.takes_float64:
        return Promoted({at: float32 for at, spec in enumerate(specs) if spec.dtype is float64}, False)
    positions = brick.promoted_inputs(*specs)
    if not positions:
        return Promoted({}, all(weak) and not brick.sets_dtype)
    strong = {specs[at].dtype for at in positions if not weak[at]}
    flexible = [at for at in positions if weak[at]]
    if not any(specs[at].dtype.is_float for at in positions):
        # Signed integers and uint64 have no integer dtype in common, so a Python integer must give way.
        integers = [dtype for dtype in strong if dtype.is_integer]
        clashes = integers and any(specs[at].dtype is uint64 for at in positions) and not brick.compares
        adapted = dict.fromkeys(flexible, integers[0]) if clashes else {}
        given = (Spec(spec.shape, adapted.get(at, spec.dtype)) for at, spec in enumerate(specs))
        if not any(output.dtype.is_float for output in brick.output_specs(*given)):
            return Promoted(adapted, not strong)

    if any(dtype.is_float for dtype in strong):
        strong = {specs[at].dtype for at in positions if not (weak[at] or short[at])}
    has_long_integers = any(dtype.is_integer and dtype.storage.itemsize > 2 for dtype in strong)
    if float64 in strong or (has_long_integers and floats is not Floats.ROUNDED):
        return Promoted(dict.fromkeys(positions, float64), False)
    if any(dtype.is_float for dtype in strong):
        return Promoted(dict.fromkeys(flexible, float32), False)
    return Promoted(dict.fromkeys(positions if floats is Floats.DOUBLE else flexible, floats.default), True)
