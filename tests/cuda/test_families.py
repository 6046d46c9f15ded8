"""A tiny model of every decoder family on a GPU, against transformers and llama.cpp."""

from contextlib import nullcontext

import anyio
import numpy as np
import pytest

import hwrt
from support import families
from support.checkpoints import IDS
from support.families import ANSWER_TOKENS, FAMILIES, IN_BOTH_FORMATS, PROMPT_TOKENS, WITH_EXPERTS, recorded

pytestmark = pytest.mark.cuda

LIMIT = 0.002
SAMPLE = ("gpt_oss", "deepseek_v3", "qwen3_5 with images")
"""Between them, these have windows, sinks, biases, experts, latent attention and recurrent state."""


async def assert_all_ran_on_the_gpu(rt, model):
    assert model.devices == ("cuda:0",)
    assert [(await rt.device(name).metrics()).operations_done for name in ("cpu", "simd")] == [0, 0]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in SAMPLE else pytest.mark.exhaustive)
        for name in FAMILIES
    ],
)
async def test_a_family_gives_what_transformers_gives_in_prefill_and_decode(rt, tmp_path, name):
    model = await hwrt.llm.load(rt, families.write_family(tmp_path, name), weights="float32")
    expected = recorded()[name]
    async with model.routes() if name in WITH_EXPERTS else nullcontext() as recorder:
        np.testing.assert_allclose((await model.score(IDS)).logprobs, expected["logprobs"], atol=LIMIT)
    assert recorder is None or recorder.last.counts.tolist() == expected["routes"]
    answer = await model.generate(IDS[:PROMPT_TOKENS], max_tokens=ANSWER_TOKENS, ignore_eos=True)
    assert answer.tokens == expected["answer"]["tokens"]
    np.testing.assert_allclose(answer.logprobs, expected["answer"]["logprobs"], atol=LIMIT)
    await assert_all_ran_on_the_gpu(rt, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", IN_BOTH_FORMATS)
async def test_a_gguf_file_gives_what_llama_cpp_gives(rt, tmp_path, name):
    model = await hwrt.llm.load(rt, families.write_family_gguf(tmp_path, name))
    found = (await model.score(IDS)).logprobs
    np.testing.assert_allclose(found, recorded()[name]["gguf"]["logprobs"], atol=LIMIT)
    await assert_all_ran_on_the_gpu(rt, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "deepseek_v3", "lfm2", "qwen3_5_moe"])
async def test_every_step_of_a_quantized_model_is_right_by_itself(rt, tmp_path, name):
    model = await hwrt.llm.load(rt, families.write_family(tmp_path, name), weights="q8_0")
    events = (await hwrt.observe.trace_model(rt, model, IDS[:24])).events
    assert {(event.device_id, event.fault) for event in events} == {("cuda:0", None)}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma2", "lfm2", "qwen3_5"])
async def test_sequences_in_one_batch_get_what_each_gets_alone_on_cpu(rt, tmp_path, name):
    folder, prompts = families.write_family(tmp_path, name), [IDS[:3], IDS[5:40], IDS[9:26]]
    gpu, cpu = [await hwrt.llm.load(rt, folder, device=each, weights="float32") for each in ("cuda", "cpu")]
    expected = [await cpu.generate(prompt, max_tokens=6, ignore_eos=True) for prompt in prompts]

    async def compare(prompt, alone):
        found = await gpu.generate(prompt, max_tokens=6, ignore_eos=True)
        np.testing.assert_allclose(found.logprobs, alone.logprobs, atol=LIMIT)

    async with anyio.create_task_group() as tasks:
        for pair in zip(prompts, expected, strict=True):
            tasks.start_soon(compare, *pair)
