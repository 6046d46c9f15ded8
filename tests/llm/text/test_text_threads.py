"""Long prompts cost bounded work, and never hold up short ones."""

import asyncio
import threading

import numpy as np
import pytest

import hwrt
from hwrt.llm.text.tokenizer import Tokenizer

LONG = " " * 130_000 + "word " * 170_000


def chat_of(content, **fields):
    return [{"role": "user", "content": content, **fields}]


@pytest.mark.parametrize("prompt", [LONG, chat_of(f"a{LONG}"), chat_of("", role=LONG)], ids=range(3))
async def test_an_over_long_prompt_is_refused_without_encoding_all_of_it(model, monkeypatch, prompt):
    sizes, encode = [], Tokenizer._encode_plain

    def counted(self, text, **options):
        sizes.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "_encode_plain", counted)
    for call in (model.generate, model.next_logprobs):
        with pytest.raises(hwrt.ContextLengthError, match=r"980,\d+ characters"):
            await call(prompt)
    assert 0 < sum(sizes) < 20_000


async def test_too_many_ids_are_refused_before_they_are_read(model):
    for ids in (range(10**9), np.full(2000, -1), (-1,) * 2000):
        with pytest.raises(hwrt.ContextLengthError, match=f"{len(ids):,} tokens"):
            await model.generate(ids)


async def test_a_long_message_fits_if_the_template_drops_most_of_it(model):
    assert await model.tokenize(chat_of("a" + " " * 10**6), must_fit=True) == await model.tokenize(
        chat_of("a")
    )


@pytest.mark.parametrize("prompt", [LONG, chat_of("a", name=[LONG]), chat_of("a") * 10_000], ids=range(3))
async def test_long_prompts_take_one_thread_even_if_their_callers_give_up(rt, folder, monkeypatch, prompt):
    models = [await hwrt.llm.load(rt, folder) for _ in range(2)]
    entered, release, encode = threading.Semaphore(0), threading.Event(), hwrt.llm.Model._encode

    def stuck(self, given, *limit):
        if given is not prompt:
            return encode(self, given, *limit)
        entered.release()
        release.wait(30)
        return [5]

    monkeypatch.setattr(hwrt.llm.Model, "_encode", stuck)
    calls = [asyncio.ensure_future(model.tokenize(prompt)) for model in models * 5]
    try:
        assert await asyncio.to_thread(entered.acquire, timeout=20)
        calls[0].cancel()
        assert len((await asyncio.wait_for(models[0].generate("short", max_tokens=1), 20)).tokens) == 1
        assert len(await asyncio.wait_for(models[0].tokenize("a" * 10_000), 20)) == 10_001
        assert calls[0].cancelled()
        assert not entered.acquire(blocking=False)
    finally:
        release.set()
    assert await asyncio.gather(*calls[1:]) == [[5]] * 9
