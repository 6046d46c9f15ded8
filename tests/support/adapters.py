"""LoRA adapters with random values, written by hand or by PEFT."""

import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hwrt import convert

PREFIX = "base_model.model."
TARGETS = ("q_proj", "v_proj", "down_proj")


def write_adapter(folder, base, targets=TARGETS, seed=0, size=0.1, edit=None, **settings):
    """An adapter for the checkpoint in `base`, as PEFT saves one. It has the rank 4 and the scale 2."""
    random, tensors = np.random.default_rng(seed), {}
    for name, weight in weights_in(base).items():
        module = name.removesuffix(".weight")
        if module.endswith(tuple(targets)):
            tensors[f"{PREFIX}{module}.lora_A.weight"] = random.normal(0, 0.3, (4, weight.shape[1])).astype(
                "f"
            )
            tensors[f"{PREFIX}{module}.lora_B.weight"] = random.normal(0, size, (len(weight), 4)).astype("f")
    if edit:
        edit(tensors)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": list(targets)}
    folder.mkdir(parents=True, exist_ok=True)
    config |= {"base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def weights_in(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {name: convert(values, "float32") for file in files for name, values in load_file(file).items()}


def merging(*adapters):
    """Return an `edit` for `write_checkpoint` that adds what `write_adapter` wrote."""

    def edit(weights):
        for folder in adapters:
            factors = load_file(folder / "adapter_model.safetensors")
            for key in (key for key in factors if key.endswith(".lora_A.weight")):
                name = key.removeprefix(PREFIX).replace(".lora_A", "")
                delta = 2 * factors[key.replace("lora_A", "lora_B")] @ factors[key]
                weights[name] = convert(weights[name], "float32") + delta

    return edit


def train(model, folder, **settings):
    """Give a model of transformers an adapter with random values, save that, and return PEFT's model."""
    peft = pytest.importorskip("peft", reason="needs PEFT: run `make oracles`")
    import torch

    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter += 0.05 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()
