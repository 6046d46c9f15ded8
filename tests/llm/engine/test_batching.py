import asyncio
import random
import sys
import threading

import anyio
import numpy as np
import pytest

import hwrt
from hwrt.llm.engine.decoder import MAX_ROWS
from hwrt.llm.engine.pages import PAGE_SIZE
from hwrt.llm.engine.sampling import Sampler, _nucleus
from support import eventually
from support.checkpoints import IDS, VOCABULARY, write_checkpoint
from support.generations import alone, ask, ids, is_idle, outcome, watch_steps


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("HWRT_BACKENDS__CPU__THREADS", "1")  # A tiny model gains nothing by more.


@pytest.fixture
async def long_model(rt, tmp_path):
    return await hwrt.llm.load(rt, write_checkpoint(tmp_path, max_position_embeddings=8192), device="cpu")


@pytest.mark.parametrize("weights", ["q8_0", pytest.param("float32", marks=pytest.mark.slow)])
async def test_an_answer_is_the_same_alone_in_a_crowd_among_cancelled_ones_and_from_a_prefix(
    rt, folder, weights
):
    model = await hwrt.llm.load(rt, folder, device="cpu", weights=weights, cache_tokens=8192)
    cases = [(IDS[: 6 * seed] + ids(1 + 9 * seed, seed), 20, seed) for seed in range(16)]
    expected = [await alone(model, *case) for case in cases]
    steps = watch_steps(model)

    async def give_up(seed):
        async for _ in ask(model, ids(seed + 1, 50 + seed), 500):
            if len(steps) % 16 == seed:
                break

    crowd = await asyncio.gather(*(ask(model, *case, reuse_prefix=False) for case in cases))
    assert max(map(len, steps)) > 8
    among = await asyncio.gather(*(ask(model, *case) for case in cases), *map(give_up, range(16)))
    again = [await ask(model, *case) for case in cases]
    for answers in (crowd, among[:16], again):
        assert list(map(outcome, answers)) == expected
    assert {each.usage.cached_tokens for each in crowd} == {0}
    assert [each.usage.cached_tokens for each in again] == [
        (len(prompt) - 1) // PAGE_SIZE * PAGE_SIZE for prompt, *_ in cases
    ]


async def test_the_next_turn_computes_neither_the_prompt_nor_the_answer_again(model):
    first = await ask(model, IDS, 45)
    history = IDS + first.tokens + ids(10)
    steps = watch_steps(model)
    second = await ask(model, history, 1)
    assert (second.usage.cached_tokens, steps) == (128, [{second.request_id: len(history) - 128}])
    assert outcome(second) == await alone(model, history, 1)


async def test_a_page_is_reused_only_after_the_same_tokens(model):
    first, second, third = ids(32, 1), ids(32, 2), ids(32, 3)
    await ask(model, [*first, *second, 5])
    await ask(model, [*third, *third, 5])
    for prompt, cached in (([*third, *second, 5], 32), ([*second, 5], 0), (first + second, 32)):
        answer = await ask(model, prompt)
        assert (answer.usage.cached_tokens, outcome(answer)) == (cached, await alone(model, prompt))


async def test_requests_that_arrive_together_compute_and_hold_their_common_prefix_once(model):
    system, used = ids(640), []
    watch_steps(model, lambda _: used.append(model.activity().used_tokens))
    answers = await asyncio.gather(*(ask(model, system + ids(5, seed)) for seed in range(1, 9)))
    now = model.activity()
    assert now.cached_tokens == sum(answer.usage.cached_tokens for answer in answers) == 7 * 640
    assert now.computed_tokens == 640 + 8 * (5 + 7)
    assert used[-1] <= 640 + 8 * PAGE_SIZE


