"""The tiny encoders in GGUF, laid out as llama.cpp's converter does, and what llama.cpp gives for them.

The figures are kept in encoder_gguf.json. `python -m support.encoder_gguf`, run in tests/ with
llama-cpp-python installed, records them again.
"""

import json
import tempfile
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import load_file

from support.encoder_decoders import HEAD_SIZE, KV_HEADS, MERGES, TOKENS
from support.encoder_oracle import QUERY, digest, write_case
from support.encoders import CONTEXT, HEADS, INNER, WIDTH, random_weights
from support.gguf_files import sentencepiece

TEXTS = ["The cat sat on a mat.", "Café PARIS, what is a word?"]
RERANK = "<|im_start|>Q: {query} D: {document}<|im_end|>"

_EPS, _ROPE, _WINDOW = "attention.layer_norm_epsilon", "rope.freq_base", "attention.sliding_window"
_BERT = {"attention.causal": False, _EPS: 1e-3}
_DECODER = {
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": 1e-3,
    _ROPE: 300.0,
}
_MODERN = _BERT | {_ROPE: 500.0, f"{_ROPE}_swa": 20.0, _WINDOW: 5, f"{_WINDOW}_pattern": 2}
_LABELS = "classifier.output_labels"

CASES = {
    "bert": ("bert", "bert", _BERT | {"pooling_type": 1}),
    "bert by its first token": ("distilbert", "bert", _BERT | {"pooling_type": 2}),
    "bert reranking": ("bert reranking", "bert", _BERT | {_LABELS: ["LABEL_0"]}),
    "nomic-bert": ("nomic_bert", "nomic-bert", _BERT | {"pooling_type": 1, _ROPE: 1000.0}),
    "modern-bert": (
        "modernbert as published",
        "modern-bert",
        _MODERN | {"pooling_type": 2, "hidden_activation": "silu"},
    ),
    "modern-bert classification": (
        "modernbert classification",
        "modern-bert",
        _MODERN | {_LABELS: ["bad", "fair", "good"]},
    ),
    "qwen3": ("qwen3 embedding", "qwen3", _DECODER | {"pooling_type": 3}),
    "qwen3 reranking": ("qwen3 reranking", "qwen3", _DECODER | {"pooling_type": 4, _LABELS: ["yes", "no"]}),
    "gemma-embedding": (
        "gemma embedding",
        "gemma-embedding",
        _DECODER | {"pooling_type": 1, _WINDOW: 9, f"{_WINDOW}_pattern": 2, f"{_ROPE}_swa": 40.0},
    ),
}
"""The case of `encoder_oracle` that gives its weights, its architecture, and its own settings."""

_RECORDED = Path(__file__).with_suffix(".json")
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output", "head.dense": "cls", "head.norm": "cls.norm"}


def write_case_gguf(folder, name, has_dense=True, **metadata):
    """`metadata` has further settings, by their keys without the architecture's name."""
    case, architecture, settings = CASES[name]
    source = write_case(folder / "source", case)
    layers = json.loads((source / "config.json").read_text()).get("num_hidden_layers", 2)
    sizes = {"block_count": layers, "context_length": CONTEXT, "embedding_length": WIDTH}
    sizes |= {"feed_forward_length": INNER, "attention.head_count": HEADS}
    tensors, vocabulary = (
        _tensors(source, architecture, layers, _LABELS in settings),
        _vocabulary(source, architecture),
    )
    if architecture == "gemma-embedding":
        rows = {"token_embd.weight": (len(vocabulary["tokenizer.ggml.tokens"]), WIDTH)}
        tensors |= random_weights(rows | {"dense_2.weight": (INNER, WIDTH), "dense_3.weight": (WIDTH, INNER)})
        sizes |= {
            "dense_2_feat_in": WIDTH,
            "dense_2_feat_out": INNER,
            "dense_3_feat_in": INNER,
            "dense_3_feat_out": WIDTH,
        }
    if not has_dense:
        tensors = {tensor: values for tensor, values in tensors.items() if not tensor.startswith("dense_")}
    if name == "qwen3 reranking":
        tensors["cls.output.weight"] = tensors["token_embd.weight"][[TOKENS.index("yes"), TOKENS.index("no")]]
        vocabulary["tokenizer.chat_template.rerank"] = RERANK

    writer = gguf.GGUFWriter(folder / "tiny.gguf", architecture)
    own = {f"{architecture}.{key}": value for key, value in (sizes | settings | metadata).items()}
    for key, value in (own | vocabulary).items():
        if value is not None and not key.startswith("llama."):
            writer.add_key_value(
                key,
                value,
                gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value),
            )
    for tensor, values in tensors.items():
        writer.add_tensor(tensor, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "tiny.gguf"


def _tensors(source, architecture, layers, has_head):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, layers), {}
    for stored, values in load_file(source / "model.safetensors").items():
        part, _, kind = stored.removeprefix("bert.").rpartition(".")
        if part in _HEAD:
            tensors |= {f"{_HEAD[part]}.{kind}": values} if has_head else {}
        else:
            theirs = (
                names.get_name(part)
                or names.get_name(f"model.{part}")
                or names.get_name(part.removeprefix("model."))
            )
            tensors[f"{theirs}.{kind}"] = values
    return tensors


