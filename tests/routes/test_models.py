"""The routes of tiny models, against transformers' and under any batching."""

import anyio
import numpy as np
import pytest

import hwrt
from hwrt.llm.engine.batching import Batcher
from hwrt.llm.engine.decoder import MAX_ROWS
from hwrt.observe import BrickTracer, Profile
from support import eventually, oracle, used
from support.checkpoints import GRANITE, IDS, KINDS, write_checkpoint


@pytest.fixture
async def model(rt, tmp_path):
    return await hwrt.llm.load(rt, write_checkpoint(tmp_path, **GRANITE), device="cpu")


@pytest.mark.sample(5)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "moe" in kind])
async def test_the_counts_are_those_of_transformers(rt, tmp_path, device, kind):
    folder = write_checkpoint(tmp_path, **KINDS[kind])
    model = await hwrt.llm.load(rt, folder, device=device, weights="float32")
    plain = await model.score(IDS)
    async with model.routes() as recorder:
        assert await model.score(IDS) == plain
    assert recorder.last.counts.tolist() == oracle.recorded()[kind]["routes"]
    assert recorder.last.decision == "hot_set"


@pytest.mark.parametrize("rows", [1, 7, MAX_ROWS])
async def test_each_computed_token_counts_once_however_it_is_batched(model, monkeypatch, rows):
    monkeypatch.setattr(model._engine, "_batcher", Batcher(rows))
    prompts, answers = [IDS[:33], IDS[40:45], IDS[50:]], {}

    async def ask(prompt):
        answer = await model.generate(prompt, max_tokens=6, ignore_eos=True)
        answers[len(prompt) + 5] = prompt + answer.tokens[:-1]

    async with model.routes(trace=200) as recorder, anyio.create_task_group() as tasks:
        for prompt in prompts:
            tasks.start_soon(ask, prompt)
    together = recorder.last
    assert together.counts.sum(-1).tolist() == [3 * sum(answers)] * 2

    for request in range(len(prompts)):
        own = together.trace.request == request
        tokens = answers[own.sum() // 2]
        async with model.routes(trace=200) as recorder:
            await model.score(tokens)
        assert together.trace.position[own].tolist() == np.repeat(range(len(tokens)), 2).tolist()
        assert together.trace.experts[own].tolist() == recorder.last.trace.experts.tolist()


async def test_a_model_is_armed_and_disarmed_while_it_serves(model):
    expected, pieces = await model.generate(IDS, max_tokens=400, ignore_eos=True), []

    async def serve():
        async for piece in model.generate(IDS, max_tokens=400, ignore_eos=True):
            pieces.append(piece)
            await anyio.sleep(0)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        await eventually(lambda: pieces)
        async with model.routes(trace=400) as recorder:

            async def has_rows():
                return (await recorder.snapshot()).rows

            await eventually(has_rows)
    positions = recorder.last.trace.position[::2].tolist()
    assert positions == list(range(positions[0], positions[0] + recorder.last.rows))
    assert positions[0] >= len(IDS)
    assert "".join(piece.text for piece in pieces) == expected.text


@pytest.mark.parametrize("checks", [{"shadow_rate": 1}, {"assertions": "always"}])
async def test_checks_and_observers_add_no_mark_and_closing_the_model_loses_none(tmp_path, checks):
    async with hwrt.Runtime(hwrt.Config(checks=checks)) as rt:
        folder = write_checkpoint(tmp_path, **KINDS["granitemoe"])
        model = await hwrt.llm.load(rt, folder, device="cpu", weights="float32")
        async with model.routes() as recorder:
            for observer in (BrickTracer(), Profile()):
                with model.program.attach(observer):
                    await model.score(IDS)
            await model.close()
    assert recorder.last.counts.tolist() == (2 * np.array(oracle.recorded()["granitemoe"]["routes"])).tolist()
    assert recorder.last.decision == "hot_set"


@pytest.mark.slow
async def test_a_model_on_two_devices_counts_each_layer_once(tmp_path):
    folder = write_checkpoint(tmp_path, **GRANITE, num_hidden_layers=12)

    async def record(config):
        async with hwrt.Runtime(config) as rt:
            options = {"device": ["cpu", "simd"], "weights": "float32", "expert_memory": "1 GiB"}
            model = await hwrt.llm.load(rt, folder, context=128, **options)
            size = used(rt, "cpu")
            async with model.routes(trace=len(IDS)) as recorder:
                await model.score(IDS)
            return recorder.last, model.devices, size

    whole, _, size = await record(None)
    split, devices, _ = await record(hwrt.Config(device={"memory_limit": {"cpu": size * 6 // 10}}))
    assert (devices, split.decision, split.trace.dropped) == (("cpu:0", "simd:0"), "hot_set", 0)
    assert split.counts.sum(-1).tolist() == [3 * len(IDS)] * 12
    assert np.abs(split.counts - whole.counts).sum() / 2 <= 0.01 * whole.counts.sum()
    assert split.trace.layer.tolist() == list(range(12)) * len(IDS)


async def test_a_dense_model_has_no_experts(rt, tmp_path):
    model = await hwrt.llm.load(rt, write_checkpoint(tmp_path))
    with pytest.raises(hwrt.routes.ZeroExpertsError, match="has no experts"):
        await model.routes().__aenter__()
    assert model.experts == 0
