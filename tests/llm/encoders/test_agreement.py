"""Tiny random encoders of each kind, and real ones, against sentence-transformers and transformers."""

import numpy as np
import pytest

import hwrt
from support import encoder_oracle, oracle
from support.encoder_oracle import AGGREGATIONS, CASES, MODES, PAIRS, TEXTS, answers, write_case
from support.encoders import FAMILIES

QUICK = {*FAMILIES, *(f"{family} reranking" for family in FAMILIES), *MODES, "mean", "dense", "no modules"}
QUICK |= {"qwen3 embedding", "qwen3 reranking", "gemma embedding", "bert token_classification"}
REAL_TEXTS = [
    *oracle.TEXT.split(". ")[:12],
    *TEXTS,
    "Ünïcödé İstanbul, Привет, مرحبا 🙂 ﬁ ½\r\n\0\ufeff",
    "x" * 300,
    oracle.TEXT * 8,
]


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("name", "device"),
    [
        *(pytest.param(name, "cpu", marks=[] if name in QUICK else pytest.mark.slow) for name in CASES),
        *(
            (name, "simd")
            for name in (
                "mpnet reranking",
                "modes as switches",
                "deberta with a convolution",
                "gemma embedding",
            )
        ),
    ],
)
async def test_it_gives_what_sentence_transformers_gives(rt, tmp_path, name, device):
    model = await hwrt.llm.load(rt, write_case(tmp_path, name), device=device)
    np.testing.assert_allclose(await answers(model), encoder_oracle.recorded()[name], rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "limit"), [("float16", 1e-3), ("bfloat16", 0.01), ("q8_0", 0.02)])
async def test_narrower_weights_stay_close(rt, folder, weights, limit):
    model = await hwrt.llm.load(rt, folder, device="cpu", weights=weights)
    assert model.weights == weights
    np.testing.assert_allclose(await answers(model), encoder_oracle.recorded()[FAMILIES[0]], atol=limit)


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize("name", CASES)
def test_the_recorded_figures_are_what_sentence_transformers_gives(name):
    np.testing.assert_allclose(encoder_oracle.ask_about(name), encoder_oracle.recorded()[name], 1e-5, 1e-5)


@pytest.mark.slow
async def test_minilm_embeds_as_sentence_transformers_does(rt):
    folder = oracle.folder_of("sentence-transformers/all-MiniLM-L6-v2")
    expected = encoder_oracle.ask(folder, REAL_TEXTS)
    for device, weights, least in (
        ("cpu", None, 0.999),
        ("cpu", "float16", 0.999),
        ("cpu", "q8_0", 0.995),
    ):
        model = await hwrt.llm.load(rt, folder, device=device, weights=weights)
        vectors = await model.embed(REAL_TEXTS, truncate=True)
        cosine = (vectors.astype(float) * expected).sum(1).min()
        print(f"all-MiniLM-L6-v2 on {device}, {model.weights}: the least cosine is {cosine:.7f}")
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, 1e-5)
        assert (model.context, model.width) == (256, 384)
        assert cosine >= least


@pytest.mark.slow
async def test_minilm_reranks_as_sentence_transformers_does(rt):
    folder = oracle.folder_of("cross-encoder/ms-marco-MiniLM-L6-v2")
    expected = encoder_oracle.ask(folder, REAL_TEXTS, [REAL_TEXTS[0]])
    assert np.ptp(expected) > 10
    model = await hwrt.llm.load(rt, folder, device="cpu")
    distance = np.abs(await model.rerank(REAL_TEXTS[0], REAL_TEXTS, truncate=True) - expected).max()
    print(f"ms-marco-MiniLM-L6-v2: the largest difference is {distance:.6f}")
    assert distance <= 0.01


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("distilbert/distilbert-base-uncased-finetuned-sst-2-english", marks=pytest.mark.slow),
        *(
            pytest.param(name, marks=[pytest.mark.slow, pytest.mark.exhaustive])
            for name in (
                "answerdotai/ModernBERT-base",
                "ibm-granite/granite-embedding-small-english-r2",
                "cross-encoder/nli-deberta-v3-xsmall",
                "mixedbread-ai/mxbai-rerank-xsmall-v1",
            )
        ),
    ],
)
async def test_a_published_model_gives_what_its_own_library_gives(rt, name):
    folder, texts = oracle.folder_of(name), REAL_TEXTS[8:-1]
    model = await hwrt.llm.load(rt, folder, device="cpu")
    if model.kind == "classification":
        results = await model.classify(given := [*texts, PAIRS[0]], truncate=True)
        output, expected = (
            [list(each.scores.values()) for each in results],
            encoder_oracle.ask_for_scores(folder, given),
        )
    else:
        query = texts[0] if model.kind == "reranking" else None
        output = (await model.encode(texts, query=query, truncate=True)).output
        expected = encoder_oracle.ask(folder, texts, query and [query])
    np.testing.assert_allclose(output, expected, 1e-4, 1e-3 if model.kind == "embedding" else 1e-5)


@pytest.mark.slow
async def test_bert_finds_the_entities_that_the_pipeline_finds(rt):
    folder, texts = (
        oracle.folder_of("dslim/bert-base-NER"),
        ["Dr. Schäuble 🙂 left DUMBO, New York, for 東京."],
    )
    model = await hwrt.llm.load(rt, folder, device="cpu")
    for aggregation, expected in zip(
        AGGREGATIONS, encoder_oracle.ask_for_entities(folder, texts), strict=True
    ):
        [result] = await model.classify(texts, aggregation=aggregation, ignore_labels=[])
        assert [(each.label, each.score, each.start, each.end) for each in result.entities] == [
            (label, pytest.approx(score, abs=1e-5), start, end) for label, score, start, end in expected
        ]
