import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from hwrt_cpu import library
from support.checkpoints import GRANITE, write_checkpoint


@pytest.fixture(autouse=True)
def _cache(monkeypatch, tmp_path, _no_settings_from_the_shell):
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "cache"))


def test_it_packs_the_models_of_a_config_that_asks_for_a_gpu_and_a_run_then_finds_them(hwrt):
    Path("server.toml").write_text(
        'offline = true\n[device]\nprefer = "cuda"\nrequired = true\n'
        '[models.chat]\nsource = "tiny"\nweights = "q8_0"\ndevice = "cuda"\n'
    )
    status, out, _ = hwrt("prepare", "--config", "server.toml", "--json")
    [row] = json.loads(out)
    assert (status, row["model"], row["weights"]) == (0, "chat", "q8_0")
    status, _, err = hwrt("run", "tiny", "Hi", "--weights", "q8_0", "--max-tokens", "1")
    assert status == 0
    assert "Loading" not in err
    assert {str(path): path.stat().st_size for path in Path("cache").resolve().glob("*/*.packed")} == {
        row["packed"]: row["bytes"]
    }


@pytest.mark.parametrize("options", [(), ("--no-pack",)])
def test_it_fails_if_cpu_was_not_compiled(hwrt, monkeypatch, options):
    monkeypatch.setattr("hwrt_cpu.__path__", ["nowhere"])
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    status, out, err = hwrt("prepare", "tiny", *options)
    assert (status, out) == (1, "")
    assert "were not compiled" in " ".join(err.split())


def test_it_fails_if_the_weights_cannot_all_be_kept(hwrt, monkeypatch):
    write_checkpoint(Path("other"), dtype="float16")
    monkeypatch.setenv("HWRT_PACKED_CACHE_SIZE", "500 kB")
    status, _, err = hwrt("prepare", "tiny", "other")
    assert (status, "together" in err) == (1, True)
    monkeypatch.setenv("HWRT_CACHE_DIR", "tiny/config.json/cache")
    status, _, err = hwrt("prepare", "tiny")
    assert (status, "were not kept" in err) == (1, True)


def test_without_packing_it_still_checks_the_files(hwrt):
    assert hwrt("prepare", "tiny", "--no-pack")[0] == 0
    assert not Path("cache").exists()
    Path("tiny/model.safetensors").write_bytes(b"cut short")
    status, _, err = hwrt("prepare", "tiny", "--no-pack")
    assert (status, "model.safetensors" in err) == (2, True)


def test_it_refuses_to_do_nothing(hwrt, monkeypatch):
    assert hwrt("prepare")[0] == 2
    monkeypatch.setenv("HWRT_PACKED_CACHE_SIZE", "0")
    assert hwrt("prepare", "tiny")[0] == 2


def prepared(hwrt, config, *arguments):
    write_checkpoint(Path("moe"), **GRANITE | {"num_local_experts": 64})
    Path("server.toml").write_text(config)
    status, out, err = hwrt("prepare", *arguments, "--config", "server.toml", "--json")
    assert status == 0, err
    return json.loads(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "is_tiered"),
    [
        ('expert_memory = "1 MB"', True),
        ('[device.memory_limit]\ncpu = "8 MB"', True),
        ('[device.memory_limit]\n"cpu:0" = "40 MB"', False),
    ],
)
def test_a_read_only_copy_has_the_entries_that_the_configured_server_uses(
    hwrt, monkeypatch, setting, is_tiered
):
    [row] = prepared(hwrt, f'[models.chat]\nsource = "moe"\ndevice = "cpu"\n{setting}')
    entries = {row["packed"]: row["bytes"], row["packed_experts"]: row["expert_bytes"]}
    assert {str(x): x.stat().st_size for x in Path("cache").resolve().glob("*/*.packed")} == {
        path: size for path, size in entries.items() if path
    }
    for name in ("cache", "moe"):
        for path in Path(shutil.copytree(name, f"image/{name}")).rglob("*"):
            os.utime(path, (int(path.stat().st_mtime),) * 2)
    shutil.copy("server.toml", "image")
    monkeypatch.setenv("HWRT_CACHE_DIR", "image/cache")
    drafts = []

    def refuse(*given):  # A file's mode would not stop root.
        drafts.append(given)
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("hwrt.memory.packing.Draft", refuse)
    status, out, _ = hwrt("run", "chat", "Hi", "--max-tokens", "2", "--config", "image/server.toml", "--json")
    assert (status, drafts, json.loads(out)["experts"]["slow_tier"] == "disk") == (0, [], is_tiered)


@pytest.mark.slow
def test_a_mixture_that_fits_only_without_the_others_gets_both_forms(hwrt):
    write_checkpoint(Path("large"), intermediate_size=8192)
    rows = prepared(hwrt, '[device.memory_limit]\ncpu = "24 MB"', "large", "moe")
    forms = [(row["model"], bool(row["packed_experts"])) for row in rows]
    assert forms == [("large", False), ("moe", False), ("moe", True)]


def test_it_fails_if_the_experts_cannot_be_kept(hwrt, monkeypatch):
    write_checkpoint(Path("moe"), **GRANITE)
    monkeypatch.setenv("HWRT_PACKED_CACHE_SIZE", "1 MB")
    status, _, err = hwrt("prepare", "tiny", "moe", "--expert-memory", "500kB")
    assert (status, "moe were not kept" in err) == (1, True)
