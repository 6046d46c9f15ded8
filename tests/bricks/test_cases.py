"""The seeded cases reach the sizes and values at which kernels go wrong."""

import numpy as np
import pytest

from hwrt import Spec
from hwrt.testing.cases import CASES, case
from hwrt.testing.generators import SIZES, TILES, WEIGHTS, Draw
from hwrt.values.arrays import widen

DEFAULT_COUNT = 24
TAKE_NO_LARGE_FLOATS = {
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "Invert",
    "RandomNormal",
    "RandomUniform",
    "RopeAngles",
}


def test_a_case_depends_on_its_number_and_seed_alone():
    def drawn(number, seed):
        return [(each.shape, each.tobytes()) for each in case("Linear", number, seed).inputs]

    assert drawn(3, 1) == drawn(3, 1)
    assert drawn(3, 1) not in (drawn(3, 2), drawn(4, 1))


def test_one_lap_of_cases_meets_both_sides_of_each_tile():
    met = {Draw("any", number).size() for number in range(len(SIZES))}
    assert met >= {0, 1} | {tile + step for tile in TILES for step in (-1, 0, 1)}


@pytest.mark.parametrize("name", ["Linear", "MatMul", "Softmax", "RmsNorm", "Add", "Sum"])
def test_rows_end_before_at_and_after_the_end_of_a_vector(name):
    shapes = [Spec.of(case(name, number).inputs[0]).shape for number in range(2 * len(SIZES))]
    widths = {shape[-1] for shape in shapes if shape}
    assert {width % 16 for width in widths if width > 8} >= {15, 0, 1}
    assert max(widths) > max(TILES)


def test_the_default_count_meets_each_format_of_weights():
    met = {Spec.of(case("Linear", number).inputs[1]).dtype for number in range(DEFAULT_COUNT)}
    assert met == set(WEIGHTS)


@pytest.mark.parametrize("name", sorted(CASES.keys() - TAKE_NO_LARGE_FLOATS))
def test_the_default_count_has_values_that_overflow_float16(name):
    def overflows(drawn):
        inputs = [widen(each, np.float32).copy() for each in drawn.inputs]
        floats = [
            np.abs(each) for each in (*inputs, *drawn.brick.evaluate(*inputs)) if each.dtype.kind == "f"
        ]
        return any(((each >= 65520) & (each < np.inf)).any() for each in floats)

    with np.errstate(all="ignore"):
        assert any(overflows(case(name, number)) for number in range(DEFAULT_COUNT))
