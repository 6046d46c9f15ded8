import asyncio
from collections import Counter

import anyio
import numpy as np
import pytest

import hwrt
from hwrt.llm.engine.sampling import Sampler
from support import eventually, oracle
from support.checkpoints import IDS

ANSWER = oracle.recorded()["plain"]["answer"]


def is_idle(model):
    return not model._engine._running and not model.activity().used_tokens


async def test_an_answer_can_be_iterated_awaited_or_entered(model):
    whole = await model.generate(oracle.CHAT, max_tokens=12)
    pieces = [piece async for piece in model.generate(oracle.CHAT, max_tokens=12)]
    async with model.generate(oracle.CHAT, max_tokens=12) as entered:
        async for _ in entered:
            break
        assert len([piece async for piece in entered]) == 11
    assert whole.tokens == [piece.token for piece in pieces] == entered.tokens == ANSWER[:12]
    assert whole.logprobs == [piece.logprob for piece in pieces]
    assert str(whole) == "".join(piece.text for piece in pieces) == await model.detokenize(whole.tokens)
    assert (whole.finish_reason, whole.usage.completion_tokens) == ("length", 12)
    assert whole.usage.total_tokens == len(whole.prompt_tokens) + 12
    assert whole.request_id != entered.request_id
    assert (await model.generate(whole.prompt_tokens, max_tokens=12)).tokens == whole.tokens


@pytest.mark.sample(2)
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_concurrent_answers_equal_those_given_alone(folder, backend):
    async def main():
        async with hwrt.Runtime() as rt:
            model, together = await hwrt.llm.load(rt, folder, context=256), {}

            async def answer(index):
                generation = model.generate(
                    IDS[index:], max_tokens=10 + index, temperature=index % 2, seed=index
                )
                together[index] = [piece.token async for piece in generation]

            async with anyio.create_task_group() as tasks:
                for index in range(12):  # more than the cache holds at once
                    tasks.start_soon(answer, index)
            crowd = dict(together)
            for index in range(12):
                await answer(index)
            assert crowd == together

    anyio.run(main, backend=backend)


async def test_a_stop_string_ends_the_answer_before_it(model):
    text = (await model.generate(IDS, max_tokens=40, ignore_eos=True)).text
    stop = next(text[i : i + 2] for i in range(5, len(text)) if text[i : i + 2].isascii())
    stopped = await model.generate(IDS, max_tokens=40, ignore_eos=True, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (text.partition(stop)[0], "stop")


async def test_an_answer_ends_with_the_context(rt, folder):
    model = await hwrt.llm.load(rt, folder, context=100)
    generation = await model.generate(IDS, max_tokens=10**9, ignore_eos=True)
    assert (generation.usage.total_tokens, generation.finish_reason) == (100, "length")
    assert (await model.generate(IDS, max_tokens=0)).tokens == []


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([5] * 1024, {}, "1,024 tokens, but .* context of 1,024"),
        pytest.param("x" * 10**7, {}, "10,000,000 characters", id="huge"),
        ([], {}, "empty"),
        ([260], {}, "id 260 is out of range"),
        ([-1], {}, "id -1 is out of range"),
        ([1.5], {}, "a prompt is text"),
        (None, {}, "a prompt is text"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"content": "hi"}], {}, "with a role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "must be text"),
        ("hi", {"temperature": -1}, "temperature"),
        ("hi", {"temperature": float("nan")}, "temperature"),
        ("hi", {"top_p": 1.5}, "top_p"),
        ("hi", {"top_k": -1}, "top_k"),
        ("hi", {"seed": "x"}, "seed"),
        ("hi", {"max_tokens": -1}, "max_tokens"),
        ("hi", {"stop": [""]}, "stop takes"),
        ("hi", {"presence_penalty": float("nan")}, "presence_penalty"),
        ("hi", {"cache_salt": ""}, "cache_salt"),
        ("hi", {"cache_salt": 7}, "cache_salt"),
        ("hi", {"logit_bias": {-1: 5}}, "logit_bias"),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_a_bad_request_is_refused_on_entry_and_the_model_lives_on(model, prompt, options, cause):
    with pytest.raises(hwrt.InvalidInputError, match=cause):
        await model.generate(prompt, **options).__aenter__()
    assert (await model.generate(oracle.CHAT, max_tokens=3)).tokens == ANSWER[:3]


