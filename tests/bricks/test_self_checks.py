import math
from dataclasses import dataclass

import numpy as np
import pytest

import hwrt
from hwrt import TokenBudget, bricks
from hwrt.bricks.assertions import Evidence
from support import noise
from support.backends import HalfDriver
from support.bricks import Cube


def test_a_budget_is_a_latency_and_a_throughput():
    budget = TokenBudget.from_throughput(20_000).with_batch_size(4)
    assert (budget.us_per_token, budget.tokens_per_sec, budget.batch_size) == (50, 20_000, 4)
    assert TokenBudget() == TokenBudget.from_latency(100)
    assert [budget.is_met(actual) for actual in (50, 50.1, math.nan)] == [True, False, False]
    assert budget.gap_factor(75) == 1.5


@pytest.mark.parametrize("value", [math.nan, math.inf, -1])
@pytest.mark.parametrize("make", [TokenBudget.from_latency, TokenBudget.from_throughput])
def test_a_budget_must_be_a_finite_number(make, value):
    with pytest.raises(hwrt.InvalidInputError, match="finite"):
        make(value)


@pytest.mark.parametrize(
    ("tokens", "run_us", "expected"),
    [(4, 200, (50, 20_000, True)), (0, 200, (200, 5000, False)), (3, 0, (0, 0, True))],
)
def test_a_result_counts_no_tokens_as_one_and_no_time_as_no_rate(tokens, run_us, expected):
    result = hwrt.TokenResult(None, tokens, run_us, 0, TokenBudget(), "cpu:0", ("cpu:0",), None)
    assert (result.us_per_token, result.tokens_per_sec, result.budget_met) == expected


def test_the_base_class_passes_verification():
    assert Cube().can_run()
    assert str(Cube().verify()).splitlines() == [
        "pass assertions: equiv_scalar",
        "pass budget: derived from the brick's cost",
    ]


@pytest.mark.parametrize(("attribute", "value"), [("assertions", ()), ("budget", TokenBudget(0))])
async def test_a_brick_with_no_assertion_or_no_budget_is_refused(rt, attribute, value):
    brick = type("Unfit", (Cube,), {attribute: value})()
    assert not brick.can_run()
    with pytest.raises(hwrt.BrickError, match=f"FAIL {attribute}"):
        await rt.run(brick, noise(3))


@pytest.mark.parametrize(
    ("assertion", "bad"),
    [
        (bricks.no_nan(), np.nan),
        (bricks.no_inf(), -np.inf),
        (bricks.bounds(0, 1), 1.5),
        (bricks.bounds(0, 1), np.nan),
        (bricks.custom("small", lambda output: output < 2), 3),
        (bricks.equiv_scalar(), 1.0001),
        (bricks.equiv_scalar(), np.nan),
        (bricks.equiv_scalar(0.1), 1.3),
    ],
)
def test_an_assertion_names_itself_and_the_first_bad_index(assertion, bad):
    ones = np.ones((3, 4), np.float32)
    assertion.check(Evidence(Cube(), (ones,), (ones,)))
    output = ones.copy()
    output[1, 2] = output[2, 0] = bad
    with pytest.raises(
        hwrt.AssertionFailedError, match=rf"{assertion.name} failed at index \(1, 2\): expected .*, found"
    ):
        assertion.check(Evidence(Cube(), (ones,), (output,)))


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-3), ("bfloat16", 0.2), ("q8_0", 0.2)])
def test_the_default_tolerance_sees_a_small_error_in_a_long_product(dtype, error):
    x, weight = noise(8, 1024), hwrt.convert(noise(64, 1024, seed=1), dtype)
    exact = x @ hwrt.convert(weight, "float32").T
    bricks.equiv_scalar().check(Evidence(bricks.Linear(), (x, weight), (exact,)))
    with pytest.raises(hwrt.AssertionFailedError):
        bricks.equiv_scalar().check(Evidence(bricks.Linear(), (x, weight), (exact * np.float32(1 + error),)))


async def test_the_runtime_checks_a_bricks_own_assertions(rt):
    class Bounded(Cube):
        assertions = (bricks.bounds(0, 8),)

    class Hurried(Cube):
        assertions, budget = (bricks.budget_met(),), TokenBudget(1e-6)

    assert (await rt.run(Bounded(), [2.0])).output == [8]
    with pytest.raises(hwrt.AssertionFailedError, match=r"found 27"):
        await rt.run(Bounded(), [3.0], keep=True)
    with pytest.raises(hwrt.BudgetExceededError) as caught:
        await rt.run(Hurried(), [3.0])
    assert caught.value.actual_us > caught.value.limit_us == 1e-6


async def test_the_default_assertion_catches_a_wrong_kernel_on_a_sampled_run():
    class Transposing(HalfDriver):
        def read(self, buffer):
            return super().read(buffer).T

    x = noise(8, 8).astype(np.float16)
    config = hwrt.Config(checks={"shadow_rate": 0, "sample_share": 0.2})
    async with hwrt.Runtime(config, backends=[hwrt.hardware.DriverBackend("wrong", "1", Transposing)]) as rt:
        with pytest.raises(hwrt.AssertionFailedError, match="equiv_scalar"):
            for _ in range(10_000):
                await rt.run(bricks.MatMul(), x, x, device="wrong")


async def test_a_reference_that_is_touchy_in_float32_is_not_held_against_itself():
    @dataclass(frozen=True)
    class Touchy(Cube):
        def reference(self, x):
            return np.sin(1e5 * x)

    async with hwrt.Runtime(hwrt.Config(checks={"assertions": "always"})) as rt:
        assert (await rt.run(Touchy(), noise(9))).output.tolist() == np.sin(1e5 * noise(9)).tolist()
