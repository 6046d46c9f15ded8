"""Whatever happens to the files behind an expert cache, a request gets the right bits or a typed error."""

import asyncio
import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import hwrt
from hwrt.llm.checkpoints.weights import Weight
from hwrt.memory import expert_file, packed_cache
from hwrt.values import packed_store
from support import eventually, packed_files, used
from support.checkpoints import IDS
from support.experts import EXPERT_BYTES, EXPERTS, LAYERS, answer, is_healthy, leftovers, load_tiered

ALL_EXPERTS = LAYERS * EXPERTS * EXPERT_BYTES


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path, _no_settings_from_the_shell):
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "packed"


@pytest.fixture
def folder(mixture, tmp_path):
    return shutil.copytree(mixture, tmp_path / "model")


@pytest.fixture
def reads(monkeypatch):
    """The names of the weights that are read from a model's own files."""
    names, read = [], Weight.read
    monkeypatch.setattr(Weight, "read", lambda self, rows: names.append(self.stored.name) or read(self, rows))
    return names


async def test_a_second_start_reads_no_weight_and_hashes_no_file(rt, folder, expected, reads, monkeypatch):
    hashed, digest = [], packed_cache.digest_of_files
    monkeypatch.setattr(packed_cache, "digest_of_files", lambda paths: hashed.extend(paths) or digest(paths))
    first = await load_tiered(rt, folder)
    reads.clear()
    second = await load_tiered(rt, folder, 2)
    assert (await answer(first), await answer(second), reads, hashed) == (expected, expected, [], [])
    assert (second.packed_file, second.packed_experts) == (first.packed_file, first.packed_experts)


@pytest.mark.slow
@pytest.mark.sample(6)
@pytest.mark.parametrize("obstacle", ["unwritable", "full", "filled", "off", "small", "only the experts"])
async def test_it_runs_with_whatever_cache_there_is(folder, expected, cache, monkeypatch, caplog, obstacle):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    size = {"off": 0, "small": ALL_EXPERTS // 4, "only the experts": ALL_EXPERTS + 10_000}.get(
        obstacle, 1 << 30
    )
    if obstacle == "unwritable":
        cache.parent.touch()
    elif obstacle == "full":
        monkeypatch.setattr(packed_store.shutil, "disk_usage", lambda path: SimpleNamespace(free=4096))
    elif obstacle == "filled":
        monkeypatch.setattr(os, "pwrite", refuse)
    async with hwrt.Runtime(hwrt.Config.load(packed_cache_size=size)) as rt:
        model = await load_tiered(rt, folder)
        assert await answer(model) == expected
    assert bool(model.packed_experts) == (obstacle == "only the experts")
    assert bool(caplog.messages) == (obstacle not in ("off", "only the experts"))
    kept = set(packed_files(cache)) if cache.is_dir() else set()
    assert kept == {model.packed_file, model.packed_experts} - {None}


def overwrite(path):
    """Negate the numbers in the second half."""
    content = bytearray(path.read_bytes())
    start = len(content) // 8 * 4 + 3
    content[start::4] = bytes(byte ^ 0x80 for byte in content[start::4])
    with path.open("r+b") as file:
        file.write(content)


def overwrite_unseen(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_unseen(path):
    overwrite_unseen(other := shutil.copy2(path, path.with_suffix(".new")))
    other.replace(path)


CHANGES = {
    "overwritten": overwrite,
    "overwritten with its time kept": overwrite_unseen,
    "replaced": replace_unseen,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "deleted": os.unlink,
}


@pytest.mark.slow
@pytest.mark.sample(5)
@pytest.mark.parametrize("change", CHANGES)
async def test_a_model_file_that_changes_fails_only_a_model_that_reads_it(rt, folder, expected, change):
    packed = await load_tiered(rt, folder)
    async with hwrt.Runtime(hwrt.Config.load(packed_cache_size=0)) as other:
        unpacked = await load_tiered(other, folder)
        CHANGES[change](folder / "model.safetensors")
        for _ in range(4):
            with pytest.raises(hwrt.ExpertReadError, match=r"model\.safetensors"):
                await answer(unpacked)
        assert is_healthy(other)
    assert await answer(packed) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("change", list(CHANGES)[:3])
async def test_a_model_file_that_changed_before_a_start_is_packed_again(rt, folder, monkeypatch, change):
    # As in a large file, the samples may miss the change.
    monkeypatch.setattr("hwrt.memory.expert_source.digest_of_samples", lambda paths: "")
    before = await answer(await load_tiered(rt, folder))
    CHANGES[change](folder / "model.safetensors")
    resident = await hwrt.llm.load(rt, folder, device="cpu")
    assert await answer(await load_tiered(rt, folder)) == await answer(resident) != before


@pytest.mark.exhaustive
async def test_a_copy_of_the_model_uses_the_entries_of_the_original(rt, folder, expected, reads, tmp_path):
    await load_tiered(rt, folder)
    reads.clear()
    assert (await answer(await load_tiered(rt, shutil.copytree(folder, tmp_path / "copy"))), reads) == (
        expected,
        [],
    )


@pytest.mark.exhaustive
async def test_an_image_with_copies_of_the_model_and_its_entries_packs_nothing(
    folder, expected, cache, reads
):
    async with hwrt.Runtime() as rt:
        await (await load_tiered(rt, folder)).close()
        for each in (folder, cache):
            shutil.copytree(each.rename(each.with_suffix(".built")), each)
        reads.clear()
        assert (await answer(await load_tiered(rt, folder)), reads) == (expected, [])


@pytest.mark.sample(3)
@pytest.mark.parametrize("change", ["overwritten", "truncated", "deleted"])
async def test_an_entry_that_changes_fails_one_request_at_most(rt, folder, expected, caplog, change):
    model = await load_tiered(rt, folder)
    CHANGES[change](model.packed_experts)
    try:
        assert await answer(model) == expected
    except hwrt.ExpertReadError as error:
        assert (change != "deleted", str(model.packed_experts) in str(error)) == (True, True)
    assert (await answer(model), is_healthy(rt), model.packed_experts.exists()) == (expected, True, False)
    assert len(caplog.messages) == (change != "deleted")


@pytest.mark.exhaustive
@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x[:30] + b"?" + x[31:]], ids=["end", "head"])
async def test_an_entry_that_is_damaged_at_the_start_is_packed_again(rt, folder, expected, caplog, damage):
    path = (await load_tiered(rt, folder)).packed_experts
    path.write_bytes(damage(path.read_bytes()))
    assert await answer(model := await load_tiered(rt, folder)) == expected
    assert (model.packed_experts, "is packed again" in caplog.text) == (path, True)


