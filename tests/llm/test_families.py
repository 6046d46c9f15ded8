"""Every decoder family, against what transformers and llama.cpp give for a tiny random model of it."""

import numpy as np
import pytest

import hwrt
from support import families
from support.checkpoints import IDS
from support.families import ANSWER_TOKENS, FAMILIES, IN_BOTH_FORMATS, PROMPT_TOKENS, recorded

LIMIT = 0.002


def worst(logprobs, expected):
    return np.abs(np.subtract(logprobs, expected["logprobs"])).max()


async def assert_agrees(model, expected):
    assert worst((await model.score(IDS)).logprobs, expected) <= LIMIT
    answer = await model.generate(IDS[:PROMPT_TOKENS], max_tokens=ANSWER_TOKENS, ignore_eos=True)
    assert answer.tokens == expected["answer"]["tokens"]
    assert worst(answer.logprobs, expected["answer"]) <= LIMIT


@pytest.mark.parametrize("device", ["cpu", pytest.param("simd", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_gives_what_transformers_gives_in_prefill_and_decode(rt, tmp_path, name, device):
    model = await hwrt.llm.load(rt, families.write_family(tmp_path, name), device=device, weights="float32")
    await assert_agrees(model, recorded()[name])


@pytest.mark.parametrize("device", ["cpu", pytest.param("simd", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", IN_BOTH_FORMATS)
async def test_a_gguf_file_gives_what_llama_cpp_gives(rt, tmp_path, name, device):
    model = await hwrt.llm.load(rt, families.write_family_gguf(tmp_path, name), device=device)
    assert worst((await model.score(IDS)).logprobs, recorded()[name]["gguf"]) <= LIMIT
