"""A model gives the same bits from its packed weights as from its files."""

import anyio
import numpy as np
import pytest

import hwrt
from hwrt.llm.checkpoints.weights import Weight
from support.checkpoints import IDS, KINDS, write_checkpoint


async def logprobs_of(path, weights=None, **settings):
    async with hwrt.Runtime(hwrt.Config.load(**settings)) as rt:
        model = await hwrt.llm.load(rt, path, weights=weights, device="cpu")
        return await model.next_logprobs(IDS, decoded=2), model.packed_file


async def assert_the_same_from_the_cache(path, weights, monkeypatch):
    expected, _ = await logprobs_of(path, weights, packed_cache_size=0)
    packing, entry = await logprobs_of(path, weights)
    monkeypatch.delattr(Weight, "read")
    mapped, same_entry = await logprobs_of(path, weights)
    np.testing.assert_array_equal([packing, mapped], [expected, expected])
    assert entry == same_entry


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("kind", "weights"), [("granitemoe", "q8_0"), ("odd widths", None), ("qwen3_moe", "q4_0")]
)
async def test_a_folder(tmp_path, monkeypatch, kind, weights):
    await assert_the_same_from_the_cache(
        write_checkpoint(tmp_path / "tiny", **KINDS[kind]), weights, monkeypatch
    )


async def test_a_change_in_the_last_shard_is_seen_and_each_format_has_its_entry(tmp_path, caplog):
    folder = write_checkpoint(tmp_path / "tiny", shards=2, num_hidden_layers=1)
    before, _ = await logprobs_of(folder)
    await logprobs_of(folder, "q8_0")
    assert not caplog.records
    last = folder / "model-1.safetensors"
    last.write_bytes(last.read_bytes()[:-256] + bytes(256))
    after, _ = await logprobs_of(folder)
    assert "from other files" in caplog.text
    assert not np.array_equal(before, after)
    np.testing.assert_array_equal(after, (await logprobs_of(folder, packed_cache_size=0))[0])


def test_it_packs_and_maps_under_trio(folder):
    first, second = (anyio.run(logprobs_of, folder, backend="trio") for _ in range(2))
    np.testing.assert_array_equal(first[0], second[0])
    assert first[1].exists()
