"""What a call takes, and what it says to the rest."""

import numpy as np
import pytest

import hwrt
from hwrt.llm.encoders import texts as reading
from hwrt.llm.encoders.engine import MAX_TEXTS_IN_A_CALL
from support.checkpoints import write_checkpoint
from support.encoder_oracle import merge, write_case
from support.encoders import CONTEXT, WIDTH, write_encoder, write_json

FULL = "word " * (CONTEXT - 2)


class Table:
    """Like a data frame, which iterates over the names of its columns."""

    ndim = 2

    def __len__(self):
        return 1

    def __iter__(self):
        return iter(["text"])

    def __contains__(self, name):
        return name == "text"


async def test_any_sequence_of_strings_or_of_token_ids_will_do(model, ranker):
    texts = ["a cat", "a dog"]
    expected, ids = await model.embed(texts), [await model.tokenize(text) for text in texts]
    assert (expected.shape, expected.dtype, model.kind, model.width) == (
        (2, WIDTH),
        "float32",
        "embedding",
        WIDTH,
    )
    for given in (
        tuple(texts),
        np.array(texts),
        np.array(texts, object),
        ids,
        np.array(ids),
        [texts[0], ids[1]],
    ):
        encoded = await model.encode(given)
        assert (encoded.output.tolist(), encoded.token_counts) == (expected.tolist(), [4, 4])
    assert ((await model.embed([])).shape, (await ranker.rerank("a", [])).shape) == ((0, WIDTH), (0,))
    scores = await ranker.rerank("a", texts)
    assert (scores.shape, scores.dtype, ranker.kind, ranker.width) == ((2,), "float32", "reranking", 1)


async def test_bad_input_is_named(model, ranker):
    for texts, options, cause in (
        ("a cat", {}, "Put a single one in a list"),
        (None, {}, "not NoneType"),
        (b"a cat", {}, "not bytes"),
        ({"a", "b"}, {}, "not set"),
        ({"a": 1}, {}, "not dict"),
        (iter(["a"]), {}, "not list_iterator"),
        (np.array("a"), {}, "not ndarray"),
        (Table(), {}, "not Table"),
        ([""] * (MAX_TEXTS_IN_A_CALL + 1), {}, "at most 1,048,576 texts, not 1,048,577"),
        (["a", float("nan")], {}, "text 1 must be a string .* not this float"),
        ([b"a"], {}, "text 0 must be a string .* not this bytes"),
        ([["a", "b"]], {}, "text 0 must be a string .* not this list"),
        ([*["a"] * 2000, None], {}, "text 2000 must be"),
        (["a", "b\ud800"], {}, "text 1 is not valid Unicode"),
        ([[]], {}, "text 0 has no tokens"),
        ([[2, -1]], {}, "text 0: token id -1 is out of range"),
        ([[model.vocab_size]], {}, "is out of range"),
        *((["a"], {"dimensions": bad}, f"from 1 to {WIDTH}, not {bad}") for bad in (0, WIDTH + 1, 2.0, True)),
        (["a"], {"prompt_name": "query"}, "no prompt named 'query'"),
        (["a"], {"truncate": "false"}, "truncate must be True or False, not 'false'"),
    ):
        with pytest.raises(hwrt.InvalidInputError, match=cause):
            await model.encode(texts, **options)
    for query, documents, cause in (
        (None, ["a"], "query must be a string"),
        (["a"], ["a"], "query must be a string, not list"),
        ("\ud800", ["a"], "the query is not valid Unicode"),
        ("a", "a", "documents must be a list"),
        ("a", ["a", [2, 3]], "document 1 must be a string, not this list"),
    ):
        with pytest.raises(hwrt.InvalidInputError, match=cause):
            await ranker.rerank(query, documents)
    assert model.activity().steps == ranker.activity().steps == 0


async def test_a_call_for_another_kind_of_model_says_what_this_one_can_do(rt, model, ranker, tmp_path):
    writer = await hwrt.llm.load(rt, write_checkpoint(tmp_path / "writer"), device="cpu")
    for call, cause in (
        (lambda: model.rerank("a", ["a"]), "cannot rerank. It can embed"),
        (lambda: model.encode(["a"], query="a"), "cannot rerank. It can embed"),
        (lambda: model.generate("a"), "cannot generate or score text. It can embed"),
        (lambda: model.score("a cat"), "cannot generate or score text"),
        (lambda: model.next_logprobs("a"), "cannot generate or score text"),
        (lambda: ranker.embed(["a"]), "cannot embed. It can rerank"),
        (lambda: writer.embed(["a"]), "cannot embed. It can generate"),
        (lambda: writer.encode(["a"]), "cannot embed or rerank"),
    ):
        with pytest.raises(hwrt.ModelError, match=cause):
            await call()


