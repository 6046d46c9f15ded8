import gc
import json
import socket
import time
from xml.etree import ElementTree

import pytest

from hwrt import Config
from support import servers
from support.checkpoints import GRANITE, IDS, write_checkpoint


@pytest.mark.slow
def test_top_shows_a_servers_devices_and_routes(hwrt, tmp_path):
    moe = write_checkpoint(tmp_path / "moe", **GRANITE)
    with servers.command(moe, "--name", "[red]moe\x1b[2J") as server:
        key = ("--api-key", servers.KEY)
        assert "No token has been routed" in hwrt("top", server.url, *key, "--seconds", "0")[1]
        server.http.post("/v1/completions", json={"prompt": IDS, "max_tokens": 11, "ignore_eos": True})
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            (model,) = json.loads(hwrt("top", f"{server.url}/v1/", *key, "--json")[1])["models"]
            if model["routes"]["tokens"] >= 100:
                break
            time.sleep(0.2)
        sums = [(sum(layer["counts"]), sum(layer["recent_counts"])) for layer in model["routes"]["layers"]]
        assert sums == 2 * [(100 * 3, model["routes"]["recent_tokens"] * 3)]
        assert (model["routes"]["decision"], model["activity"]["generated_tokens"]) == ("hot_set", 11)
        samples = [
            line for line in server.http.get("/metrics").iter_lines() if line.startswith("hwrt_expert")
        ]
        assert (len(samples), sum(float(line.split()[-1]) for line in samples)) == (16, 600)

        printed = hwrt("top", server.url, *key, "--seconds", "0")[1]
        assert hwrt("top", server.url, *key, "--screenshot", "top.svg", "--seconds", "1")[0] == 0
        drawn = "".join(ElementTree.parse(tmp_path / "top.svg").getroot().itertext())
        for shown in (printed, drawn):
            expected = (
                "cpu:0",
                "healthy",
                "[red]moe\\x1b[2J",
                "hot_set",
                model["routes"]["layers"][1]["name"],
            )
            assert [text for text in expected if text not in shown] == []

        for arguments, cause in (([server.url], "needs its API key"), ([f"{server.url}/x", *key], "404")):
            status, _, error = hwrt("top", *arguments)
            assert (status, cause in error) == (2, True)


def test_a_host_or_a_key_may_begin_with_a_bracket(monkeypatch):
    monkeypatch.setenv("HWRT_SERVE__HOST", "[::1]")
    monkeypatch.setenv("HWRT_SERVE__API_KEY", "[k3y")
    settings = Config().serve
    assert (settings.host, settings.api_key.get_secret_value()) == ("::1", "[k3y")


@pytest.mark.slow
def test_a_bad_address_key_or_model_is_an_error_that_says_so(hwrt, tmp_path):
    (write_checkpoint(tmp_path / "mute") / "tokenizer.json").unlink()
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = str(taken.getsockname()[1])
        for arguments, cause in (
            (["serve", "tiny", "--port", port], f"cannot listen on 127.0.0.1, port {port}"),
            (["serve", "tiny", "--port", "0", "--api-key", ""], "serve.api_key"),
            (["serve", "tiny", "--port", "0", "--api-key", "two secrets"], "visible ASCII"),
            (["serve", "mute", "--port", "0"], "no tokenizer"),
            (["serve", "--port", "0"], "name a MODEL"),
            (["serve", "tiny", "TINY", "--port", "0"], "two models are called tiny"),
            (["serve", "tiny", "mute", "--name", "a", "--port", "0"], "one --name for each model"),
            (["serve", "tiny", "./gone", "--name", "a", "--name", "b", "--port", "0"], "load the model b: "),
            (["top", f"http://127.0.0.1:{port}"], "cannot reach"),
            (["top", f"127.0.0.1:{port}/v1"], f"cannot reach http://127.0.0.1:{port}"),
            (["serve", "tiny", "--host", f"127.0.0.1:{port}"], "without a scheme or a port"),
            (["serve", "tiny", "--host", "http://127.0.0.1"], "without a scheme or a port"),
            (["top", "http://127.0.0.1:port"], "is no URL"),
            (["top", "tiny", "--json"], "for a URL"),
        ):
            status, _, error = hwrt(*arguments)
            assert (status, cause in error, "secrets" in error) == (2, True, False), error
    gc.collect()  # A socket that was left open fails this test, and not a later one.
