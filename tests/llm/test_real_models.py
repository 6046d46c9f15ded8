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
    assert (score.tokens, answer.prompt_tokens) == (expected["tokens"], expected["prompt"])
    assert oracle.distance(score.logprobs, expected) <= limit
    if weights is None:
        assert answer.tokens == expected["answer"]


@pytest.mark.parametrize(("device", "weights", "limit"), LIMITS)
async def test_the_135m_model_agrees_with_transformers(rt, device, weights, limit):
    await check(rt, oracle.SMALL, oracle.recorded()[oracle.SMALL], device, weights, limit)


@pytest.mark.slow
async def test_the_360m_model_agrees_with_transformers(rt):
    expected = oracle.ask_about(oracle.LARGER)
    for setup in LIMITS:
        await check(rt, oracle.LARGER, expected, *setup)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*KINDS, oracle.SMALL])
def test_the_recorded_figures_are_what_transformers_gives(name):
    live, recorded = oracle.ask_about(name), oracle.recorded()[name]
    assert oracle.distance(live.pop("logprobs"), recorded) < 5e-5
    assert live.items() <= recorded.items()
