"""Labels for texts and for tokens. test_agreement.py compares their scores with transformers' pipelines."""

import asyncio

import numpy as np
import pytest

import hwrt
from support.encoder_oracle import QUERY, TEXTS
from support.encoders import CONTEXT, LABELS, WORDS, write_encoder


@pytest.fixture
async def classifier(rt, tmp_path):
    return await hwrt.llm.load(rt, write_encoder(tmp_path / "classifier", "classification"), device="cpu")


@pytest.fixture
async def tagger(rt, tmp_path):
    return await hwrt.llm.load(rt, write_encoder(tmp_path / "tagger", "token_classification"), device="cpu")


async def test_a_text_or_a_pair_gets_its_best_label_and_every_score(classifier):
    assert (classifier.kind, classifier.labels) == ("classification", LABELS["classification"])
    results = await classifier.classify(["a cat", ("a cat", "the dog"), ["a", "dog"]])
    assert [each.token_count for each in results] == [4, 7, 5]
    for each in results:
        assert (tuple(each.scores), each.entities) == (classifier.labels, [])
        assert each.score == each.scores[each.label] == max(each.scores.values())
        assert sum(each.scores.values()) == pytest.approx(1)
    [raw] = await classifier.classify(["a cat"], raw_scores=True)
    assert list(raw.scores.values()) == (await classifier.encode(["a cat"])).output[0].tolist()
    assert await classifier.classify([]) == []

    for texts, options, kind, cause in (
        ("a cat", {}, hwrt.InvalidInputError, "Put a single one in a list"),
        (["a", ("a", "b", "c")], {}, hwrt.InvalidInputError, "text 1 must be a string or a pair"),
        ([("a", None)], {}, hwrt.InvalidInputError, "text 0 must be a string or a pair"),
        (["a", ("word " * 40, "word " * 40)], {}, hwrt.ContextLengthError, "text 1 has 83 tokens"),
        (["a"], {"aggregation": "first"}, hwrt.InvalidInputError, "labels whole texts"),
        (["a"], {"raw_scores": "yes"}, hwrt.InvalidInputError, "raw_scores must be True or False"),
    ):
        with pytest.raises(kind, match=cause):
            await classifier.classify(texts, **options)
    with pytest.raises(hwrt.ModelError, match=r"cannot embed\. It can classify"):
        await classifier.embed(["a"])


@pytest.mark.slow
async def test_a_reranker_classifies_too_and_an_embedder_does_not(rt, model, ranker, tmp_path):
    [result] = await ranker.classify([(QUERY, TEXTS[0])])
    assert (ranker.kind, result.scores) == (
        "reranking",
        {"LABEL_0": (await ranker.rerank(QUERY, TEXTS[:1]))[0]},
    )
    with pytest.raises(hwrt.ModelError, match=r"cannot classify\. It can embed"):
        await model.classify(["a"])
    repeats = write_encoder(tmp_path / "repeats", "classification", id2label={2: "a", 0: "a", 1: "b"})
    assert (await hwrt.llm.load(rt, repeats, device="cpu")).labels == ("a", "b", "a_2")
    single = write_encoder(tmp_path / "single", "reranking", id2label={1: "match"}, num_labels=None)
    assert (await hwrt.llm.load(rt, single, device="cpu")).labels == ("match",)


async def test_each_token_of_a_long_text_is_labelled_once_from_the_window_that_surrounds_it_best(tagger):
    words, room = [WORDS[at * at % len(WORDS)] for at in range(200)], CONTEXT - 2
    options = {"aggregation": "none", "ignore_labels": ()}
    empty, whole = await tagger.classify(["", " ".join(words)], **options)
    assert (empty.entities, [each.text for each in whole.entities]) == ([], words)

    starts = [*range(0, len(words) - room, room // 2), len(words) - room]
    alone = await tagger.classify([" ".join(words[at : at + room]) for at in starts], **options)
    assert whole.token_count == len(starts) * CONTEXT
    for at, entity in enumerate(whole.entities):
        start, best = min(zip(starts, alone, strict=True), key=lambda w: abs(w[0] + room / 2 - 0.75 - at))
        assert (entity.label, entity.score) == (
            best.entities[at - start].label,
            best.entities[at - start].score,
        )
    [cut] = await tagger.classify([" ".join(words)], truncate=True, **options)
    assert cut.entities == alone[0].entities


@pytest.mark.slow
async def test_a_text_has_the_same_entities_in_any_company_and_bad_ones_fail_alone(tagger):
    together = await tagger.classify(TEXTS * 20)
    bad = (
        ([("a", "b")], {}, "text 0 must be a string"),
        (["a", "\ud800"], {}, "text 1 is not valid Unicode"),
        (["a" * (2**20 + 1)], {}, "1,048,577 characters"),
        (["a"], {"aggregation": "best"}, "aggregation must be one of none, simple"),
        (["a"], {"ignore_labels": "O"}, "ignore_labels must be a list"),
    )
    calls = [*(tagger.classify([text]) for text in TEXTS), *(tagger.classify(t, **o) for t, o, _ in bad)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert [each for [each] in results[: len(TEXTS)]] * 20 == together
    for error, (*_, cause) in zip(results[len(TEXTS) :], bad, strict=True):
        assert isinstance(error, hwrt.HwrtError)
        assert cause in str(error)
    assert {each.label for result in together for each in result.entities} == {"PER", "LOC"}
    assert (await tagger.encode(["a cat", [2, 3]])).output.shape == (6, len(tagger.labels))


@pytest.mark.slow
async def test_damaged_weights_name_the_text(rt, tmp_path):
    def edit(weights):
        weights["bert.embeddings.word_embeddings.weight"][1] = np.nan

    model = await hwrt.llm.load(rt, write_encoder(tmp_path, "token_classification", edit=edit), device="cpu")
    with pytest.raises(hwrt.ComputeError, match="text 1 gives NaN"):
        await model.classify(["word " * 100, "a 東"])


@pytest.mark.slow
def test_the_blocking_facade_classifies(tmp_path):
    with hwrt.blocking.Runtime() as rt:
        model = rt.load(write_encoder(tmp_path, "token_classification"), device="cpu")
        [result] = model.classify(["the cat"], aggregation="none", ignore_labels=[])
    assert [(each.start, each.end) for each in result.entities] == [(0, 3), (4, 7)]