def _vocabulary(source, architecture):
    if architecture == "gemma-embedding":
        return sentencepiece() | {"tokenizer.ggml.add_eos_token": True}
    library = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    ids, special = library.get_vocab(), library.get_added_tokens_decoder()
    tokens = sorted(ids, key=ids.get)
    keys = {
        "token_type": [3 if ids[token] in special else 1 for token in tokens],
        "model": "gpt2",
        "tokens": tokens,
    }
    if architecture == "qwen3":
        keys |= {
            "pre": "qwen2",
            "merges": list(map(" ".join, MERGES)),
            "eos_token_id": 0,
            "bos_token_id": 0,
            "add_eos_token": True,
        }
    elif architecture == "modern-bert":
        keys |= {
            "pre": "modern-bert",
            "merges": ["[ M"],
            "bos_token_id": 2,
            "eos_token_id": 3,
            "seperator_token_id": 3,
        }
        keys |= {"tokens": [*tokens[:4], "[M", *tokens[5:]], "token_type": [3] * 4 + [1] * len(tokens[4:])}
        keys |= dict.fromkeys(("add_bos_token", "add_eos_token", "add_sep_token"), True)
    else:
        marked = [t if ids[t] in special else t[2:] if t.startswith("##") else f"▁{t}" for t in tokens]
        keys |= {"model": "bert", "tokens": marked, "token_type_count": 2, "unknown_token_id": 1}
        keys |= {"bos_token_id": 2, "seperator_token_id": 3, "mask_token_id": 4}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


async def answers(model):
    """What hwrt gives where `_ask` asks llama.cpp."""
    if model.kind == "reranking":
        return await model.rerank(QUERY, TEXTS)
    output = (await model.encode(TEXTS)).output
    return digest(output) if model.kind == "embedding" else output


def _ask(name, path):
    import llama_cpp

    has_head = _LABELS in CASES[name][2]
    pooling = llama_cpp.LLAMA_POOLING_TYPE_RANK if has_head else llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED
    peer = llama_cpp.Llama(
        str(path), embedding=True, pooling_type=pooling, n_ctx=256, n_threads_batch=1, verbose=False
    )
    form = {"bert reranking": "{query}[SEP]{document}", "qwen3 reranking": RERANK}.get(name, "{document}")
    count, rows = len(CASES[name][2][_LABELS]) if has_head else WIDTH, []
    for text in TEXTS:
        tokens = peer.tokenize(form.format(query=QUERY, document=text).encode(), form != RERANK, special=True)
        peer._batch.reset()
        peer._batch.add_sequence(tokens, 0, logits_all=False)
        peer._ctx.kv_cache_clear()
        peer._ctx.decode(peer._batch)
        rows.append(llama_cpp.llama_get_embeddings_seq(peer.ctx, 0)[:count])
    if has_head:
        return np.array(rows)[:, 0] if name.endswith("reranking") else np.array(rows)
    return digest(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def recorded():
    return json.loads(_RECORDED.read_text())


if __name__ == "__main__":
    lines = []
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            figures = _ask(name, write_case_gguf(Path(folder), name))
        lines.append(f"{json.dumps(name)}: {json.dumps(figures.round(5).tolist())}")
    _RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
