"""What sentence-transformers, and transformers under it, give for the tiny encoders.

The figures are kept in encoder_oracle.json, so that `make test` checks them without PyTorch.
`python -m support.encoder_oracle`, run in tests/, records them again.
"""

import json
import tempfile
import warnings
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from support.encoder_decoders import RERANK, write_decoder
from support.encoders import FAMILIES, HEADS, INNER, LAYERS, WIDTH, write_encoder, write_json

QUERY = "What is the capital?"
TEXTS = [
    "The cat sat on a mat.",
    "",
    "  Café  PARIS\n東京 ",
    "a [SEP] </s> <pad> dog",
    "a dog, a word; " * 60,
]
"""The last is too long for each of the models."""
PAIRS = [(QUERY, TEXTS[0]), (TEXTS[-1], TEXTS[2]), (TEXTS[-1], TEXTS[-1])]
TAGGED = [TEXTS[0] + TEXTS[2] + TEXTS[3], TEXTS[-1]]
AGGREGATIONS = ("none", "simple", "first", "average", "max")
MODES = ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

_IN_FLOAT32 = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}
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


def _score_by_one_token(folder):
    merge("1_LogitScore/config.json", false_token_id=None)(folder)
    merge("sentence_bert_config.json", processing_kwargs={"chat_template": {"add_generation_prompt": True}})(
        folder
    )


def _to_new_nomic_names(weights):
    renamed = {"encoder.": "", "emb_ln": "embeddings.LayerNorm", "attn.out_proj": "self_attn.o_proj"}
    renamed |= {"fc11": "up_proj", "fc12": "gate_proj", "fc2": "down_proj"}
    renamed |= {"norm1": "post_attention_layernorm", "norm2": "post_mlp_layernorm"}
    for name in list(weights):
        values = weights.pop(name)
        for old, new in renamed.items():
            name = name.replace(old, new)
        parts = zip("qkv", np.split(values, 3), strict=True) if "Wqkv" in name else [("", values)]
        weights |= {name.replace("attn.Wqkv", f"self_attn.{letter}_proj"): part for letter, part in parts}


NOMIC_SETTINGS = {
    "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
    "activation_function": "swiglu",
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_layer": LAYERS,
    "n_inner": INNER,
    "n_positions": 8192,
    **dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "rotary_scaling_factor": None,
    "layer_norm_epsilon": 1e-3,
}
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
    **{
        f"{family} {kind}": {"family": family, "kind": kind}
        for family in FAMILIES
        for kind in ("classification", "token_classification")
    },
    "several labels": {"kind": "classification", "problem_type": "multi_label_classification"},
    "regression": {"kind": "classification", "problem_type": "regression"},
    "modernbert with biases": {
        "family": "modernbert",
        "kind": "classification",
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
        "classifier_pooling": "mean",
        "classifier_activation": "silu",
        "hidden_activation": "gelu_pytorch_tanh",
    },
    "modernbert as published": {
        "family": "modernbert",
        "num_hidden_layers": 4,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 500.0,
        "local_rope_theta": 20.0,
        "local_attention": 5,
        "hidden_activation": "silu",
        "pooling": "cls",
    },
    "modernbert with layer types": {
        "family": "modernbert",
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 30.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
        },
        "pooling": "lasttoken",
    },
    "nomic_bert as published": {"family": "nomic_bert", **NOMIC_SETTINGS},
    "nomic_bert with transformers' names": {
        "family": "nomic_bert",
        "edit": _to_new_nomic_names,
        "head_dim": 16,
        "hidden_act": "gelu",
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    },
    "deberta with a convolution": {
        "family": "deberta-v2",
        "kind": "reranking",
        "conv_kernel_size": 3,
        "conv_act": "gelu",
        "share_att_key": False,
        "pos_att_type": "c2p|p2c",
        "type_vocab_size": 2,
        "pooler_hidden_act": "tanh",
    },
    "deberta without buckets": {
        "family": "deberta-v2",
        "position_buckets": -1,
        "max_relative_positions": 10,
        "pos_att_type": ["p2c"],
        "norm_rel_ebd": "none",
        "share_att_key": False,
        "conv_kernel_size": 5,
        "conv_groups": 4,
    },
    "deberta with near buckets": {
        "family": "deberta-v2",
        "position_buckets": 7,
        "max_relative_positions": 20,
        "pos_att_type": ["c2p"],
    },
    "deberta without distances": {
        "family": "deberta-v2",
        "relative_attention": False,
        "position_biased_input": True,
        "embedding_size": 16,
    },
}

