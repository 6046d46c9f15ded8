"""Scheduling with sliding windows, recurrent state and LongRoPE. The oracle is the same request alone."""

import asyncio
import random
import threading

import anyio
import pytest

import hwrt
from hwrt.hardware.linked import LinkedGraph
from hwrt.llm.engine.pages import PAGE_SIZE
from hwrt.llm.speed import Timer, Workload, measure
from support import eventually, used
from support.families import write_family
from support.generations import alone, ask, ids, is_idle, outcome, watch_steps

KINDS = {
    "mixed windows": ("qwen2 with a window", {}),
    "all windows": ("mistral with a window", {}),
    "longrope and windows": ("phi3", {"sliding_window": 40, "original_max_position_embeddings": 100}),
    "convolutions": ("lfm2", {}),
    "delta rule": ("qwen3_5", {}),
}
WINDOWED, RECURRENT = list(KINDS)[:2], list(KINDS)[3:]


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("HWRT_BACKENDS__CPU__THREADS", "1")


@pytest.fixture
def load(tmp_path):
    async def load(rt, kind, **options):
        family, settings = KINDS[kind]
        folder = write_family(tmp_path / kind, family, max_position_embeddings=1 << 17, **settings)
        return await hwrt.llm.load(rt, folder, device="cpu", **options)

    return load


async def answers(model, cases):
    return list(map(outcome, await asyncio.gather(*(ask(model, *case) for case in cases))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 4))])
async def test_random_traffic_in_a_small_cache_has_the_bits_of_each_request_alone(rt, load, kind, seed):
    roomy = await load(rt, kind, context=384, cache_tokens=8192)
    model, common = await load(rt, kind, context=384), ids(200, seed)

    async def chat(number):
        draw = random.Random(100 * seed + number)
        prompt = common[: draw.randrange(200)] + ids(draw.randint(1, 40), number)
        for turn in range(2):
            case, fate = (prompt, draw.randint(20, 60), number), draw.random()
            if fate < 0.15:
                assert await model.score(prompt * 2) == await roomy.score(prompt * 2)
            elif fate < 0.3:
                with anyio.move_on_after(draw.random() / 200):
                    await model.score(prompt * 2)
            async with ask(model, *case) as generation:
                async for _ in generation:
                    if fate > 0.8 and len(generation.tokens) > 10:
                        break
            tokens, logprobs = await alone(roomy, *case)
            count = len(generation.tokens)
            assert outcome(generation) == (tokens[:count], logprobs[:count])
            prompt = prompt + generation.tokens + ids(5, turn)

    await asyncio.wait_for(asyncio.gather(*map(chat, range(8))), 60)
    await eventually(lambda: is_idle(model))


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", KINDS)
async def test_preempted_requests_have_the_bits_that_they_have_alone(rt, load, kind):
    model = await load(rt, kind, context=128)
    cases = [(ids(28 + seed, seed), 12, seed) for seed in range(4)] + [(ids(90), 20, 0)]
    expected = [await alone(model, *case) for case in cases]
    assert await answers(model, cases) == expected
    assert model.activity().pauses
    await eventually(lambda: is_idle(model))


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", WINDOWED)
async def test_windows_reserve_little_and_a_long_sequence_holds_only_its_window(rt, load, kind):
    model, held = await load(rt, kind), []
    layer_bytes = (1 << 17) * 2 * 2 * 16 * 4
    assert 0 < used(rt, "cpu") - layer_bytes * (kind == "mixed windows") < layer_bytes / 10
    watch_steps(model, lambda chunks: held.append(model.activity().window_used_tokens))
    answer = await ask(model, prompt := ids(2000), 40)
    assert (max(held), held[-1]) == (held[0], (2 if kind == "mixed windows" else 3) * PAGE_SIZE)
    assert (await model.score(prompt + answer.tokens)).logprobs[-40:] == answer.logprobs
    assert max(held) < 400 < model.activity().window_cache_tokens < 2000


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", [*WINDOWED, "convolutions"])
async def test_cache_tokens_lets_as_many_short_requests_run_together_as_it_has_room_for(rt, load, kind):
    model = await load(rt, kind, cache_tokens=40 * 2 * PAGE_SIZE)
    steps = watch_steps(model)
    await answers(model, [(ids(3, seed), 32) for seed in range(40)])
    assert (max(map(len, steps)), model.activity().pauses) == (40, 0)


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", WINDOWED)
async def test_a_system_prompt_and_a_chats_next_turn_are_reused_past_the_window(rt, load, kind):
    model, system = await load(rt, kind), ids(330)
    cases = [(system + ids(100, seed), 30, seed) for seed in (1, 2)]
    first, second = [await ask(model, *case) for case in cases]
    turn = await ask(model, prompt := cases[0][0] + first.tokens + ids(9, 3))
    assert [each.usage.cached_tokens for each in (first, second, turn)] == [0, 320, 448]
    assert [outcome(second), outcome(turn)] == [await alone(model, *cases[1]), await alone(model, prompt)]


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", RECURRENT)
async def test_only_a_prompt_that_continues_a_finished_answer_resumes_from_its_state(rt, load, kind):
    model = await load(rt, kind, context=1024)
    history = ids(70) + (await ask(model, ids(70))).tokens
    await eventually(lambda: is_idle(model))
    assert model.activity().kept_tokens == 3 * PAGE_SIZE
    for prompt, options, cached in (
        (history[:-1], {}, 0),
        ([9, *history[1:]], {}, 0),
        ([*history, 5], {"cache_salt": "another"}, 0),
        ([*history, 5], {"reuse_prefix": False}, 0),
        ([*history, 5], {}, 77),
        ([*history, 5], {}, 0),
    ):
        answer = await ask(model, prompt, 4, **options)
        assert (answer.usage.cached_tokens, outcome(answer)) == (cached, await alone(model, prompt, 4))


