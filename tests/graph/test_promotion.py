"""Dtypes of results against NumPy's, for float64, wide integers, and weakly typed Python numbers."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from hwrt.testing.cases import CASES, case
from hwrt.values.arrays import widen
from support import brick_oracles, noise
from support.integer_faults import assert_undefined_integers_are_refused

HOSTS = ("cpu", "simd")
LATER, EARLIER = np.array([1798563175.25]), np.array([1798563170.0])
SINGLE = noise(3)


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda a, b: a - b, (LATER, EARLIER)),
        (lambda a: a * 1e30 * 1e20, (np.array([1e-50]),)),
        (lambda a: a - EARLIER, (SINGLE,)),
        (lambda a, b: a - 2 * b, (LATER, 0.1)),
        (lambda a: LATER - 2 * a, (0.1,)),
        (lambda a, b, c: (a * c, b * c), (SINGLE, LATER, 0.1)),
        (lambda a, b: a * b, (SINGLE, 3)),
        (lambda a, b: a * b, (SINGLE, np.float64(0.1))),
        (lambda a: a / np.sqrt(3), (SINGLE,)),
        (lambda a, b: a + b, (SINGLE, [np.float64(0.1)] * 3)),
        (lambda a: a / 255 + EARLIER, (np.uint8([1, 7]),)),
        (lambda a: a.astype("float64") / 3, (SINGLE,)),
        (lambda a: a.astype("float64"), (np.array([2**53 - 1]),)),
        (lambda a: a.mean(), (np.array([123456789] * 2),)),
        (lambda a: (a > 16777216.0, a / 1, a + SINGLE), (np.int32([16777217]),)),
        (lambda a: (a.sum(), ~a, a + 1, a > -1, a // 3), (np.uint64([2**62, 2**62 + 1]),)),
        (lambda a, b: a + b, (np.uint64([2**63 + 1]), 2)),
        (lambda a, b: (a * b, a[::-1] @ b, (a - 1) * b), (np.int16([1, -2, 3]), SINGLE)),
        (lambda b: np.uint16([1, 2, 60000]) * b, (SINGLE,)),
        (lambda a, b: (a + np.int32([1, 2, 3])) * b, (np.int16([1, -2, 3]), SINGLE)),
        (lambda a, b: (a == b, a - b), (np.uint64([2**63]), np.int64([2**63 - 1]))),
        (lambda a, b: a + b, (np.uint64([2**63 + 1]), np.uint16([2]))),
        (lambda a: (~(a[::-1] & 0xF0)).astype("int64"), (np.uint16([0, 0xFFFF]),)),
    ],
)
async def test_values_and_dtypes_are_numpys(rt, function, inputs):
    expected = function(*inputs)
    for device in HOSTS:
        found = (await rt.run(function, *inputs, device=device)).output
        for ours, theirs in zip(*(x if type(x) is tuple else [x] for x in (found, expected)), strict=True):
            same(ours, theirs)


async def test_python_numbers_and_lists_take_the_precision_of_the_arrays(rt):
    async def run(work, *inputs):
        return (await rt.run(work, *inputs)).output

    same(await run(bricks.Add(), [1, 2], [0.1, 0.2]), np.float32([1, 2]) + np.float32([0.1, 0.2]))
    same(await run(bricks.Subtract(), [2**63 + 5, 1], np.uint64([2**63, 1])), np.uint64([5, 0]))
    same(await run(bricks.Mean(), [1, 2]), np.float32(1.5))
    same(await run(bricks.Mean(), [123456789] * 2), np.float64(123456789))
    same(await run(bricks.Add(), SINGLE, [0.1, 0.2, 0.3]), SINGLE + np.float32([0.1, 0.2, 0.3]))
    same(await run(bricks.Subtract(), LATER, [1798563170.0]), np.array([5.25]))
    same(await run(lambda x: bricks.Maximum()(x, 0), SINGLE), np.maximum(SINGLE, 0))
    same(await run(lambda x: bricks.Where()(x > 0, 0.1, 0.2) * x, LATER), 0.1 * LATER)
    same(await run(bricks.Where(), LATER, SINGLE, 0.0), SINGLE)
    assert (await rt.put([0.1])).dtype == "float32"
    same(await rt.get(await rt.put([0.1], dtype="float64")), np.array([0.1]))


async def test_a_list_leaves_no_fast_path_that_would_round_an_array(rt, monkeypatch):
    monkeypatch.setattr("hwrt.scheduling.history.FAST_US", 50_000)
    for _ in range(20):
        await rt.run(bricks.Subtract(), [2.0], [1.0], device="cpu")
    assert (await rt.run(bricks.Subtract(), LATER, EARLIER, device="cpu")).output == 5.25


async def test_a_program_converts_inputs_to_the_precision_that_it_was_captured_with(rt):
    single, double = [await rt.capture(lambda x: x + 1, Spec((1,), dtype)) for dtype in ("f4", "f8")]
    for given in (LATER, LATER.tolist(), await rt.put(LATER)):
        same((await rt.run(single, given)).output, LATER.astype(np.float32) + 1)
        same((await rt.run(double, given)).output, LATER + 1)
    with pytest.raises(hwrt.InvalidInputError, match="does not fit float32"):
        await rt.run(single, np.array([1e300]))


async def test_float64_survives_tensors_ragged_rows_and_dlpack(rt):
    class Producer:
        __dlpack__, __dlpack_device__ = LATER.__dlpack__, LATER.__dlpack_device__

    for device in HOSTS:
        start = await rt.zeros((1,), "float64", device=device)
        program = await rt.capture(lambda t, start=start: t - start, Spec((8,), "float64", "n"), device="cpu")
        await rt.write(start, EARLIER.tolist())
        same(await rt.get((await rt.run(program, Producer(), keep=True)).output), np.array([5.25]))


async def test_a_users_brick_that_names_no_dtype_keeps_float64(rt):
    @dataclass(frozen=True)
    class Third(bricks.Brick):
        def infer(self, x):
            return Spec(x.shape)

        def reference(self, x):
            return x / 3

        def expand(self, x):
            return x / np.float64(3)

    for device in HOSTS:
        same((await rt.run(Third(), LATER, device=device)).output, LATER / 3)
        same((await rt.run(Third(), SINGLE, device=device)).output, SINGLE / 3)


async def test_checks_hold_float64_to_its_own_precision(rt):
    rounded = (LATER + 0.1).astype(np.float32).astype(np.float64)
    evidence = bricks.assertions.Evidence(bricks.Add(), (LATER, np.array([0.1])), (rounded,))
    with pytest.raises(hwrt.AssertionFailedError, match=r"1798563175\.3"):
        bricks.equiv_scalar().check(evidence)
    checked = bricks.Square().with_assertions(bricks.no_inf(), bricks.equiv_scalar())
    same((await rt.run(checked, np.array([1e100]))).output, np.array([1e100]) ** 2)


async def test_the_error_function_has_13_digits_in_float64(rt):
    x = np.linspace(-7, 7, 1001)
    np.testing.assert_allclose((await rt.run(bricks.Erf(), x)).output, list(map(math.erf, x)), rtol=1e-13)


@pytest.mark.parametrize("device", HOSTS)
async def test_values_without_an_integer_result_are_refused(rt, device):
    await assert_undefined_integers_are_refused(rt, device)


@pytest.mark.parametrize(
    "value", [np.longdouble([1]), np.complex64([1]), 2**64, [2**63, -1], np.uint64([2**64 - 1])]
)
async def test_what_no_dtype_or_index_holds_is_refused(rt, value):
    if isinstance(value, np.ndarray) and value.dtype == np.float64:
        value = np.datetime64("2020")  # This platform's long double is a double.
    with pytest.raises(hwrt.InvalidInputError, match=r"not supported|not fit|out of range"):
        await rt.run(bricks.Take(), SINGLE, value)


@pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore:Using padding", "ignore:Initializing zero")
@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        pytest.param(brick_oracles.NUMPY, range(1), id="numpy"),
        pytest.param(brick_oracles.PYTORCH, range(1), id="pytorch", marks=pytest.mark.slow),
        pytest.param(CASES, range(1, 12), id="many", marks=pytest.mark.exhaustive),
    ],
)
async def test_every_brick_has_the_precision_of_float64(rt, names, numbers):
    for brick, drawn in (case(name, number) for name in names for number in numbers):
        inputs = [widen(x, np.float64) for x in drawn]
        if brick.name in ("Cast", "Quantize") or all(x.dtype != np.float64 for x in inputs):
            continue
        if not brick.takes_float64:
            single = [x.astype(np.float32) if x.dtype == np.float64 else x for x in inputs]
            ours, theirs = [(await rt.run(brick, *each, device="cpu")).output for each in (inputs, single)]
            np.testing.assert_equal(ours, theirs, repr(brick))
            continue
        promoted = brick.promoted_inputs(*map(Spec.of, inputs))
        # A factor just below 1 fills the digits that float32 lacks.
        inputs = [np.asarray(x * (1 - 1e-9 / 3)) if at in promoted else x for at, x in enumerate(inputs)]
        given = [await rt.put(x) if at in brick.writes else x for at, x in enumerate(inputs)]
        for device in HOSTS[: 1 if brick.writes else 2]:
            output = (await rt.run(brick, *given, device=device)).output
            found = [*(output if type(output) is tuple else [output] * (output is not None))]
            found += [await rt.get(given[at]) for at in brick.writes]
            with np.errstate(all="ignore"):
                expected = [*brick_oracles.expected(brick.in_float64(), inputs)]
            expected += [inputs[at] for at in brick.writes]
            for ours, theirs in zip(found, expected, strict=True):
                size = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if theirs.dtype.kind == "f" else 0
                assert (ours.dtype == np.float64) == (theirs.dtype.kind == "f"), brick
                np.testing.assert_allclose(ours, theirs, 1e-12, 1e-12 * size, err_msg=repr(brick))


@pytest.mark.parametrize(("root", "steps"), [(2**0.5, 1), (1.4142135, 6)])
@pytest.mark.parametrize("device", HOSTS)
async def test_float64_is_fused_only_where_that_keeps_its_digits(rt, device, root, steps):
    weight, bias, x = noise(32, 8), noise(8), np.random.default_rng(0).standard_normal((4, 32))

    def layer(x, erf=bricks.Erf()):  # noqa: B008
        h = x @ weight + bias
        return 0.5 * h * (1 + erf(h / root))

    expected = layer(x, np.vectorize(math.erf))
    np.testing.assert_allclose((await rt.run(layer, x, device=device)).output, expected, 1e-13, 1e-13)
    assert len((await hwrt.observe.profile(rt, layer, x, device=device)).steps) == steps


async def test_a_float64_convolution_keeps_the_digits_of_the_constants_after_it(rt):
    weight, shift, x = noise(1, 1, 1, 1), np.array([[[0.1]]]), np.full((1, 1, 2, 2), 1 / 3)
    found = await rt.run(lambda x: (bricks.Conv2d()(x, weight) + shift) * shift, x)
    np.testing.assert_allclose(found.output, (x * weight + shift) * shift, 1e-15)
