import asyncio
import re

import pytest

import hwrt
from hwrt.llm.memory_budget import FEWEST_TOKENS, USEFUL_TOKENS
from support import eventually, used
from support.checkpoints import IDS, write_checkpoint
from support.encoders import write_encoder
from support.families import write_family

MB = 1 << 20
LONG = 1 << 20
"""The tiny model's cache takes 512 bytes a token, so this many take 512 MB."""


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("HWRT_BACKENDS__CPU__THREADS", "1")


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=LONG)


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Its weights take 12 MB, and its cache 4 KB a token."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8, "num_attention_heads": 8}
    return write_checkpoint(tmp_path_factory.mktemp("heavy"), max_position_embeddings=LONG, **sizes)


def limited(size, **device):
    return hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": size}} | device))


async def answer(model):
    return (await model.generate(IDS, max_tokens=2, ignore_eos=True)).logprobs


async def test_a_context_that_fits_comfortably_is_kept_without_a_word(tmp_path, caplog):
    async with limited(16 * MB) as rt:
        model = await hwrt.llm.load(rt, write_checkpoint(tmp_path, max_position_embeddings=20_001))
    assert (model.context, caplog.messages) == (20_001, [])


@pytest.mark.parametrize("options", [{}, {"prefer": ["cpu", "simd"]}, {"prefer": "cpu", "required": True}])
async def test_a_default_cache_shrinks_before_a_layer_spills_and_one_line_says_so(long, caplog, options):
    async with limited(16 * MB, **options) as rt:
        placement = await hwrt.llm.place(rt, long)
        assert not caplog.messages
        model = await hwrt.llm.load(rt, long)
        assert model.devices == placement.devices == ("cpu:0",)
        assert 6 * MB < model.context * 512 < 8 * MB
        assert model.activity().cache_tokens == model.context
        assert await answer(model)
    [line] = caplog.messages
    assert f"a context of {model.context:,} tokens instead of {LONG:,}" in line == placement.reasons[-1]


async def test_devices_in_host_memory_do_not_count_it_twice(rt, heavy, long, monkeypatch):
    monkeypatch.setattr("hwrt.hardware.quota.host_available", lambda promised: (128 + 10) * MB - promised)
    with pytest.raises(hwrt.OutOfMemoryError, match=r"has 10,485,760 free \(10,485,760 together with simd"):
        await hwrt.llm.load(rt, heavy)
    model = await hwrt.llm.load(rt, long)
    assert (model.devices, 4 * MB < model.context * 512 < 5 * MB) == (("cpu:0",), True)


async def test_a_model_that_must_spill_keeps_its_cache_small_so_that_more_layers_stay(heavy):
    async with limited(14 * MB, prefer=["cpu", "simd"]) as rt:
        model = await hwrt.llm.load(rt, heavy)
        assert (model.devices, model.context) == (("cpu:0", "simd:0"), USEFUL_TOKENS)


@pytest.mark.sample(2)
@pytest.mark.parametrize("together", [False, True])
async def test_default_models_fit_side_by_side_in_any_order_and_all_run(long, heavy, together):
    async with limited(30 * MB) as rt:
        loads = [hwrt.llm.load(rt, folder, device="cpu") for folder in (long, long, heavy)]
        models = await asyncio.gather(*loads) if together else [await load for load in loads]
        assert min(model.context for model in models) > 1024
        first, second, _ = await asyncio.gather(*map(answer, models))
        assert first == second
        await asyncio.gather(*(model.score(IDS) for model in models))


async def test_a_cache_that_gives_way_finishes_its_answers_and_outlives_the_loaders_scope(
    long, heavy, caplog
):
    async with limited(24 * MB) as rt:
        model = await hwrt.llm.load(rt, long, device="cpu")
        before, expected, program = model.context, await answer(model), model.program
        held = await model.decoder.pages.reserve(32)
        running = await model.generate(IDS, max_tokens=40, ignore_eos=True).__aenter__()
        async with rt.scope():
            loading = asyncio.ensure_future(hwrt.llm.load(rt, heavy, device="cpu", context=1024))
            await eventually(lambda: model.decoder.pages._waiting)
            short, too_long = map(asyncio.ensure_future, (answer(model), model.generate([5] * (before - 1))))
            await eventually(lambda: len(model.decoder.pages._waiting) == 3)
            model.decoder.pages.release(held)
            assert (await loading).context == 1024
        assert len((await running).tokens) == 40
        assert await short == await answer(model) == expected
        with pytest.raises(hwrt.ContextLengthError):
            await too_long
        assert FEWEST_TOKENS <= model.context < before
        assert model.program is program
    assert f"from a context of {before:,} tokens to {model.context:,}" in caplog.messages[-1]


