"""How an expert cache shares a device's memory with its KV cache and with other models."""

import asyncio

import pytest

import hwrt
from hwrt.llm.engine import cache_layout
from hwrt.llm.experts import decoder
from hwrt.llm.experts.sizing import ExpertSizing
from hwrt.observe import BrickTracer
from support import eventually, families, used
from support.checkpoints import IDS, write_checkpoint
from support.encoders import write_encoder
from support.experts import answer, figure, limited, write_mixture
from support.generations import alone, ask, ids, is_idle, outcome

MB = 1 << 20
LARGE = {"num_local_experts": 48, "intermediate_size": 128, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its experts take 9 MB, and its cache 512 bytes a token."""
    return write_mixture(tmp_path_factory.mktemp("large"), **LARGE, max_position_embeddings=4096)


@pytest.fixture
def _small_first_cache(monkeypatch):
    monkeypatch.setattr(cache_layout, "_FIRST_TOKENS", 64)
    monkeypatch.setattr(cache_layout, "_SMALL_STATES_BYTES", 1)


def slots(model):
    return model.activity().experts.slots


async def refusal(path, limit, **options):
    async with limited(limit) as rt:
        with pytest.raises(hwrt.OutOfMemoryError) as caught:
            await hwrt.llm.load(rt, path, **options)
        assert not rt.live_tensors()
    return caught.value


async def assert_runs_anything(model):
    assert model.devices == ("cpu:0",)
    await ask(model, ids(min(model.context, 1100) - 2), 2)
    async with model.routes(trace=70):
        await model.score(ids(70))
    await asyncio.gather(*(alone(model, ids(3, seed), 2) for seed in range(64)))


MODELS = {
    "granite": lambda path: write_mixture(path, **LARGE),
    "a large vocabulary": lambda path: write_mixture(path, **LARGE, vocab_size=8192),
    "wide rows": lambda path: write_mixture(
        path, hidden_size=512, num_local_experts=16, num_experts_per_tok=8
    ),
}


@pytest.mark.slow
@pytest.mark.sample(36)
@pytest.mark.parametrize("share", [0, 0.05, 0.5, 0.95])
@pytest.mark.parametrize("options", [{}, {"device": "cpu", "context": 1024}, {"cache_tokens": 300}], ids=str)
@pytest.mark.parametrize("name", MODELS)
async def test_any_limit_from_the_minimum_up_loads_and_runs(tmp_path, caplog, name, options, share):
    caplog.set_level("INFO", "hwrt.llm")
    least = figure(r"at least ([\d,]+) bytes", await refusal(MODELS[name](tmp_path), 1000, **options))
    whole = (tmp_path / "model.safetensors").stat().st_size
    async with limited(least + int(share * (whole - least))) as rt:
        placement = await hwrt.llm.place(rt, tmp_path, **options)
        model = await hwrt.llm.load(rt, tmp_path, **options)
        assert model.placement.reasons[-1] == placement.reasons[-1]
        await assert_runs_anything(model)
    assert "make room for a pass" not in caplog.text


@pytest.mark.slow
async def test_the_minimum_in_the_error_is_exact_and_simd_gets_no_layer(large):
    least = figure(r"at least ([\d,]+) bytes", await refusal(large, MB // 2))
    assert figure(r"at least ([\d,]+) bytes", await refusal(large, least - 1)) == least
    async with limited(least) as rt:
        model = await hwrt.llm.load(rt, large)
        assert (model.devices, model.context, slots(model)) == (("cpu:0",), 256, 2)
        await model.score(ids(256))


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"context": 1024}], ids=str)
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "deepseek_v3"])
async def test_the_minimum_counts_windows_and_states(tmp_path, name, options):
    folder, options = families.write_family(tmp_path, name), options | {"expert_memory": 60_000}
    async with limited(figure(r"at least ([\d,]+) bytes", await refusal(folder, 1000, **options))) as rt:
        await assert_runs_anything(await hwrt.llm.load(rt, folder, **options))


ADVICE = {
    "expert_memory": ({"expert_memory": 8 * MB}, r"set expert_memory to (\d+)"),
    "expert_memory beside a context": ({"expert_memory": 8 * MB, "context": 512}, r"expert_memory to (\d+)"),
    "context": ({"context": 4096}, r"set context to (\d+)"),
    "cache_tokens": ({"cache_tokens": 50_000}, r"set cache_tokens to (\d+)"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("advice", ADVICE)
async def test_each_piece_of_advice_works(large, advice):
    (options, pattern), setting = ADVICE[advice], advice.split()[0]
    error = await refusal(large, 5 * MB // 2, **options)
    for limit, changed in (
        (5 * MB // 2, {setting: figure(pattern, error)}),
        (5 * MB // 2, {setting: None}),
        (figure(r"memory_limit for cpu:0 to (\d+)", error), {}),
    ):
        async with limited(limit) as rt:
            assert await answer(await hwrt.llm.load(rt, large, **options | changed))


async def test_a_model_that_fits_stays_resident_as_does_one_with_room_for_all_experts(rt, mixture):
    for options in ({}, {"expert_memory": "1 GiB"}):
        assert not any("experts" in line for line in (await hwrt.llm.place(rt, mixture, **options)).reasons)
    assert (await hwrt.llm.load(rt, mixture, **options)).activity().experts is None
    assert "leave expert_memory unset" in str(await refusal(mixture, 2 * MB, device="cpu", **options))


@pytest.mark.exhaustive
async def test_an_unused_context_takes_nothing_and_the_warning_says_why_it_is_cut(tmp_path, caplog):
    folder, sizes = write_mixture(tmp_path, **LARGE, max_position_embeddings=1 << 20), []
    for context in (768, 8192, None):
        async with limited(8 * MB) as rt:
            sizes.append(slots(model := await hwrt.llm.load(rt, folder, context=context)))
    assert len(set(sizes)) == 1
    [line] = caplog.messages
    assert f"{model.context:,} tokens instead of 1,048,576, so that its full KV cache leaves room for" in line


async def test_the_kv_cache_grows_with_its_contents_and_goes_back(large, monkeypatch):
    monkeypatch.setattr(decoder, "_LIGHT_PASSES", 4)
    async with limited(5 * MB) as rt:
        model = await hwrt.llm.load(rt, large)
        first, before = slots(model), outcome(await ask(model, IDS))
        running = await ask(model, IDS, 8).__aenter__()
        async with model.routes() as recorder:
            await model.next_logprobs(ids(800))
        assert (slots(model) < first, recorder.last.decision, recorder.last.rows >= 800) == (
            True,
            "hot_set",
            True,
        )
        again = await ask(model, IDS)
        assert (outcome(again), outcome(await running), again.usage.cached_tokens) == (before, before, 64)
        await eventually(lambda: slots(model) == first)
        assert outcome(await ask(model, IDS)) == before


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "deepseek_v3"])
async def test_windows_and_states_keep_their_contents_as_they_grow(
    _small_first_cache, rt, tmp_path, monkeypatch, name
):
    async def always(sizing, demand):
        return True

    folder, options = families.write_family(tmp_path, name), {"device": "cpu", "cache_tokens": 2048}
    resident = await hwrt.llm.load(rt, folder, **options)
    monkeypatch.setattr(ExpertSizing, "is_required", always)
    model, running = await hwrt.llm.load(rt, folder, **options), []
    requests, first = (
        [(ids(20 + 50 * seed, seed), 30, seed) for seed in range(3)],
        model.decoder.pages.backing,
    )
    for request in requests:
        running.append(await ask(model, *request).__aenter__())
        await eventually(lambda: running[-1].tokens)
    assert [outcome(await each) for each in running] == [await alone(resident, *each) for each in requests]
    assert all(now > then for now, then in zip(model.decoder.pages.backing, first, strict=True))


@pytest.mark.slow
async def test_a_cache_that_cannot_grow_fails_only_that_request(_small_first_cache, large):
    async with limited(4 * MB) as rt:
        model = await hwrt.llm.load(rt, large, context=4096)
        before, ballast = await answer(model), []
        while (
            model.activity().experts.memory > MB
        ):  # Each pass that lacks memory takes some from the experts.
            ballast.append(
                await rt.zeros([rt.device("cpu").status().memory_usage.free], "uint8", device="cpu")
            )
            assert await answer(model) == before
        with pytest.raises(hwrt.OutOfMemoryError, match="cannot grow, as other work has taken its memory"):
            await ask(model, ids(4000))
        assert await answer(model) == before
        for tensor in ballast:
            await rt.free(tensor)
        assert len((await model.score(ids(130))).logprobs) == 129


@pytest.mark.exhaustive
async def test_the_experts_make_room_for_a_tracer_and_come_back(large, monkeypatch):
    monkeypatch.setattr("hwrt.llm.experts.share._LOAN_TO_A_PASS_S", 0.5)
    async with limited(6 * MB) as rt:
        model = await hwrt.llm.load(rt, large)
        first, before = slots(model), await model.next_logprobs(ids(500))
        with model.program.attach(BrickTracer()):
            assert (await model.next_logprobs(ids(500))).tolist() == before.tolist()

        async def is_back():
            return await answer(model) and slots(model) == first

        await eventually(is_back)


@pytest.mark.slow
@pytest.mark.sample(12)
@pytest.mark.parametrize("moment", ["get", "zeros", "write"])
@pytest.mark.parametrize("rival", ["cancel", "close", "score", "load"])
async def test_growth_survives_what_happens_meanwhile(_small_first_cache, large, mixture, rival, moment):
    async with limited(7 * MB) as rt:
        model = await hwrt.llm.load(rt, large, context=1024)
        before, reached, call = await answer(model), asyncio.Event(), getattr(rt, moment)

        async def signalling(*arguments, **options):
            reached.set()
            await asyncio.sleep(0.005)
            return await call(*arguments, **options)

        setattr(rt, moment, signalling)
        growing = asyncio.ensure_future(model.score(ids(150)))
        await reached.wait()
        if rival == "close":
            await model.close()
            with pytest.raises(hwrt.ModelError, match="has been closed"):
                await growing
            await eventually(lambda: not used(rt, "cpu"))
            return
        if rival == "cancel":
            growing.cancel()
        elif rival == "score":
            assert (await model.score(ids(400))).logprobs[:149] == (await growing).logprobs
        else:
            assert await answer(await hwrt.llm.load(rt, mixture))
            assert await growing == await model.score(ids(150))
        assert await answer(model) == before
        await eventually(lambda: is_idle(model))


LATER = {
    "an encoder": lambda path: write_encoder(path),
    "a dense model": lambda path: write_checkpoint(path, num_hidden_layers=6),
    "another mixture": lambda path: write_mixture(path, **LARGE),
}


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", LATER)
async def test_a_later_model_borrows_from_the_experts_as_place_foresees(large, tmp_path, caplog, kind):
    folder = LATER[kind](tmp_path)
    async with limited(9 * MB) as rt:
        model = await hwrt.llm.load(rt, large, context=1024)
        first, before = slots(model), await answer(model)
        placement = await hwrt.llm.place(rt, folder, device="cpu")
        assert slots(model) == first
        later = await hwrt.llm.load(rt, folder)
        assert (later.devices, placement.devices, slots(model) < first) == (("cpu:0",), ("cpu:0",), True)
        assert "Set expert_memory to keep them" in caplog.text
        work = later.embed(["a text"]) if kind == "an encoder" else later.score(ids(200))
        await asyncio.gather(work, model.next_logprobs(ids(600)))
        await later.close()
        assert (await answer(model), slots(model)) == (before, first)


@pytest.mark.exhaustive
async def test_a_load_that_fails_and_a_model_that_is_dropped_keep_nothing_of_the_experts(large, tmp_path):
    too_large = write_mixture(tmp_path / "too large", vocab_size=20_000)
    async with limited(9 * MB) as rt:
        model = await hwrt.llm.load(rt, large, context=1024)
        first = slots(model)
        with pytest.raises(hwrt.OutOfMemoryError):
            await hwrt.llm.load(rt, too_large)
        assert slots(model) == first
        await hwrt.llm.load(rt, write_checkpoint(tmp_path / "dense", num_hidden_layers=6))

        async def is_back():
            return await answer(model) and slots(model) == first

        await eventually(is_back)


@pytest.mark.exhaustive
async def test_memory_for_a_context_that_is_not_allocated_yet_goes_to_no_other_model(mixture, large):
    async with limited(11 * MB) as rt:
        model = await hwrt.llm.load(rt, mixture, cache_tokens=12_000)
        assert model.activity().experts.memory == model.activity().experts.total_bytes
        with pytest.raises(hwrt.OutOfMemoryError):
            await hwrt.llm.load(rt, large, device="cpu", context=4096, expert_memory=MB)
