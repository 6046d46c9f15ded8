import json

import pytest

from support.checkpoints import GRANITE, write_checkpoint

POLICY = """
from hwrt.routes import Policy

class Nothing(Policy):
    def worth(self, token):
        return self.table - float("inf")
"""


@pytest.fixture(autouse=True)
def _files(tmp_path):
    write_checkpoint(tmp_path / "moe", **GRANITE)
    (tmp_path / "text").write_text("Rivers run to the sea, and the sea is never full.")


@pytest.mark.slow
def test_it_shows_the_load_and_the_policies_and_a_recording_gives_the_same(hwrt, tmp_path):
    status, out, _ = hwrt("routes", "moe", "text", "--save", "saved")
    assert status == 0
    assert "each routed to 3 of 8 experts" in out
    assert all(word in out for word in ("effective", "Pinned", "Lru", "Lfu", "Optimum"))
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny", "text"], "it has no experts"),
        (["moe"], "give a text file"),
        (["text"], "route recording"),
        (["moe", "text", "--slots=a"], "--slots takes counts"),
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