async def test_a_text_past_the_context_is_named_before_anything_runs(model, ranker):
    half = "word " * (CONTEXT // 2)
    for call, cause in (
        (
            lambda: model.embed([*[FULL] * 99, FULL + "a"]),
            f"text 99 has 65 tokens, but {model.name} takes at most 64",
        ),
        (lambda: model.embed(["word " * 10**6]), "text 0 has 5,000,000 characters and over 64 tokens"),
        (lambda: model.encode([[5] * 65]), "text 0 has 65 tokens"),
        (lambda: ranker.rerank(FULL, ["a"]), "the query has 65 tokens"),
        (lambda: ranker.rerank(half, ["a", half]), "document 1 with the query has 67 tokens"),
    ):
        with pytest.raises(hwrt.ContextLengthError, match=cause):
            await call()
    assert model.activity().steps == ranker.activity().steps == 0


async def test_truncation_keeps_the_start_however_far_in_that_lies(model, monkeypatch):
    texts = [FULL, FULL + "cat", FULL + "cat " * 10**6, " " * 50_000 + FULL + "cat"]
    encoded = await model.encode(texts, truncate=True)
    assert (len(np.unique(encoded.output, axis=0)), encoded.token_counts) == (1, [CONTEXT] * 4)
    assert (await model.encode([" " * 50_000 + "cat"])).token_counts == [3]
    monkeypatch.setattr(reading, "MAX_CHARACTERS", 10_000)
    with pytest.raises(hwrt.ContextLengthError, match=r"text 0 has 50,003 characters, .* at most 10,000"):
        await model.embed([" " * 50_000 + "cat"])


@pytest.mark.slow
async def test_the_context_may_be_set_as_far_as_there_are_positions(rt, tmp_path):
    folder = write_case(tmp_path, "roberta")
    merge("sentence_bert_config.json", max_seq_length=20)(folder)
    for asked, context in ((None, 20), (8, 8), (CONTEXT, CONTEXT)):
        model = await hwrt.llm.load(rt, folder, device="cpu", context=asked)
        assert (await model.encode([FULL], truncate=True)).token_counts == [model.context] == [context]
    with pytest.raises(hwrt.ModelError, match=r"context is 65, but .* has positions for 64"):
        await hwrt.llm.load(rt, folder, device="cpu", context=CONTEXT + 1)


@pytest.mark.parametrize(("case", "normalizes"), [("bert", True), ("mean", False), ("truncate_dim", True)])
async def test_dimensions_keeps_the_first_values(rt, tmp_path, case, normalizes):
    model = await hwrt.llm.load(rt, write_case(tmp_path, case), device="cpu")
    for width in (5, model.width):
        first = (await model.embed(["a cat", FULL]))[:, :width]
        expected = first / np.linalg.norm(first, axis=1, keepdims=True) if normalizes else first
        np.testing.assert_allclose(await model.embed(["a cat", FULL], dimensions=width), expected, 1e-6)


async def test_a_prompt_stands_before_each_text_and_counts_towards_its_length(rt, model, tmp_path):
    prompted = await hwrt.llm.load(rt, write_case(tmp_path / "prompted", "prompt"), device="cpu")
    assert np.array_equal(await prompted.embed(["cat"], prompt_name="other"), await model.embed(["a cat"]))
    with pytest.raises(hwrt.ContextLengthError, match="text 0 has 67 tokens"):
        await prompted.embed([FULL])


async def test_a_rankers_prompt_stands_before_the_query(rt, ranker, tmp_path):
    folder = write_encoder(tmp_path / "prompted", "reranking")
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"ask": "what is "}})
    prompted, documents = await hwrt.llm.load(rt, folder, device="cpu"), ["paris", "a cat"]
    expected = await ranker.rerank("what is france", documents)
    assert np.array_equal(await prompted.rerank("france", documents, prompt_name="ask"), expected)
    assert not np.array_equal(await prompted.rerank("france", documents), expected)
