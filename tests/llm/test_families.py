"""Every decoder family, against what transformers and llama.cpp give for a tiny random model of it."""

import gguf
import numpy as np
import pytest

import hwrt
from support import families, family_oracle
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


@pytest.mark.sample(3)
@pytest.mark.parametrize("device", ["cpu", pytest.param("simd", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_gives_what_transformers_gives_in_prefill_and_decode(rt, tmp_path, name, device):
    model = await hwrt.llm.load(rt, families.write_family(tmp_path, name), device=device, weights="float32")
    await assert_agrees(model, recorded()[name])


@pytest.mark.sample(3)
@pytest.mark.parametrize("device", ["cpu", pytest.param("simd", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", IN_BOTH_FORMATS)
async def test_a_gguf_file_gives_what_llama_cpp_gives(rt, tmp_path, name, device):
    model = await hwrt.llm.load(rt, families.write_family_gguf(tmp_path, name), device=device)
    assert worst((await model.score(IDS)).logprobs, recorded()[name]["gguf"]) <= LIMIT


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", families.WITH_EXPERTS)
async def test_the_routes_are_those_of_transformers(rt, tmp_path, name):
    model = await hwrt.llm.load(rt, families.write_family(tmp_path, name), device="cpu", weights="float32")
    async with model.routes() as recorder:
        await model.score(IDS)
    assert recorder.last.counts.tolist() == recorded()[name]["routes"]


def in_blocks(name, shape):
    values, kind = families.random_tensor(name, shape), gguf.GGMLQuantizationType.Q8_0
    is_kept = len(shape) == 1 or shape[-1] % 32 or name.endswith(("gate_inp.weight", ".bias"))
    return (values, None) if is_kept else (gguf.quantize(values, kind), kind)


def decoded(name, shape):
    array, kind = in_blocks(name, shape)
    return gguf.dequantize(array, kind) if kind else array, None


@pytest.mark.slow
@pytest.mark.sample(4)
@pytest.mark.parametrize("name", IN_BOTH_FORMATS)
async def test_tensors_in_blocks_are_split_and_reordered_as_their_values_are(rt, tmp_path, name):
    async def logprobs(values, device):
        path = families.write_family_gguf(tmp_path / values.__name__, name, values=values)
        return np.array((await (await hwrt.llm.load(rt, path, device=device)).score(IDS)).logprobs)

    exact = await logprobs(decoded, "cpu")
    assert np.abs(await logprobs(in_blocks, "simd") - exact).max() <= LIMIT
    assert np.median(np.abs(await logprobs(in_blocks, "cpu") - exact)) <= 0.25  # It rounds the activations.


@pytest.mark.slow
@pytest.mark.sample(9)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_recorded_figures_are_what_transformers_gives(tmp_path, name):
    live = family_oracle.ask(families.write_family(tmp_path, name))
    assert worst(live["logprobs"], recorded()[name]) <= LIMIT / 4
    assert (live["routes"], live["answer"]["tokens"]) == (
        recorded()[name]["routes"],
        recorded()[name]["answer"]["tokens"],
    )


@pytest.mark.exhaustive
async def test_a_file_of_llama_cpps_converter_gives_what_its_source_and_llama_cpp_give(rt, tmp_path):
    names = [*IN_BOTH_FORMATS, "gpt_oss in mxfp4"]
    paths = family_oracle.convert([families.write_family(tmp_path / name, name) for name in names])
    for name, path in zip(names, paths, strict=True):
        logprobs = (
            await (await hwrt.llm.load(rt, path, device="cpu", weights="float32")).score(IDS)
        ).logprobs
        if name in IN_BOTH_FORMATS:
            assert worst(logprobs, recorded()[name]) <= LIMIT, name
            assert worst(logprobs, family_oracle.ask_peer(path)) <= 0.02, name  # Its GELU is in float16.
        else:  # GGUF has no place for its swiglu_limit.
            source = families.write_family(tmp_path / name, name, swiglu_limit=7.0)
            assert worst(logprobs, family_oracle.ask(source)) <= LIMIT
