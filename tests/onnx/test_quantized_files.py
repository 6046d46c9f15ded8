"""Whole files from ONNX Runtime's quantiser, and a published one, against ONNX Runtime.

A value that is nearly midway between two steps may round either way, and that step then spreads. So most
inputs must agree to float32's rounding, and the others must be closer than quantising leaves them.
"""

import runpy

import numpy as np
import onnx
import pytest

import hwrt
from support import ROOT, oracle
from support.onnx_files import normal

pytestmark = pytest.mark.slow

make_onnx = runpy.run_path(str(ROOT / "benchmarks/make_onnx.py"))


def texts(rows, tokens):
    ids = np.random.default_rng([rows, tokens]).integers(3, 100, (rows, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def images(rows, width):
    return {"pixel_values": normal(rows, 3, 32, width)}


def inputs_for(name):
    if name == "bert":
        return [texts(*shape) for shape in ((2, 7), (1, 3), (1, 9), (3, 4), (1, 5))]
    return [images(*shape) for shape in ((2, 32), (1, 40), (1, 32), (1, 48), (1, 64))]


@pytest.fixture(scope="module")
def runtime():
    runtime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    runtime.disable_telemetry_events()
    return runtime


def session_of(runtime, path, fuses=True):
    options = runtime.SessionOptions()
    if not fuses:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # Else its sums saturate without VNNI.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    return runtime.InferenceSession(path, options)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    oracle.import_transformers()
    import torch

    from support import torch_modules

    folder = tmp_path_factory.mktemp("exports")

    def path_of(name):
        if not (path := folder / f"{name}.onnx").exists():
            axes = {0: "batch", 1: "tokens"} if name == "bert" else {0: "batch", 3: "width"}
            example = {key: torch.from_numpy(x) for key, x in inputs_for(name)[0].items()}
            module = torch_modules.make(name, "eager")
            make_onnx["export"](module, path, example, axes, "last_hidden_state", False, 17)
        return path

    return path_of


def quantize(form, source, target, examples):
    from onnxruntime import quantization

    kinds, formats = quantization.QuantType, quantization.QuantFormat
    form, *options = form.split()
    written = formats.QDQ if form == "qdq" or "qdq" in options else formats.QOperator
    if form == "optimised":
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(source), "bert", opt_level=0).save_model_to_file(
            str(source := target.with_stem("fused"))
        )
    if form in ("dynamic", "optimised"):
        weights = kinds.QUInt8 if "unsigned" in options else kinds.QInt8
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            source, target, None, "channels" in options, False, weights, extra_options=extra
        )
    elif form == "4-bit":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        operators = ("MatMul",) if "qdq" in options else ("MatMul", "Gather")
        packer = MatMulNBitsQuantizer(
            onnx.load(source), block_size=16, quant_format=written, op_types_to_quantize=operators
        )
        packer.process()
        packer.model.save_model_to_file(str(target))
    else:
        reader = type("Reader", (), {"get_next": lambda self, rest=iter(examples): next(rest, None)})()  # noqa: B008
        activations = kinds.QInt8 if "signed" in options else kinds.QUInt8
        quantization.quantize_static(
            source, target, reader, written, per_channel="channels" in options, activation_type=activations
        )


FILES = [
    ("bert", "dynamic channels"),
    ("bert", "qdq"),
    ("bert", "4-bit"),
    ("resnet", "qdq channels"),
    ("resnet", "operators"),
]
MORE_FILES = [
    ("mobilenet", "operators channels"),
    ("bert", "optimised"),
    ("bert", "qdq signed channels"),
    ("bert", "operators"),
    ("bert", "4-bit qdq"),
    ("resnet", "dynamic unsigned"),
    ("mobilenet", "qdq signed channels"),
    ("efficientnet", "qdq channels"),
]


@pytest.mark.parametrize(
    ("name", "form"), [*FILES, *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in MORE_FILES)]
)
async def test_what_the_quantiser_writes_gives_what_onnx_runtime_does(
    rt, runtime, exported, tmp_path, name, form
):
    feeds, path = inputs_for(name), tmp_path / "quantized.onnx"
    quantize(form, exported(name), path, feeds)
    # In place of a softmax between Q and DQ, ONNX Runtime would put an operator that is 1/255 too low.
    fuses = not (name == "bert" and form.startswith("qdq"))
    session, floats = session_of(runtime, path, fuses), session_of(runtime, exported(name))
    program = await hwrt.onnx.load(rt, path)
    for device in ("cpu", "simd"):
        shares = []
        for feed in feeds:
            [expected], [exact] = session.run(None, feed), floats.run(None, feed)
            [found] = (await rt.run(program, feed, device=device)).output.values()
            assert found.shape == expected.shape
            shares.append(np.linalg.norm(found - expected) / np.linalg.norm(exact - expected))
        assert np.median(shares) < 1e-3 and max(shares) < 1, (device, shares)
    largest = max(np.prod(each.dims) for each in onnx.load(exported(name)).graph.initializer)
    for node in program.graphs[-1].nodes:
        assert node.brick.name not in ("Linear", "FusedLinear", "Conv2d", "FusedConv2d")
        if node.inputs[0].is_constant and node.brick.name == "DequantizeLinear":
            assert node.outputs[0].spec.size < largest / 4, f"{node} makes floats of a weight"


async def test_the_published_int8_minilm_gives_what_onnx_runtime_does(rt, runtime):
    try:
        path = make_onnx["make"](ROOT / "build/onnx", "minilm-int8")
    except OSError as error:
        pytest.skip(f"needs a model from the hub: {error}")
    session, program, errors = session_of(runtime, path), await hwrt.onnx.load(rt, path), []
    for shape in [*((1, tokens) for tokens in range(3, 12)), (4, 60)]:
        feed = texts(*shape) | {"token_type_ids": np.zeros(shape, np.int64)}
        [expected], [found] = session.run(None, feed), (await rt.run(program, feed)).output.values()
        errors.append(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    assert np.median(errors) < 1e-5 and max(errors) < 0.1, errors
    weights = sum(value.spec.nbytes for value in program.graphs[-1].constants)
    assert weights < 1.02 * path.stat().st_size
