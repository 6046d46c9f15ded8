import numpy as np
import pytest

import hwrt
from support import oracle
from support.checkpoints import KINDS

LIMITS = [("simd", None, 0.001), ("cpu", None, 0.03), ("cpu", "q8_0", 0.09)]


async def check(rt, name, expected, device, weights, limit):
    model = await hwrt.llm.load(rt, oracle.folder_of(name), device=device, weights=weights)
    score = await model.score(oracle.TEXT)
    answer = await model.generate(oracle.CHAT, max_tokens=oracle.ANSWER_TOKENS)
    print(
        f"{name} on {device}, {weights or 'as stored'}: {oracle.distance(score.logprobs, expected):.6f} nats"
    )
    await model.close()
    assert (score.tokens, answer.prompt_tokens) == (expected["tokens"], expected["prompt"])
    assert oracle.distance(score.logprobs, expected) <= limit
    if weights is None:
        assert answer.tokens == expected["answer"]


@pytest.mark.slow
@pytest.mark.parametrize(("device", "weights", "limit"), LIMITS)
async def test_the_135m_model_agrees_with_transformers(rt, device, weights, limit):
    await check(rt, oracle.SMALL, oracle.recorded()[oracle.SMALL], device, weights, limit)


@pytest.mark.slow
async def test_granite_4_agrees_with_transformers(rt):
    await check(rt, oracle.GRANITE_4, oracle.recorded()[oracle.GRANITE_4], *LIMITS[1])


@pytest.mark.exhaustive
async def test_the_360m_model_agrees_with_transformers(rt):
    expected = oracle.ask_about(oracle.LARGER)
    for setup in LIMITS:
        await check(rt, oracle.LARGER, expected, *setup)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM3-3B"])
async def test_a_larger_model_agrees_with_transformers(rt, name):
    """transformers needs up to 19 GB of memory for it."""
    await check(rt, name, oracle.ask_about(name), *LIMITS[1])


@pytest.mark.slow
async def test_granite_agrees_with_transformers_and_takes_the_same_routes(rt):
    expected = oracle.recorded()[oracle.GRANITE]
    model = await hwrt.llm.load(rt, oracle.folder_of(oracle.GRANITE), device="cpu", context=1024)
    async with model.routes(counts=True) as routes:
        score = await model.score(oracle.TEXT)
        counts = (await routes.window()).counts.astype(np.int64)
    distance = oracle.distance(score.logprobs, expected)
    moved = np.abs(counts - expected["routes"]).sum() / 2 / np.sum(expected["routes"])
    print(f"{oracle.GRANITE} on cpu: {distance:.6f} nats, {moved:.4%} of the routes differ")
    assert score.tokens == expected["tokens"]
    assert counts.sum(1).tolist() == [len(score.tokens) * 8] * 24
    assert distance <= 0.05
    assert moved <= 0.01


@pytest.mark.sample(4)
@pytest.mark.slow
@pytest.mark.parametrize("name", [*KINDS, oracle.SMALL, oracle.GRANITE, oracle.GRANITE_4])
def test_the_recorded_figures_are_what_transformers_gives(name):
    live, recorded = oracle.ask_about(name), oracle.recorded()[name]
    assert oracle.distance(live.pop("logprobs"), recorded) < 5e-5
    if routes := live.pop("routes", None):  # Another processor's sums may flip a route on a tie.
        assert np.abs(np.subtract(routes, recorded["routes"])).sum() <= 1e-4 * np.sum(routes)
    if name == oracle.GRANITE:  # Its chat template writes today's date.
        del live["prompt"], live["answer"]
    assert live.items() <= recorded.items()
