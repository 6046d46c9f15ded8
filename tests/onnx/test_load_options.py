"""What `load` takes besides a path: bytes, folders, the config's names, and options that edit the graph."""

import numpy as np
import onnx
import pytest
from onnx import helper

import hwrt
from support.onnx_files import TABLE, WEIGHT, encoded, encoder, parse, save

IDS, MASK = np.array([[3, 99, 0]]), np.ones((1, 3), np.float32)
X = np.array([1, -2], np.float32)


@pytest.fixture
def rt(module_rt):
    return module_rt


def affine():
    graph = "g (float[n] x) => (float[n] y) { Scaled = Mul(x, Gain) y = Add(Scaled, bias) }"
    model = parse(graph, Gain=np.array([2], np.float32), bias=np.array([1, 1], np.float32))
    model.graph.initializer[1].name = model.graph.node[1].input[1] = "head.bias"
    return model


async def outputs_of(rt, program, *inputs):
    return {name: x.tolist() for name, x in (await rt.run(program, *inputs, device="cpu")).output.items()}


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
async def test_bytes_are_loaded_and_not_kept(rt, kind):
    data = bytearray(encoder().SerializeToString())
    program = await hwrt.onnx.load(rt, data if kind is bytearray else kind(data))
    data[:] = bytes(len(data))
    assert program.path is None
    output = (await rt.run(program, IDS, MASK, device="cpu")).output
    np.testing.assert_allclose(output["pooled"], encoded(IDS, MASK), atol=1e-4)


async def test_bytes_have_no_external_data_and_no_revision(rt, tmp_path):
    onnx.save(encoder(), tmp_path / "a.onnx", save_as_external_data=True, location="a.data")
    with pytest.raises(hwrt.ModelError, match="bytes have no folder"):
        await hwrt.onnx.load(rt, (tmp_path / "a.onnx").read_bytes())
    for source in (b"x", tmp_path / "a.onnx"):
        with pytest.raises(hwrt.HwrtError, match="no revision"):
            await hwrt.onnx.load(rt, source, revision="v1")


async def test_a_folder_means_its_only_file_or_the_usual_one(rt, tmp_path):
    path = save(tmp_path, affine(), "a.onnx")
    (tmp_path / "._a.onnx").write_bytes(b"attributes")
    assert (await hwrt.onnx.load(rt, tmp_path)).path == path
    save(tmp_path, affine(), "b.onnx")
    with pytest.raises(hwrt.ModelError, match=r"has 2 ONNX files.* of: a\.onnx, b\.onnx"):
        await hwrt.onnx.load(rt, tmp_path)
    path = save(tmp_path / "onnx", affine())
    assert (await hwrt.onnx.load(rt, str(tmp_path))).path == path


async def test_the_metadata_is_the_files(rt):
    model = affine()
    model.producer_name, model.model_version = "exporter", 3
    helper.set_model_props(model, {"sample_rate": "22050"})
    metadata = (await hwrt.onnx.load(rt, model.SerializeToString(), outputs="Scaled")).metadata
    assert (metadata.producer_name, metadata.model_version, metadata.graph_name) == ("exporter", 3, "g")
    assert (metadata.metadata_props, metadata.opsets) == ({"sample_rate": "22050"}, {"ai.onnx": 18})
    assert metadata.initializers == ("Gain", "head.bias")


async def test_chosen_outputs_drop_the_inputs_and_operators_that_they_do_not_need(rt):
    model = encoder()
    model.graph.node[-1].op_type = "Unheard"
    program = await hwrt.onnx.load(rt, model.SerializeToString(), outputs=["length", "hidden"])
    assert [port.name for port in (*program.inputs, *program.outputs)] == ["ids", "length", "hidden"]
    output = (await rt.run(program, IDS, device="cpu")).output
    assert output["length"] == 3
    np.testing.assert_allclose(output["hidden"], TABLE[IDS] @ WEIGHT, atol=1e-4)


async def test_a_chosen_output_keeps_what_its_branches_read(rt):
    graph = """g (float[2] x, bool c) => (float[2] z) {
        twice = Add(x, x)
        y = If(c) <then_branch = a () => (float[2] p) { p = Neg(twice) },
                   else_branch = b () => (float[2] q) { q = Mul(x, w) }>
        z = Relu(y)
    }"""
    program = await hwrt.onnx.load(rt, parse(graph, w=X).SerializeToString(), outputs="y")
    assert await outputs_of(rt, program, X, np.array(True)) == {"y": [-2, 4]}
    assert await outputs_of(rt, program, X, np.array(False)) == {"y": [1, 4]}


