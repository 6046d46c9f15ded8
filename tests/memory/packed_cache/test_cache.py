"""`rt.cached`, on one matrix: whatever is wrong with the cache costs a repack and a warning."""

import errno
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.memory import packed_file
from hwrt.values import packed_store
from hwrt_cpu import library
from support import eventually, noise, packed_files

X = np.eye(64, dtype=np.float32)
ENTRY_BYTES = 4096 + 12288 + 16


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "w.npy", noise(48, 64))
    return tmp_path / "w.npy"


async def load(rt, source, *, device="cpu", meanwhile=None, **options):
    w = await rt.zeros((48, 64), device=device)
    async with rt.cached({"w": w}, sources=[source], **{"title": source.stem} | options) as entry:
        if w in entry.missing:
            await rt.write(w, np.load(source))
        program = await rt.capture(lambda x: bricks.Linear()(x, w), X, device=device)
        if meanwhile:
            await meanwhile()
    np.testing.assert_array_equal((await rt.run(program, X)).output.T, np.load(source))
    return SimpleNamespace(w=w, program=program, path=entry.path, was_read=bool(entry.missing))


async def load_anew(source, title=None, **settings):
    async with hwrt.Runtime(hwrt.Config.load(**settings)) as rt:
        return await load(rt, source, title=title or source.stem)


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


async def test_the_first_load_keeps_the_tensors_and_both_loads_map_them(rt, source, cache, caplog):
    first = await load(rt, source)
    assert first.was_read and is_mapped(first.path)
    second = await load(rt, source)
    assert not second.was_read
    assert packed_files(cache) == [first.path] == [second.path]
    assert not caplog.records
    await rt.free(first.w)
    await rt.free(second.w)
    path = first.path
    del first, second
    await eventually(lambda: not is_mapped(path))


async def test_a_mapped_tensor_can_be_read_and_written_and_the_entry_stays_as_it_was(rt, source):
    first, second = await load(rt, source), await load(rt, source)
    content, changed = first.path.read_bytes(), np.load(source)
    changed[5] = 1
    await rt.write(first.w, changed[5:6], at=5)
    np.testing.assert_array_equal((await rt.run(first.program, X)).output.T, changed)
    np.testing.assert_array_equal(await rt.get(second.w), np.load(source))
    assert first.path.read_bytes() == content


async def test_a_copy_of_the_files_elsewhere_finds_the_entry_and_another_version_does_not(rt, source):
    await load(rt, source)
    assert not (await load(rt, Path(shutil.copy(source, source.with_name("moved.npy"))))).was_read
    assert (await load(rt, source, version="2")).was_read


async def test_a_changed_file_of_the_same_size_and_date_is_packed_again(rt, source, caplog):
    await load(rt, source)
    before = source.stat()
    np.save(source, noise(48, 64, seed=1))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (await load(rt, source)).was_read
    assert ["from other files" in message for message in caplog.messages] == [True]


async def test_a_file_that_changes_while_it_is_read_leaves_no_entry(rt, source, cache):
    async def replace():
        np.save(source.with_name("new.npy"), noise(48, 64, seed=1))
        source.with_name("new.npy").replace(source)

    with pytest.raises(hwrt.FileFormatError, match="changed while"):
        await load(rt, source, meanwhile=replace)
    assert not packed_files(cache)


