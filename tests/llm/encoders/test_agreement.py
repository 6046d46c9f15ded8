"""Tiny random encoders of each kind, and two real ones, against sentence-transformers."""

import numpy as np
import pytest

import hwrt
from support import encoder_oracle, oracle
from support.encoder_oracle import CASES, MODES, TEXTS, answers, write_case
from support.encoders import FAMILIES

QUICK = {*FAMILIES, *(f"{family} reranking" for family in FAMILIES), *MODES, "mean", "dense", "no modules"}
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
        *((name, "simd") for name in ("mpnet reranking", "modes as switches")),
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
def test_the_recorded_figures_are_what_sentence_transformers_gives():
    recorded = encoder_oracle.recorded()
    assert list(recorded) == list(CASES)
    for name in CASES:
        np.testing.assert_allclose(encoder_oracle.ask_about(name), recorded[name], 1e-5, 1e-5, err_msg=name)


@pytest.mark.slow
async def test_minilm_embeds_as_sentence_transformers_does(rt):
    folder = oracle.folder_of("sentence-transformers/all-MiniLM-L6-v2")
    expected = encoder_oracle.ask(folder, REAL_TEXTS)
    for device, weights, least in (
        ("cpu", None, 0.999),
        ("simd", None, 0.999),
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
    for device in ("cpu", "simd"):
        model = await hwrt.llm.load(rt, folder, device=device)
        distance = np.abs(await model.rerank(REAL_TEXTS[0], REAL_TEXTS, truncate=True) - expected).max()
        print(f"ms-marco-MiniLM-L6-v2 on {device}: the largest difference is {distance:.6f}")
        assert distance <= 0.01
