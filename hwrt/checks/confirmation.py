"""Decide whether a kernel is to blame for an output that disagrees with its reference."""

import operator
from dataclasses import replace

import numpy as np

from hwrt.bricks.assertions import Assertion, Evidence, equiv_scalar
from hwrt.values.arrays import convert, widen
from hwrt.values.dtypes import Array, DType, float16
from hwrt.values.errors import AssertionFailedError, BrokenReferenceError, HwrtError, InvalidInputError

_NEAR_OVERFLOW = 1e30
_LARGEST, _LARGEST_IN_HALF, _SMALLEST = 1e6, 256.0, 1e-12
"""Between these sizes a product of a few values neither overflows nor underflows."""
_TRIALS, _ULPS, _MARGIN = 4, 8, 4
"""How often the inputs are disturbed, by how much, and how many times the effect a kernel may err."""


def disagreement(assertion: Assertion, run: Evidence) -> AssertionFailedError | None:
    """Return the failure of a default check, unless the inputs or the reference explain it.

    They do if the reference fails too when it computes in float32, and for an element that is NaN or near to
    overflow, where the order of the operations decides it.
    """
    try:
        assertion.check(run)
    except (BrokenReferenceError, InvalidInputError):
        return None
    except AssertionFailedError as failure:
        if run.brick.writes or not assertion.needs_inputs:
            return failure
        try:
            plain = _plain_outputs(run)
            assertion.check(replace(run, outputs=plain))
        except HwrtError:
            return None
        with np.errstate(all="ignore"):
            extreme = [~(np.abs(widen(each, np.float64)) < _NEAR_OVERFLOW) for each in plain]
        return _failure(assertion, _excusing(run, plain, extreme))
    return None


def kernel_fault(run: Evidence) -> AssertionFailedError | None:
    """Return a disagreement that the rounding of the inputs does not explain either.

    A brick's own `equiv_scalar` can only allow more than the default one, which is what kernels promise.
    """
    checks = [equiv_scalar(), *(each for each in run.brick.assertions if each.name == "equiv_scalar")]
    try:
        if not (failure := disagreement(checks[0], run)):
            return None
        if not run.brick.writes:
            run = _excusing(run, _plain_outputs(run), _within_conditioning(run))
        return failure if all(disagreement(each, run) for each in checks) else None
    except Exception:  # A broken tolerance or reference says nothing about the kernel.
        return None


def well_behaved(run: Evidence) -> tuple[Array, ...] | None:
    """Return the inputs, with ordinary values in place of those that are huge, tiny or not finite.

    It is `None` if there are no such values.
    """
    random, largest = np.random.default_rng(0), _LARGEST_IN_HALF if run.arithmetic is float16 else _LARGEST

    def tamed(array: Array) -> Array:
        dtype = DType.of(array.dtype)
        if not dtype.is_float:
            return array
        with np.errstate(all="ignore"):
            values = widen(array, np.float64)
            ordinary = (values == 0) | ((np.abs(values) >= _SMALLEST) & (np.abs(values) <= largest))
        if ordinary.all():
            return array
        others = np.copysign(random.uniform(0.5, 1, values.shape), values)
        return convert(np.where(ordinary, values, others), dtype)

    inputs = tuple(map(tamed, run.inputs))
    return None if all(map(operator.is_, inputs, run.inputs)) else inputs


def _failure(assertion: Assertion, run: Evidence) -> AssertionFailedError | None:
    try:
        assertion.check(run)
    except AssertionFailedError as failure:
        return failure
    return None


def _plain_outputs(run: Evidence) -> tuple[Array, ...]:
    with np.errstate(all="ignore"):
        plain = run.brick.evaluate(*(widen(each, np.float32) for each in run.inputs))
        return tuple(convert(a, b.dtype) for a, b in zip(plain, run.outputs, strict=True))


def _excusing(run: Evidence, plain: tuple[Array, ...], excused: list[Array]) -> Evidence:
    """Return the run, with the reference's own values for the elements that are excused."""
    outputs = (
        found if found.dtype.names else np.where(mask, right, found)
        for found, right, mask in zip(run.outputs, plain, excused, strict=True)
    )
    return replace(run, outputs=tuple(outputs))


def _within_conditioning(run: Evidence) -> list[Array]:
    """Return the elements whose error a change in the inputs' last digits could cause."""
    random, step = np.random.default_rng(0), _ULPS * run.arithmetic.epsilon
    inputs = [widen(each, np.float64) for each in run.inputs]
    with np.errstate(all="ignore"):
        exact = [each.astype(np.float64) for each in run.brick.evaluate(*inputs)]
        spreads = [np.zeros(each.shape) for each in exact]
        for _ in range(_TRIALS):
            moved = [
                x * random.normal(1, step, x.shape) if x.dtype.kind == "f" and not given.dtype.names else x
                for x, given in zip(inputs, run.inputs, strict=True)
            ]
            for spread, a, b in zip(spreads, exact, run.brick.evaluate(*moved), strict=True):
                np.maximum(spread, np.abs(a - b), out=spread)
        return [
            np.abs(widen(found, np.float64) - right) <= _MARGIN * spread
            for found, right, spread in zip(run.outputs, exact, spreads, strict=True)
        ]
