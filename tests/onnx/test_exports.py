"""What both of PyTorch's exporters write agrees with ONNX Runtime, at sizes that they did not see."""

import runpy

import numpy as np
import pytest

import hwrt
from support import ROOT, oracle
from support.onnx_files import normal

pytestmark = pytest.mark.slow

export = runpy.run_path(str(ROOT / "benchmarks/make_onnx.py"))["export"]

EXPORTS = {
    ("old", 11, "eager"): "bert vit swin dinov2 resnet bit mobilenet efficientnet convnext unet signal",
    ("old", 14, "eager"): "mpnet deberta t5 recurrent",
    ("old", 14, "sdpa"): "distilbert roberta clip",
    ("old", 20, "sdpa"): "bert vit",
    ("old", 20, "eager"): "bit convnext unet",
    ("new", 18, "eager"): "unet",
    ("new", 20, "sdpa"): "encoder vit",
    ("new", 23, "sdpa"): "bert",
}


def texts(rows, tokens):
    mask = np.ones((rows, tokens), np.int64)
    mask[-1, -2:] = 0
    return {"input_ids": np.random.default_rng(rows).integers(3, 100, mask.shape), "attention_mask": mask}


def images(rows, height=32, width=32):
    return {"pixel_values": normal(rows, 3, height, width)}


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("name", "exporter", "opset", "attention"),
    [(name, *way) for way, names in EXPORTS.items() for name in names.split()],
)
async def test_an_export_agrees_with_onnx_runtime(rt, tmp_path, name, exporter, opset, attention):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    oracle.import_transformers()
    import torch

    from support import torch_modules

    if name in torch_modules.TEXT:
        axes, (seen, *others) = {0: "batch", 1: "tokens"}, (texts(2, 7), texts(3, 12), texts(1, 3))
    elif name in torch_modules.ONE_SIZE:
        axes, (seen, *others) = {0: "batch"}, (images(2), images(3))
    else:
        axes, (seen, *others) = {0: "batch", 2: "height", 3: "width"}, (images(2), images(3, 48, 40))
    path, example = tmp_path / "model.onnx", {key: torch.from_numpy(x) for key, x in seen.items()}
    module = torch_modules.make(name, attention)
    export(module, path, example, axes, "last_hidden_state", exporter == "new", opset)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, program = onnxruntime.InferenceSession(path, options), await hwrt.onnx.load(rt, path)
    for inputs in others:
        [expected] = session.run(None, inputs)
        assert expected.std() > 0.01
        for device in ("cpu", "simd"):
            [found] = (await rt.run(program, inputs, device=device)).output.values()
            np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max(), strict=True)
