"""Assertions and budgets, as the runtime applies them."""

import time

import numpy as np
import pytest

import hwrt
from hwrt import TokenBudget, bricks
from support import noise
from support.bricks import Cube, Increment, MultiplyAdd
from support.faults import faulty_backend, only_at, scaled

X = noise(4, 32)
HURRIED = TokenBudget(1e-6)


def runtime(*backends, **checks):
    return hwrt.Runtime(hwrt.Config(checks={"shadow_rate": 0} | checks), backends=backends)


def sandwich(brick):
    return lambda x: bricks.Relu()(brick(bricks.Negative()(x), name="middle"))


@pytest.mark.parametrize("device", ["cpu", "simd"])
@pytest.mark.parametrize(
    ("assertion", "bad"),
    [
        (bricks.no_nan(), np.nan),
        (bricks.no_inf(), -np.inf),
        (bricks.bounds(-1, 9), -50),
        (bricks.custom("small", lambda y: y < 9), -50),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
async def test_an_assertion_on_an_inner_node_names_the_node(rt, device, assertion, bad):
    x = np.zeros((4, 32), np.float32)
    program = await rt.capture(sandwich(bricks.Silu().with_assertions(assertion)), x, device=device)
    assert not (await rt.run(program, x)).output.any()
    x[2, 5] = bad
    with pytest.raises(
        hwrt.AssertionFailedError, match=rf"middle on {device}:0: .* {assertion.name} .* \(2, 5\)"
    ):
        await rt.run(program, x, keep=True)


async def test_an_assertion_holds_for_a_brick_that_is_expanded_or_writes_in_place(rt):
    fused = MultiplyAdd().with_assertions(bricks.bounds(-1, 1))
    with pytest.raises(hwrt.AssertionFailedError, match="MultiplyAdd on cpu:0"):
        await rt.run(fused, X, X, X, device="cpu")
    counter, count = (
        await rt.zeros([1], device="simd"),
        Increment().with_assertions(bricks.bounds(0, 1), bricks.equiv_scalar()),
    )
    await rt.run(count, counter)
    with pytest.raises(hwrt.AssertionFailedError, match="found 2"):
        await rt.run(count, counter)


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_budget_met_times_its_own_node(rt, device):
    def timed(budget):
        return sandwich(bricks.Silu().with_assertions(bricks.budget_met()).with_budget(budget))

    await rt.run(timed(TokenBudget(1e9)), X, device=device)
    with pytest.raises(hwrt.BudgetExceededError, match=f"middle on {device}:0"):
        await rt.run(timed(HURRIED), X, device=device)


@pytest.mark.parametrize(
    ("mode", "least", "most"), [("always", 200, 200), ("sampled", 1, 100), ("off", 0, 0)]
)
async def test_the_config_says_how_often_assertions_run(mode, least, most):
    seen = []

    def slowly(node, kernel, *_):
        time.sleep(0.0005)
        kernel()

    every = bricks.custom("every run", lambda y: not seen.append("every"))
    some = bricks.Assertion("some runs", lambda evidence: seen.append("some"), sampled=True)
    async with runtime(faulty_backend(slowly), assertions=mode, sample_share=0.05) as rt:
        for _ in range(200):
            await rt.run(Cube().with_assertions(every, some), X, device="faulty")
    assert seen.count("every") == (0 if mode == "off" else 200)
    assert least <= seen.count("some") <= most


async def test_always_holds_every_node_of_a_program_to_its_reference():
    async with runtime(faulty_backend(only_at("middle", scaled(1.001))), assertions="always") as rt:
        await rt.run(sandwich(bricks.Silu()), X, device="cpu")
        for _ in range(4):
            with pytest.raises(hwrt.AssertionFailedError, match="middle on faulty:0: assertion equiv_scalar"):
                await rt.run(sandwich(bricks.Silu()), X, device="faulty")


@pytest.mark.slow
async def test_a_model_gives_the_same_bits_however_it_is_checked(tmp_path):
    from support.checkpoints import IDS, write_checkpoint

    answers = set()
    for checks in ({"assertions": "off"}, {"assertions": "always"}, {"sample_share": 1, "shadow_rate": 1}):
        async with runtime(**checks) as rt:
            model = await hwrt.llm.load(rt, write_checkpoint(tmp_path), weights="q8_0", context=64)
            answers.add(tuple((await model.generate(IDS[:30], max_tokens=12, ignore_eos=True)).logprobs))
            assert not rt.health()["cpu:0"].quarantined
    assert len(answers) == 1


async def test_a_derived_budget_follows_the_shape_the_live_rows_and_the_device():
    def allowed_us(result):
        return result.budget.us_per_token * result.tokens_processed

    fast, slow = (
        faulty_backend(scaled(1), name, throughput=rate, bandwidth=1e12)
        for name, rate in (("fast", 1e11), ("slow", 1e9))
    )
    w = noise(256, 256)
    async with runtime(fast, slow) as rt:
        program = await rt.capture(lambda x: x @ w, hwrt.Spec((512, 256), ragged="rows"))
        budgets = {
            (device, rows): allowed_us(await rt.run(program, noise(rows, 256), device=device))
            for device in ("fast", "slow")
            for rows in (256, 512)
        }
    for device, rate in (("fast", 1e11), ("slow", 1e9)):
        more_us = 1e6 * 2 * 256**3 / rate
        assert budgets[device, 512] - budgets[device, 256] == pytest.approx(4 * more_us, rel=0.01)


@pytest.mark.parametrize("given", ["call", "brick", "node"])
@pytest.mark.parametrize("policy", ["record", "warn", "raise"])
async def test_on_a_miss_the_config_records_warns_or_raises(policy, given, caplog):
    brick = bricks.Silu().with_budget(HURRIED)
    work = {"call": bricks.Silu(), "brick": brick, "node": sandwich(brick)}[given]
    async with runtime(on_budget_miss=policy) as rt:
        program, errors = await rt.capture(work, X, device="cpu"), 0
        for _ in range(40):
            try:
                result = await rt.run(program, X, budget=HURRIED if given == "call" else None)
                assert given == "node" or (result.budget_met, result.budget) == (False, HURRIED)
            except hwrt.BudgetExceededError:
                errors += 1
        assert rt.health()["cpu:0"].budget_misses >= 40
        assert (await rt.run(program, X, budget=TokenBudget(1e9))).budget_met
    assert (errors, len(caplog.messages)) == (40 * (policy == "raise"), policy == "warn")


async def test_an_assertion_runs_though_its_node_is_unused_and_cannot_change_the_result(rt):
    def function(x):
        bricks.Log().with_assertions(bricks.no_nan())(x)
        return -x

    def meddle(y):
        y -= y

    async def later(y):
        return False

    with pytest.raises(hwrt.AssertionFailedError, match="no_nan"):
        await rt.run(function, X)
    with pytest.raises(hwrt.AssertionFailedError, match="read-only"):
        await rt.run(bricks.Silu().with_assertions(bricks.custom("meddles", meddle)), X)
    with pytest.raises(hwrt.InvalidInputError, match="plain function"):
        bricks.custom("never awaited", later)


async def test_a_calls_budget_replaces_those_of_its_bricks(rt):
    work = sandwich(bricks.Silu().with_assertions(bricks.budget_met()).with_budget(HURRIED))
    assert (await rt.run(work, X, budget=TokenBudget(1e9))).budget_met