async def test_only_requests_with_the_same_salt_share_a_prefix_in_turn_or_together(model):
    salts = [None, "alice", "Alice", "null", "\ud800"]
    for cached in (0, 64):
        answers = [await ask(model, IDS, cache_salt=salt) for salt in salts]
        assert [answer.usage.cached_tokens for answer in answers] == [cached] * len(salts)

    prompt = ids(65, 1)
    together = await asyncio.gather(*(ask(model, prompt, 20, cache_salt=salt) for salt in "aab"))
    assert sorted(answer.usage.cached_tokens for answer in together[:2]) == [0, 64]
    assert together[2].usage.cached_tokens == 0
    assert outcome(together[0]) == outcome(together[2])


async def test_scoring_computes_every_token(model):
    await ask(model, IDS)
    steps = watch_steps(model)
    await model.score(IDS)
    assert sum(rows for step in steps for rows in step.values()) == len(IDS)


async def test_what_a_wrong_kernel_may_have_computed_is_not_reused(rt, model):
    await ask(model, IDS)
    other = next(each for id, each in rt._session.devices.items() if id not in model.devices)
    node = next(iter(model.program.graphs[-1].nodes))
    other.quarantine(node, hwrt.Quarantine(node.brick.name, (), "a test"))
    assert [(await ask(model, IDS)).usage.cached_tokens for _ in range(2)] == [0, 64]


async def test_a_long_prompt_holds_up_neither_an_answer_nor_a_short_prompt(long_model):
    steps = watch_steps(long_model)
    async with ask(long_model, IDS[:5], 4000) as streaming, ask(long_model, ids(4000), 1) as long:
        short = await ask(long_model, ids(100, 1), 1)
        await long
    of_long = [step for step in steps if long.request_id in step]
    assert all(step[streaming.request_id] == 1 for step in of_long[1:])
    assert max(sum(step.values()) for step in steps) <= MAX_ROWS
    assert any(short.request_id in step for step in of_long[:-1])


async def test_cached_prefixes_go_before_a_request_is_paused_and_the_oldest_go_first(rt, folder):
    model = await hwrt.llm.load(rt, folder, cache_tokens=256)
    old, recent = ids(97, 1), ids(97, 2)
    for prompt in (old, recent):
        await ask(model, prompt, 1)
    assert model.activity().kept_tokens == 192
    await ask(model, ids(10, 3), 100)
    assert model.activity().pauses == 0
    assert [(await ask(model, prompt, 1)).usage.cached_tokens for prompt in (recent, old)] == [96, 32]


@pytest.mark.slow
@pytest.mark.parametrize("reuse_prefix", [True, False])
async def test_paused_requests_give_the_same_answers_beside_scoring(rt, folder, reuse_prefix):
    model = await hwrt.llm.load(rt, folder, device="cpu", cache_tokens=192)
    cases = [(IDS[: 11 * seed] + ids(3, seed), 190 - 20 * seed, seed) for seed in range(6)]
    expected, score = [await alone(model, *case) for case in cases], await model.score(IDS)
    with anyio.fail_after(60):
        answers = [ask(model, *case, reuse_prefix=reuse_prefix) for case in cases]
        found = await asyncio.gather(*answers[:3], model.score(IDS), *answers[3:])
    assert (list(map(outcome, answers)), found[3]) == (expected, score)
    assert model.activity().pauses
    assert all(answer.usage.cached_tokens < answer.usage.prompt_tokens for answer in answers)
    assert is_idle(model)


async def test_a_request_that_is_paused_for_a_reservation_resumes_or_can_be_cancelled(rt, folder):
    model = await hwrt.llm.load(rt, folder, cache_tokens=128)
    expected = await alone(model, IDS[:9], 100)
    held = await model.decoder.pages.reserve(64)
    async with ask(model, IDS[:9], 100) as kept, ask(model, IDS[9:18], 100) as dropped:
        await eventually(lambda: model.activity().paused == 2)
        dropped.cancel()
        await eventually(lambda: model.activity().paused == 1)
        model.decoder.pages.release(held)
        assert outcome(await kept) == expected