async def test_an_answer_that_outgrows_the_short_context_is_computed_again_and_cached_apart(rt, load):
    model, prompt = await load(rt, "longrope and windows"), ids(97)
    answer = await ask(model, prompt, 8)
    tokens = prompt + answer.tokens
    assert model.activity().computed_tokens == 100 + 104
    assert answer.logprobs == [(await model.next_logprobs(tokens[:n]))[tokens[n]] for n in range(97, 105)]
    for length in (100, 101):
        again = await ask(model, tokens[:length], 1)
        assert (again.usage.cached_tokens, again.logprobs) == (96, [answer.logprobs[length - 97]])
    short, long = [(await model.score(tokens[:length])).logprobs[:99] for length in (100, 101)]
    assert short[96:] == answer.logprobs[:3] != long[96:]


@pytest.mark.slow
async def test_state_is_updated_once_when_passes_are_checked_or_refused_by_a_full_queue(rt, load):
    cases = [(ids(20 + seed, seed), 5, seed) for seed in range(2)]
    expected = await answers(await load(rt, "delta rule", context=64), cases)
    config = hwrt.Config(checks={"shadow_rate": 1.0}, scheduler={"max_jobs": 2, "when_full": "refuse"})
    async with hwrt.Runtime(config) as strict:
        model, jobs = await load(strict, "delta rule", context=64), strict._session.backlog.jobs

        def fill_the_queue_at_times(chunks):
            if len(steps) % 3 == 0 and jobs.try_acquire() and jobs.try_acquire():
                for _ in range(2):
                    asyncio.get_running_loop().call_soon(jobs.release)

        steps = watch_steps(model, fill_the_queue_at_times)
        assert await answers(model, cases) == expected
        assert len(steps) > model.activity().steps
        assert not strict.health()["cpu:0"].quarantined


@pytest.mark.slow
async def test_a_cancelled_pass_that_is_still_running_does_not_spoil_the_next_user_of_its_slot(
    rt, load, monkeypatch
):
    model = await load(rt, "delta rule", context=32, cache_tokens=32)
    assert model.activity().state_slots == 1
    expected, started, may_go_on = await alone(model, ids(9), 4), threading.Event(), threading.Event()
    run = LinkedGraph.run

    def delayed(self, call, *arguments):
        if not started.is_set():
            started.set()
            may_go_on.wait(20)
        return run(self, call, *arguments)

    monkeypatch.setattr(LinkedGraph, "run", delayed)
    scoring = asyncio.ensure_future(model.score(ids(30, 1)))
    await eventually(started.is_set)
    scoring.cancel()
    answer = asyncio.ensure_future(alone(model, ids(9), 4))
    await eventually(lambda: model.activity().running)
    may_go_on.set()
    assert await answer == expected


async def test_the_state_of_a_request_whose_pass_failed_is_not_kept(rt, load):
    model = await load(rt, "convolutions", context=256)
    history, run = ids(10) + (await alone(model, ids(10)))[0], rt.run

    async def fail_afterwards(program, *inputs):
        result = await run(program, *inputs)
        if inputs[1][0] == 12:
            raise hwrt.ComputeError("a late fault")
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(rt), "run", lambda _, *arguments: fail_afterwards(*arguments))
        with pytest.raises(hwrt.ComputeError, match="a late fault"):
            await ask(model, ids(10))
    assert outcome(await ask(model, history)) == await alone(model, history)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["all windows", "convolutions"])
async def test_the_benchmark_runs_in_the_cache_that_it_asks_for_and_refuses_a_smaller_one(rt, load, kind):
    work = Workload(prompt=8, generate=2, depth=340, streams=20, repeat=1)
    model = await load(rt, kind, cache_tokens=work.cache_tokens)
    assert await Timer(model, work).decode() > 0
    assert is_idle(model)
    with pytest.raises(hwrt.InvalidInputError, match="cannot hold 20 streams"):
        await measure(await load(rt, kind, context=512), work)