_RERANKER = {"kind": "reranking", "template": RERANK}
_GEMMA = {
    "family": "gemma3_text",
    "task": "TextModel",
    "prefix": "",
    "use_bidirectional_attention": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_local_base_freq": 40.0,
    "query_pre_attn_scalar": 24,
}
DECODERS = {
    "qwen3 embedding": {"modules": "lasttoken", "prefix": "", "change": _PROMPTS},
    "qwen3 embedding with a head": {"modules": "lasttoken", "tie_word_embeddings": False},
    "qwen3 layers alone": {"task": "Model", "prefix": ""},
    "qwen2 in both directions": {"family": "qwen2", "modules": "mean", "is_causal": False},
    "mistral embedding": {
        "family": "mistral",
        "task": "Model",
        "modules": "weightedmean",
        "sliding_window": 6,
    },
    "mistral in both directions": {
        "family": "mistral",
        "modules": "mean",
        "sliding_window": 6,
        "is_causal": False,
    },
    "llama embedding": {
        "family": "llama",
        "modules": "lasttoken",
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0},
    },
    "gemma embedding": _GEMMA | {"modules": "mean", "dense": 8, "sliding_window": 9, "change": _PROMPTS},
    "qwen3 reranking": _RERANKER | {"modules": "LogitScore"},
    "qwen3 reranking by one token": _RERANKER | {"modules": "LogitScore", "change": _score_by_one_token},
    "qwen3 reranking by its template": _RERANKER | {"tie_word_embeddings": False},
    "qwen3 reranking by a head": _RERANKER | {"task": "ForSequenceClassification"},
    "qwen3 reranking without a template": _RERANKER | {"task": "ForSequenceClassification", "template": None},
    "qwen3 classification": {
        "kind": "classification",
        "task": "ForSequenceClassification",
        "id2label": dict(enumerate("abc")),
    },
    "qwen3 token_classification": {"kind": "token_classification", "task": "ForTokenClassification"},
}
CASES |= DECODERS


def write_case(folder, name):
    options = dict(CASES[name])
    change = options.pop("change", lambda folder: None)
    if name in DECODERS:
        options.pop("kind", None)
    change((write_decoder if name in DECODERS else write_encoder)(folder, **options))
    return folder


def digest(output):
    """Scores as they are, and of each vector its length and its parts along three random directions."""
    if output.ndim == 1:
        return output.astype(float)
    directions = np.random.RandomState(0).randn(output.shape[1], 3) / np.sqrt(output.shape[1])
    return np.column_stack([np.linalg.norm(output, axis=1), output @ directions])


def _digest_entities(entities):
    """How many there are, and sums of their labels, scores and offsets that depend on their order."""
    rows = np.array([(sum(label.encode()), *rest) for label, *rest in entities], float).reshape(-1, 4)
    return [len(rows), *np.cos(np.arange(len(rows))) @ np.cos(rows)]


async def answers(model):
    """What hwrt gives where `ask_about` asks the oracle."""
    if model.kind == "embedding":
        return digest(await model.embed(TEXTS, truncate=True))
    if model.kind == "classification":
        results = await model.classify([*TEXTS, *PAIRS], truncate=True)
        return np.array([list(each.scores.values()) for each in results])
    if model.kind == "token_classification":
        options = {"truncate": True, "ignore_labels": []}
        results = [await model.classify(TAGGED, aggregation=each, **options) for each in AGGREGATIONS]
        return np.array(
            [_digest_entities([astuple(e)[:4] for e in r.entities]) for own in results for r in own]
        )
    return np.concatenate([await model.rerank(query, TEXTS, truncate=True) for query in (QUERY, TEXTS[-1])])


def import_oracle():
    return pytest.importorskip("sentence_transformers", reason="needs its oracle: run `make oracles`")


def ask(folder, texts, queries=None):
    """Vectors, or with queries the scores of each with each text."""
    if queries is None:
        return import_oracle().SentenceTransformer(str(folder), **_IN_FLOAT32).encode(texts)
    model = import_oracle().CrossEncoder(str(folder), **_IN_FLOAT32)
    return model.predict([(query, text) for query in queries for text in texts])


def _pipeline(task, folder):
    import_oracle()
    from transformers import pipeline

    return pipeline(task, str(folder), device="cpu", dtype="float32")


def ask_for_scores(folder, texts):
    """The score of each label for each text or pair, from transformers' pipeline."""
    pipeline = _pipeline("text-classification", folder)
    given = [text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]} for text in texts]
    results = [
        {each["label"]: each["score"] for each in own} for own in pipeline(given, top_k=None, truncation=True)
    ]
    return np.array(
        [[scores[label] for label in pipeline.model.config.id2label.values()] for scores in results]
    )


def ask_for_entities(folder, texts):
    """For each aggregation and each text, the label, score, start and end of every entity."""
    pipeline, results = _pipeline("token-classification", folder), []
    with warnings.catch_warnings(action="ignore"):  # It says that it guesses where words start.
        for aggregation in AGGREGATIONS:
            results += pipeline(texts, aggregation_strategy=aggregation, ignore_labels=[])
    return [
        [(e.get("entity_group") or e["entity"], e["score"], e["start"], e["end"]) for e in own]
        for own in results
    ]


def ask_about(name):
    kind = "reranking" if name.startswith("cross encoder") else CASES[name].get("kind")
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_case(Path(temporary), name)
        if kind == "classification":
            return ask_for_scores(folder, [*TEXTS, *PAIRS])
        if kind == "token_classification":
            return np.array([_digest_entities(each) for each in ask_for_entities(folder, TAGGED)])
        return digest(ask(folder, TEXTS, [QUERY, TEXTS[-1]] if kind == "reranking" else None))


def recorded():
    return json.loads(_RECORDED.read_text())


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(ask_about(name).round(6).tolist())}" for name in CASES]
    _RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