async def test_a_prompt_that_can_never_fit_is_refused_without_waiting_in_line(model):
    held = await model.decoder.pages.reserve(model.context)
    with anyio.fail_after(20), pytest.raises(hwrt.ContextLengthError):
        await ask(model, ids(model.context))
    model.decoder.pages.release(held)


async def test_a_cancelled_prompt_frees_the_device_within_one_chunk(long_model):
    generation = ask(long_model, ids(4000))
    steps = watch_steps(long_model, lambda _: len(steps) == 2 and generation.cancel())
    with pytest.raises(hwrt.JobCancelledError):
        await generation
    await eventually(lambda: is_idle(long_model))
    assert len(steps) == 2


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])
async def test_cancelling_and_starting_again_at_once_leaks_nothing(rt, model, count):
    expected, tensors, delays = await alone(model, IDS, 3, 1), len(rt.live_tensors()), random.Random(0)

    async def by_wait_for(generation, delay):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(generation, delay)

    async def by_task(generation, delay):
        task = asyncio.ensure_future(generation)
        await asyncio.sleep(delay)
        assert task.cancel()

    async def by_scope(generation, delay):
        with anyio.move_on_after(delay):
            await generation

    for turn in range(count):
        leave = (by_wait_for, by_task, by_scope)[turn % 3]
        await leave(ask(model, IDS[:64] + ids(turn % 50, turn), 800), delays.uniform(0, 0.003))
        assert outcome(await ask(model, IDS, 3, 1)) == expected
    await eventually(lambda: is_idle(model))
    assert len(rt.live_tensors()) == tensors


async def test_a_reader_that_stops_reading_stalls_nobody(rt, folder):
    model = await hwrt.llm.load(rt, folder, cache_tokens=128)
    async with ask(model, IDS, 30) as slow:
        with anyio.fail_after(20):
            await ask(model, ids(90), 30)  # It needs the other's pages.
        assert len([piece async for piece in slow]) == 30


async def test_waiting_requests_hold_none_of_the_applications_threads(model):
    held = await model.decoder.pages.reserve(model.context)
    answers = asyncio.gather(*(ask(model, IDS[:3], 2) for _ in range(100)))
    await eventually(lambda: len(model.decoder.pages._waiting) == 100)
    assert model.activity().waiting == 100
    assert anyio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
    assert not model.decoder.rt._session.user_pool.calls
    model.decoder.pages.release(held)
    assert {len(answer.tokens) for answer in await answers} == {2}


async def test_past_the_most_jobs_a_request_is_refused_if_the_config_says_so(folder):
    async with hwrt.Runtime(hwrt.Config(scheduler={"max_jobs": 2, "when_full": "refuse"})) as rt:
        model = await hwrt.llm.load(rt, folder)
        found = await asyncio.gather(*(ask(model, IDS) for _ in range(4)), return_exceptions=True)
        assert [type(each) for each in found] == 2 * [hwrt.llm.Generation] + 2 * [hwrt.QueueFullError]
        assert outcome(await ask(model, IDS)) == outcome(found[0])


async def test_the_likeliest_tokens_come_with_each_piece(model):
    table = await model.next_logprobs(IDS)
    (piece,) = [piece async for piece in ask(model, IDS, 1, 1, top_logprobs=5)]
    assert piece.top_logprobs == tuple((token, table[token]) for token in np.argsort(-table)[:5])


@pytest.mark.parametrize(("top_p", "kept"), [(None, 5), (0.75, 3)])
def test_samples_follow_a_distribution_that_spans_blocks(top_p, kept):
    tokens, shares = np.array([999, 255, 256, 0, 700]), np.array([0.35, 0.25, 0.2, 0.12, 0.08])
    logprobs = np.full(1000, -np.inf, np.float32)
    logprobs[tokens] = np.log(shares)
    sampler = Sampler(1, None, top_p, 0)
    counts = np.bincount([sampler.choose(logprobs).token for _ in range(2000)], minlength=1000)
    assert counts[tokens[:kept]].sum() == 2000
    np.testing.assert_allclose(counts[tokens[:kept]] / 2000, shares[:kept] / shares[:kept].sum(), atol=0.03)


