"""A mixture with only some of its experts on the GPU, whose misses `cpu` computes."""

import gc
import re
from contextlib import asynccontextmanager

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from support import eventually, families, noise, stand_in, used
from support.checkpoints import GRANITE, IDS, write_checkpoint
from support.families import ANSWER_TOKENS, PROMPT_TOKENS, WITH_EXPERTS, recorded
from support.launches import kernels_of
from support.offloading import K, Mixture, admissions_ended, expert_threads

pytestmark = pytest.mark.cuda

LIMIT = 0.002
EXPERT_BYTES = 3 * 64 * 96 * 4


@pytest.fixture
def opened(monkeypatch, _tile_check):
    """Opens a runtime with a GPU and these `[device]` settings."""
    stand_in.provide_driver()
    monkeypatch.setattr("hwrt_cuda.driver.working_tile_formats", _tile_check)

    @asynccontextmanager
    async def runtime(**device):
        async with hwrt.Runtime(hwrt.Config(device=device, checks={"shadow_rate": 0})) as rt:
            yield rt

    return runtime


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Two layers of 48 experts. A pass over a few tokens needs few, but all do not fit a small limit."""
    return write_checkpoint(tmp_path_factory.mktemp("granite"), **GRANITE | {"num_local_experts": 48})


async def answer(model, prompt=IDS[:5], tokens=3):
    return (await model.generate(prompt, max_tokens=tokens, ignore_eos=True)).logprobs


async def answer_on_cpu(folder, *given):
    async with hwrt.Runtime(hwrt.Config(device={"allow": "cpu"})) as rt:
        return await answer(await hwrt.llm.load(rt, folder), *given)


@pytest.mark.parametrize(
    ("formats", "width", "biases"),
    [
        pytest.param(("q8_0", "q8_0"), 64, True, marks=pytest.mark.slow),
        pytest.param(("q4_k", "q6_k"), 256, False, marks=pytest.mark.slow),
        pytest.param(
            ("q4_0", "q5_0", "q5_k", "bfloat16", "float16"), 256, True, marks=pytest.mark.exhaustive
        ),
    ],
)
async def test_experts_in_any_format_are_right_before_and_after_admission(opened, formats, width, biases):
    async with opened() as rt:
        mixture = await Mixture.open(rt, "cuda", 3.1 / 8, formats, width, biases)
        count, tolerance = len(formats), 0.015 * len(formats)
        assert (await mixture.run([6, 7], tolerance=tolerance)).misses == K * count
        mixture.cache.set_worth(np.tile(np.arange(8), (count, 1)))
        await admissions_ended(rt, mixture.cache)
        assert (await mixture.run([6, 7], tolerance=tolerance)).misses == 0
        await mixture.run(np.random.default_rng(0).integers(3, 8, (24, count, K)), tolerance=tolerance)


def test_the_routes_of_a_prompt_are_grouped_however_many_slots_there_are():
    def kernels(routes):
        rows = [Spec((routes, size), dtype, "rows") for size, dtype in ((64, "float32"), (1, "int32"))]
        return kernels_of(bricks.ExpertGatedLinear(), [*rows, *[Spec((3000, 32, 64), "float16")] * 2])

    assert ["group_routes" in kernels(routes) for routes in (16, 256, 512)] == [False, True, True]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "gpt_oss" else pytest.mark.exhaustive)
        for name in WITH_EXPERTS
    ],
)
async def test_a_family_gives_what_transformers_gives_and_records_its_routes(opened, tmp_path, name):
    folder, expected = families.write_family(tmp_path, name), recorded()[name]
    async with opened() as rt:
        with pytest.raises(hwrt.OutOfMemoryError) as caught:
            await hwrt.llm.load(rt, folder, device="cuda", weights="float32", expert_memory=1)
        least = int(re.search(r"Set it to (\d+)", str(caught.value))[1])
        model = await hwrt.llm.load(rt, folder, device="cuda", weights="float32", expert_memory=2 * least)
        async with model.routes() as recorder:
            np.testing.assert_allclose((await model.score(IDS)).logprobs, expected["logprobs"], atol=LIMIT)
        assert recorder.last.counts.tolist() == expected["routes"]
        found = await answer(model, IDS[:PROMPT_TOKENS], ANSWER_TOKENS)
        np.testing.assert_allclose(found, expected["answer"]["logprobs"], atol=LIMIT)
        experts = model.activity().experts
        assert (model.devices, experts.slow_tier) == (("cuda:0",), "cpu:0")
        assert experts.decode.hits and experts.decode.misses


@pytest.mark.slow
async def test_a_batch_is_right_and_closing_frees_both_devices(opened, granite):
    prompts = [IDS[:3], IDS[5:12], IDS[9:14]]
    expected = [await answer_on_cpu(granite, prompt) for prompt in prompts]

    async def compare(prompt, alone):
        np.testing.assert_allclose(await answer(model, prompt), alone, atol=LIMIT)

    async with opened() as rt:
        model = await hwrt.llm.load(rt, granite, device="cuda", expert_memory=48 * EXPERT_BYTES)
        async with anyio.create_task_group() as tasks:
            for pair in zip(prompts, expected, strict=True):
                tasks.start_soon(compare, *pair)
        await model.close()
        await eventually(lambda: used(rt, "cuda") == used(rt, "cpu") == 0)
        assert not expert_threads()


@pytest.mark.slow
async def test_a_layer_takes_two_launches_and_two_waits_and_a_profile_has_its_time(opened, driver):
    names = "cuGraphLaunch", "cuEventSynchronize", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"

    async def calls_of(layers):
        mixture = await Mixture.open(rt, "cuda", 0.5, ["float32"] * layers)

        def forward(x):
            for stacks in mixture.cache.tensors:
                h = bricks.Silu()(x)
                x = bricks.Add()(x, bricks.ExpertFeedForward()(h, *bricks.TopKRouter(K)(h[:, :4]), *stacks))
            return x

        program, profile = await rt.capture(forward, noise(1, 32), device="cuda"), hwrt.observe.Profile()
        with program.attach(profile):
            await rt.run(program, noise(1, 32))
        assert [x.measured_us > 0 for x in profile.steps if "Expert" in x.name] == [True] * layers
        await rt.run(program, noise(1, 32))
        before = [driver[name] for name in names]
        await rt.run(program, noise(1, 32))
        return np.array([driver[name] for name in names]) - before, mixture

    async with opened() as rt:
        (two, _), (three, _) = await calls_of(2), await calls_of(3)
        assert (three - two).tolist() == [2] * 4


@pytest.mark.slow
async def test_the_stages_between_the_experts_share_their_scratch_memory(opened):
    async def held_by(layers):
        cache = (mixture := await Mixture.open(rt, "cuda", 0.5, ["float32"] * layers)).cache

        def forward(x):
            for stacks in cache.tensors:
                routes = bricks.TopKRouter(K)(bricks.Softmax()(x)[:, :8])
                x = bricks.ExpertFeedForward()(x, *routes, *stacks)
            return x

        kept.append(mixture)
        before = used(rt, "cuda")
        kept.append(program := await rt.capture(forward, noise(8, 32), device="cuda"))
        await rt.run(program, noise(8, 32))
        return used(rt, "cuda") - before

    kept = []
    async with opened() as rt:
        assert await held_by(1) == await held_by(3) > 0


async def minimum_for(opened, folder, **options):
    async with opened(memory_limit={"cuda": 100_000}) as rt:
        with pytest.raises(hwrt.OutOfMemoryError, match="with an expert cache") as caught:
            await hwrt.llm.load(rt, folder, device="cuda", **options)
    return int(re.search(r"at least ([\d,]+)", str(caught.value))[1].replace(",", ""))


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        pytest.param("cuda", {}, marks=pytest.mark.exhaustive),
        pytest.param(None, {"prefer": "cuda"}, marks=pytest.mark.exhaustive),
        pytest.param(None, {}, marks=pytest.mark.slow),
    ],
    ids=["named", "preferred", "automatic"],
)
async def test_under_a_limit_the_experts_get_what_is_left_and_give_way_to_the_context(
    opened, granite, monkeypatch, device, settings
):
    monkeypatch.setattr("hwrt.llm.engine.cache_layout._FIRST_TOKENS", 16)
    limit = await minimum_for(opened, granite) + 30 * EXPERT_BYTES
    prompt = (IDS * 2)[:120]
    async with opened(memory_limit={"cuda": limit}, **settings) as rt:
        model = await hwrt.llm.load(rt, granite, device=device)
        first = model.activity().experts
        assert (model.devices, first.slow_tier) == (("cuda:0",), "cpu:0")
        assert 10 <= first.slots < 96
        np.testing.assert_allclose(
            await answer(model, prompt), await answer_on_cpu(granite, prompt), atol=LIMIT
        )
        assert model.activity().experts.slots < first.slots


@pytest.mark.exhaustive
async def test_the_minimum_that_the_error_gives_is_enough(opened, granite):
    async with opened(memory_limit={"cuda": await minimum_for(opened, granite)}) as rt:
        model = await hwrt.llm.load(rt, granite, device="cuda")
        np.testing.assert_allclose(await answer(model), await answer_on_cpu(granite), atol=LIMIT)


@pytest.mark.exhaustive
async def test_without_cpu_the_slow_tier_is_the_disk(opened, granite):
    async with opened(deny="cpu") as rt:
        model = await hwrt.llm.load(rt, granite, device="cuda", expert_memory=8 * EXPERT_BYTES)
        np.testing.assert_allclose(await answer(model), await answer_on_cpu(granite), atol=LIMIT)
        assert model.activity().experts.slow_tier == "disk"


@pytest.mark.slow
async def test_two_gpus_that_hold_the_model_between_them_get_no_expert_cache(opened, driver, granite):
    with driver.changed({"gpus": 2}):
        async with opened(memory_limit={"cuda": 90 * EXPERT_BYTES}) as rt:
            placement = await hwrt.llm.place(rt, granite, device="cuda", context=64)
    assert sorted(placement.devices) == ["cuda:0", "cuda:1"]
    assert "of its experts" not in " ".join(placement.reasons)


@pytest.mark.slow
async def test_a_gpu_that_is_lost_with_admissions_under_way_leaves_the_host_working(opened, driver):
    with driver.changed({}):
        async with opened() as rt:
            mixture = await Mixture.open(rt, "cuda", 0.5)
            await mixture.run([6, 7])
            driver["sticky"] = 700
            mixture.cache.set_worth(np.tile(np.arange(8), (2, 1)))
            with pytest.raises(hwrt.DeviceLostError):
                await mixture.run([0, 7])
            await mixture.cache.close()
            assert (rt.device("cpu").is_available(), used(rt, "cpu"), expert_threads()) == (True, 0, [])


async def test_closing_the_runtime_releases_the_stream_of_the_admissions(opened, driver):
    gc.collect()
    live = driver["live"]
    async with opened() as rt:
        mixture, streams = await Mixture.open(rt, "cuda", 0.5), driver["cuStreamCreate"]
        await mixture.run([6, 7])
        mixture.cache.set_worth(np.tile(np.arange(8), (2, 1)))
        await eventually(lambda: driver["cuStreamCreate"] > streams)
    assert driver["live"] <= live and not expert_threads()
