"""The commands that find a wrong or slow step, and that explain a choice."""

import json
import time
from xml.etree import ElementTree

import numpy as np
import pytest

from hwrt import bricks
from hwrt.bricks.assertions import Evidence
from hwrt.checks import reproducer
from hwrt.hardware.discovery import Discovery
from support import files_in, noise
from support.faults import faulty_backend, only_at, scaled


@pytest.fixture
def install(monkeypatch):
    """Make a backend with a planted fault look like an installed plugin."""
    load = Discovery.load_plugins
    return lambda plant: monkeypatch.setattr(
        Discovery, "load_plugins", lambda self, _: load(self, [faulty_backend(plant)])
    )


def past(size, plant):
    return lambda node, kernel, *rest: (
        plant(node, kernel, *rest) if node.outputs[0].spec.size > size else kernel()
    )


def in_float16(node, kernel, inputs, outputs):
    kernel()
    outputs[0].values[np.abs(outputs[0].values) > 65504] = np.inf


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant", [past(1000, scaled(1.001)), in_float16], ids=["past some size", "on overflow"]
)
def test_verify_finds_a_kernel_that_is_wrong_only_sometimes(hwrt, install, plant):
    def on_floats(node, kernel, *rest):
        return plant(node, kernel, *rest) if node.outputs[0].spec.dtype.is_float else kernel()

    install(only_at("Multiply", on_floats))
    status, out, _ = hwrt("verify", "--brick", "multiply", "--brick", "Softmax")
    heading, wrong, right = (line.split("  ") for line in out.splitlines()[:3])
    assert (status, heading[0], wrong[0], right[0]) == (1, "brick", "Multiply", "Softmax")
    assert out.count("FAIL") == 1
    assert "Multiply on faulty:0: case" in out


@pytest.mark.slow
def test_verify_has_rows_as_wide_as_a_real_models(hwrt, install):
    def narrow(node, kernel, inputs, outputs):
        kernel()
        if outputs[0].values.ndim:
            outputs[0].values[..., 2048:] = 0

    install(narrow)
    names = ["Softmax", "RmsNorm", "Rope", "Linear", "QkvProjection", "GatedFeedForward"]
    out = hwrt("verify", "--device", "faulty", "--json", *(f"--brick={name}" for name in names))[1]
    assert [each["brick"] for each in json.loads(out)["results"] if each["failures"]] == names


def test_verify_counts_its_cases(hwrt):
    status, out, _ = hwrt(
        "verify", "--brick", "Softmax", "--device", "cpu", "--device", "minimal", "--cases", "5", "--json"
    )
    assert (status, *map(json.loads(out).get, ("passed", "failed", "skipped"))) == (0, 5, 0, 5)


@pytest.mark.slow
def test_verify_holds_a_device_to_the_contract(hwrt, install_plugin):
    source = """
from hwrt.hardware import hookimpl
from support import broken
HWRT_API_VERSION = 1
hwrt_backends = hookimpl(lambda: [broken.backend_with(broken.FreesTwice)])
"""
    install_plugin("broken", "broken_plugin", source)
    status, out, _ = hwrt("verify", "--device", "broken", "--device", "minimal", "--check", "Handles")
    assert (status, out.splitlines()[1].split()) == (1, ["handles", "FAIL", "1", "of", "9", "ok", "9"])
    assert "handles.freeing_twice_is_an_error on broken:0: freeing twice must raise" in out
    status, _, err = hwrt("verify", "--check", "handles.freeing_twice")
    assert (status, "The nearest is 'handles.freeing_twice_is_an_error'" in err) == (2, True)


def test_verify_replays_a_reproducer(hwrt, install, tmp_path):
    path = str(reproducer.save(tmp_path, "faulty:0", Evidence(bricks.Softmax(0), (noise(4, 4),), ()), "why"))
    assert "faulty:0, which is not here" in hwrt("verify", "--replay", path)[2]
    assert hwrt("verify", "--replay", path, "--device", "cpu")[0] == 0
    install(scaled(1.01))
    status, out, _ = hwrt("verify", "--replay", path)
    assert (status, "Softmax on faulty:0: the reproducer" in out) == (1, True)


@pytest.mark.slow
def test_parity_names_the_first_wrong_step_also_against_a_stored_trace(hwrt, install):
    install(only_at("layer1_rope_q", scaled(1.05)))
    status, out, _ = hwrt(
        "parity", "tiny", "Hello", "--device", "cpu", "--against", "simd", "--save", "a.trace", "--json"
    )
    report = json.loads(out)
    assert (status, report["equivalent"], report["first_divergence"]) == (0, True, None)
    assert report["steps"] > 22
    assert report["min_cosine"] == pytest.approx(1)
    for other in ("cpu", "a.trace"):
        status, out, _ = hwrt("parity", "tiny", "Hello", "--device", "faulty", "--against", other)
        assert status == 1
        assert "The first: layer1_rope_q at position 0 is wrong by itself on faulty:0" in out


