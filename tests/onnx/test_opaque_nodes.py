"""Nodes that hwrt cannot import run on `ort`, and give what a bare session gives."""

import numpy as np
import onnx
import pytest

import hwrt
from hwrt.observe import parity
from support import noise
from support.onnx_files import parse, save

TABLE = noise(120, 6)
CLASSES = (TABLE[:, 0] > 0).astype(int) + (TABLE[:, 1] > 0.5)
WORDS = np.array(["the cat sat", "a dog ran far", "cats and dogs", "the dog sat"] * 3)


def assert_as_in_onnx_runtime(ort, model, feed, output):
    expected = ort.InferenceSession(model.SerializeToString()).run(None, feed)
    for found, right in zip(output.values(), expected, strict=True):
        assert type(found) is type(right)
        if isinstance(right, list):
            assert found == [pytest.approx(each, abs=1e-6) for each in right]
        elif right.dtype.kind == "f":
            np.testing.assert_allclose(found, right, 1e-5, 1e-6, strict=True)
        else:
            np.testing.assert_array_equal(found, right, strict=True)


def scikit_learn_model(name):
    skl2onnx = pytest.importorskip("skl2onnx", reason="needs skl2onnx: run `make oracles`")
    from skl2onnx.common import data_types as types
    from sklearn import ensemble, feature_extraction, linear_model, preprocessing, svm
    from sklearn.pipeline import make_pipeline

    def converted(steps, x, y, kind=None, **options):
        inputs = [("X", kind or types.FloatTensorType([None, TABLE.shape[1]]))]
        return skl2onnx.convert_sklearn(make_pipeline(*steps).fit(x, y), initial_types=inputs, **options)

    forest, scaler = ensemble.RandomForestClassifier(5, random_state=0), preprocessing.StandardScaler()
    text, ridge, labels = types.StringTensorType([None, 1]), linear_model.Ridge(), [0, 1, 1, 0] * 3
    if name == "forest":
        return converted([forest], TABLE, CLASSES), TABLE
    if name == "named classes":
        return converted([scaler, forest], TABLE, np.array(["a", "b", "é"])[CLASSES]), TABLE
    if name == "numbers alone":
        return converted([scaler, svm.SVR()], TABLE, CLASSES), TABLE
    if name == "categories":
        return converted([preprocessing.OneHotEncoder(), ridge], WORDS[:, None], labels, text), WORDS[
            :, None
        ].tolist()
    if name == "texts":
        steps = [counter := feature_extraction.text.TfidfVectorizer(), linear_model.LogisticRegression()]
        return converted(steps, WORDS, labels, text, options={id(counter): {"locale": "C"}}), WORDS[:, None]
    pairs = types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([1]))
    steps = [feature_extraction.DictVectorizer(sparse=False), ridge]
    return converted(steps, [{"a": 1.0, "b": 2.0}, {"a": 3.0}], [0, 1], pairs), {"a": 2.0}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forest", "named classes", "numbers alone", "categories", "texts", "dicts"])
async def test_a_model_from_scikit_learn_runs_on_ort_with_no_device_named(ort, name):
    model, x = scikit_learn_model(name)
    async with hwrt.Runtime() as rt:
        program = await hwrt.onnx.load(rt, model.SerializeToString())
        for given in (x, x) if name == "dicts" else (x, x[:3], x[:1]):
            result = await rt.run(program, {"X": given})
            assert result.devices == ("ort:0",)
            assert_as_in_onnx_runtime(ort, model, {"X": given}, result.output)
        on_cpu = await rt.run(program, {"X": x}, device="cpu", fallback=True)
        assert "cpu:0" in on_cpu.devices
        assert_as_in_onnx_runtime(ort, model, {"X": x}, on_cpu.output)


SPLIT = """g (string[n] text, float[4] x) => (float[m] y, string[n, k] words) {
    words, counts = StringSplit(text)
    present = NonZero(counts)
    rows = Cast<to = 1>(present)
    flat = ReduceSum<keepdims = 0>(rows, zero)
    total = ReduceSum(x)
    y = Mul(flat, total)
}"""


async def test_sizes_may_be_known_only_after_an_opaque_node_and_it_compiles_once(ort, monkeypatch):
    model, opened, session = parse(SPLIT, 20, zero=np.array([0])), [], ort.InferenceSession
    texts = [["a b", "", "c d e"], ["one"], ["", "x y", "z", "w"]]
    feeds = [{"text": np.array(each, object), "x": noise(4)} for each in texts]
    async with hwrt.Runtime() as rt:
        program = await hwrt.onnx.load(rt, model.SerializeToString())
        assert str(program.inputs[0]) == "text: tensor(string)[n]"
        with monkeypatch.context() as patch:
            patch.setattr(ort, "InferenceSession", lambda *x, **y: opened.append(x) or session(*x, **y))
            results = [await rt.run(program, feed) for feed in feeds]
        with pytest.raises(hwrt.InvalidInputError, match=r"'text' does not fit .* it takes str"):
            await rt.run(program, [1, 2], noise(4))
        kept = (await rt.run(program, feeds[0], keep=True)).output
        assert isinstance(kept["y"], hwrt.Tensor) and kept["words"][2, 2] == "e"
    assert len(opened) == 1 and set(results[0].devices) == {"ort:0", "cpu:0"}
    for feed, result in zip(feeds, results, strict=True):
        assert_as_in_onnx_runtime(ort, model, feed, result.output)


INVERSE = """g (float[n, n] x) => (float[n, n] y) {
    shifted = Add(x, one)
    first = com.microsoft.Inverse(shifted)
    doubled = Add(first, first)
    second = com.microsoft.Inverse(doubled)
    y = Sub(second, one)
}"""


def inverse():
    return parse(INVERSE, imports=', "com.microsoft": 1', one=np.float32(1))


