"""Many calls at once: what they share, who waits for whom, and how they end."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import hwrt
from hwrt.llm.encoders import engine
from hwrt.llm.encoders.texts import Reader
from hwrt.llm.engine import batching
from hwrt.llm.engine.decoder import MAX_ROWS
from hwrt.llm.engine.pages import PAGE_SIZE
from support import eventually, used
from support.checkpoints import write_checkpoint
from support.encoder_oracle import write_case
from support.encoders import CONTEXT, WORDS, write_encoder

FULL = "word " * (CONTEXT - 2)


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randrange(CONTEXT - 8))) for _ in range(count)]


class Passes:
    """Notes the length of each text of each pass. While it is shut, passes wait."""

    def __init__(self, model, is_shut=False):
        self.lengths, self._step, self._opened = [], model._runner.encoder.step, anyio.Event()
        model._runner.encoder.step = self._watched
        if not is_shut:
            self.open()

    def open(self):
        self._opened.set()

    async def _watched(self, texts):
        self.lengths.append([len(text.tokens) for text in texts])
        await self._opened.wait()
        return await self._step(texts)


def counts(model):
    return model.activity().running, model.activity().waiting


@pytest.fixture
def small_passes(monkeypatch):
    monkeypatch.setattr(engine, "_PASS_SECONDS", 0)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_concurrent_calls_share_passes_without_padding(folder, backend):
    async def main():
        async with hwrt.Runtime() as rt:
            model, together = await hwrt.llm.load(rt, folder, device="cpu"), {}
            texts = ["cat " * length for length in range(12)]

            async def embed(text):
                [together[text]] = await model.embed([text])

            async with anyio.create_task_group() as tasks:
                for text in texts:
                    tasks.start_soon(embed, text)
            assert model.activity().steps <= 2
            assert model.activity().computed_tokens == sum(range(2, 14))
            for text in texts:
                assert np.array_equal([together[text]], await model.embed([text]))

    anyio.run(main, backend=backend)


@pytest.mark.parametrize(
    ("kind", "family", "weights"),
    [
        ("embedding", "mpnet", "float32"),
        pytest.param("embedding", "roberta", "q8_0", marks=pytest.mark.slow),
        pytest.param("reranking", "bert", "float16", marks=pytest.mark.slow),
    ],
)
async def test_on_cpu_the_bits_are_the_same_for_any_threads_and_company(tmp_path, kind, family, weights):
    folder, texts, seen = write_encoder(tmp_path, kind, family), sentences(90), set()
    query = "a cat" if kind == "reranking" else None
    for threads, size in ((1, len(texts)), (3, 1), (2, 7)):
        async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"threads": threads}})) as rt:
            model = await hwrt.llm.load(rt, folder, device="cpu", weights=weights)
            calls = (
                model.encode(texts[at : at + size], query=query, truncate=True)
                for at in range(0, len(texts), size)
            )
            outputs = [each.output for each in await asyncio.gather(*calls)]
            seen.add(np.concatenate(outputs).tobytes())
            assert np.array_equal(
                (await model.encode(texts[:1], query=query, truncate=True)).output, outputs[0][:1]
            )
    assert len(seen) == 1


@pytest.mark.slow
async def test_more_texts_than_a_pass_holds_come_back_in_their_order(model):
    texts = ["", "cat", FULL, *[""] * 4] * 300
    assert np.array_equal(await model.embed(texts), np.tile(await model.embed(texts[:7]), (300, 1)))


async def test_a_short_call_gets_the_next_pass_and_a_flood_of_them_starves_no_long_one(model, small_passes):
    passes = Passes(model, is_shut=True)
    long = [asyncio.ensure_future(model.embed([FULL] * 20)) for _ in range(3)]
    await eventually(lambda: counts(model) == (3, 0) and passes.lengths)
    short = asyncio.ensure_future(model.embed(["a cat"]))
    await eventually(lambda: counts(model) == (3, 1))
    passes.open()
    await short
    assert passes.lengths[1] == [4]

    async def pester():
        while not long[0].done():
            await model.embed(["a cat"])

    with anyio.fail_after(20):
        await asyncio.gather(*long, *(pester() for _ in range(64)))
    turns = [at for at, lengths in enumerate(passes.lengths) if CONTEXT in lengths]
    assert np.diff(turns).max() <= 3  # The end of a long call counts as a short one.


@pytest.mark.slow
async def test_among_long_calls_the_oldest_advances_and_the_shortest_ends_first(model, small_passes):
    passes, ended = Passes(model, is_shut=True), []

    async def embed(words, count):
        await model.embed(["word " * words] * count)
        ended.append(count)

    async with anyio.create_task_group() as tasks:
        for started, asked in enumerate(((29, 200), (28, 150), (27, 40)), 1):
            tasks.start_soon(embed, *asked)
            await eventually(lambda started=started: counts(model) == (started, 0) and passes.lengths)
        passes.open()
    assert passes.lengths[1] == [31, 31, 29, 29]
    assert ended[0] == 40


@pytest.mark.slow
async def test_texts_that_fill_a_long_context_take_turns_with_a_shorter_call(rt, tmp_path, small_passes):
    folder = write_encoder(tmp_path, family="modernbert", context=8192, layer_types=["sliding_attention"] * 2)
    model = await hwrt.llm.load(rt, folder, device="cpu")
    passes = Passes(model, is_shut=True)
    long = asyncio.ensure_future(model.embed(["a" * 8190] * 4))
    await eventually(lambda: passes.lengths)
    shorter = asyncio.ensure_future(model.embed(["a" * 998]))
    await eventually(lambda: counts(model) == (2, 0) or counts(model) == (1, 1))
    passes.open()
    await asyncio.gather(long, shorter)
    assert passes.lengths == [[8192], [1000], [8192], [8192], [8192]]


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "name", ["deberta with a convolution", "modernbert", "qwen3 reranking", "gemma embedding"]
)
async def test_a_text_of_a_newer_family_has_the_same_bits_in_any_company(rt, tmp_path, name):
    model = await hwrt.llm.load(rt, write_case(tmp_path, name), device="cpu", weights="q8_0")
    texts, options = sentences(9), {"query": "a cat" if model.kind == "reranking" else None, "truncate": True}
    alone = [(await model.encode([text], **options)).output for text in texts]
    assert np.array_equal((await model.encode(texts, **options)).output, np.concatenate(alone))


@pytest.mark.slow
async def test_a_queue_of_short_calls_goes_in_passes_of_twice_the_size(model, small_passes):
    passes = Passes(model)
    await asyncio.gather(*(model.embed([FULL]) for _ in range(12)))
    assert max(map(sum, passes.lengths)) == 2 * engine._LEAST_ROWS


async def test_a_short_call_is_answered_while_long_ones_are_tokenised_off_the_loop(model, monkeypatch):
    read, threads, go_on = Reader.read, [], threading.Event()

    def held(self, texts, *others):
        threads.append(threading.current_thread())
        if FULL in texts:
            go_on.wait(20)
        return read(self, texts, *others)

    monkeypatch.setattr(Reader, "read", held)
    long = [asyncio.ensure_future(model.embed([FULL] * 100)) for _ in range(40)]
    try:
        await eventually(lambda: threads)
        with anyio.fail_after(10):
            await model.embed(["a cat"])
            for call in long:
                call.cancel()
            await asyncio.wait(long)
    finally:
        go_on.set()
    assert (counts(model), model.activity().computed_tokens) == ((0, 0), 4)
    assert threading.current_thread() not in threads


async def test_a_language_model_cuts_its_prompt_finer_beside_an_open_encoder(
    rt, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(batching, "_PROMPT_SECONDS", 0)
    folder = write_checkpoint(tmp_path / "writer", max_position_embeddings=8192)
    writer = await hwrt.llm.load(rt, folder, device="cpu")
    async with writer.generate([5] * 8000, max_tokens=1):
        await eventually(lambda: writer.activity().steps)
        await model.embed(["a cat"])
        now = writer.activity()
        assert now.computed_tokens < 8000
        assert now.computed_tokens <= 2 * PAGE_SIZE * now.steps
    await model.close()
    await eventually(lambda: not writer.activity().running)
    before = writer.activity().steps
    await writer.generate([6] * MAX_ROWS, max_tokens=1)
    assert writer.activity().steps == before + 1


async def test_a_bad_text_fails_its_own_call_alone(model):
    asked = ["a cat"], ["a", FULL + "word"], ["a", None], ["\ud800"], ["a dog"]
    first, *errors, last = await asyncio.gather(*map(model.embed, asked), return_exceptions=True)
    assert list(map(type, errors)) == [hwrt.ContextLengthError, *[hwrt.InvalidInputError] * 2]
    assert model.activity().computed_tokens == 8
    assert np.array_equal([*first, *last], await model.embed(["a cat", "a dog"]))


async def test_a_text_that_gives_nan_fails_its_own_call_alone(rt, model, tmp_path):
    _, dog, _ = await model.tokenize("dog")
    folder = write_encoder(
        tmp_path / "nan", edit=lambda weights: weights["embeddings.word_embeddings.weight"][dog].fill(np.nan)
    )
    damaged = await hwrt.llm.load(rt, folder, device="cpu")
    calls = map(damaged.embed, (["a cat"], ["a", "a dog"], ["a cat"]))
    before, error, after = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(error), "text 1 gives NaN" in str(error)) == (hwrt.ComputeError, True)
    assert np.array_equal([*before, *after], await model.embed(["a cat"] * 2))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_call_returns_at_once_and_leaves_later_passes(folder, small_passes, backend):
    async def main():
        async with hwrt.Runtime() as rt:
            model = await hwrt.llm.load(rt, folder, device="cpu")
            expected, passes = await model.embed(["a cat"]), Passes(model, is_shut=True)
            with anyio.fail_after(20):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(model.embed, [FULL] * 50)
                    await eventually(lambda: passes.lengths)
                    tasks.cancel_scope.cancel()
            assert counts(model) == (0, 0)
            passes.open()
            assert np.array_equal(await model.embed(["a cat"]), expected)
            assert passes.lengths == [[CONTEXT] * 2, [4]]

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("when_full", ["wait", "refuse"])
async def test_callers_past_max_jobs_wait_or_are_refused(folder, when_full):
    async with hwrt.Runtime(hwrt.Config.load(scheduler={"max_jobs": 4, "when_full": when_full})) as rt:
        model = await hwrt.llm.load(rt, folder, device="cpu")
        passes = Passes(model, is_shut=True)
        calls = asyncio.gather(*(model.embed(["a cat"]) for _ in range(10)), return_exceptions=True)
        await eventually(lambda: passes.lengths)
        assert counts(model) == (4, 6 if when_full == "wait" else 0)
        passes.open()
        later = np.ndarray if when_full == "wait" else hwrt.QueueFullError
        assert list(map(type, await calls)) == [np.ndarray] * 4 + [later] * 6
        assert max(map(len, passes.lengths)) == 4
        await asyncio.gather(*(model.embed(["a cat"]) for _ in range(4)))


@pytest.mark.slow
async def test_admitted_calls_outlast_a_runtime_that_other_work_has_filled(folder, tmp_path):
    async with hwrt.Runtime(hwrt.Config.load(scheduler={"max_jobs": 1, "when_full": "refuse"})) as rt:
        models = [await hwrt.llm.load(rt, folder, device="cpu") for _ in range(2)]
        first, second = await asyncio.gather(*(model.embed(sentences(200)) for model in models))
        assert np.array_equal(first, second)


async def test_closing_a_model_fails_its_calls_and_frees_its_weights(folder):
    async with hwrt.Runtime(hwrt.Config.load(scheduler={"max_jobs": 2})) as rt:
        model = await hwrt.llm.load(rt, folder, device="cpu")
        passes, held = Passes(model, is_shut=True), used(rt, "cpu")
        asked = ["a"], [FULL] * 500, ["a"], [FULL] * 500
        calls = asyncio.gather(*map(model.embed, asked), return_exceptions=True)
        await eventually(lambda: passes.lengths)
        await model.close()
        assert {(type(error), str(error)) for error in await calls} == {
            (hwrt.ModelError, f"{folder} has been closed")
        }
        passes.open()
        await model.close()
        for texts in (["a"], []):
            with pytest.raises(hwrt.ModelError, match="has been closed"):
                await model.embed(texts)
        await eventually(lambda: used(rt, "cpu") < held)


@pytest.mark.slow
async def test_a_model_that_is_dropped_frees_its_memory(rt, folder):
    model = await hwrt.llm.load(rt, folder, device="cpu")
    await model.embed(sentences(3))
    del model
    await eventually(lambda: not used(rt, "cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("turns", [1, 2, 3, 30])
async def test_closing_the_runtime_leaves_no_caller_waiting(folder, small_passes, turns):
    async with hwrt.Runtime() as rt:
        model = await hwrt.llm.load(rt, folder, device="cpu")
        calls = asyncio.gather(*map(model.embed, (["a"], [FULL] * 200)), return_exceptions=True)
        for _ in range(turns):
            await asyncio.sleep(0)
    with anyio.fail_after(20):
        assert {type(outcome) for outcome in await calls} <= {np.ndarray, hwrt.RuntimeStateError}
    with pytest.raises(hwrt.RuntimeStateError):
        await model.embed(["a"])


async def test_the_blocking_facade_gives_the_same_to_many_threads(folder, model, ranker):
    texts = sentences(16)
    with hwrt.blocking.Runtime() as rt, ThreadPoolExecutor(8) as threads:
        twin, ranking = rt.load(folder, device="cpu"), rt.load(ranker.name, device="cpu")
        vectors = list(threads.map(lambda text: twin.embed([text], dimensions=5)[0], texts))
        assert np.array_equal(vectors, await model.embed(texts, dimensions=5))
        documents = [*texts, FULL]
        scores = ranking.rerank("a cat", documents, truncate=True)
        assert np.array_equal(scores, await ranker.rerank("a cat", documents, truncate=True))
        assert twin.encode(["a cat"]).token_counts == [4]
        with pytest.raises(hwrt.ContextLengthError, match="document 16"):
            ranking.rerank("a cat", documents)
        with pytest.raises(hwrt.InvalidInputError, match="no prompt named 'ask'"):
            ranking.rerank("a cat", texts, prompt_name="ask")