@pytest.mark.sample(2)
@pytest.mark.parametrize("size", [0, 1 << 30])
async def test_a_read_error_fails_its_requests_until_the_disk_is_back(folder, expected, monkeypatch, size):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    async with hwrt.Runtime(hwrt.Config.load(packed_cache_size=size)) as rt:
        model = await load_tiered(rt, folder)
        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", fail)
            for _ in range(6):
                with pytest.raises(hwrt.ExpertReadError, match="Input/output error"):
                    await model.score(IDS)
        assert (await answer(model), is_healthy(rt)) == (expected, True)


@pytest.mark.exhaustive
async def test_of_two_runtimes_that_start_together_one_packs(rt, folder, expected, cache, reads):
    async with hwrt.Runtime() as other:
        models = await asyncio.gather(load_tiered(rt, folder), load_tiered(other, folder))
        assert [await answer(model) for model in models] == [expected] * 2
    assert sum("output_linear" in name for name in reads) == LAYERS * EXPERTS
    assert len(packed_files(cache)) == 2


WORKER = """
import json, sys, hwrt
with hwrt.blocking.Runtime() as rt:
    model = rt.load(sys.argv[1], device="cpu", expert_memory=500_000)
    print(model.generate(json.loads(sys.argv[2]), max_tokens=6, ignore_eos=True).result().tokens)
"""


@pytest.mark.exhaustive
def test_processes_that_start_together_share_one_entry(folder, expected, cache):
    command = [sys.executable, "-c", WORKER, folder, json.dumps(IDS[:40])]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert [json.loads(worker.communicate(timeout=120)[0]) for worker in workers] == [expected[0]] * 3
    assert len(packed_files(cache)) == 2


@pytest.mark.slow
@pytest.mark.sample(4)
@pytest.mark.parametrize("ending", ["cancelled", "failed"])
@pytest.mark.parametrize("weight", ["1.block_sparse_moe.output_linear", "lm_head"])
async def test_a_load_that_ends_early_leaves_nothing(
    rt, folder, cache, tmp_path, monkeypatch, weight, ending
):
    read, reached, go_on = Weight.read, threading.Event(), threading.Event()

    def held_up(self, rows):
        if weight in self.stored.name:
            reached.set()
            go_on.wait(20)
            if ending == "failed":
                raise hwrt.ModelError("unreadable")
        return read(self, rows)

    monkeypatch.setattr(Weight, "read", held_up)
    loading = asyncio.ensure_future(load_tiered(rt, folder))
    await eventually(reached.is_set)
    if ending == "cancelled":
        loading.cancel()
    go_on.set()
    with pytest.raises(asyncio.CancelledError if ending == "cancelled" else hwrt.ModelError):
        await loading
    await eventually(lambda: not (used(rt, "cpu") or rt.live_tensors() or leftovers(tmp_path)))
    assert not list(cache.glob("*.partial"))


@pytest.mark.slow
@pytest.mark.sample(4)
@pytest.mark.parametrize("ending", ["closed", "collected", "closed in a pass", "runtime closed in a pass"])
async def test_a_model_that_ends_leaves_nothing(folder, expected, tmp_path, monkeypatch, ending):
    fill, reached = expert_file.ExpertFile.fill, threading.Event()

    def slow(*arguments):
        reached.set()
        threading.Event().wait(0.01)
        return fill(*arguments)

    async with hwrt.Runtime() as rt:
        model = await load_tiered(rt, folder)
        await answer(model)
        assert leftovers(tmp_path)
        if ending.endswith("in a pass"):
            monkeypatch.setattr(expert_file.ExpertFile, "fill", slow)
            answering = asyncio.ensure_future(answer(model))
            await eventually(reached.is_set)
        if ending == "collected":
            del model
        elif ending.startswith("closed"):
            await model.close()
        if not ending.startswith("runtime"):
            await eventually(lambda: not (used(rt, "cpu") or leftovers(tmp_path)))
    if ending == "closed in a pass":
        with pytest.raises(hwrt.ModelError, match="closed"):
            await answering
    elif ending == "runtime closed in a pass":
        assert await answering == expected
    assert not leftovers(tmp_path)
