"""Tiny encoders on a GPU, against sentence-transformers."""

import numpy as np
import pytest

import hwrt
from support.encoder_oracle import CASES, answers, recorded, write_case

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

SAMPLE = [
    "bert reranking",
    "mpnet",
    "modernbert with biases",
    "deberta with a convolution",
    "qwen3 reranking",
]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.exhaustive) for name in CASES]
)
async def test_an_encoder_gives_what_sentence_transformers_gives(rt, tmp_path, name):
    model = await hwrt.llm.load(rt, write_case(tmp_path, name), device="cuda")
    np.testing.assert_allclose(await answers(model), recorded()[name], rtol=1e-4, atol=1e-4)
    assert model.devices == ("cuda:0",)
    assert (await rt.device("cpu").metrics()).operations_done == 0
