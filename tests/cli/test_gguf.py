import json

import pytest

from hwrt.hardware import Limits
from hwrt.hardware.measuring import LimitsBenchmark
from support import oracle
from support.checkpoints import GRANITE
from support.gguf_files import write_gguf


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("run tiny.gguf Hello --max-tokens 4", "tokens"),
        ("score tiny.gguf text.txt", "tokens"),
        ("routes tiny.gguf text.txt", "counts"),
        ("parity tiny.gguf Hello --device cpu --against simd", "equivalent"),
        ("explain tiny.gguf", "devices"),
    ],
)
def test_a_command_gives_for_a_file_what_it_gives_for_its_source(hwrt, tmp_path, command, key):
    write_gguf(tmp_path, **GRANITE)
    (tmp_path / "text.txt").write_text(oracle.TEXT[:40], encoding="utf-8")
    file, source = (
        hwrt(*command.replace("tiny.gguf", model).split(), "--json") for model in ("tiny.gguf", "source")
    )
    assert file[0] == source[0] == 0
    assert json.loads(file[1])[key] == json.loads(source[1])[key]


def test_run_packs_the_weights_after_its_answer_and_prepare_finds_them(hwrt, tmp_path, monkeypatch):
    write_gguf(tmp_path)
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    arguments = "run", "tiny.gguf", "Hello", "--max-tokens", "4", "--device", "cpu"
    first, second = hwrt(*arguments), hwrt(*arguments)
    assert first[:2] == second[:2]
    assert "Loading" in first[2] and "Loading" not in second[2]
    (entry,) = tmp_path.glob("cache/packed/*.packed")
    assert json.loads(hwrt("prepare", "tiny.gguf", "--json")[1])[0]["packed"] == str(entry)


def test_a_file_that_is_cut_short_is_bad_input(hwrt, tmp_path):
    path = write_gguf(tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    status, out, err = hwrt("bench", "tiny.gguf")
    assert (status, out) == (2, "")
    assert "tiny.gguf is damaged or was cut short" in err


def test_profile_times_the_bricks_of_a_file(hwrt, tmp_path):
    write_gguf(tmp_path, **GRANITE)
    status, out, _ = hwrt("profile", "tiny.gguf", "--prompt", "4", "--generate", "2", "--json")
    assert status == 0
    assert "ExpertFeedForward" in {step["brick"] for step in json.loads(out)["steps"]}


@pytest.mark.parametrize(
    ("isa", "arguments", "measured"),
    [(None, (), False), ("scalar", ("--device", "cpu"), False), ("scalar", (), True)],
    ids=["vector kernels", "one device", "a real choice"],
)
def test_run_measures_devices_only_to_choose(hwrt, tmp_path, monkeypatch, isa, arguments, measured):
    gauges = []
    monkeypatch.setattr("hwrt.hardware.device._measured", {})
    monkeypatch.setattr(
        LimitsBenchmark, "measure", lambda gauge: gauges.append(gauge) or Limits(source="measured")
    )
    monkeypatch.setenv("HWRT_SCHEDULER__MEASURE", "true")
    if isa:
        monkeypatch.setenv("HWRT_BACKENDS__CPU__ISA", isa)
    write_gguf(tmp_path)
    assert hwrt("run", "tiny.gguf", "Hello", "--max-tokens", "2", *arguments)[0] == 0
    assert bool(gauges) == measured