@pytest.mark.slow
def test_profile_names_a_planted_slow_kernel(hwrt, install, tmp_path):
    install(only_at("layer1_ffn_norm", lambda node, kernel, *_: (time.sleep(0.03), kernel())))
    arguments = "profile", "tiny", "--device", "faulty", "--prompt", "4", "--generate", "3"
    assert (
        "The bottleneck is layer1_ffn_norm (RmsNorm on faulty:0)" in hwrt(*arguments, "--trace", "t.json")[1]
    )
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    report = json.loads(hwrt(*arguments, "--json")[1])
    assert (report["runs"], report["bottleneck"]["name"]) == (3, "layer1_ffn_norm")
    assert report["bottleneck"]["gap"] > 1 > report["bottleneck"]["limit_fraction"]


@pytest.mark.slow
def test_top_shows_the_devices_and_the_bricks_of_a_running_model(hwrt, tmp_path):
    assert hwrt("top", "tiny", "--screenshot", "top.svg", "--seconds", "1")[0] == 0
    shown = "".join(ElementTree.parse(tmp_path / "top.svg").getroot().itertext())
    assert all(
        text in shown for text in ("cpu:0", "simd:0", "healthy", "layer*_ffn", "tokens/s", "bottleneck")
    )


def test_explain_gives_each_candidate_and_why_it_lost(hwrt):
    report = json.loads(
        hwrt("explain", "softmax", "8x64:float16", "--set", "axis=0", "--runs", "20", "--json")[1]
    )
    winner, *others = report["candidates"]
    assert (winner["device_id"], "history" in winner["source"]) == (report["devices"][0], True)
    assert {each["finish_us"] is None for each in others} == {True, False}
    out = hwrt("explain", "tiny", "--weights", "q8_0")[1]
    assert "tiny would run on cpu:0" in out
    assert "minimal:0: it cannot run" in out


def test_config_gives_each_setting_with_its_source_and_a_schema(hwrt, tmp_path, monkeypatch):
    text = "[device]\r\nqueue_depth = 3\r\n[backends.cpu]\r\nthreads = 1\r\n"
    text += "[telemetry.headers]\r\ntoken = 'secret'"
    (tmp_path / "a.toml").write_bytes(text.encode("utf-8-sig"))
    monkeypatch.setenv("HWRT_HEALTH__PROBES", "4")
    found = {
        key: tuple(each.values())
        for key, each in json.loads(hwrt("config", "--config", "a.toml", "--json")[1]).items()
    }
    assert (
        found.items()
        >= {
            "device.queue_depth": (3, "a.toml"),
            "device.required": (False, "the defaults"),
            "health.probes": (4, "HWRT_HEALTH__PROBES"),
            "backends.cpu.threads": (1, "a.toml"),
            "backends.cpu.isa": (None, "the defaults"),
        }.items()
    )
    assert "secret" not in hwrt("config", "--config", "a.toml")[1]
    schema = json.loads(hwrt("config", "--schema")[1])
    assert "threads" in schema["properties"]["backends"]["properties"]["cpu"]["properties"]
    assert schema["$defs"]["CheckSettings"]["properties"]["assertions"]["enum"] == [
        "always",
        "sampled",
        "off",
    ]


@pytest.mark.slow
def test_the_commands_know_what_a_plugin_brings(hwrt, install_plugin, monkeypatch):
    install_plugin("extras", "hwrt_extras", files_in("docs/plugins.md")["hwrt_extras.py"])
    install_plugin("old", "hwrt_old", "HWRT_API_VERSION = 0")
    monkeypatch.setenv("HWRT_PLUGINS__EXTRAS__LEAST_SIZE", "2")
    rows = {row["name"]: row for row in json.loads(hwrt("plugins", "--json")[1])}
    brought = [rows["extras"][key] for key in ("bricks", "kernels", "architectures", "scheduler")]
    assert brought == [["Cube"], ["Cube on cpu"], ["capped_llama"], True]
    assert (rows["cpu"]["backends"], rows["cuda"]["reason"]) == (["cpu"], "disabled by config")
    assert "Upgrade the plugin" in hwrt("plugins")[1]

    assert json.loads(hwrt("config", "--json")[1])["plugins.extras.least_size"]["value"] == 2
    schema = json.loads(hwrt("config", "--schema")[1])
    assert "least_size" in schema["$defs"]["PluginSettings"]["properties"]["extras"]["properties"]
    assert json.loads(hwrt("explain", "cube", "8x8", "--json")[1])["devices"] == ["cpu:0"]
    status, out, _ = hwrt("verify", "--device", "cpu", "--brick", "cube", "--cases", "6", "--json")
    assert (status, json.loads(out)["checks"][0]["subject"]) == (0, "Cube")
    assert json.loads(out)["results"][0]["passed"] >= 2
