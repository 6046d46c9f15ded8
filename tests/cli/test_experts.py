import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import servers
from support.checkpoints import GRANITE, write_checkpoint

EXPERT_BYTES = 73_728
SMALL = ("--expert-memory", "0.6 MB")
"""Room for 8 of the 16 experts."""


@pytest.fixture(autouse=True)
def _mixture(tmp_path):
    write_checkpoint(tmp_path / "moe", **GRANITE)


def answer(hwrt, model, tokens, *flags):
    status, out, err = hwrt("run", model, "Hi", "--device", "cpu", "--max-tokens", tokens, "--json", *flags)
    assert status == 0, err
    return json.loads(out)


def test_run_reports_the_hit_rate_and_the_bytes_of_decode(hwrt):
    whole, tiered = answer(hwrt, "moe", "9"), answer(hwrt, "moe", "9", *SMALL, "--expert-policy", "LRU")
    assert (tiered["tokens"], tiered["logprobs"]) == (whole["tokens"], whole["logprobs"])
    assert (whole["experts"]["hit_rate"], whole["experts"]["bytes_read_per_token"]) == (1, 0)
    experts = tiered["experts"]
    assert (experts.keys(), experts["prefill"].keys()) == (
        whole["experts"].keys(),
        whole["experts"]["prefill"].keys(),
    )
    assert (experts["memory"], experts["policy"], experts["slow_tier"]) == (8 * EXPERT_BYTES, "Lru", "disk")
    assert 0 < experts["hit_rate"] < 1
    assert experts["bytes_read_per_token"] == experts["bytes_read"] / 8
    assert experts["bytes_read"] >= round((1 - experts["hit_rate"]) * 8 * 2 * 3) * EXPERT_BYTES
    line = hwrt("run", "moe", "Hi", "--max-tokens", "9", *SMALL, "--expert-policy", "lru")[2].splitlines()[-1]
    assert (
        f"{experts['hit_rate']:.1%} expert hit rate, {experts['bytes_read_per_token'] / 1e6:.1f} MB a" in line
    )


def test_a_dense_model_has_no_figures_and_one_token_has_no_rates(hwrt):
    assert answer(hwrt, "tiny", "1")["experts"] is None
    for flags in ((), SMALL):
        experts = answer(hwrt, "moe", "1", *flags)["experts"]
        assert (experts["hit_rate"], experts["bytes_read_per_token"]) == (None, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("run", "moe", "Hi", "--expert-memory", "50%"), "is no size"),
        (("run", "moe", "Hi", "--expert-policy", "newest"), "there is no policy"),
        (("score", "tiny", "tiny/config.json", *SMALL), "has no experts"),
        (("bench", "moe", "--expert-routes", "missing.routes"), "missing.routes"),
        (("explain", "moe", "--expert-memory", "0"), "the minimum for moe is 147,456"),
        (("explain", "Softmax", "8x8", *SMALL), "--expert-memory cannot be used with a brick"),
        (("profile", "a.onnx", *SMALL), "--expert-memory cannot be used with an ONNX file"),
        (("serve", "tiny", "./tiny", "--port", "0", *SMALL), "none of tiny, ./tiny is one"),
        (("serve", "moe", "./moe", "--port", "0", "--expert-routes", "a"), "is for one mixture"),
    ],
)
def test_an_expert_option_that_cannot_hold_is_refused(hwrt, arguments, cause):
    status, _, err = hwrt(*arguments)
    assert (status, cause in " ".join(err.split())) == (2, True), err


@pytest.mark.slow
def test_the_commands_that_measure_or_observe_take_an_expert_cache(hwrt):
    assert "600,000 of the 1,179,648 bytes of its experts" in hwrt("explain", "moe", *SMALL)[1]
    bench = hwrt("bench", "moe", "--prompt", "8", "--generate", "4", "--repeat", "1", "--json", *SMALL)
    assert json.loads(bench[1])["experts"]["bytes_read_per_token"] > 0
    profile = json.loads(hwrt("profile", "moe", "--prompt", "8", "--generate", "4", "--json", *SMALL)[1])
    assert sum(step["brick"] == "ExpertFeedForward" for step in profile["steps"]) == 2
    recording = ("routes", "moe", "moe/config.json", "--json", "--trace", "0", "--save", "moe.routes")
    assert json.loads(hwrt(*recording, *SMALL)[1])["counts"] == json.loads(hwrt(*recording)[1])["counts"]
    assert (
        answer(hwrt, "moe", "1", *SMALL, "--expert-routes", "moe.routes")["experts"]["prefill"]["hit_rate"]
        > 0
    )
    assert hwrt("parity", "moe", "Hi you", "--device", "cpu", "--against", "simd", *SMALL)[0] == 0
    assert hwrt("top", "moe", "--screenshot", "top.svg", "--seconds", "0.1", *SMALL)[0] == 0
    shown = " ".join("".join(ElementTree.parse("top.svg").getroot().itertext()).split())
    assert all(text in shown for text in ("Expert cache: 576.0 KiB of 1.1 MiB", "hit rate", "stalled"))


@pytest.mark.slow
def test_a_server_reports_its_expert_cache_and_outlasts_a_failed_read(hwrt, tmp_path):
    from prometheus_client.parser import text_string_to_metric_families

    request = {"model": "moe", "prompt": [1, 2, 3, 4], "max_tokens": 9, "ignore_eos": True, "temperature": 0}
    with servers.command(tmp_path / "moe", "tiny", *SMALL) as server:
        assert server.http.post("/v1/completions", json=request).status_code == 200
        mixture, dense = server.http.get("/status").json()["models"]
        decode = mixture["activity"]["experts"]["decode"]
        assert (decode["hits"] + decode["misses"], dense["activity"]["experts"]) == (8 * 2 * 3, None)
        samples = {
            sample.name.removeprefix("hwrt_expert_cache_"): sample.value
            for family in text_string_to_metric_families(server.http.get("/metrics").text)
            for sample in family.samples
            if sample.labels == {"model": "moe", "phase": "decode"}
        }
        assert samples == {
            "hits_total": decode["hits"],
            "misses_total": decode["misses"],
            "hit_ratio": decode["hits"] / 48,
            "tokens_total": 8,
            "read_bytes_total": decode["bytes_read"],
            "stalled_seconds_total": decode["stalled_s"],
        }
        shown = " ".join(hwrt("top", server.url, "--api-key", servers.KEY, "--seconds", "0")[1].split())
        assert (f"decode 8 {decode['hit_rate']:.1%}" in shown, shown.count("Expert cache")) == (True, 1)

        weights = Path("moe/model.safetensors")
        weights.rename("away")
        whole = server.http.post("/v1/completions", json=request)
        stream = server.http.post("/v1/completions", json=request | {"stream": True})
        last = json.loads(stream.text.strip().rpartition("data: ")[2])
        assert (whole.status_code, whole.json()["error"]["code"]) == (500, "expert_read_failed")
        assert last == whole.json()
        assert "safetensors" not in whole.text
        assert server.http.post("/v1/completions", json=request | {"model": "tiny"}).status_code == 200
        assert server.http.get("/health").status_code == 200
    assert str(tmp_path / weights) in server.log
