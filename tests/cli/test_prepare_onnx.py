"""`hwrt prepare` on ONNX models, and the loads that follow it."""

import json
from pathlib import Path

import numpy as np
import pytest

from hwrt import Config, blocking
from hwrt.cli.serve import _servable
from hwrt_cpu.buffers import Stored
from support.encoders import write_encoder
from support.hub import contents, serving
from support.onnx_files import TABLE, WEIGHT, encoded, encoder, normal, parse, save

IDS, MASK = np.array([[3, 99, 0], [1, 2, 3]]), np.ones((2, 3), np.float32)
BRANCHES = """g (float[n, 64] x, int64 which) => (float[n, 80] y) {
    seven = Constant<value_int = 7>()
    c = Equal(which, seven)
    y = If(c) <then_branch = a () => (float[n, 80] p) { p = MatMul(x, first) },
               else_branch = b () => (float[n, 80] q) { q = MatMul(x, second) }>
}"""


@pytest.fixture(autouse=True)
def _cache(monkeypatch, tmp_path, _no_settings_from_the_shell):
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HWRT_SCHEDULER__MEASURE", "false")
    monkeypatch.setenv("HWRT_SCHEDULER__PERSIST", "false")


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the large arrays that are written to `cpu`."""
    sizes, write = [], Stored.write

    def counting(self, array, at):
        sizes.extend([array.nbytes] * (array.nbytes >= WEIGHT.nbytes))
        write(self, array, at)

    monkeypatch.setattr(Stored, "write", counting)
    return sizes


def prepared(hwrt, *arguments):
    status, out, err = hwrt("prepare", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_a_prepared_hub_model_starts_offline_maps_its_weights_and_writes_nothing(
    hwrt, monkeypatch, tmp_path, copied
):
    Path("server.toml").write_text(
        'offline = true\n[models.chat]\nsource = "tiny"\n'
        '[models.embed]\nsource = "owner/m"\ndevice = "cuda"\n'
    )
    with serving(monkeypatch, tmp_path) as hub:
        hub.files = {"onnx/model.onnx": encoder().SerializeToString()}
        chat, row = prepared(hwrt, "--config", "server.toml")
        assert (chat["model"], row["model"], row["bytes"] > TABLE.nbytes) == ("chat", "embed", True)
        before = contents(tmp_path / "ours")
        hub.requests.clear(), copied.clear()
        with blocking.Runtime(Config.load("server.toml")) as rt:
            program = rt.load_onnx("embed", device="cpu")
            for _ in range(2):
                pooled = rt.run(program, IDS, MASK).output["pooled"]
                np.testing.assert_allclose(pooled, encoded(IDS, MASK), atol=1e-4)
                program.clear()
            assert (str(program.path), str(program.packed_file)) == (row["files"], row["packed"])
        assert (copied, hub.requests, contents(tmp_path / "ours")) == ([], [], before)


def test_an_entry_never_stands_in_for_other_values(hwrt, caplog):
    save(Path(), encoder())
    [row] = prepared(hwrt, "model.onnx")
    with blocking.Runtime() as rt:
        program = rt.load_onnx("model.onnx", device="cpu", initializers={"weight": -WEIGHT})
        np.testing.assert_allclose(
            rt.run(program, IDS, MASK).output["pooled"], -encoded(IDS, MASK), atol=1e-4
        )
        assert program.packed_file is not None
        program.close()
        Path(row["packed"]).write_bytes(Path(row["packed"]).read_bytes()[:-1])
        program = rt.load_onnx("model.onnx", device="cpu")
        np.testing.assert_allclose(rt.run(program, IDS, MASK).output["pooled"], encoded(IDS, MASK), atol=1e-4)
        assert (program.packed_file, "damaged" in caplog.text) == (None, True)
    assert prepared(hwrt, "model.onnx") == [row]


def test_given_inputs_add_the_weights_of_another_branch(hwrt, copied):
    save(Path(), parse(BRANCHES, first=WEIGHT, second=-WEIGHT))
    np.savez("seven.npz", x=(x := normal(5, 64)), which=7)
    prepared(hwrt, "model.onnx")
    prepared(hwrt, "model.onnx", "--inputs", "seven.npz")
    copied.clear()
    with blocking.Runtime() as rt:
        program = rt.load_onnx("model.onnx", device="cpu")
        for which, sign in ((7, 1), (0, -1)):
            np.testing.assert_allclose(rt.run(program, x, which).output["y"], sign * x @ WEIGHT, atol=1e-4)
    assert copied == []


def test_a_model_that_refuses_made_up_inputs_is_a_warning(hwrt):
    save(Path(), parse("g (float[n, k] x) => (float[n, 80] y) { y = MatMul(x, w) }", w=WEIGHT))
    status, _, err = hwrt("prepare", "model.onnx")
    assert (status, "--shape" in err) == (0, True)
    assert prepared(hwrt, "model.onnx", "--shape", "x=2x64")[0]["bytes"] > WEIGHT.nbytes


def test_what_cannot_be_prepared_fails(hwrt, monkeypatch):
    save(Path(), encoder())
    save(Path(), parse("g (float[n] x) => (float[n] y) { y = Unheard(x) }"), "odd.onnx")
    for arguments, message in [
        ("odd.onnx --no-pack", "Unheard"),
        ("gone.onnx", "no such file"),
        ("model.onnx --weights q8_0", "--weights cannot be used"),
        ("tiny --shape n=1", "for one ONNX model"),
    ]:
        status, _, err = hwrt("prepare", *arguments.split())
        assert (status, message in " ".join(err.split())) == (2, True), err
    monkeypatch.setenv("HWRT_PACKED_CACHE_SIZE", "10 kB")
    status, _, err = hwrt("prepare", "model.onnx")
    assert (status, "were not kept" in err) == (1, True)


def test_the_other_commands_know_the_configs_onnx_models(hwrt):
    save(Path("export"), encoder())
    Path("a.toml").write_text('[models.embed]\nsource = "export"\ndevice = "cuda"\n')
    status, out, _ = hwrt("explain", "embed", "2x3", "--device", "cpu", "--config", "a.toml")
    assert (status, "embed would run on cpu:0" in out) == (0, True)
    for named in ((), ("embed",)):
        status, _, err = hwrt("serve", *named, "--port", "0", "--config", "a.toml")
        assert (status, "hwrt.onnx.load" in err) == (2, True), err
    assert _servable(None, Config.load("a.toml", models={"chat": {"source": "tiny"}})) == ["chat"]


@pytest.mark.parametrize("how", ["option", "config", "encoder"])
def test_it_compiles_for_a_device_that_takes_subgraphs(hwrt, ort, tmp_path, monkeypatch, how):
    name = str(write_encoder(tmp_path / "bert") if how == "encoder" else save(tmp_path, encoder()))
    if how == "config":
        monkeypatch.setenv("HWRT_DEVICE__PREFER", "ort")
    [row] = prepared(hwrt, name, *["--device", "ort"] * (how != "config"))
    assert [Path(each).stat().st_size for each in row["compiled"]] == [row["compiled_bytes"]]
    monkeypatch.setattr("hwrt_onnxruntime.OrtDriver.compile", None)
    with blocking.Runtime() as rt:
        if how == "encoder":
            assert rt.load(name, device="ort").embed(["a b", "c"]).any()
        else:
            found = rt.run(rt.load_onnx(name, device="ort"), IDS, MASK).output["pooled"]
            np.testing.assert_allclose(found, encoded(IDS, MASK), atol=1e-4)


def test_nodes_that_only_ort_has_are_compiled_for_it_without_a_warning(hwrt, ort, tmp_path):
    text = "g (float[n, 64] x) => (string[n, 80] y) { z = MatMul(x, w) y = Cast<to = 8>(z) }"
    status, out, err = hwrt("prepare", str(save(tmp_path, parse(text, w=WEIGHT))), "--shape=x=2x64", "--json")
    assert (status, "warning" in err) == (0, False) and json.loads(out)[0]["compiled"]
