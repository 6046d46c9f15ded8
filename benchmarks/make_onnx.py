#!/usr/bin/env python3
"""Write the ONNX files on which hwrt is compared with ONNX Runtime.

    make_onnx.py FOLDER [NAME ...]

NAME is one of these, by default all. A file that is there already is kept.

    minilm, minilm-int8    Xenova's two files of all-MiniLM-L6-v2
    piper                  Piper's voice en_US-ljspeech-medium, with its phonemes in piper.onnx.json
    resnet50-X, vit-X      X is old or new, for the two exporters of PyTorch
    distilgpt2             with a past, under the names that Optimum gives its inputs and outputs
    bilstm, gru            two layers of 256 units over 128 features, with random weights
    tiny-bert              a BERT of two layers and a width of 16, with random weights
    forest                 scikit-learn's random forest of 100 trees, fitted to made-up data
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
"""The float32 encoders and classifiers, which are timed at fixed shapes."""
ALL_NAMES = (*NAMES, "minilm-int8", "piper", "distilgpt2", "bilstm", "gru", "tiny-bert", "forest")
PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
FEATURES, FOREST_FEATURES = 128, 20
PAST = tuple(f"{layer}.{kind}" for layer in range(6) for kind in ("key", "value"))
"""distilgpt2 takes each as past_key_values.NAME, and gives it as present.NAME."""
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
    if name in PUBLISHED:
        repository, file = PUBLISHED[name]
        for ending in ("", ".json") if name == "piper" else ("",):
            shutil.copyfile(hf_hub_download(repository, file + ending), f"{path}{ending}")
    elif name == "distilgpt2":
        _export_decoder(path)
    elif name in ("bilstm", "gru"):
        _export_recurrent(name, path)
    elif name == "tiny-bert":
        _export_tiny_bert(path)
    elif name == "forest":
        _export_forest(path)
    else:
        _export_classifier(name, path)


def _export_decoder(path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(
                "distilbert/distilgpt2", attn_implementation="eager"
            )

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            cache = DynamicCache()
            for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(keys, values, layer)
            result = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
            return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    new, whole = {0: "batch", 1: "tokens"}, {0: "batch", 1: "total"}
    inputs = {"input_ids": new, "attention_mask": whole, "position_ids": new}
    inputs |= {f"past_key_values.{name}": {0: "batch", 2: "past"} for name in PAST}
    outputs = {"logits": new} | {f"present.{name}": {0: "batch", 2: "total"} for name in PAST}
    ones, past = torch.ones(2, 8, dtype=torch.long), (torch.zeros(2, 12, 5, 64) for _ in PAST)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Step().eval(),
            (ones[:, :3], ones, torch.arange(5, 8).repeat(2, 1), *past),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=17,
            dynamo=False,
        )


def _export_recurrent(name: str, path: Path) -> None:
    import torch

    class States(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            kind = torch.nn.LSTM if name == "bilstm" else torch.nn.GRU
            self.layers = kind(FEATURES, 256, 2, batch_first=True, bidirectional=name == "bilstm")

        def forward(self, features: Any) -> Any:
            return self.layers(features)[0]

    torch.manual_seed(0)
    inputs = {"features": torch.zeros(1, 7, FEATURES)}
    export(States(), path, inputs, {0: "batch", 1: "steps"}, "states", False, 17)


def _export_tiny_bert(path: Path) -> None:
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    module = BertModel(BertConfig(**sizes, attn_implementation="eager"))
    names = "input_ids", "attention_mask", "token_type_ids"
    inputs = {name: torch.ones(2, 7, dtype=torch.long) for name in names}
    export(module, path, inputs, {0: "batch", 1: "tokens"}, "last_hidden_state", False, 17)


def _export_forest(path: Path) -> None:
    from skl2onnx import to_onnx
    from sklearn.datasets import make_regression
    from sklearn.ensemble import RandomForestRegressor

    table, targets = make_regression(2000, FOREST_FEATURES, noise=10, random_state=0)
    forest = RandomForestRegressor(100, random_state=0).fit(table, targets)
    path.write_bytes(to_onnx(forest, table[:1].astype("float32")).SerializeToString())


def _export_classifier(name: str, path: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model, _, exporter = name.partition("-")
    module = AutoModelForImageClassification.from_pretrained(CLASSIFIERS[model])
    inputs, is_new = {"pixel_values": torch.zeros(2, 3, 224, 224)}, exporter == "new"
    export(module, path, inputs, {0: "batch"}, "logits", is_new, None if is_new else OLD_OPSET)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(ALL_NAMES):
        sys.exit(__doc__)
    for each in sys.argv[2:] or ALL_NAMES:
        print(make(Path(sys.argv[1]), each), flush=True)
