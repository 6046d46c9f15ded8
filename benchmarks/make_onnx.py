#!/usr/bin/env python3
"""Write the ONNX files on which hwrt is compared with ONNX Runtime.

    make_onnx.py FOLDER [NAME ...]

NAME is minilm, or resnet50 or vit followed by -old or -new, for the two exporters of PyTorch. The default is
all five. A file that is there already is kept.
"""

import shutil
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

CLASSIFIERS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
NAMES = ("minilm", *(f"{model}-{exporter}" for model in CLASSIFIERS for exporter in ("old", "new")))
OLD_OPSET = 14
"""Before LayerNormalization and Gelu, which then arrive in pieces."""


def export(
    module: Any,
    path: Path,
    inputs: Mapping[str, Any],
    axes: Mapping[int, str],
    output: str,
    dynamo: bool,
    opset: int | None = None,
) -> None:
    """Export a module that takes `inputs` by name, each with the dynamic `axes`, and gives one output."""
    import torch

    class Wrapper(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *given: Any) -> Any:
            result = self.model(**dict(zip(inputs, given, strict=True)))
            return result if isinstance(result, torch.Tensor) else result[output]

    sizes = dict(axes)
    dynamic = {"dynamic_shapes": ((sizes,) * len(inputs),)} if dynamo else {}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Wrapper().eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=[output],
            dynamic_axes=None if dynamo else dict.fromkeys(inputs, sizes),
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **dynamic,
        )


def make(folder: Path, name: str) -> Path:
    """The path of `name`.onnx in `folder`, which is written unless it is there."""
    path = folder / f"{name}.onnx"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _write(name, Path(scratch) / path.name)
        for file in sorted(Path(scratch).iterdir(), reverse=True):  # The model comes after its data.
            file.rename(folder / file.name)
    return path


def _write(name: str, path: Path) -> None:
    if name == "minilm":
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        return
    import torch
    from transformers import AutoModelForImageClassification

    model, _, exporter = name.partition("-")
    module = AutoModelForImageClassification.from_pretrained(CLASSIFIERS[model])
    inputs, is_new = {"pixel_values": torch.zeros(2, 3, 224, 224)}, exporter == "new"
    export(module, path, inputs, {0: "batch"}, "logits", is_new, None if is_new else OLD_OPSET)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(NAMES):
        sys.exit(__doc__)
    for each in sys.argv[2:] or NAMES:
        print(make(Path(sys.argv[1]), each), flush=True)
