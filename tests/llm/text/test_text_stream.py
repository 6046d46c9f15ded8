"""An answer's text: how it joins its prompt, where it stops, and what it costs."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

import hwrt
from hwrt.llm.text import stream as stream_module
from hwrt.llm.text.chat import ChatTemplate
from hwrt.llm.text.stream import TextStream
from hwrt.llm.text.tokenizer import Tokenizer
from support.checkpoints import EOS, IM_START
from support.gguf_files import sentencepiece, write_vocabulary

SPECIAL = "<|x|>"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SOME_BYTES = b" a\xc3\xa9\xe2\x82\xac\xf0\x9f\x8c\x8a\xff"


def library_of(pieces, decoder):
    library = tokenizers.Tokenizer(
        models.WordLevel({piece: id for id, piece in enumerate([SPECIAL, *pieces])})
    )
    library.decoder = decoder
    library.add_special_tokens([SPECIAL])
    return library


def wrapped(library, **options):
    return Tokenizer(library, ChatTemplate(None, Path("t"), {}), **options)


def spelled(text):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


WORDS = ["▁", "▁▁", "▁a", "b", "é"]
LLAMA = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)
FALLBACK = library_of([*WORDS, *(BYTES[byte] for byte in SOME_BYTES)], LLAMA)
LIBRARIES = {
    "byte level": library_of([*spelled(" aé€🌊"), "ÿ", "Ġa", spelled("é€")[1:3]], decoders.ByteLevel()),
    "sentencepiece": library_of([*WORDS, *BYTES[32:34]], LLAMA),
    "metaspace": library_of(WORDS, decoders.Metaspace()),
    "wordpiece": library_of(["a", "##b", "."], decoders.WordPiece()),
    "suffix": library_of(["a", "b</w>"], decoders.BPEDecoder()),
}
LETTERS = library_of([*"ab<|x>"], decoders.Fuse())


def streamed(tokenizer, ids, stop=(), prompt=()):
    """The pieces, and how many characters of the prompt's text they replace."""
    stream, pieces, replaced = TextStream(tokenizer, stop), [], 0
    stream.continue_from(prompt)
    for index, id in enumerate(ids):
        if not stream.stopped:
            pieces.append(stream.push(id, last=index == len(ids) - 1))
            replaced += stream.latest_replaced
    return pieces, replaced


def joined(tokenizer, prompt, answer):
    pieces, replaced = streamed(tokenizer, answer, prompt=prompt)
    start = tokenizer.decode(prompt)
    return start[: len(start) - replaced] + "".join(pieces)


def ids_of(library, least=0):
    return st.lists(st.integers(0, library.get_vocab_size() - 1), min_size=least, max_size=8)


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
@settings(max_examples=60)
@given(data=st.data())
def test_prompt_and_continuation_read_as_the_decoded_whole(library, data):
    prompt, answer = data.draw(ids_of(library)), data.draw(ids_of(library, 1))
    assert joined(wrapped(library), prompt, answer) == library.decode(prompt + answer)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (" a é€🌊".encode(), "a é€🌊"),
        (b"a\xe2\x82a\xff\xc3\xa9\xf0\x9f\x8c", "a\ufffd\ufffda\ufffdé\ufffd\ufffd\ufffd"),
    ],
)
def test_a_prompt_may_end_at_any_byte_token_and_an_invalid_byte_spoils_only_itself(data, text):
    tokenizer, ids = wrapped(FALLBACK), [FALLBACK.token_to_id(BYTES[byte]) for byte in data]
    assert {joined(tokenizer, ids[:cut], ids[cut:]) for cut in range(len(ids))} == {text}
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("raw", "text"),
    [("a . n ,  ! t", "a. n, ! t"), ("a n't a ' t a 've ' ", "an't a't a've'"), ("a n ' t v ", "an't v ")],
)
def test_spaces_are_cleaned_up_wherever_the_prompt_ends(raw, text):
    library = library_of(sorted(set(raw)), decoders.Fuse())
    tokenizer, ids = wrapped(library, cleans_spaces=True), list(map(library.token_to_id, raw))
    assert {joined(tokenizer, ids[:cut], ids[cut:]) for cut in range(len(ids))} == {text}
    assert tokenizer.decode(ids) == text


