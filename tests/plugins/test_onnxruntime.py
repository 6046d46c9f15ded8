"""The backend `ort`. Providers other than the CPU's are a stand-in."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import hwrt
import hwrt_onnxruntime
from hwrt import bricks
from hwrt.observe import parity
from hwrt.testing import DeviceConformance, Target
from hwrt_onnxruntime import OrtDriver
from support import ROOT, noise, packed_files
from support.encoders import write_encoder
from support.onnx_files import encoded, encoder, parse, save

pytestmark = pytest.mark.usefixtures("ort")
X = noise(3, 8)


@pytest.mark.slow
class TestOrt(DeviceConformance):
    @pytest.fixture
    def hwrt_target(self):
        return Target("ort", cases=8)


@pytest.mark.exhaustive
def test_hwrt_verify_passes():
    subprocess.run([sys.executable, "-m", "hwrt", "verify", "--device", "ort"], check=True)


@pytest.fixture
def calls(monkeypatch):
    """Lists each call of the driver's `compile` and `restore`."""
    made = []
    for name in ("compile", "restore"):
        method = getattr(OrtDriver, name)
        monkeypatch.setattr(
            OrtDriver, name, lambda *x, name=name, method=method: made.append(name) or method(*x)
        )
    return made


async def assert_encodes(rt, program, *shapes):
    for shape in shapes:
        ids, mask = np.random.default_rng(0).integers(100, size=shape), np.ones(shape, np.float32)
        result = await rt.run(program, ids, mask)
        np.testing.assert_allclose(result.output["pooled"], encoded(ids, mask), atol=1e-4)
        assert result.devices == ("ort:0",)


async def test_one_compile_serves_every_size_and_every_check(calls):
    async with hwrt.Runtime(hwrt.Config.load(checks={"shadow_rate": 1.0})) as rt:
        program = await hwrt.onnx.load(rt, encoder().SerializeToString(), device="ort")
        await assert_encodes(rt, program, (1, 1), (1, 7), (4, 4), (3, 1), *((2, n) for n in range(2, 40)))
        with pytest.raises(hwrt.InvalidInputError, match="index 100 is out of range for size 100"):
            await rt.run(program, [[1, 100]], [[1.0, 1.0]])
        assert rt.health()["ort:0"].quarantined == ()
    assert calls == ["compile"]


async def test_a_later_runtime_restores_what_was_compiled_for_the_same_weights(calls, tmp_path):
    config = hwrt.Config.load(cache_dir=tmp_path, packed_cache_size="1 GiB", cache_compiles_from=0)
    for _ in range(2):
        async with hwrt.Runtime(config) as rt:
            program = await hwrt.onnx.load(rt, encoder().SerializeToString(), device="ort")
            await assert_encodes(rt, program, (2, 3), (1, 9))
    assert calls == ["compile", "restore"] and len(packed_files(tmp_path / "packed")) == 1
    async with hwrt.Runtime(config) as rt:
        for weight in (noise(8, 300), noise(8, 300, seed=1)):
            result = await rt.run(lambda x, weight=weight: x @ weight, X, device="ort")
            np.testing.assert_allclose(result.output, X @ weight, atol=1e-5)


async def test_its_sigmoid_is_within_the_declared_accuracy(monkeypatch):
    checked, x = (
        bricks.Sigmoid().with_assertions(bricks.equiv_scalar()),
        np.linspace(-30, 30, 9999, dtype="f4"),
    )
    async with hwrt.Runtime() as rt:
        await rt.run(checked, x, device="ort")
    monkeypatch.setattr(hwrt_onnxruntime, "_ACCURACY", {})
    async with hwrt.Runtime() as rt:
        with pytest.raises(hwrt.AssertionFailedError):
            await rt.run(checked, x, device="ort")


async def test_parity_names_the_node_of_a_planted_fault(monkeypatch):
    text = """g (float[n, 8] x) => (float[n, 8] y) {
        a = MatMul(x, w)  planted = Erf(a)  b = MatMul(planted, w)  y = Softmax(b)
    }"""
    opened = OrtDriver._open
    monkeypatch.setattr(
        OrtDriver, "_open", lambda self, data, x: opened(self, data.replace(b"Erf", b"Sin"), x)
    )
    async with hwrt.Runtime() as rt:
        program = await hwrt.onnx.load(rt, parse(text, w=noise(8, 8)).SerializeToString())
        found = (await parity(rt, program, X, devices=("ort", "cpu"))).first_divergence()
    assert (found.name, found.verdict) == ("planted/Erf", "wrong")


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
async def test_an_encoder_agrees_with_cpu_and_compiles_once(calls, tmp_path, family):
    folder, texts, vectors = write_encoder(tmp_path, family=family), ["a b c", "a", "b c " * 9], []
    async with hwrt.Runtime() as rt:
        for device in ("ort", "cpu"):
            model = await hwrt.llm.load(rt, folder, device=device)
            vectors.append([await model.embed(each) for each in (texts[:1], texts * 20)][1])
    np.testing.assert_allclose(*vectors, atol=1e-5)
    assert calls == ["compile"]