async def test_initializers_are_replaced_or_become_inputs(rt):
    data, bias = affine().SerializeToString(), np.array([10.0, 20.0])
    program = await hwrt.onnx.load(rt, data, initializers={"head.bias": bias}, as_inputs="Gain")
    bias[:] = 0
    assert await outputs_of(rt, program, {"x": X, "Gain": [3]}) == {"y": [13, 14]}
    constant = await hwrt.onnx.load(rt, data, initializers={"x": [1, 2], "Gain": 5})
    assert await outputs_of(rt, constant) == {"y": [6, 11]}


async def test_a_seed_repeats_the_draws_of_each_run(rt):
    data = parse("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }").SerializeToString()
    programs = [await hwrt.onnx.load(rt, data, seed=seed) for seed in (1, 1, 2)]
    first, again, other = [[await outputs_of(rt, each, X) for _ in range(2)] for each in programs]
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "scaled"}, "The nearest are 'Scaled'"),
        ({"outputs": []}, "outputs is empty"),
        ({"outputs": ["y", "y"]}, "twice"),
        ({"outputs": [0]}, "takes names"),
        ({"initializers": {"bias": 1}}, "The nearest are 'head.bias'"),
        ({"initializers": {"head.bias": [1, 2, 3]}}, r"has the shape \[3\], but the model takes \[2\]"),
        ({"initializers": {"Gain": "2"}}, "convert it"),
        ({"initializers": [1]}, "is a dict"),
        ({"initializers": {"Gain": 1}, "as_inputs": "Gain"}, "in both"),
        ({"seed": -1}, "seed is an integer"),
    ],
)
async def test_an_option_that_does_not_fit_is_refused(rt, options, message):
    with pytest.raises(hwrt.InvalidInputError, match=message):
        await hwrt.onnx.load(rt, affine().SerializeToString(), **options)


def configured(folder, table):
    save(folder, affine())
    (folder / "hwrt.toml").write_text(f'[models.Line]\nsource = "model.onnx"\n{table}')
    return hwrt.Config.load(folder / "hwrt.toml")


def test_the_config_names_a_model_and_arguments_override_it(tmp_path):
    table = 'device = "simd"\noutputs = ["Scaled", "y"]\ninitializers = { Gain = 3, "head.bias" = [0, 0.5] }'
    with hwrt.blocking.Runtime(configured(tmp_path, table)) as rt:

        def run(*inputs, **options):
            result = rt.run(rt.load_onnx("LINE", **options), X, *inputs)
            return result.device_id, [x.tolist() for x in result.output.values()]

        assert run() == ("simd:0", [[3, -6], [3, -5.5]])
        assert run(device="cpu", outputs="y", initializers={"Gain": 1}) == ("cpu:0", [[1, -1.5]])
        assert run([4], outputs="y", as_inputs="Gain")[1] == [[4, -7.5]]
        assert rt.load_onnx((tmp_path / "model.onnx").read_bytes()).metadata.graph_name == "g"
        with pytest.raises(hwrt.ModelError, match=r"'lime' is not a file.* config \(line\)"):
            rt.load_onnx("lime")
        with pytest.raises(hwrt.ModelError, match=r"models\.line sets outputs, so it is an ONNX model"):
            rt.load("line")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("initializers = { head.bias = 1 }", "needs quotes"),
        ("initializers = { Gain = [[1], [1, 2]] }", "initializers.Gain cannot be"),
        ('initializers = { Gain = "1,5" }', "it is a number"),
        ("initialisers = { Gain = 1 }", "The nearest is 'initializers'"),
        ("outputs = []", "outputs is empty"),
        ('outputs = "y"\ncontext = 5', "outputs is for an ONNX model, and context is not"),
    ],
)
def test_a_table_that_cannot_be_right_is_a_config_error(tmp_path, table, message):
    with pytest.raises(hwrt.ConfigError, match=message):
        configured(tmp_path, table)


async def test_a_language_models_key_is_not_ignored(tmp_path):
    async with hwrt.Runtime(configured(tmp_path, 'weights = "q8_0"')) as rt:
        with pytest.raises(hwrt.ModelError, match=r"models\.line sets weights"):
            await hwrt.onnx.load(rt, "line")