async def test_opaque_nodes_of_unknown_types_alternate_with_hwrts_own(ort):
    async with hwrt.Runtime() as rt:
        program = await hwrt.onnx.load(rt, inverse().SerializeToString())
        x = np.eye(5, dtype=np.float32) * 3
        np.testing.assert_allclose((await rt.run(program, x)).output["y"], (x + 1) / 2 - 1, atol=1e-5)
        assert [graph.nodes[0].brick.name for graph in program.graphs].count("Inverse") == 2


async def test_a_failure_in_an_opaque_node_is_the_callers_and_not_the_devices(ort):
    model = parse("g (string[n] x) => (float[n] y) { y = Cast<to = 1>(x) }")
    async with hwrt.Runtime() as rt:
        program = await hwrt.onnx.load(rt, model.SerializeToString())
        for _ in range(12):
            with pytest.raises(hwrt.InvalidInputError, match="ONNXRuntimeError"):
                await rt.run(program, ["no number"])
        assert (await rt.run(program, ["1.5"])).output["y"].tolist() == [1.5]
        assert rt.health()["ort:0"].faults == 0


async def test_weights_of_an_opaque_node_are_read_only_from_the_models_folder(ort, tmp_path):
    weights = {"large": noise(40, 40), "small": np.arange(3, dtype=np.complex64)}
    text = "g (float[40, 40] x) => (float[40, 40] y) { i = com.microsoft.Inverse(large) y = MatMul(x, i) }"
    model = parse(text, imports=', "com.microsoft": 1', **weights)
    onnx.save(
        model, path := tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    async with hwrt.Runtime() as rt:
        found = (await rt.run(await hwrt.onnx.load(rt, path), weights["large"])).output["y"]
        np.testing.assert_allclose(found, np.eye(40), atol=1e-3)
        model = onnx.load(path, load_external_data=False)
        model.graph.node[0].input[0] = "small"
        del model.graph.initializer[0]
        model.graph.initializer[0].external_data[0].value = "../data"
        with pytest.raises(hwrt.ModelError, match="outside the model's folder"):
            await hwrt.onnx.load(rt, save(tmp_path / "below", model))


@pytest.mark.parametrize("given", [[70000], [1.5], [[1]], ["1"]], ids=str)
async def test_a_value_that_does_not_fit_an_opaque_input_is_an_error(ort, given):
    model = parse("g (int16[n] x) => (int16[n] y) { y = Add(x, x) }")
    async with hwrt.Runtime() as rt:
        program = await hwrt.onnx.load(rt, model.SerializeToString())
        np.testing.assert_array_equal((await rt.run(program, [3])).output["y"], np.int16([6]), strict=True)
        with pytest.raises(hwrt.InvalidInputError, match=r"does not fit x: tensor\(int16\)"):
            await rt.run(program, given)


async def test_opaque_ports_that_no_node_touches(ort):
    text = "g (string[n] unused, int16[1] same, float[1] x) => (float[1] y, int16[1] same, string[2] labels)"
    model = parse(text + " { y = Neg(x) }", labels=np.array(["a", "é"], object))
    async with hwrt.Runtime() as rt:
        output = (await rt.run(await hwrt.onnx.load(rt, model.SerializeToString()), ["a"], [7], [2.0])).output
    assert {name: x.tolist() for name, x in output.items()} == {"y": [-2], "same": [7], "labels": ["a", "é"]}


def scaled_scores():
    text = """g (float[n, 2] x) => (seq(map(int64, float)) y) {
        scores = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [3.0, 4.0]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 6]>(scores)
    }"""
    return parse(text, imports=', "ai.onnx.ml": 1').SerializeToString()


async def test_a_classical_operator_compiles_once_and_can_be_compared_with_hwrts_own(ort, monkeypatch):
    opened, session = [], ort.InferenceSession
    monkeypatch.setattr(ort, "InferenceSession", lambda *x, **y: opened.append(x) or session(*x, **y))
    async with hwrt.Runtime() as rt:
        program = await hwrt.onnx.load(rt, scaled_scores())
        for rows in (1, 3, 1, 8):
            result = await rt.run(program, np.full((rows, 2), 2, np.float32))
            assert (result.output["y"], result.devices) == ([{5: 3, 6: 0}] * rows, ("ort:0",))
        assert len(opened) == 2
        assert (await parity(rt, program, noise(4, 2), devices=("ort", "cpu"), fallback=True)).is_equivalent()


CUSTOM = parse("g (float[n] x) => (float[n] y) { y = acme.Magic(x) }", imports=', "acme": 1')


@pytest.mark.parametrize(
    ("model", "advice"),
    [(inverse(), "hwrt-onnxruntime runs such nodes"), (CUSTOM, "hwrt-onnxruntime runs custom operators")],
    ids=["known", "custom"],
)
async def test_with_no_backend_to_take_a_node_the_error_names_the_plugin(rt, model, advice):
    with pytest.raises(hwrt.ModelError, match=f"(?s)needs what hwrt lacks.*{advice}.*pip install"):
        await hwrt.onnx.load(rt, model.SerializeToString())


async def test_a_backend_that_declines_or_is_not_named_is_in_the_error(ort):
    async with hwrt.Runtime() as rt:
        with pytest.raises(
            hwrt.ModelError, match=r"ort:0 declines it too: acme\.Magic: ONNX Runtime has no such"
        ):
            await hwrt.onnx.load(rt, CUSTOM.SerializeToString())
        with pytest.raises(hwrt.ModelError, match=r"ort:0 can run that\. Name it"):
            await hwrt.onnx.load(rt, inverse().SerializeToString(), device="cpu")
        assert await hwrt.onnx.load(rt, inverse().SerializeToString(), device=["cpu", "ort"])