async def test_it_compiles_nothing_unless_it_is_needed(calls, tmp_path):
    config = hwrt.Config.load(scheduler={"measure": True})
    async with hwrt.Runtime(config) as rt:
        program = await hwrt.onnx.load(rt, save(tmp_path, encoder()))
        ids, mask = np.ones((2, 3), int), np.ones((2, 3), np.float32)
        used = {(await rt.run(program, ids, mask)).device_id for _ in range(100)}
    assert "ort:0" not in used and calls == []


@pytest.fixture
def providers(ort, monkeypatch):
    """A build with two more providers, of which TensorRT's does not start. Lists what sessions ask for."""
    asked, real = [], ort.InferenceSession

    def session(model, options, providers, **more):
        asked.append(providers)
        first = providers[0][0].replace("Tensorrt", "CPU")
        return SimpleNamespace(
            run=real(model, options, ["CPUExecutionProvider"]).run, get_providers=lambda: [first]
        )

    names = [f"{name}ExecutionProvider" for name in ("Tensorrt", "Azure", "QNN", "CPU")]
    monkeypatch.setattr(ort, "get_available_providers", lambda: names)
    monkeypatch.setattr(ort, "InferenceSession", session)
    return asked


async def test_each_provider_is_a_device_with_its_own_options(providers, tmp_path):
    text = '[backends.ort.providers.QNNExecutionProvider]\noptions = { Backend_Path = "Htp.dll", level = 3 }'
    (tmp_path / "hwrt.toml").write_text(text)
    async with hwrt.Runtime(hwrt.Config.load(tmp_path / "hwrt.toml")) as rt:
        found = {
            x.device_id: (x.hardware_type, x.capabilities.precision)
            for x in rt.devices
            if "ort" in x.device_id
        }
        assert found == {
            "ort:0": ("cpu", "float32"),
            "ort:1": ("gpu", "float16"),
            "ort:2": ("npu", "float16"),
        }
        assert (await rt.run(bricks.MatMul(), noise(200, 200), noise(200, 200))).device_id == "cpu:0"
        np.testing.assert_array_equal((await rt.run(bricks.Abs(), X, device="ort:2")).output, abs(X))
        options = {"Backend_Path": "Htp.dll", "level": 3}
        assert providers == [[("QNNExecutionProvider", options), "CPUExecutionProvider"]]
        with pytest.raises(hwrt.DeviceUnavailableError, match="TensorrtExecutionProvider did not start"):
            await rt.run(bricks.Abs(), X, device="ort:1")


async def test_a_provider_from_a_package_is_registered_and_asked_for_by_its_device(
    ort, monkeypatch, tmp_path
):
    source = (
        "get_ep_name, get_ep_names, get_library_path = lambda: 'AcmeEp', lambda: ['AcmeEp'], lambda: 'a.so'"
    )
    (tmp_path / "acme_provider.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    found, asked, real = ["CPUExecutionProvider"], [], ort.InferenceSession
    device = SimpleNamespace(ep_name="AcmeEp")
    monkeypatch.setattr(ort, "get_available_providers", lambda: found)
    monkeypatch.setattr(ort, "register_execution_provider_library", lambda name, path: found.append(name))
    monkeypatch.setattr(ort, "get_ep_devices", lambda: [SimpleNamespace(ep_name=found[0]), device])
    monkeypatch.setattr(ort.SessionOptions, "add_provider_for_devices", lambda _, *given: asked.append(given))
    monkeypatch.setattr(real, "get_providers", lambda _: ["AcmeEp"])
    settings = {"packages": ["acme_provider", "missing"], "providers": {"acmeep": {"options": {"level": 3}}}}
    async with hwrt.Runtime(hwrt.Config.load(backends={"ort": settings})) as rt:
        await rt.run(bricks.Abs(), X, device="ort:1")
    assert asked == [([device], {"level": "3"})]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"providers": {"cudaa": {}}}, "'cudaa'"), ({"library_file": "none.so"}, "none.so")],
)
async def test_a_mistake_in_its_settings_is_reported_when_it_opens(settings, message):
    with pytest.raises(hwrt.HwrtError, match=message):
        async with hwrt.Runtime(hwrt.Config.load(backends={"ort": settings})) as rt:
            rt.device("ort")


def test_its_libraries_are_paths_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (config := tmp_path / "hwrt.toml").write_text('[backends.ort]\nlibrary_file = ["a.so", "~/b.so"]')
    files = hwrt.Config.load(config).backends["ort"]["library_file"]
    assert list(files) == [str(tmp_path / "a.so"), str(tmp_path / "home/b.so")]


TELEMETRY = """
import os, sys, hwrt.blocking
def note(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(note)
with hwrt.blocking.Runtime() as rt:
    print(rt.device("ort").device_id, "onnx" in sys.modules)
"""


@pytest.mark.slow
def test_telemetry_is_off_before_the_library_is_imported():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    printed = subprocess.check_output([sys.executable, "-c", TELEMETRY], env=environment, text=True)
    assert printed.split() == ["1", "ort:0", "False"]


def test_the_plugin_is_small():
    assert len((ROOT / "plugins/hwrt-onnxruntime/hwrt_onnxruntime.py").read_text().splitlines()) < 300
