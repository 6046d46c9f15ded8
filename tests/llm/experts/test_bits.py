"""A model with an expert cache gives what the resident model gives."""

import asyncio
import zlib

import anyio
import gguf
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.observe import BrickTracer, Profile
from support import families, noise
from support.adapters import write_adapter
from support.checkpoints import IDS, KINDS, QWEN3_MOE, update_json, write_checkpoint
from support.experts import LAYERS, answer, least_expert_memory, load_tiered, write_mixture
from support.generations import alone, ask, ids, is_idle, outcome


async def assert_same_bits(rt, path, factor, **options):
    """The cache has `factor` times its least size."""
    options |= {"device": "cpu", "context": 128}
    memory = factor * await least_expert_memory(rt, path, **options)
    resident = await hwrt.llm.load(rt, path, **options)
    tiered = await hwrt.llm.load(rt, path, expert_memory=memory, **options)
    assert await tiered.score(IDS) == await resident.score(IDS)
    assert await answer(tiered) == await answer(resident)
    experts = tiered.activity().experts
    assert experts.memory <= memory < experts.total_bytes
    assert experts.decode.misses and experts.prefill.misses


@pytest.fixture(params=["from the model's files", "packed"])
def _either_source(request, monkeypatch, tmp_path):
    if request.param == "packed":
        monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
        monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.slow
@pytest.mark.sample(20)
@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize("name", families.WITH_EXPERTS)
async def test_every_family_keeps_its_bits(_either_source, rt, tmp_path, name, factor):
    await assert_same_bits(rt, families.write_family(tmp_path / "model", name), factor)


def in_mixed_types(name, shape):
    """A type that differs between layers, and between a layer's stacks."""
    values, types = families.random_tensor(name, shape), gguf.GGMLQuantizationType
    if not name.endswith("_exps.weight"):
        return values, None
    kind = (types.Q8_0, types.Q4_0, types.F16, types.Q5_1, types.MXFP4)[zlib.crc32(name.encode()) % 5]
    return gguf.quantize(values, kind), kind


@pytest.mark.slow
@pytest.mark.sample(16)
@pytest.mark.parametrize("name", [name for name in families.WITH_EXPERTS if name in families.IN_BOTH_FORMATS])
async def test_a_gguf_file_with_mixed_types_keeps_its_bits(_either_source, rt, tmp_path, name):
    await assert_same_bits(rt, families.write_family_gguf(tmp_path / "model", name, values=in_mixed_types), 1)


VARIANTS = {
    "q8_0": ({}, "q8_0"),
    "q4_0 from shards": ({"dtype": "bfloat16", "shards": 3}, "q4_0"),
    "float16": ({}, "float16"),
    "odd widths": (KINDS["odd widths"], None),
    "odd widths in bfloat16": (KINDS["odd widths"], "bfloat16"),
    "one expert for a token": ({"num_experts_per_tok": 1}, None),
    "every expert for a token": ({"num_local_experts": 12, "num_experts_per_tok": 12}, None),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", VARIANTS)
async def test_converted_weights_and_odd_shapes_keep_their_bits(_either_source, rt, tmp_path, variant):
    settings, weights = VARIANTS[variant]
    await assert_same_bits(rt, write_mixture(tmp_path / "model", **settings), 2, weights=weights)


@pytest.mark.exhaustive
async def test_each_adapter_is_merged_into_the_experts_that_are_read(_either_source, rt, tmp_path):
    base = write_checkpoint(tmp_path / "base", **QWEN3_MOE)
    for seed in range(2):
        await assert_same_bits(rt, base, 1, adapter=write_adapter(tmp_path / "adapter", base, seed=seed))


@pytest.mark.exhaustive
async def test_a_device_without_slots_of_its_own_gives_the_resident_result(rt, mixture):
    resident = await hwrt.llm.load(rt, mixture, device="simd", context=64)
    tiered = await load_tiered(rt, mixture, device="simd", context=64)
    (tokens, logprobs), wanted = await answer(tiered), await answer(resident)
    assert (tokens, tiered.activity().experts.slow_tier) == (wanted[0], "disk")
    np.testing.assert_allclose(logprobs, wanted[1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_two_models_keep_their_bits_in_batches_and_among_cancellations(mixture, backend):
    async def main():
        async with hwrt.Runtime() as rt:
            resident, seen = await hwrt.llm.load(rt, mixture, device="cpu"), {}
            models = [await load_tiered(rt, mixture, slots) for slots in (2, 13)]

            async def keep(index):
                seen[index] = outcome(await ask(models[index % 2], ids(5 + 9 * index, index), 8, index))

            async def cancel(index):
                for delay in (0, 0.001, 0.003, 0.008):
                    with anyio.move_on_after(delay):
                        await (models[index % 2].score(IDS) if index < 2 else ask(models[index % 2], IDS, 99))

            async with anyio.create_task_group() as tasks:
                for index in range(8):
                    tasks.start_soon(keep, index)
                    tasks.start_soon(cancel, index % 4)
            assert seen == {at: await alone(resident, ids(5 + 9 * at, at), 8, at) for at in range(8)}

    anyio.run(main, backend=backend)


@pytest.mark.exhaustive
async def test_other_work_on_the_device_changes_no_bit(rt, mixture):
    resident, tiered = await hwrt.llm.load(rt, mixture, device="cpu"), await load_tiered(rt, mixture, 2)
    x, prompt = noise(64, 64), ids(600)
    answering, runs = asyncio.ensure_future(alone(tiered, prompt, 12)), 0
    while not answering.done():
        np.testing.assert_array_equal((await rt.run(bricks.Add(), x, x, device="cpu")).output, 2 * x)
        runs += 1
        await asyncio.sleep(0)
    assert (await answering, runs > 10) == (await alone(resident, prompt, 12), True)
    assert is_idle(tiered)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("checks", [{"assertions": "always"}, {"shadow_rate": 1}])
async def test_checks_and_observers_change_no_bit_and_lose_no_count(mixture, expected, checks):
    async with hwrt.Runtime(hwrt.Config.load(checks=checks)) as rt:
        model = await load_tiered(rt, mixture)
        async with model.routes(trace=200) as recorder:
            for observer in (BrickTracer(), Profile()):
                with model.program.attach(observer):
                    assert await answer(model) == expected
    assert (recorder.last.decision, recorder.last.rows) == ("hot_set", 2 * 45)
    decode = model.activity().experts.decode
    assert (decode.tokens, decode.hits + decode.misses) == (10, 10 * LAYERS * 3)


PLUGIN = """
from hwrt.hardware import hookimpl

HWRT_API_VERSION = 1

@hookimpl
def hwrt_architectures():
    from hwrt.llm.architectures.granitemoe import GraniteMoe

    class Doubled(GraniteMoe):
        def mix_experts(self, x, w):
            return super().mix_experts(x * 0.5, w) * 2.0

    return {"doubled": Doubled}
"""


@pytest.mark.exhaustive
async def test_a_plugins_architecture_needs_no_change(install_plugin, tmp_path):
    install_plugin("doubled", "hwrt_doubled", PLUGIN)
    update_json(write_mixture(tmp_path / "model") / "config.json", model_type="doubled")
    async with hwrt.Runtime() as rt:
        await assert_same_bits(rt, tmp_path / "model", 1)
