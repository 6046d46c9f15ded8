"""What a plugin can bring beside backends. The plugin `extras` is the one in the manual."""

import importlib
import re
import sys

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from support import files_in, noise, without
from support.checkpoints import IDS, write_checkpoint
from support.gguf_files import write_gguf

EXTRAS = files_in("docs/plugins.md")["hwrt_extras.py"]
CAPPED = {"model_type": "capped_llama", "architectures": ["CappedLlamaForCausalLM"], "logit_cap": 0.5}
TWO = {"device": {"allow": ["cpu", "simd"]}}


@pytest.fixture
def install(install_plugin):
    def with_more(code=""):
        install_plugin("extras", "hwrt_extras", EXTRAS + code)
        return importlib.import_module("hwrt_extras")

    return with_more


async def test_its_settings_reach_its_hooks_and_its_kernel_runs_inside_a_program(install, monkeypatch):
    cube, x = install().Cube(), noise(3, 4)
    monkeypatch.setenv("HWRT_PLUGINS__EXTRAS__LEAST_SIZE", "10")
    async with hwrt.Runtime() as rt:
        assert rt.plugins["extras"].settings.least_size == 10
        result = await rt.run(lambda x: cube(x + 1) * 2, x, device="cpu")
        assert result.devices == ("cpu:0",)
        np.testing.assert_allclose(result.output, 2 * (x + 1) ** 3, rtol=1e-6)
        with pytest.raises(hwrt.UnsupportedError):
            await rt.run(cube, x[0], device="cpu")


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("[plugins.Extras]\nleast_sise = 1", r"a.toml: plugins.extras.least_sise is not .* 'least_size'"),
        ("[plugins.extras]\nleast_size = 'many'", "a.toml: plugins.extras.least_size cannot be 'many'"),
        ("[plugins.cpu]\nthreads = 1", "plugins.cpu.threads is not a known key"),
        ("[plugins]\ndisabel = ['extras']", "plugins.disabel is not a known key. The nearest is 'disable'"),
        (
            "[scheduler]\nplugin = 'extra'",
            "a.toml: scheduler.plugin cannot be 'extra': .* nearest is 'extras'",
        ),
        ("[scheduler]\nplugin = 'cuda'", "it is left out: disabled by config"),
    ],
)
async def test_a_fault_in_the_config_is_an_error_that_names_it(install, tmp_path, table, complaint):
    install()
    (tmp_path / "a.toml").write_text(table)
    with pytest.raises(hwrt.ConfigError, match=complaint):
        async with hwrt.Runtime(hwrt.Config.load(tmp_path / "a.toml")):
            pass


async def test_the_table_of_a_plugin_that_is_not_here_costs_a_warning(install, caplog):
    install()
    async with hwrt.Runtime(hwrt.Config(plugins={"extra": {"a": 1}, "extras": {}, "cuda": {"a": 1}})):
        assert ["plugins.extra is ignored" in message for message in caplog.messages] == [True]


async def test_nothing_imports_a_disabled_plugin(install_plugin, tmp_path, monkeypatch):
    install_plugin("Extras", "hwrt_extras", EXTRAS)
    monkeypatch.setenv("HWRT_PLUGINS__DISABLE", without("cuda", "EXTRAS"))
    async with hwrt.Runtime(hwrt.Config(plugins={"extras": {"least_size": 2}})) as rt:
        with pytest.raises(hwrt.ModelError, match="implements only"):
            await hwrt.llm.load(rt, write_checkpoint(tmp_path / "tiny", **CAPPED))
    assert "hwrt_extras" not in sys.modules


