"""The commands on models that embed, rerank or classify."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import servers
from support.encoders import write_encoder


@pytest.fixture(autouse=True)
def _encoders(hwrt):
    write_encoder(Path("embedder"))
    write_encoder(Path("ranker"), "reranking")
    write_encoder(Path("tagger"), "token_classification")


def test_a_command_that_generates_says_what_an_encoder_is_for(hwrt):
    Path("a.txt").write_text("the cat")
    for command, cause in (
        ("run embedder Hello", "embedder is a model for embedding, and this command"),
        ("score ranker a.txt", "ranker is a model for reranking, and this command"),
        ("bench embedder", "for embedding, and this command"),
        ("routes embedder a.txt", "for embedding, and this command"),
        ("profile embedder --generate 4", "--generate cannot be used with an encoder"),
        ("profile embedder --prompt 65", "a context of 64 tokens"),
        ("parity embedder --decode 1", "--decode cannot be used with an encoder"),
    ):
        status, _, error = hwrt(*command.split())
        assert (status, cause in error) == (2, True), error
        assert "this command" not in cause or "Loading" not in error


@pytest.mark.sample(3)
@pytest.mark.parametrize(("model", "prompt"), [("embedder", ["the cat sat"]), ("ranker", []), ("tagger", [])])
def test_an_encoder_is_explained_compared_and_profiled(hwrt, model, prompt):
    assert f"{model} would run on cpu:0" in hwrt("explain", model)[1]
    report = json.loads(hwrt("parity", model, *prompt, "--device", "cpu", "--json")[1])
    assert (report["equivalent"], report["against"], report["steps"] > 10) == (True, "simd:0", True)
    assert "One pass of 64 tokens takes" in hwrt("profile", model, "--runs", "2")[1]


def test_prepare_packs_each_kind_of_model_in_a_config(hwrt, monkeypatch):
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    tables = (f'[models.my-{name}]\nsource = "{name}"\n' for name in ("tiny", "embedder", "ranker"))
    Path("a.toml").write_text('cache_dir = "cache"\n' + "".join(tables))
    rows = json.loads(hwrt("prepare", "--config", "a.toml", "--json")[1])
    assert [(row["model"], Path(row["packed"]).is_file()) for row in rows] == [
        (f"my-{name}", True) for name in ("tiny", "embedder", "ranker")
    ]
    assert "models.my-ranker.source" in hwrt("config", "--config", "a.toml")[1]
    Path("ranker/model.safetensors").write_bytes(b"cut short")
    status, _, error = hwrt("prepare", "--config", "a.toml")
    assert (status, "cannot load the model my-ranker" in error) == (2, True)


@pytest.mark.slow
def test_top_shows_an_encoder_and_each_model_of_a_server(hwrt):
    assert hwrt("top", "embedder", "--screenshot", "top.svg", "--seconds", "1")[0] == 0
    assert "tokens/s" in "".join(ElementTree.parse("top.svg").getroot().itertext())
    with servers.command("tiny", "embedder", "ranker", "--cache-tokens", 512) as server:
        shown = hwrt("top", server.url, "--api-key", servers.KEY, "--seconds", "0")[1]
    titles = "tiny: generation", "embedder: embedding", "ranker: reranking"
    assert ([title in shown for title in titles], shown.count("KV used")) == ([True] * 3, 1)
