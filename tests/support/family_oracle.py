"""What transformers and llama.cpp give for the models of `support.families`.

`python -m support.family_oracle`, run in tests/, records them again. It needs llama-cpp-python, and in
LLAMA_CPP_SOURCE the folder of llama.cpp's source, for its converter.
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from support import families
from support.checkpoints import IDS
from support.families import ANSWER_TOKENS, FAMILIES, IN_BOTH_FORMATS, PROMPT_TOKENS, layouts
from support.oracle import import_transformers

# The converter knows only real tokenizers, so the tiny models get none.
_CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
prepare = TextModel.prepare_metadata
def without_vocabulary(self, vocab_only):
    self.set_vocab = lambda: self.gguf_writer.add_tokenizer_model("none")
    prepare(self, vocab_only)
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
TextModel.prepare_metadata = without_vocabulary
source, *jobs = sys.argv[1:]
for folder, target, kind in zip(jobs[::3], jobs[1::3], jobs[2::3]):
    sys.argv = ["convert", folder, "--outfile", target, "--outtype", kind]
    sys.argv += ["--no-mtp"] * ("qwen3_5" in open(folder + "/config.json").read())
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def class_of(config):
    return getattr(import_transformers(), config["architectures"][0])


def saved_shapes(config, folder):
    """The tensors in which transformers saves a model of this config."""
    kind, plain = (
        class_of(config),
        {key: value for key, value in config.items() if key != "quantization_config"},
    )
    kind(kind.config_class(**copy.deepcopy(plain))).save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    for name in [name for name in shapes if plain != config and name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = shapes.pop(name)
        shapes[f"{name}_scales"] = [experts, outputs, inputs // 32]
        shapes[f"{name}_blocks"] = [experts, outputs, inputs // 32, 16]
    return shapes


def load(folder):
    """transformers' model in float32. Only its eager attention has soft caps."""
    kind = class_of(json.loads((folder / "config.json").read_text()))
    import torch

    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not (report["missing_keys"] or report["unexpected_keys"]), report
    return model.float()


def table(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(-1).numpy()


def _chosen(table, ids):
    return table[np.arange(len(ids) - 1), ids[1:]].round(5).tolist()


def count_routes(model, ids):
    """How many of `ids` go to each expert, in each layer that has experts."""
    counts = []

    def count(module, inputs, keywords):
        chosen = next(each for each in (*inputs, *keywords.values()) if not each.is_floating_point())
        counts.append(chosen.flatten().bincount(minlength=module.num_experts).tolist())

    stacks = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(count, with_kwargs=True) for module in stacks]
    table(model, ids)
    for hook in hooks:
        hook.remove()
    return counts


def ask(folder):
    """The log-probabilities and routes of IDS, and a greedy answer whose every token has a whole pass."""
    model, tokens, logprobs = load(folder), IDS[:PROMPT_TOKENS], []
    for _ in range(ANSWER_TOKENS):
        row = table(model, tokens)[-1]
        tokens, logprobs = [*tokens, int(row.argmax())], [*logprobs, round(row.max(), 5)]
    return {
        "logprobs": _chosen(table(model, IDS), IDS),
        "routes": count_routes(model, IDS),
        "answer": {"tokens": tokens[PROMPT_TOKENS:], "logprobs": logprobs},
    }


def convert(folders, kind="f32"):
    """Write each folder's model as model.gguf beside it, with llama.cpp's converter."""
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("needs llama.cpp's converter: set LLAMA_CPP_SOURCE")
    targets = [folder.with_name(f"{folder.name}.gguf") for folder in folders]
    jobs = [each for pair in zip(folders, targets, strict=True) for each in (*pair, kind)]
    run = subprocess.run([sys.executable, "-c", _CONVERT, source, *jobs], capture_output=True, text=True)
    assert not run.returncode, run.stderr[-3000:]
    return targets


def ask_peer(path):
    """llama.cpp's log-probabilities of IDS, with a float32 cache."""
    llama_cpp = pytest.importorskip("llama_cpp", reason="needs llama-cpp-python")
    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch, options.flash_attn_type = 256, 1, 1, 0
    options.type_k, options.type_v = exact.values()
    context, batch = (
        llama_cpp.llama_init_from_model(model, options),
        llama_cpp.llama_batch_init(len(IDS), 0, 1),
    )
    batch.n_tokens = len(IDS)
    for at, token in enumerate(IDS):
        batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = (
            token,
            at,
            1,
            0,
            True,
        )
    assert llama_cpp.llama_decode(context, batch) == 0
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(IDS), families.VOCABULARY))
    logprobs = _chosen(llama_cpp.Llama.logits_to_logprobs(logits).astype(float), IDS)
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return {"logprobs": logprobs}


def _record(root):
    found = {}
    for name, config in FAMILIES.items():
        shapes = saved_shapes(config, root / "saved" / name)
        found[name] = {"shapes": layouts["collapsed"](shapes)} | ask(
            families.write_model(root / name, config, shapes)
        )
    for name, path in zip(IN_BOTH_FORMATS, convert([root / name for name in IN_BOTH_FORMATS]), strict=True):
        layout = layouts["read"](path)
        layouts["write"](path, layout, families.in_float32)
        found[name]["gguf"] = layout | ask_peer(path)
    lines = [f"{json.dumps(name)}: {json.dumps(each, separators=(',', ':'))}" for name, each in found.items()]
    families.RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        _record(Path(root))
