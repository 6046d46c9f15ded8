"""Each check of a brick can fail, and the catalogue's own bricks pass them."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest

import hwrt
from hwrt import bricks, testing
from hwrt.testing import capabilities, running
from hwrt.testing.brick_contract import BRICK_CONTRACT

calls = itertools.count()


@dataclass(frozen=True)
class Sound(hwrt.Brick):
    def infer(self, a, b):
        bricks.require(
            a.shape == b.shape and a.dtype.is_float and b.dtype.is_float, "they must be like floats"
        )
        return hwrt.Spec(a.shape)

    def reference(self, a, b):
        return a * b

    def expand(self, a, b):
        return bricks.Multiply()(a, b)


@dataclass(frozen=True)
class HasAListForAParameter(Sound):
    axes: list = field(default_factory=list)


class HasNoAssertion(Sound):
    assertions = ()


class InfersAnotherShape(Sound):
    def infer(self, a, b):
        return hwrt.Spec((super().infer(a, b).size, 1))


class InfersIntegers(Sound):
    def infer(self, a, b):
        return hwrt.Spec(super().infer(a, b).shape, "int32")


class TakesAnyShapes(Sound):
    def infer(self, a, b):
        return hwrt.Spec(a.shape)


class WorksInItsInput(Sound):
    def reference(self, a, b):
        a *= b
        return a


class RemembersItsCalls(Sound):
    def reference(self, a, b):
        return a * b + 1e-12 * next(calls)


class BreaksItsOwnBounds(Sound):
    assertions = (bricks.bounds(0, 100),)


class ToleratesAnything(Sound):
    def tolerance(self, *inputs, precision):
        return 1e6


class ExpandsToSomethingElse(Sound):
    def expand(self, a, b):
        return bricks.Add()(a, b)


FAULTS = {
    HasAListForAParameter: ("it_is_a_frozen_value", "no plain value"),
    HasNoAssertion: ("it_is_fit_to_run", "the brick has none"),
    InfersAnotherShape: ("infer_and_reference_agree", "infer gives"),
    InfersIntegers: ("infer_and_reference_agree", "fractions"),
    TakesAnyShapes: ("infer_refuses_what_reference_cannot_take", "infer"),
    WorksInItsInput: ("reference_is_pure", "changes input 0"),
    RemembersItsCalls: ("reference_is_pure", "a second call"),
    BreaksItsOwnBounds: ("its_assertions_hold_for_its_reference", "bounds expects"),
    ToleratesAnything: ("its_tolerance_catches_a_wrong_kernel", "pass in every case"),
    ExpandsToSomethingElse: ("its_expansion_agrees_with_its_reference", "expand gives"),
}


class TestSound(testing.BrickConformance):
    brick, cases = Sound, 6


def test_every_check_has_a_brick_that_is_broken_for_it():
    assert {f"brick.{check}" for check, _ in FAULTS.values()} == set(BRICK_CONTRACT)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_check_catches_its_fault(kind):
    check, complaint = FAULTS[kind]
    with pytest.raises(testing.ConformanceError, match=complaint):
        BRICK_CONTRACT[f"brick.{check}"]([capabilities.case_of(kind, number) for number in range(6)])


def test_a_reference_that_needs_float64_fails_on_the_device_that_runs_it():
    class Cancels(Sound):
        expand = None

        def reference(self, a, b):
            return (a * b + np.float32(1e6)) - np.float32(1e6)

    class Suite(testing.BrickConformance):
        brick, cases = Cancels, 4

    with pytest.raises(testing.ConformanceError, match=r"simd:0: case .* equiv_scalar"):
        Suite().test_every_device_that_runs_it_agrees_with_its_reference()


def test_a_brick_whose_inputs_cannot_be_guessed_fails_with_advice():
    @dataclass(frozen=True)
    class NeedsAParameter(Sound):
        factor: float

    class NeedsSevenAxes(Sound):
        def infer(self, x):
            bricks.require(x.ndim == 7, "it needs seven axes")
            return x

    for kind in (NeedsAParameter, NeedsSevenAxes):
        verdicts = running.check_brick(kind, 2, 0)
        assert all(each.outcome == "failed" and "`example(draw)`" in each.detail for each in verdicts)


@pytest.mark.parametrize("example", [lambda draw: draw.arry(), lambda draw: Sound()])
def test_a_faulty_example_is_a_failure_and_no_traceback(example):
    kind = type("Faulty", (Sound,), {"example": staticmethod(example)})
    [outcome] = running.check_kernels(testing.Target("simd"), [kind], lambda: None)
    assert "Faulty.example must return a brick and a list of inputs" in outcome.failures[0]


@pytest.mark.slow
def test_the_catalogue_passes():
    verdicts = [each for kind in capabilities.catalogue() for each in running.check_brick(kind, 4, 0)]
    assert [each for each in verdicts if each.outcome == "failed"] == []