async def test_another_processor_or_build_packs_its_own_entry_beside_the_first(source, caplog, monkeypatch):
    await load_anew(source)
    assert (await load_anew(source, backends={"cpu": {"isa": "scalar"}})).was_read
    assert not (await load_anew(source)).was_read
    monkeypatch.setattr(library, "build", lambda: "another")
    assert (await load_anew(source)).was_read
    assert ["for another processor" in message for message in caplog.messages] == [True, True]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut in the header": lambda content: content[:10],
    "cut in half": lambda content: content[: len(content) // 2],
    "a byte short": lambda content: content[:-1],
    "a byte long": lambda content: content + b"\0",
    "zeros, as after a power cut": lambda content: bytes(len(content)),
    "a bit in the format": lambda content: flipped(content, 8),
    "a bit in the length": lambda content: flipped(content, 19),
    "a bit in the index": lambda content: flipped(content, 23),
    "a bit in a weight": lambda content: flipped(content, 9000),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_entry_is_replaced(rt, source, cache, caplog, damage):
    path = (await load(rt, source)).path
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(DAMAGE[damage](content))
    assert (await load(rt, source)).was_read
    assert ["cut short" in message for message in caplog.messages] == [True]
    assert [each.read_bytes() for each in packed_files(cache)] == [content]


async def test_an_entry_under_the_name_of_another_is_not_believed(rt, source, caplog):
    other = source.with_name("other.npy")
    np.save(other, noise(48, 64, seed=1))
    (await load(rt, other)).path.replace((await load(rt, source)).path)
    assert (await load(rt, source)).was_read
    assert "damaged" in caplog.text


@pytest.mark.parametrize("when", ["before", "while writing"])
async def test_a_full_disk_costs_a_warning_and_leaves_nothing(rt, source, cache, caplog, monkeypatch, when):
    def write(key, images, path, check_wanted):
        path.write_bytes(bytes(5000))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if when == "before":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    else:
        monkeypatch.setattr(packed_file, "write", write)
    assert (await load(rt, source)).path is None
    assert ["packs its own copy" in message for message in caplog.messages] == [True]
    assert not packed_files(cache)
    monkeypatch.undo()
    assert (await load(rt, source)).path.exists()


async def test_the_least_recently_used_entries_make_room_and_their_users_go_on(tmp_path, cache):
    sources = [tmp_path / f"{index}.npy" for index in range(3)]
    for index, source in enumerate(sources):
        np.save(source, noise(48, 64, seed=index))
    async with hwrt.Runtime(hwrt.Config.load(packed_cache_size=3 * ENTRY_BYTES - 1)) as rt:
        first, second = await load(rt, sources[0]), await load(rt, sources[1])
        os.utime(first.path, (1, 1))
        os.utime(second.path, (2, 2))
        await load(rt, sources[0])
        third = await load(rt, sources[2])
        assert set(packed_files(cache)) == {first.path, third.path}
        np.testing.assert_array_equal((await rt.run(second.program, X)).output.T, np.load(sources[1]))


async def test_an_entry_past_the_bound_is_not_kept_and_evicts_nothing(source, cache, caplog):
    kept = (await load_anew(source, packed_cache_size=ENTRY_BYTES)).path
    np.save(source, noise(48, 64, seed=1))
    assert (await load_anew(source, "other", packed_cache_size=ENTRY_BYTES - 1)).path is None
    assert "packed_cache_size" in caplog.text
    assert packed_files(cache) == [kept]


async def test_only_the_last_few_versions_of_a_title_are_kept(rt, source, cache):
    for version in range(packed_store.MAX_VERSIONS + 2):
        last = await load(rt, source, version=str(version))
    assert len(packed_files(cache)) == packed_store.MAX_VERSIONS
    assert last.path.exists()


async def test_nothing_is_written_when_it_is_off_or_for_a_device_that_cannot_map(rt, source, cache):
    assert (await load_anew(source, packed_cache_size=0)).path is None
    assert (await load(rt, source, device="simd")).path is None
    assert not cache.exists()


async def test_of_loads_at_once_one_packs_and_the_others_wait_for_it(rt, source, caplog):
    loads = []

    async def one():
        loads.append(await load(rt, source, meanwhile=lambda: anyio.sleep(0.05)))

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(one)
    assert sorted(each.was_read for each in loads) == [False, False, False, True]
    assert len({each.path for each in loads}) == 1
    assert not caplog.records


async def test_a_writer_that_is_stuck_is_not_waited_for_without_end(rt, source, caplog, monkeypatch):
    monkeypatch.setattr(packed_store, "PATIENCE_S", 0.05)

    async def another():
        assert (await load(rt, source)).path is None

    assert (await load(rt, source, meanwhile=another)).path.exists()
    assert "is not waited for" in caplog.text


async def test_a_load_that_is_cancelled_as_it_writes_leaves_nothing(rt, source, cache, monkeypatch):
    is_writing = threading.Event()

    def write(file, key, images, check_wanted):
        is_writing.set()
        while True:
            check_wanted()

    with monkeypatch.context() as patch:
        patch.setattr(packed_file, "write", write)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(load, rt, source)
            await eventually(is_writing.is_set)
            tasks.cancel_scope.cancel()
    assert not packed_files(cache)
    assert (await load(rt, source)).path.exists()


async def test_what_is_not_tensors_and_files_is_refused(rt, source):
    w = await rt.zeros((48, 64), device="cpu")
    for tensors, sources, complaint in [
        ([w], [source], "dict of tensors"),
        ({"w": w}, source, "list of files"),
        ({"w": X}, [source], "expected a Tensor"),
        ({"w": w}, [source.with_name("lost")], "cannot read .*lost"),
    ]:
        with pytest.raises(hwrt.InvalidInputError, match=complaint):
            async with rt.cached(tensors, sources=sources, title="w"):
                pass
