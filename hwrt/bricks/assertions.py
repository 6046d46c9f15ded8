"""Statements about a brick's output, and how each is checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from inspect import iscoroutinefunction
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from hwrt.bricks.accuracy import Accuracy, accuracy_of
from hwrt.bricks.budget import TokenBudget
from hwrt.bricks.comparison import Mismatch, compare, first_index
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, DType, float32, float64
from hwrt.values.errors import AssertionFailedError, BrickError, BudgetExceededError, describe, require
from hwrt.values.spec import Spec

if TYPE_CHECKING:
    from hwrt.bricks.base import Brick


def read_only(array: Array) -> Array:
    return np.broadcast_to(array, array.shape)


@dataclass(frozen=True)
class Evidence:
    """One run of a brick, as host arrays."""

    brick: "Brick"
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    precision: DType = float32
    us_per_token: float = 0.0
    budget: TokenBudget = field(default_factory=TokenBudget)
    written: tuple[Array, ...] = ()
    """The inputs that the brick changes in place, after the run. `inputs` has them from before it."""
    exact_weights: frozenset[DType] = frozenset()
    """Formats for which the device declares that it rounds no activation."""
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)
    """What the device declares for its kernels, by the name of the brick's class."""

    def read_only(self) -> "Evidence":
        """Return the same run, in views that a check cannot write through."""
        inputs, outputs, written = (
            tuple(map(read_only, arrays)) for arrays in (self.inputs, self.outputs, self.written)
        )
        return replace(self, inputs=inputs, outputs=outputs, written=written)

    @property
    def arithmetic(self) -> DType:
        """The precision of this run: float64 if it was given that, and else the device's, up to float32."""
        if any(array.dtype == np.float64 for array in self.inputs):
            return float64
        return self.precision if self.precision.is_narrow_float else float32

    @property
    def results(self) -> tuple[Array, ...]:
        """The outputs, then what was written in place."""
        if not self.written:
            return self.outputs
        after = dict(enumerate(self.inputs)) | dict(zip(self.brick.writes, self.written, strict=True))
        return (*self.outputs, *self.brick.effects(*after.values()))


@dataclass(frozen=True)
class Assertion:
    """A named check on a run. A sampled one is costly, and is made on a share of the runs only."""

    name: str
    find: Callable[[Evidence], Mismatch | None] = field(repr=False)
    sampled: bool = False
    needs_inputs: bool = field(default=False, kw_only=True)
    needs_time: bool = field(default=False, kw_only=True)

    def check(self, evidence: Evidence) -> None:
        """Raise a `BrickError` that says where the run first breaks this assertion."""
        try:
            mismatch = self.find(evidence)
        except (BrickError, MemoryError):
            raise
        except Exception as error:
            raise AssertionFailedError(self.name, "a verdict", describe(error)) from error
        if mismatch:
            raise AssertionFailedError(self.name, mismatch.expected, mismatch.found, mismatch.index)


def equiv_scalar(tolerance: float | None = None, *, sampled: bool = False) -> Assertion:
    """Assert that the output agrees with the float64 reference, by default within the brick's own tolerance.

    That one is for rounding, so errors that are systematic fail it even where each is small enough.
    A `tolerance` that is given here applies to each element, and no more is asked.
    """
    require(
        tolerance is None or (isinstance(tolerance, Real) and 0 <= tolerance < math.inf),
        f"tolerance {tolerance!r} must be finite and ≥ 0",
    )

    def find(run: Evidence) -> Mismatch | None:
        brick, limit, declared = run.brick, tolerance, Accuracy()
        if limit is None:
            brick, declared = brick.allowing(run.accuracy), accuracy_of(brick, run.accuracy)
            if not declared.covers(run.inputs):
                return None
            exact = [each for each in run.exact_weights if each.is_float and brick.may_round_activations]
            specs = (Spec(spec.shape) if spec.dtype in exact else spec for spec in map(Spec.of, run.inputs))
            limit = brick.tolerance(*specs, precision=run.arithmetic) + declared.relative
        for given, index in brick.portions(run.inputs):
            inputs = [widen(array, np.float64) for array in given]
            inputs = [x.copy() if position in brick.writes else x for position, x in enumerate(inputs)]
            with np.errstate(all="ignore"):
                scale, expected = brick.term_size(*inputs), brick.evaluate(*inputs)
            scales = scale if isinstance(scale, tuple) else (scale,) * len(expected)
            scales, of_written = (
                scales[: len(expected)],
                scales[len(expected) :] or (None,) * len(run.written),
            )
            for found, right, size in zip(run.outputs, expected, scales, strict=True):
                mismatch = compare(
                    found[index], right, limit, size, as_rounding=tolerance is None, extra=declared
                )
                if mismatch:
                    return mismatch.within(found.shape, index)
            for found, position, size in zip(run.written, brick.writes, of_written, strict=True):
                if mismatch := compare(found, inputs[position], limit + DType.of(found.dtype).epsilon, size):
                    return mismatch
        return None

    return Assertion("equiv_scalar", find, sampled, needs_inputs=True)


def _every_element(name: str, expected: str, holds: Callable[[Array], Array]) -> Assertion:
    def find(run: Evidence) -> Mismatch | None:
        for output in run.results:
            values = widen(output, np.float32)
            if (index := first_index(np.asarray(~holds(values)))) is not None:
                return Mismatch(expected, str(values[index]), index)
        return None

    return Assertion(name, find)


def no_nan() -> Assertion:
    return _every_element("no_nan", "no NaN", lambda values: ~np.isnan(values))


def no_inf() -> Assertion:
    return _every_element("no_inf", "no infinity", lambda values: ~np.isinf(values))


def bounds(min: float, max: float) -> Assertion:
    """Assert that every value lies in [min, max]. NaN does not."""
    require(
        isinstance(min, Real) and isinstance(max, Real) and min <= max,
        f"bounds({min!r}, {max!r}) holds no value",
    )
    return _every_element("bounds", f"a value in [{min}, {max}]", lambda x: (x >= min) & (x <= max))


def budget_met() -> Assertion:
    """Assert that the run stays within its budget."""

    def find(run: Evidence) -> None:
        if not run.budget.is_met(run.us_per_token):
            raise BudgetExceededError(run.budget.us_per_token, run.us_per_token)

    return Assertion("budget_met", find, needs_time=True)


def custom(name: str, predicate: Callable[..., object]) -> Assertion:
    """Assert that `predicate(*outputs)` is true, or is an array that is true everywhere.

    It gets read-only arrays.
    """
    require(
        callable(predicate) and not iscoroutinefunction(predicate), f"{predicate!r} is not a plain function"
    )

    def find(run: Evidence) -> Mismatch | None:
        try:
            holds = np.asarray(predicate(*map(read_only, run.results)), dtype=bool)
        except Exception as error:
            return Mismatch("true", describe(error))
        index = first_index(np.asarray(~holds))
        return None if index is None else Mismatch("true", "false", index or None)

    find.__wrapped__ = predicate  # type: ignore[attr-defined]  # It marks the check as a user's own code.
    return Assertion(name, find)
