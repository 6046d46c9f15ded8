"""Three models from the hub agree with ONNX Runtime, at several sizes of their dynamic axes."""

import runpy

import numpy as np
import pytest

import hwrt
from support import ROOT, oracle
from support.onnx_files import normal

pytestmark = pytest.mark.slow

make_onnx = runpy.run_path(str(ROOT / "benchmarks/make_onnx.py"))


def texts():
    """Padded batches, up to the model's last position."""
    for rows, tokens in ((1, 1), (3, 17), (8, 64), (1, 512)):
        draw, at = np.random.default_rng(tokens), np.arange(tokens)
        lengths = np.array([tokens, *draw.integers(1, tokens + 1, rows - 1)])[:, None]
        yield {
            "input_ids": draw.integers(0, 30522, (rows, tokens)),
            "attention_mask": (at < lengths).astype(np.int64),
            "token_type_ids": (at > lengths // 2).astype(np.int64),
        }


def images():
    return ({"pixel_values": normal(batch, 3, 224, 224)} for batch in (1, 3))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in ("minilm", "resnet50-new")))
        for name in make_onnx["NAMES"]
    ],
)
async def test_it_agrees_with_onnx_runtime_to_a_thousandth_of_the_largest_output(rt, name):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    oracle.import_transformers()
    try:
        path = make_onnx["make"](ROOT / "build/onnx", name)
    except OSError as error:
        pytest.skip(f"needs a model from the hub: {error}")
    session, program = onnxruntime.InferenceSession(path), await hwrt.onnx.load(rt, path)
    for inputs in texts() if name == "minilm" else images():
        [expected] = session.run(None, inputs)
        for device in ("cpu", "simd"):
            result = await rt.run(program, inputs, device=device)
            [found] = result.output.values()
            assert (found.shape, result.devices) == (expected.shape, (f"{device}:0",))
            error = np.abs(found - expected).max() / np.abs(expected).max()
            print(f"{name} on {device}, giving {found.shape}: {error:.1e}")
            assert error <= 1e-3
