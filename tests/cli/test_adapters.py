import json
from pathlib import Path

import pytest

from support.adapters import merging, write_adapter
from support.checkpoints import write_checkpoint


@pytest.mark.slow
def test_adapters_that_were_prepared_are_found_packed_and_change_the_score(hwrt, monkeypatch, tmp_path):
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "cache"))
    adapters = [write_adapter(Path(name), Path("tiny"), seed=seed) for seed, name in enumerate("ab")]
    write_checkpoint(Path("merged"), edit=merging(*adapters))
    Path("text").write_text("A few words")
    options = ("--adapter", "a", "--adapter", "b", "--json")
    assert hwrt("prepare", "tiny", *options)[0] == 0
    _, out, err = hwrt("score", "tiny", "text", "--device", "cpu", *options)
    expected = json.loads(hwrt("score", "merged", "text", "--device", "cpu", "--json")[1])
    assert json.loads(out)["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
    assert "Loading" not in err


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "command",
    ["run tiny Hi", "bench tiny", "explain tiny", "profile tiny", "parity tiny", "routes tiny text"],
)
def test_each_command_passes_its_adapter_on(hwrt, command):
    Path("text").write_text("A few words")
    status, _, err = hwrt(*command.split(), "--adapter", "./absent")
    assert status == 2 and "the adapter './absent'" in err


@pytest.mark.parametrize("command", ["prepare tiny other", "explain MatMul 2x2 2x2"])
def test_an_adapter_needs_one_model(hwrt, command):
    status, _, err = hwrt(*command.split(), "--adapter", "a")
    assert status == 2 and "--adapter" in err
