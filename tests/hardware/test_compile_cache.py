"""The entries that a device keeps for its compiled subgraphs."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hwrt.hardware import CompileCache
from support import packed_files


class Sdk:
    def __init__(self, folder, limit=1 << 20, least_seconds=0.0):
        self.cache, self.calls = CompileCache(folder, limit, least_seconds), []

    def get(self, fingerprint="graph", version="1", size=100, seconds=0.0):
        def compile(path):
            self.calls.append("compile")
            time.sleep(seconds)
            if path:
                path.write_bytes(fingerprint.encode().ljust(size))
            return fingerprint

        def restore(path):
            self.calls.append("restore")
            return path.read_bytes().decode().strip()

        return self.cache.get(fingerprint, version, compile, restore)


def test_an_entry_serves_only_its_own_graph_and_version(tmp_path):
    Sdk(tmp_path).get()
    sdk = Sdk(tmp_path)
    assert [sdk.get(), sdk.get("other"), sdk.get(version="2"), sdk.get("other")] == ["graph", "other"] * 2
    assert sdk.calls == ["restore", "compile", "compile", "restore"]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"x" + data[1:], lambda data: b""])
def test_a_damaged_entry_never_reaches_the_sdk_and_is_replaced(tmp_path, caplog, damage):
    (sdk := Sdk(tmp_path)).get()
    [entry] = packed_files(tmp_path / "packed")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [sdk.get(), sdk.get()] == ["graph"] * 2
    assert sdk.calls == ["compile", "compile", "restore"] and "damaged or cut short" in caplog.text


def test_a_failed_compile_leaves_nothing(tmp_path):
    def compile(path):
        path.write_text("half of it")
        raise RuntimeError("the SDK has failed")

    with pytest.raises(RuntimeError, match="the SDK has failed"):
        CompileCache(tmp_path, 1 << 20).get("graph", "1", compile, print)
    assert packed_files(tmp_path / "packed") == []


def test_of_several_that_start_together_one_compiles(tmp_path):
    sdks = [Sdk(tmp_path) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda sdk: sdk.get(seconds=0.1), sdks)) == ["graph"] * 3
    assert sorted(call for sdk in sdks for call in sdk.calls) == ["compile", "restore", "restore"]


def test_the_limit_holds_and_quick_compiles_are_not_kept(tmp_path):
    sdk = Sdk(tmp_path, limit=250)
    assert [sdk.get(name) for name in "abcd"] + [sdk.get("large", size=251)] == [*"abcd", "large"]
    assert len(packed_files(tmp_path / "packed")) == 2
    Sdk(tmp_path / "quick", least_seconds=60).get()
    assert packed_files(tmp_path / "quick/packed") == []


def test_a_folder_that_cannot_be_written_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert Sdk(tmp_path / "file").get() == "graph" and caplog.records