async def test_the_bytes_of_tokens_join_to_the_text(model):
    text = "".join(map(chr, range(256))) + " 😀 好\ufffd</s>"
    assert b"".join(map(model.token_bytes, await model.tokenize(text))) == f"<s>{text}".encode()


async def test_past_the_most_jobs_a_caller_waits_by_default_and_costs_nothing_yet(folder):
    async with hwrt.Runtime(hwrt.Config(scheduler={"max_jobs": 2})) as rt:
        model = await hwrt.llm.load(rt, folder)
        for prompt, max_tokens in (([], 1), (IDS, 0)) * 2:  # Neither keeps its place.
            await asyncio.gather(ask(model, prompt, max_tokens), return_exceptions=True)
        held, crowd = await model.decoder.pages.reserve(model.context), [ask(model, IDS) for _ in range(6)]
        answers = asyncio.gather(*crowd, return_exceptions=True)
        await eventually(lambda: len(model.decoder.pages._waiting) == 2)
        await model.tokenize(IDS)  # It would queue behind the others' prompts.
        assert [bool(each.prompt_tokens) for each in crowd] == 2 * [True] + 4 * [False]
        crowd[0].cancel()
        crowd[3].cancel()
        model.decoder.pages.release(held)
        await asyncio.wait_for(answers, 20)
        assert [len(each.tokens) for each in crowd] == [0, 8, 8, 0, 8, 8]


async def test_penalties_and_biases_move_the_choice_and_not_its_logprob(model):
    answer = await ask(
        model, IDS, 30, presence_penalty=0.7, frequency_penalty=-0.2, logit_bias={9: 3, 10: 2.5}
    )
    for at, token in enumerate(answer.tokens):
        table = await model.next_logprobs(IDS + answer.tokens[:at])
        counts = np.bincount(answer.tokens[:at], minlength=VOCABULARY)
        scores = table + 0.2 * counts - 0.7 * (counts > 0)
        scores[[9, 10]] += [3, 2.5]
        assert (token, answer.logprobs[at]) == (scores.argmax(), table[token])
    assert answer.tokens != (await ask(model, IDS, 30, logit_bias={9: 3, 10: 2.5})).tokens


async def test_fetching_converting_templating_and_tokenising_are_off_the_loop(folder):
    slow = {
        "locate",
        "open_checkpoint",
        "Weight.read",
        "Tokenizer.__init__",
        "Template.render",
        "Tokenizer._encode",
    }
    seen = set()

    def note(frame, event, argument):
        if (name := frame.f_code.co_qualname) in slow:
            seen.add((name, threading.current_thread() is threading.main_thread()))

    threading.setprofile(note)
    try:
        async with hwrt.Runtime() as rt:
            load = hwrt.llm.load
            sys.setprofile(note)
            model = await load(rt, folder, weights="q8_0", device="cpu")
            await model.generate([{"role": "user", "content": "Hello"}], max_tokens=2)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert seen == {(name, False) for name in slow}


@pytest.mark.parametrize("spread", [0, 0.01, 1, 8])
@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.9, 0.999])
def test_the_nucleus_is_what_sorting_every_token_gives(spread, top_p):
    logits = spread * np.random.default_rng(0).standard_normal(3000)
    weights = np.exp(logits - logits.max()).astype(np.float32)
    falling = np.sort(weights.astype(float))[::-1]
    least = falling[np.argmax(falling.cumsum() >= top_p * falling.sum())]
    assert _nucleus(weights, top_p).tolist() == np.flatnonzero(weights >= least).tolist()