async def test_a_continuation_keeps_its_first_space_and_a_chat_reply_has_none(rt, tmp_path):
    vocabulary = sentencepiece(more=["▁car"])
    model = await hwrt.llm.load(rt, write_vocabulary(tmp_path, vocabulary))
    steer = {"max_tokens": 2, "logit_bias": {vocabulary["tokenizer.ggml.tokens"].index("▁car"): 100}}
    chat = [{"role": "user", "content": "red"}]
    for prompt, options, text in (
        ("red", {}, " car car"),
        (await model.tokenize("red"), {}, " car car"),
        ("", {}, "car car"),
        (chat, {}, "car car"),
        (await model.tokenize(chat), {"continues": False}, "car car"),
    ):
        pieces = [piece async for piece in model.generate(prompt, **steer, **options)]
        assert "".join(piece.text for piece in pieces) == text
        assert [piece.bytes.decode() for piece in pieces] == [piece.text for piece in pieces]


@given(st.lists(st.integers(1, 2), min_size=1), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_is_sent(ids, stops):
    pieces, _ = streamed(wrapped(LETTERS), ids, stops)
    read = LETTERS.decode(ids[: len(pieces)])
    assert not any(stop in read[:-1] for stop in stops)
    assert "".join(pieces) == read[: min([read.find(stop) for stop in stops if stop in read], default=None)]


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        (SPECIAL, "ab", 3),
        ("<|", "ab", 3),
        (f"b{SPECIAL}", "a", 3),
        ("|>a", "ab", 4),
        ("b<|x|>a<", "a", 5),
        ("ba", "a", 4),  # The text itself has it, since the special token is no part of the text.
        ("b<|y", "aba<b", 6),
    ],
)
def test_a_stop_string_may_spell_a_special_token_wholly_or_partly(stop, text, count):
    pieces, _ = streamed(wrapped(LETTERS), list(map(LETTERS.token_to_id, [*"ab", SPECIAL, *"a<b"])), [stop])
    assert ("".join(pieces), len(pieces)) == (text, count)


async def test_a_generation_stops_at_a_special_token_that_is_no_eos(model):
    answer = await model.generate("a", max_tokens=5, logit_bias={IM_START: 100}, stop="<|im_start|>")
    assert (answer.text, answer.finish_reason, answer.tokens) == ("", "stop", [IM_START])


async def test_a_stop_string_may_end_in_the_eos(model):
    _, letter = await model.tokenize("x")
    steer = {"logit_bias": {letter: 100, EOS: 60}, "presence_penalty": 100}
    answer = await model.generate("a", stop="x</s>", **steer)
    assert (answer.text, answer.tokens) == ("", [letter, EOS])


@pytest.mark.parametrize(("library", "token"), [(FALLBACK, "<0xE2>"), (LIBRARIES["byte level"], "â")])
def test_invalid_utf8_streams_at_once_and_in_linear_time(library, token):
    spy, count = Mock(wraps=library), 300
    pieces, _ = streamed(wrapped(spy), [library.token_to_id(token)] * count)
    assert pieces == ["", *["\ufffd"] * (count - 2), "\ufffd\ufffd"]
    assert sum(len(call.args[0]) for call in spy.decode.call_args_list) <= 4 * count


def test_holding_back_a_long_stop_string_takes_linear_time(monkeypatch):
    monkeypatch.setattr(stream_module, "bisect_left", spy := Mock(wraps=stream_module.bisect_left))
    pieces, _ = streamed(wrapped(LETTERS), [1] * 1000, ["a" * size + "b" for size in range(436, 500)])
    assert pieces == [*[""] * 499, *["a"] * 500, "a" * 500]
    assert spy.call_count <= 4 * 1000