async def test_each_way_of_leaving_stops_the_work(model):
    async def by_break(generation):
        async for _ in generation:
            break

    async def by_block(generation):
        async with generation:
            pass

    async def by_timeout(generation):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(generation, 0.005)

    async def by_cancel(generation):
        await generation.__aenter__()
        generation.cancel()
        with pytest.raises(hwrt.JobCancelledError):
            await generation

    for leave in (by_break, by_block, by_timeout, by_cancel):
        generation = model.generate(IDS, ignore_eos=True)
        await leave(generation)
        await eventually(lambda: is_idle(model))
        assert generation.finish_reason == "cancelled"
        assert (await model.generate(oracle.CHAT, max_tokens=5)).tokens == ANSWER[:5]


async def test_a_request_that_waits_for_cache_can_be_cancelled(model):
    held = await model.decoder.pages.reserve(model.context)
    generation = model.generate(IDS)
    waiting = asyncio.ensure_future(generation)
    await eventually(lambda: generation.prompt_tokens)
    generation.cancel()
    with pytest.raises(hwrt.JobCancelledError):
        await asyncio.wait_for(waiting, 20)
    model.decoder.pages.release(held)
    assert is_idle(model)


async def test_a_small_cache_shortens_the_context(rt, folder):
    model = await hwrt.llm.load(rt, folder, cache_tokens=64)
    assert (await model.generate(IDS[:9], ignore_eos=True)).usage.total_tokens == model.context == 64
    assert len((await model.score(IDS)).logprobs) == len(IDS) - 1


async def test_closing_without_a_wait_ends_the_answers_under_way_with_an_error(folder):
    async with hwrt.Runtime(hwrt.Config(drain_timeout=0)) as rt:
        model = await hwrt.llm.load(rt, folder)
        running = await model.generate(IDS, ignore_eos=True).__aenter__()
        waiting = asyncio.ensure_future(model.generate(IDS, ignore_eos=True))
        await anyio.sleep(0.005)
    for generation in (running, waiting):
        with pytest.raises(hwrt.HwrtError):
            await generation


async def test_a_closed_model_refuses_work(model):
    await model.close()
    await model.close()
    with pytest.raises(hwrt.UseAfterFreeError):
        await model.generate(IDS)


async def test_a_long_text_is_scored_in_windows_of_the_context(rt, folder, model):
    score = await (await hwrt.llm.load(rt, folder, context=40)).score(IDS)
    windows = [(await model.score(IDS[start : start + 41])).logprobs for start in (0, 40, 80)]
    assert score.logprobs == [logprob for window in windows for logprob in window]
    assert score.perplexity == pytest.approx(np.exp(-np.mean(score.logprobs)))
    with pytest.raises(hwrt.InvalidInputError, match="at least 2 tokens"):
        await model.score("")


async def test_a_seed_repeats_a_sample(model):
    first, again, other = [
        (await model.generate(IDS, max_tokens=20, temperature=1, seed=s)).tokens for s in (1, 1, -2)
    ]
    assert first == again != other


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1, None, None), [0.1, 0.5, 0.25, 0.15]),
        ((0.5, None, None), [0.01, 0.25, 0.0625, 0.0225]),
        ((1, 3, None), [0, 0.5, 0.25, 0.15]),
        ((1, None, 0.7), [0, 0.5, 0.25, 0]),
        ((1, 2, 0.6), [0, 1, 0, 0]),
        ((1e-300, 100, 1), [0, 1, 0, 0]),
        ((0, 3, 0.99), [0, 1, 0, 0]),
        ((None, None, None), [0, 1, 0, 0]),
        ((None, 3, None), [0, 0.5, 0.25, 0.15]),
        ((None, None, 0.7), [0, 0.5, 0.25, 0]),
        ((None, 0, 1), [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(options, shares):
    sampler, logprobs = Sampler(*options, seed=0), np.log(np.float32([0.1, 0.5, 0.25, 0.15]))
    counts = Counter(sampler.choose(logprobs)[:2] for _ in range(3000))
    found = np.array([counts[token, float(logprob)] for token, logprob in enumerate(logprobs)]) / 3000
    np.testing.assert_allclose(found, np.divide(shares, sum(shares)), atol=0.03)
    assert (found > 0).tolist() == [share > 0 for share in shares]
