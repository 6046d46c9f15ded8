"""Several element-wise bricks as one, so that what is between them never leaves the cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from types import MappingProxyType
from typing import Any, Self, TypeVar, cast

import numpy as np

from hwrt.bricks import activations, arithmetic, functions
from hwrt.bricks.accuracy import Accuracy, accuracy_of
from hwrt.bricks.base import Brick, Numeric, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import as_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, float32, float64
from hwrt.values.errors import require
from hwrt.values.spec import Spec

T = TypeVar("T")

LINKS: tuple[type[Brick], ...] = tuple(
    getattr(module, name)
    for module, names in (
        (arithmetic, "Add Subtract Multiply Divide Power Maximum Minimum"),
        (functions, "Negative Abs Square Reciprocal Sqrt Rsqrt Exp Log Tanh Erf Sin Cos Clip"),
        (activations, "Relu LeakyRelu Sigmoid Silu Softplus Elu Gelu Hardsigmoid Hardswish"),
    )
    for name in names.split()
)
"""What a step may be, by exact type. None jumps, as rounding does, so a small error stays small."""
MAX_INPUTS, MAX_STEPS = 7, 12

_POLES: dict[type[Brick], int] = {arithmetic.Divide: 1, arithmetic.Power: 0, functions.Reciprocal: 0}
"""The operand whose zero may be a pole."""


@dataclass(frozen=True)
class ElementwiseChain(Numeric):
    """Several element-wise bricks in one pass over memory.

    Each step is a brick and the numbers of its operands: the inputs come first, then the steps' results.

    `ElementwiseChain([(Multiply(), 0, 1), (Tanh(), 2)])` is `tanh(a * b)`. Each step gives floats.
    """

    steps: Sequence[Sequence[Any]]

    _precision = float32  # What each step's result is rounded to.
    _accuracy = cast(Mapping[str, Accuracy], MappingProxyType({}))  # What a device declares for the steps.

    def __post_init__(self) -> None:
        require(
            isinstance(self.steps, Sequence) and all(isinstance(s, Sequence) and s for s in self.steps),
            f"each step must be a brick and the numbers of its operands, not {self.steps!r:.80}",
        )
        object.__setattr__(self, "steps", tuple(map(tuple, self.steps)))

    def infer(self, *inputs: Spec) -> Spec:
        require(0 < len(inputs) <= MAX_INPUTS, f"it takes from 1 to {MAX_INPUTS} inputs")
        require(0 < len(self.steps) <= MAX_STEPS, f"it takes from 1 to {MAX_STEPS} steps")
        for known, (brick, *operands) in enumerate(self.steps, len(inputs)):
            require(type(brick) in LINKS, f"{brick!r} cannot be a step")
            require(
                all(type(at) is int and 0 <= at < known for at in operands),
                f"{operands} are not all known yet",
            )
        used = {at for _, *operands in self.steps for at in operands}
        require(len(used) == len(inputs) + len(self.steps) - 1, "an input or a step's result is not used")

        def step(brick: Brick, *specs: Spec) -> Spec:
            (output,) = brick.output_specs(*specs)
            require(output.dtype.is_float, f"{brick.name} gives {output.dtype}, not floats")
            return output

        return self._through(inputs, step)

    def reference(self, *inputs: Array) -> Array:
        return self._through([as_floats(x) for x in inputs], self._rounded)

    def in_float64(self) -> Self:
        return self.with_attribute("_precision", float64)

    def allowing(self, accuracy: Mapping[str, Accuracy]) -> Self:
        return self.with_attribute("_accuracy", accuracy) if accuracy else self

    def expand(self, *inputs: Symbol) -> Any:
        return self._through(inputs, lambda brick, *operands: brick(*operands))

    def term_size(self, *inputs: Array) -> Array:
        return self._error(inputs) / self._step_tolerance

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        """Yield the elements whose result is not decided by rounding, as it is at a pole or near overflow."""
        wide = [as_floats(widen(x, np.float64)) for x in inputs]
        decided = np.isfinite(self._error(wide))
        yield (
            Portion(inputs)
            if decided.all()
            else Portion(tuple(np.broadcast_to(x, decided.shape)[decided] for x in wide), decided)
        )

    def cost(self, *inputs: Spec) -> Cost:
        effort = sum(brick.effort for brick, *_ in self.steps)
        return Cost(effort * self.infer(*inputs).size, super().cost(*inputs).bytes)

    @property
    def _step_tolerance(self) -> float:
        return functions.Exp().tolerance(Spec((), self._precision), precision=self._precision)

    def _through(self, inputs: Sequence[T], step: Callable[..., T]) -> T:
        last_uses = {at: number for number, (_, *operands) in enumerate(self.steps) for at in operands}
        values = dict(enumerate(inputs))
        for number, (brick, *operands) in enumerate(self.steps):
            values[len(inputs) + number] = result = step(brick, *map(values.__getitem__, operands))
            values = {at: value for at, value in values.items() if last_uses.get(at, number) > number}
        return result

    def _error(self, inputs: Sequence[Array]) -> Array:
        """Return how far off the result may be if each step is within its own tolerance."""
        allowed, held = self._step_tolerance, np.finfo(self._precision.storage)

        def step(brick: Brick, *operands: tuple[Array, Any]) -> tuple[Array, Any]:
            values, errors = zip(*operands, strict=True)
            result = self._rounded(brick, *values)
            size = np.where(np.isfinite(result), np.abs(result) + brick.term_size(*values), 0)
            declared = accuracy_of(brick, self._accuracy)
            own = (allowed + declared.relative) * size + declared.absolute + float(held.tiny)
            error = self._inherited(brick, result, values, errors) + own
            overflows = np.isfinite(result) & (np.abs(result) + error > float(held.max))
            return result, np.where(overflows, np.inf, error)

        with np.errstate(all="ignore"):
            return np.asarray(self._through([(as_floats(x), None) for x in inputs], step)[1])

    def _rounded(self, brick: Brick, *operands: Array) -> Array:
        result = np.asarray(brick.reference(*operands))
        return result.astype(self._precision.storage, copy=False).astype(result.dtype, copy=False)

    def _inherited(
        self, brick: Brick, result: Array, values: Sequence[Array], errors: Sequence[Array | None]
    ) -> Array:
        """Return the most that the result moves as each operand goes to either end of its range."""
        if type(brick) in (functions.Sin, functions.Cos):  # The ends may be whole turns apart.
            return np.zeros(()) if errors[0] is None else errors[0]
        ends = [
            (x,) if error is None else (x - error, x + error) for x, error in zip(values, errors, strict=True)
        ]
        moved = np.zeros(result.shape)
        for corner in product(*ends):
            other = self._rounded(brick, *corner)
            same = (other == result) | (np.isnan(other) & np.isnan(result))
            moved = np.maximum(moved, np.where(same, 0, np.abs(other - result)))
        for at, error in enumerate(errors):
            if error is not None:
                straddles = np.abs(values[at]) <= error if _POLES.get(type(brick)) == at else False
                moved = np.where(straddles | ~np.isfinite(error), np.inf, moved)
        return moved
