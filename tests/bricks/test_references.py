"""Each reference and `infer` against NumPy or PyTorch. The kernels are then held to the references."""

import inspect

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.testing.cases import CASES, Case, case
from hwrt.values.arrays import widen
from support import brick_oracles, noise

pytestmark = pytest.mark.filterwarnings(
    "ignore:Mean of empty slice", "ignore:Using padding='same'", "ignore:Initializing zero-element"
)

KEEP_THEIR_FLOATS = {
    "Reshape",
    "Transpose",
    "BroadcastTo",
    "Slice",
    "Concatenate",
    "Take",
    "TakeAlongAxis",
    "TopK",
}
MOVED = {"Take": np.s_[:1], "TakeAlongAxis": np.s_[:1], "Scatter": np.s_[::2]}


def marks_of(name):
    """Importing PyTorch is too slow for the quick tests."""
    return [pytest.mark.slow] if name in brick_oracles.PYTORCH else []


def held_as(drawn, result):
    """The dtype in which hwrt gives the oracle's result: floats are float32 unless they are only moved."""
    if drawn.brick.name == "Quantize":
        return "q8_0"
    given = {hwrt.Spec.of(each).dtype for each in drawn.inputs[MOVED.get(drawn.brick.name, np.s_[:])]}
    only_moves = drawn.brick.name in KEEP_THEIR_FLOATS or getattr(drawn.brick, "reduction", "") is None
    if only_moves and result.dtype.kind == "f" and given in ({"float16"}, {"bfloat16"}):
        return given.pop()
    return hwrt.DType.of(np.float32 if result.dtype == np.float64 else result.dtype)


def assert_agrees(drawn):
    brick = drawn.brick
    ours, theirs = ([widen(each, np.float64).copy() for each in drawn.inputs] for _ in range(2))
    if isinstance(brick, bricks.ScaledDotProductAttention | bricks.MultiHeadAttention):
        # Beside a mask of -1e9, a score of few digits can lie midway between two floats. Either is right.
        ours[0], theirs[0] = ours[0] * (np.pi / 3), theirs[0] * (np.pi / 3)
    with np.errstate(all="ignore"):
        found, expected = brick.evaluate(*ours), brick_oracles.expected(brick, theirs)
    specs = tuple(hwrt.Spec(each.shape, held_as(drawn, each)) for each in expected)
    assert brick.output_specs(*map(hwrt.Spec.of, drawn.inputs)) == specs, str(drawn)
    for a, b in zip((*found, *ours), (*expected, *theirs), strict=True):
        b = widen(b, np.float64)
        assert (a.shape, a.dtype.kind == "f") == (b.shape, b.dtype.kind == "f"), str(drawn)
        if a.dtype.kind != "f":
            np.testing.assert_array_equal(a, b, str(drawn))
        elif not np.array_equal(a, b, equal_nan=True):
            # Sums cancel, so their error is relative to the largest. PyTorch's gelu cancels in 1 + erf.
            sums = not isinstance(brick, bricks.functions.Unary | bricks.arithmetic.Binary)
            size = np.abs(b[np.isfinite(b)]).max(initial=0) if sums else 1e-3 * (brick.name == "Gelu")
            np.testing.assert_allclose(a, b, 1e-10, 1e-11 * size + 1e-300, err_msg=str(drawn))


def test_every_brick_has_an_oracle_and_cases():
    exported = [getattr(bricks, name) for name in bricks.__all__]
    kinds = [each for each in exported if inspect.isclass(each) and issubclass(each, bricks.Brick)]
    names = sorted(kind.__name__ for kind in kinds if kind is not bricks.Brick)
    assert names == sorted(CASES) == sorted([*brick_oracles.NUMPY, *brick_oracles.PYTORCH])
    assert [case(name, 0).brick.name for name in names] == names


@pytest.mark.parametrize(
    "numbers",
    [
        pytest.param(range(3), id="few"),
        pytest.param(range(3, 24), id="more", marks=pytest.mark.slow),
        pytest.param(range(24, 150), id="many", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in CASES])
def test_a_reference_agrees_with_its_oracle(name, numbers):
    for number in numbers:
        assert_agrees(case(name, number))


ODD = np.array([[np.nan, 1, 2], [-np.inf, 0, -0.0], [np.inf, 3, np.nan], [-np.inf] * 3], np.float32)
IMAGE = noise(2, 3, 5, 6)
EDGES = [
    *[(kind(axis), ODD) for kind in (bricks.Softmax, bricks.LogSoftmax) for axis in (-1, -2)],
    *[(kind(-1), ODD) for kind in (bricks.Sum, bricks.Mean, bricks.Max, bricks.Argmax, bricks.Argmin)],
    *[(kind(-2, True), noise(2, 0, 3)) for kind in (bricks.Sum, bricks.Mean)],
    *[(kind(-1), noise(0, 3)) for kind in (bricks.Min, bricks.Argmax)],
    (bricks.RmsNorm(0.0), np.zeros((2, 3), np.float32), noise(3)),
    (bricks.LayerNorm(1e-5, 3), ODD),
    (bricks.MatMul(), ODD, ODD.T),
    (bricks.MatMul(), noise(2, 0), noise(0, 3)),
    (bricks.MaxPool2d((2, 2), None, (1, 1), (1, 1)), ODD[None]),
    (bricks.MaxPool2d((2, 3), (1, 1), (2, 3), (1, 1)), IMAGE),
    *[
        (bricks.AvgPool2d((2, 3), (2, 2), padding, ceil_mode, count_include_pad), IMAGE)
        for padding in ((1, 1), (2, 3))
        for ceil_mode in (False, True)
        for count_include_pad in (False, True)
    ],
    (bricks.Conv2d(padding="same", dilation=(1, 3)), IMAGE, noise(4, 3, 2, 2)),
    (bricks.ScaledDotProductAttention(), noise(2, 4), noise(3, 4), noise(3, 5), np.zeros(3, bool)),
]


@pytest.mark.parametrize(
    "edge", [pytest.param(edge, id=repr(edge[0]), marks=marks_of(edge[0].name)) for edge in EDGES]
)
def test_a_reference_agrees_with_its_oracle_at_the_edges(edge):
    assert_agrees(Case(edge[0], list(edge[1:])))
