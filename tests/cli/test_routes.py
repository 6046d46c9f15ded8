import json
import math
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from hwrt.routes import RouteWindow, disk_rate
from support.checkpoints import GRANITE, write_checkpoint

POLICY = """
from hwrt.routes import Policy

class Nothing(Policy):
    def worth(self, token):
        return self.table - float("inf")
"""


@pytest.fixture(autouse=True)
def measured(tmp_path, monkeypatch):
    """Write a model and a text. Gives the places at which the disk is then measured, each for a moment."""
    places = []

    def measure(place, expert_bytes):
        places.append(place)
        return disk_rate.measure_disk_rate(place, expert_bytes, 0.001)

    monkeypatch.setattr("hwrt.cli.route_speeds.measure_disk_rate", measure)
    monkeypatch.setattr(disk_rate, "LARGE_BYTES", 2 << 20)
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "cache"))
    write_checkpoint(tmp_path / "moe", **GRANITE)
    (tmp_path / "text").write_text("Rivers run to the sea, and the sea is never full.")
    return places


@pytest.mark.slow
def test_it_shows_the_load_and_the_policies_and_a_recording_gives_the_same(hwrt, tmp_path):
    status, out, _ = hwrt("routes", "moe", "text", "--save", "saved")
    assert status == 0
    assert "each routed to 3 of 8 experts" in out
    assert all(word in out for word in ("effective", "Pinned", "Lru", "Lfu", "Lrfu", "Optimum", "Predicted"))
    assert hwrt("routes", "saved")[:2] == (0, out)

    assert hwrt("routes", "saved", "--plot", "pictures")[0] == 0
    pictures = {path.name: path.read_bytes()[:4] for path in (tmp_path / "pictures").iterdir()}
    assert pictures == dict.fromkeys(("heat_map.png", "residency.png"), b"\x89PNG")


def test_a_recording_is_replayed_as_far_as_asked(hwrt, tmp_path):
    hwrt("routes", "moe", "text", "--save=saved", "--slots=1")
    status, out, _ = hwrt("routes", "saved", "--trace=9", "--plot=picture.JPG")
    assert (status, out) == hwrt("routes", "moe", "text", "--trace=9")[:2]
    assert "no room for the last 41 tokens" in out
    assert (tmp_path / "picture.JPG").read_bytes()[:2] == b"\xff\xd8"


def test_a_model_with_few_experts_in_memory_gives_the_same_on_a_text_longer_than_its_context(hwrt, tmp_path):
    (tmp_path / "config.toml").write_text('[models.paged]\nsource = "moe"\nexpert_memory = "600 KB"')
    options = "text", "--context=32", "--slots=4", "--json", "--disk-rate=1 GB"
    resident, paged = (
        json.loads(hwrt("routes", x, *options, "--config=config.toml")[1]) for x in ("moe", "paged")
    )
    assert sum(paged["counts"][0]) == 3 * len(paged["tokens"]) > 3 * 32
    assert paged == resident | {"model": "paged"}


def test_a_text_from_windows_gives_the_same(hwrt, tmp_path):
    (tmp_path / "clean").write_bytes(b"Rivers\nrun\n")
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbfRivers\r\nrun\r\n")
    clean, saved = (json.loads(hwrt("routes", "moe", name, "--json")[1]) for name in ("clean", "saved"))
    assert clean == saved


def test_it_replays_a_users_policy(hwrt, tmp_path):
    (tmp_path / "mine.py").write_text(POLICY)
    report = json.loads(hwrt("routes", "moe", "text", "--policy=mine.py:Nothing", "--slots=8", "--json")[1])
    assert [sum(layer) for layer in report["counts"]] == [3 * len(report["tokens"])] * 2
    size = sum(layer["expert_bytes"] for layer in report["layers"].values())
    assert report["residency"][-1] == {
        "policy": "Nothing",
        "slots": 8,
        "memory": 8 * size,
        "hit_rate": 0,
        "bytes_per_token": 3 * size,
    }