async def test_a_default_cache_gives_way_to_an_encoder_but_a_named_one_to_nobody(long, heavy, tmp_path):
    async with limited(24 * MB) as rt:
        named = await hwrt.llm.load(rt, long, device="cpu", context=24_000)
        with pytest.raises(hwrt.OutOfMemoryError, match="close models"):
            await hwrt.llm.load(rt, heavy, device="cpu")
        assert named.context == 24_000
        await named.close()
        default = await hwrt.llm.load(rt, long, device="cpu")
        before = default.context
        ballast = await rt.zeros([rt.device("cpu").status().memory_usage.free], "uint8", device="cpu")
        embedder = await hwrt.llm.load(rt, write_encoder(tmp_path), device="cpu")
        assert (await embedder.embed(["a text"])).shape == (1, embedder.width)
        assert default.context < before
        assert await answer(default)
        await rt.free(ballast)


@pytest.mark.parametrize("named", [["context"], ["cache_tokens"], ["cache_tokens", "context"]])
async def test_a_named_size_is_strict_and_the_advised_one_loads(long, named):
    options = dict.fromkeys(named, 100_000) | {"device": "cpu"}
    async with limited(16 * MB) as rt:
        with pytest.raises(
            hwrt.OutOfMemoryError, match=r"^\S+ needs 51,[\d,]+ bytes, but cpu:0 has 16,777,216"
        ) as e:
            await hwrt.llm.load(rt, long, **options)
        setting, tokens = re.search(r"set (\w+) to (\d+) or less", str(e.value)).groups()
        assert ("unset" in str(e.value), used(rt, "cpu")) == (len(named) == 1, 0)
        model = await hwrt.llm.load(rt, long, **options | {setting: int(tokens)})
        assert model.context == int(tokens) > 25_000
        await model.score(IDS)


@pytest.mark.sample(2)
@pytest.mark.parametrize("context", [None, 128])
async def test_weights_that_do_not_fit_get_advice_that_works_and_none_about_the_context(heavy, context):
    async with limited(10 * MB) as rt:
        with pytest.raises(hwrt.OutOfMemoryError) as caught:
            await hwrt.llm.load(rt, heavy, device="cpu", context=context)
        message = str(caught.value).removeprefix(str(heavy))
        assert "context" not in message
        assert "close" not in message
        weights = re.search(r"set weights to (\w+)", message)[1]
        assert await answer(await hwrt.llm.load(rt, heavy, device="cpu", context=context, weights=weights))
    async with limited(int(re.search(r"raise device.memory_limit for cpu:0 to (\d+)", message)[1])) as rt:
        assert await answer(await hwrt.llm.load(rt, heavy, device="cpu", context=context))


async def test_nothing_is_advised_that_cannot_help(rt, heavy, monkeypatch):
    monkeypatch.setattr("hwrt.hardware.quota.host_available", lambda promised: 129 * MB)
    with pytest.raises(
        hwrt.OutOfMemoryError, match="To load it, use a smaller model, or a machine with more"
    ):
        await hwrt.llm.load(rt, heavy, context=4096)


async def test_a_window_lets_a_long_context_fit_and_gives_up_other_sequences_windows_first(tmp_path, caplog):
    folder = write_family(
        tmp_path, "mistral with a window", max_position_embeddings=LONG, sliding_window=4096
    )
    sizes = []
    for limit in (160 * MB, 24 * MB):
        async with limited(limit) as rt:
            model = await hwrt.llm.load(rt, folder, device="cpu", context=LONG // 16)
            assert await answer(model)
            sizes.append(model.activity().cache_tokens)
    assert (LONG // 64 == sizes[0] > sizes[1] > 4096, caplog.messages) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
async def test_windows_and_states_count_in_a_default_cache_as_it_is_sized_and_as_it_gives_way(
    tmp_path, heavy, family
):
    folder = write_family(tmp_path, family, max_position_embeddings=LONG)
    async with limited(24 * MB) as rt:
        model = await hwrt.llm.load(rt, folder, device="cpu")
        before, expected = used(rt, "cpu"), await answer(model)
        assert 10 * MB < before < 14 * MB
        other = await hwrt.llm.load(rt, heavy, device="cpu", context=1024)
        assert await answer(model) == expected
        await other.close()
        assert used(rt, "cpu") < before / 2


@pytest.mark.slow
async def test_fewer_states_are_held_where_memory_is_short_and_the_advice_counts_them(tmp_path, caplog):
    folder, options = write_family(tmp_path, "qwen3_5"), {"device": "cpu", "cache_tokens": 2048}
    async with limited(MB) as rt:
        with pytest.raises(hwrt.OutOfMemoryError, match="the recurrent state takes 16,896, and") as caught:
            await hwrt.llm.load(rt, folder, **options)
    limit = int(re.search(r"raise device.memory_limit for cpu:0 to (\d+)", str(caught.value))[1])
    for more, slots in ((0, 1), (4 * 3 * 16_896 + 100, 4)):
        async with limited(limit + more) as rt:
            model = await hwrt.llm.load(rt, folder, **options)
            assert model.activity().state_slots == slots
            assert f"runs at most {slots} generations at once" in caplog.messages[-1]
            assert await asyncio.gather(*map(answer, [model] * 5)) == [await answer(model)] * 5
