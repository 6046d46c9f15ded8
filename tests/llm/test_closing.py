"""Memory must come back by itself, so these tests run without the cycle collector."""

import asyncio
import gc
import weakref

import anyio
import numpy as np
import onnx
import pytest

import hwrt
from support import eventually, onnx_files, used
from support.checkpoints import IDS, write_checkpoint
from support.encoders import write_encoder


@pytest.fixture(autouse=True)
def _no_collector(monkeypatch):
    monkeypatch.setenv("HWRT_BACKENDS__CPU__THREADS", "1")
    monkeypatch.setattr(gc, "collect", lambda: 0)
    gc.disable()
    yield
    gc.enable()


def held(rt):
    usages = [device.status().memory_usage for device in rt.devices]
    return sum(usage.used + usage.pooled for usage in usages if usage)


def is_mapped(path):
    with open("/proc/self/maps") as maps:
        return str(path) in maps.read()


class Prompt(list):
    """A list that can be referred to weakly."""


@pytest.mark.parametrize("kind", ["generation", "embedding", "reranking"])
async def test_closing_returns_all_memory_of_a_model_that_is_still_referenced(tmp_path, kind):
    folder = write_checkpoint(tmp_path / "m") if kind == "generation" else write_encoder(tmp_path / "m", kind)
    async with hwrt.Runtime(hwrt.Config(cache_dir=tmp_path, packed_cache_size="1 GB")) as rt:
        model = await hwrt.llm.load(rt, folder, device="cpu")
        use = {
            "generation": lambda: model.generate(IDS, max_tokens=2),
            "embedding": lambda: model.embed(["a text"]),
            "reranking": lambda: model.rerank("a query", ["a text"]),
        }[kind]
        await use()
        assert is_mapped(model.packed_file)
        await model.close()
        assert (held(rt), rt.live_tensors(), is_mapped(model.packed_file)) == (0, [], False)
        for later in (use, lambda: model.tokenize("a text"), lambda: model.detokenize([5])):
            with pytest.raises(hwrt.ModelError, match="has been closed"):
                await later()
    await model.close()


async def test_closing_empties_the_pool_even_if_the_caller_is_cancelled(rt, tmp_path):
    model = await hwrt.llm.load(rt, write_checkpoint(tmp_path, intermediate_size=512), device="cpu")
    with anyio.CancelScope() as scope:
        scope.cancel()
        await model.close()
    assert held(rt) == 0


async def test_closing_ends_the_calls_that_run_and_those_that_wait(rt, folder):
    model = await hwrt.llm.load(rt, folder, device="cpu")
    running = await model.generate(IDS, ignore_eos=True).__aenter__()
    calls = [running, model.generate([5] * 1000), model.score([6] * 1000)]
    outcomes = asyncio.gather(*calls, return_exceptions=True)
    await eventually(lambda: len(model.decoder.pages._waiting) == 2)
    await model.close()
    assert [str(each) for each in await outcomes] == [f"{folder} has been closed"] * 3
    assert held(rt) == 0


def test_the_blocking_twins_close_too_and_do_so_quietly_after_the_runtime(tmp_path):
    graph = "g (float[rows, 512] x) => (float[rows, 512] y) { y = MatMul(x, w) }"
    file, x = tmp_path / "m.onnx", np.ones((2, 512), np.float32)
    onnx.save(
        onnx_files.parse(graph, w=onnx_files.normal(512, 512)), file, save_as_external_data=True, location="w"
    )
    with hwrt.blocking.Runtime() as rt:
        model, program = rt.load(write_checkpoint(tmp_path / "m")), rt.load_onnx(file)
        answer, result = model.generate(IDS, max_tokens=2).result(), rt.run(program, x, device="cpu")
        model.close()
        program.close()
        assert (held(rt), is_mapped(tmp_path / "w")) == (0, False)
        with pytest.raises(hwrt.UseAfterFreeError, match=r"m\.onnx has been closed"):
            rt.run(program, x)
        assert (len(answer.tokens), result.output["y"].shape) == (2, (2, 512))
    model.close()
    program.close()


@pytest.mark.parametrize("ending", ["refused", "failed", "cancelled", "unstarted"])
async def test_a_generation_that_is_kept_holds_neither_its_prompt_nor_its_model(rt, folder, ending):
    model, prompt = (
        await hwrt.llm.load(rt, folder, device="cpu"),
        Prompt(IDS * (20 if ending == "refused" else 1)),
    )
    generation = model.generate(prompt, ignore_eos=True)
    if ending == "failed":
        await rt.free(model.decoder.tensors[0])
    if ending == "cancelled":
        await generation.__aenter__()
    if ending in ("cancelled", "unstarted"):
        generation.cancel()
    for _ in range(2):
        try:
            await generation
        except hwrt.HwrtError:
            continue
        pytest.fail("the generation succeeded")
    references = weakref.ref(prompt), weakref.ref(generation)
    del model, prompt
    await eventually(lambda: not used(rt, "cpu"))
    del generation
    assert [each() for each in references] == [None, None]


async def test_a_load_that_fails_frees_its_memory_while_the_error_is_held(rt, folder, monkeypatch):
    async def fail(self):
        raise hwrt.DeviceError("a test")

    monkeypatch.setattr("hwrt.llm.engine.decoder.Decoder.warm", fail)
    with pytest.raises(hwrt.DeviceError) as caught:
        await hwrt.llm.load(rt, folder)
    assert (held(rt), str(caught.value)) == (0, "a test")