async def test_its_scheduler_chooses_each_run_but_only_if_the_config_names_it(install):
    install()

    async def devices_of(rt, **options):
        return [(await rt.run(bricks.Silu(), noise(3), **options)).device_id for _ in range(100)]

    async with hwrt.Runtime(hwrt.Config(scheduler={"mode": "fixed"}, **TWO)) as rt:
        assert len(set(await devices_of(rt))) == 1
    async with hwrt.Runtime(hwrt.Config(scheduler={"plugin": "Extras"}, **TWO)) as rt:
        assert await devices_of(rt) == ["simd:0", "cpu:0"] * 50
        assert await devices_of(rt, device="simd") == ["simd:0"] * 100
        assert {(await rt.put(noise(3))).device_id for _ in range(2)} == {"cpu:0"}
        assert rt.scheduler.statistics().operations_per_device == {"cpu:0": 50, "simd:0": 150}
        placement = await rt.place(bricks.Silu(), noise(3))
        assert "simd:0: the scheduler of extras chose it: it is its turn" in str(placement)


async def test_its_scheduler_places_a_model_once(install, tmp_path):
    install()
    async with hwrt.Runtime(hwrt.Config(scheduler={"plugin": "extras"}, **TWO)) as rt:
        model = await hwrt.llm.load(rt, write_checkpoint(tmp_path / "tiny", num_hidden_layers=1))
        await model.generate(IDS, max_tokens=4)
        assert model.devices == ("simd:0",)
        assert rt.scheduler.statistics().operations_per_device["cpu:0"] == 0


@pytest.mark.parametrize("answer", ["1 / 0", "('minimal:0', 'it cannot run this')", "'simd:0'"])
async def test_a_scheduler_that_fails_costs_one_warning_and_no_run(install, caplog, answer):
    install(f"InTurn.choose = lambda *arguments: {answer}")
    async with hwrt.Runtime(hwrt.Config(scheduler={"plugin": "extras", "mode": "fixed"})) as rt:
        assert {(await rt.run(bricks.Silu(), noise(3))).device_id for _ in range(3)} == {"cpu:0"}
    assert ["the scheduler of extras is passed over" in message for message in caplog.messages] == [True]


async def test_its_architecture_loads_and_computes_what_it_says(install, tmp_path):
    install()
    async with hwrt.Runtime() as rt:
        plain = await hwrt.llm.load(rt, write_checkpoint(tmp_path / "plain", num_hidden_layers=1))
        capped = await hwrt.llm.load(rt, write_checkpoint(tmp_path / "capped", num_hidden_layers=1, **CAPPED))
        before, after = await plain.next_logprobs(IDS), await capped.next_logprobs(IDS)
    assert np.ptp(before) > 1 >= np.ptp(after) > 0.5
    assert (np.diff(after[np.argsort(before)]) > -1e-6).all()


async def test_its_architecture_loads_from_gguf_with_its_own_settings(install, tmp_path):
    def renamed(writer):
        settings = writer.kv_data[0]
        writer.kv_data[0] = {re.sub(r"^llama\.", "capped_llama.", key): settings[key] for key in settings}

    install()
    metadata = {"general.architecture": "capped_llama", "llama.logit_cap": 0.5}
    file = write_gguf(tmp_path, metadata=metadata, change=renamed, num_hidden_layers=1)
    folder = write_checkpoint(tmp_path / "capped", num_hidden_layers=1, **CAPPED)
    async with hwrt.Runtime() as rt:
        found, expected = [
            await (await hwrt.llm.load(rt, each)).next_logprobs(IDS) for each in (file, folder)
        ]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "cause"), [("import a_missing_library", "a_missing_library"), ("return {'a': int}", "subclass")]
)
async def test_broken_architectures_harm_no_other_model(install, install_plugin, tmp_path, body, cause):
    source = "from hwrt.hardware import hookimpl\nHWRT_API_VERSION = 1\n@hookimpl\ndef hwrt_architectures(): "
    install_plugin("broken", "broken_plugin", source + body)
    install()
    async with hwrt.Runtime() as rt:
        assert await hwrt.llm.place(rt, write_checkpoint(tmp_path / "capped", **CAPPED))
        with pytest.raises(hwrt.ModelError, match=f"capped_llama, .* Those of the plugin broken .*{cause}"):
            await hwrt.llm.place(rt, write_checkpoint(tmp_path / "other", model_type="other"))
