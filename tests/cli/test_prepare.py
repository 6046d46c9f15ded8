import json
from pathlib import Path

import pytest

from hwrt_cpu import library
from support.checkpoints import write_checkpoint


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