def test_it_predicts_a_speed_for_each_size_from_the_weights_and_the_misses(hwrt, tmp_path, measured):
    options = "--slots=0,4,8", "--disk-rate=2 MB/s"
    report = json.loads(hwrt("routes", "moe", "text", "--save=saved", "--json", *options)[1])
    prediction, stored = report["prediction"], load_file(tmp_path / "moe/model.safetensors")
    experts = sum(values.nbytes for name, values in stored.items() if "_linear" in name)
    looked_up = stored["model.embed_tokens.weight"].nbytes * ("lm_head.weight" in stored)
    dense = sum(values.nbytes for values in stored.values()) - experts - looked_up
    assert prediction["dense_bytes"] == pytest.approx(dense, abs=256)  # Beside them are a few constants.
    assert (prediction["disk_rate"], measured) == (2e6, [])

    resident = (prediction["dense_bytes"] + experts * 3 / 8) / (prediction["bandwidth"] * 0.6)
    assert prediction["resident_tokens_per_second"] == pytest.approx(1 / resident)
    for replayed, predicted in zip(report["residency"], prediction["speeds"], strict=True):
        stalled = 0 if replayed["slots"] == 8 else replayed["bytes_per_token"] / 2e6
        assert predicted["tokens_per_second"] == pytest.approx(1 / (resident + stalled))

    out = hwrt("routes", "saved", *options)[1]
    assert out.endswith(f"{1 / resident:,.1f}\n")
    replace(RouteWindow.load("saved"), dense_bytes=None).save("older")
    assert "leaves them out" in hwrt("routes", "older", *options)[1]


def test_it_measures_the_disk_that_experts_would_come_from(hwrt, tmp_path, measured, monkeypatch):
    def rate(*arguments):
        return json.loads(hwrt("routes", *arguments, "--slots=1", "--json")[1])["prediction"]["disk_rate"]

    monkeypatch.setattr(disk_rate, "LARGE_BYTES", 8192)
    first, store = rate("moe", "text", "--save=saved"), tmp_path / "cache/disk_rate.json"
    assert 0 < first < math.inf
    assert rate("saved") == first
    store.write_text("damaged")
    rate("saved")
    assert list((tmp_path / "cache").iterdir()) == [store]

    (tmp_path / "cache/packed").mkdir()
    (tmp_path / "cache/packed/entry").write_bytes(b"weights" * 9000)
    monkeypatch.setattr("hwrt.cli.route_speeds._KEPT_SECONDS", 0)
    rate("saved")
    names = ["moe/model.safetensors", "cache", "cache/packed/entry"]
    assert [place.resolve() for place in measured] == [tmp_path / name for name in names]


def test_without_a_disk_to_measure_it_says_so_and_shows_the_rest(hwrt, tmp_path, monkeypatch):
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "text/cache"))
    status, out, err = hwrt("routes", "moe", "text", "--slots=1", "--json")
    assert (status, json.loads(out)["prediction"], len(json.loads(out)["residency"])) == (0, None, 5)
    assert "no prediction of speed: cannot measure the disk" in err
    assert "--disk-rate" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny", "text"], "it has no experts"),
        (["moe"], "give a text file"),
        (["text"], "route recording"),
        (["moe", "text", "--slots=a"], "--slots takes counts"),
        (["nowhere", "text", "--disk-rate=0"], "--disk-rate takes"),
        (["nowhere", "text", "--disk-rate=3,000 MB"], "--disk-rate takes"),
        (["moe", "text", "--policy=json:dumps"], "no subclass"),
        (["nowhere", "text", "--save=text/saved"], "cannot write text/saved"),
        (["nowhere", "text", "--save=moe"], "it is a folder"),
        (["moe", "empty"], "empty is empty"),
        (["model.GGUF"], "give a text file"),
    ],
)
def test_a_mistake_is_named(hwrt, tmp_path, arguments, message):
    (tmp_path / "empty").write_bytes(b"\xef\xbb\xbf")
    (tmp_path / "model.GGUF").write_bytes(b"GGUF")
    status, _, err = hwrt("routes", *arguments)
    assert status != 0
    assert message in err
    assert "Traceback" not in err
