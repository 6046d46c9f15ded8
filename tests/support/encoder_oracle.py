"""What sentence-transformers, and transformers under it, give for the tiny encoders.

The figures are kept in encoder_oracle.json, so that `make test` checks them without PyTorch.
`python -m support.encoder_oracle`, run in tests/, records them again.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from support.encoders import FAMILIES, WIDTH, write_encoder, write_json

QUERY = "What is the capital?"
TEXTS = [
    "The cat sat on a mat.",
    "",
    "  Café  PARIS\n東京 ",
    "a [SEP] </s> <pad> dog",
    "a dog, a word; " * 60,
]
"""The last is too long for each of the models."""
MODES = ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

_RECORDED = Path(__file__).with_suffix(".json")
_SETTINGS = "config_sentence_transformers.json"


def merge(name, **content):
    """A change to a folder that sets keys in one of its JSON files."""

    def change(folder):
        path = folder / name
        write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | content)

    return change


def to_vocab_txt(folder):
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in sorted(ids, key=ids.get)))
    (folder / "tokenizer.json").unlink()


def _append_module(folder, kind, config, weights=None):
    modules = json.loads((folder / "modules.json").read_text())
    index = len(modules)
    path, kind = f"{index}_{kind}", f"sentence_transformers.models.{kind}"
    modules.append({"idx": index, "name": str(index), "path": path, "type": kind})
    write_json(folder / "modules.json", modules)
    write_json(folder / path / "config.json", config)
    if weights:
        save_file(weights, folder / path / "model.safetensors")


def _add_dropout_and_layer_norm(folder):
    ramp = np.linspace(0.5, 2, WIDTH, dtype=np.float32)
    _append_module(folder, "Dropout", {"dropout": 0.5})
    _append_module(folder, "LayerNorm", {"dimension": WIDTH}, {"norm.weight": ramp, "norm.bias": 1 - ramp})


def _to_cross_encoder(folder):
    merge(_SETTINGS, model_type="CrossEncoder")(folder)
    merge("2_Dense/config.json", module_output_name="scores")(folder)


def _rank_with_a_prompt(folder):
    merge(_SETTINGS, model_type="CrossEncoder", prompts={"q": "of a "}, default_prompt_name="q")(folder)
    kind = "sentence_transformers.models.Transformer"
    write_json(folder / "modules.json", [{"idx": 0, "name": "0", "path": "", "type": kind}])
    merge("sentence_bert_config.json", transformer_task="sequence-classification")(folder)


def _to_own_folder(folder):
    (inner := folder / "0_Transformer").mkdir()
    for path in list(folder.iterdir()):
        if path.is_file() and path.name != "modules.json":
            path.rename(inner / path.name)
    first, *others = json.loads((folder / "modules.json").read_text())
    write_json(folder / "modules.json", [first | {"path": inner.name}, *others])


def _to_shards(folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(weights)}
    for shard in set(homes.values()):
        save_file({n: weights[n] for n in weights if homes[n] == shard}, folder / shard, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def _as_first_published(weights):
    for name in list(weights):
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        weights[f"bert.{old}"] = weights.pop(name)
    weights["bert.embeddings.position_ids"] = np.arange(64)[None]
    weights["cls.seq_relationship.bias"] = np.ones(2, np.float32)


_IDENTITY, _TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"
_PROMPTS = merge(_SETTINGS, prompts={"query": "what is: ", "other": "a "}, default_prompt_name="query")
_CASED = merge("tokenizer_config.json", do_lower_case=False)

CASES = {
    **{family: {"family": family} for family in FAMILIES},
    **{f"{family} reranking": {"family": family, "kind": "reranking"} for family in FAMILIES},
    **{mode: {"pooling": mode, "normalize": False} for mode in ("mean", *MODES)},
    **{name: {"hidden_act": name} for name in ("relu", "silu", "gelu_new")},
    "modes side by side": {"pooling": {"pooling_mode": ["lasttoken", "mean", "cls"]}},
    "modes as switches": {
        "pooling": {f"pooling_mode_{mode}": True for mode in ("mean_tokens", "max_tokens", "cls_token")}
    },
    "mpnet at far distances": {"family": "mpnet", "context": 200},
    "no modules": {"pooling": None},
    "dense": {"pooling": "cls", "dense": 8},
    "layer norm": {"normalize": False, "change": _add_dropout_and_layer_norm},
    "prompt": {"change": _PROMPTS},
    **{
        f"{mode} without the prompt": {
            "pooling": {"pooling_mode": mode, "include_prompt": False},
            "normalize": False,
            "change": _PROMPTS,
        }
        for mode in ("mean", *MODES)
    },
    "truncate_dim": {"change": merge(_SETTINGS, truncate_dim=8)},
    "shorter than its positions": {"change": merge("sentence_bert_config.json", max_seq_length=20)},
    "cased": {"change": _CASED},
    "lower case first": {
        "family": "roberta",
        "change": merge("sentence_bert_config.json", do_lower_case=True),
    },
    "vocab.txt": {"change": to_vocab_txt},
    "vocab.txt of mpnet": {"family": "mpnet", "kind": "reranking", "change": to_vocab_txt},
    "vocab.txt for pairs": {"kind": "reranking", "change": to_vocab_txt},
    "transformer in a folder": {"change": _to_own_folder},
    "shards": {"change": _to_shards},
    "first names": {"pooling": None, "edit": _as_first_published, "architectures": ["BertForMaskedLM"]},
    "prompt for pairs": {"kind": "reranking", "change": _rank_with_a_prompt},
    "logits": {"kind": "reranking", "sbert_ce_default_activation_function": _IDENTITY},
    "newer activation": {"kind": "reranking", "sentence_transformers": {"activation_fn": _TANH}},
    "cross encoder of modules": {"dense": 1, "normalize": False, "change": _to_cross_encoder},
}


def write_case(folder, name):
    options = dict(CASES[name])
    change = options.pop("change", lambda folder: None)
    change(write_encoder(folder, **options))
    return folder


def digest(output):
    """Scores as they are, and of each vector its length and its parts along three random directions."""
    if output.ndim == 1:
        return output.astype(float)
    directions = np.random.RandomState(0).randn(output.shape[1], 3) / np.sqrt(output.shape[1])
    return np.column_stack([np.linalg.norm(output, axis=1), output @ directions])


async def answers(model):
    """What hwrt gives where `ask_about` asks the oracle."""
    if model.kind == "embedding":
        return digest(await model.embed(TEXTS, truncate=True))
    return np.concatenate([await model.rerank(query, TEXTS, truncate=True) for query in (QUERY, TEXTS[-1])])


def import_oracle():
    return pytest.importorskip("sentence_transformers", reason="needs its oracle: run `make oracles`")


def ask(folder, texts, queries=None):
    """Vectors, or with queries the scores of each with each text."""
    if queries is None:
        return import_oracle().SentenceTransformer(str(folder), device="cpu").encode(texts)
    model = import_oracle().CrossEncoder(str(folder), device="cpu")
    return model.predict([(query, text) for query in queries for text in texts])


def ask_about(name):
    reranks = CASES[name].get("kind") == "reranking" or name.startswith("cross encoder")
    with tempfile.TemporaryDirectory() as folder:
        return digest(ask(write_case(Path(folder), name), TEXTS, [QUERY, TEXTS[-1]] if reranks else None))


def recorded():
    return json.loads(_RECORDED.read_text())


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(ask_about(name).round(6).tolist())}" for name in CASES]
    _RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
