"""Tiny random encoders, in the files of transformers and sentence-transformers, the same on every machine."""

import json
import string

import numpy as np
import tokenizers
from safetensors.numpy import save_file

FAMILIES = ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert", "nomic_bert", "deberta-v2")
WIDTH, INNER, LAYERS, HEADS = 32, 64, 2, 4
CONTEXT = 64
WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "on",
    "mat",
    "what",
    "is",
    "capital",
    "of",
    "france",
    "paris",
    "word",
]
"""One token each for `bert`, `distilbert` and `mpnet`, where any other word takes one for each letter."""

_CLASSES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "distilbert": "DistilBert",
    "mpnet": "MPNet",
    "modernbert": "ModernBert",
    "nomic_bert": "NomicBert",
    "deberta-v2": "DebertaV2",
}
_TASKS = {
    "embedding": "Model",
    "reranking": "ForSequenceClassification",
    "classification": "ForSequenceClassification",
    "token_classification": "ForTokenClassification",
}
LABELS = {
    "classification": ("bad", "fair", "good"),
    "token_classification": ("O", "B-PER", "I-PER", "B-LOC", "I-LOC"),
}
_DEFAULTS = {
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {"local_attention": 8, "norm_eps": 1e-3, "pad_token_id": 0},
    "deberta-v2": {
        "relative_attention": True,
        "position_biased_input": False,
        "position_buckets": 16,
        "pos_att_type": ["p2c", "c2p"],
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
    },
}
_BERT_PARTS = [
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
]
_PARTS = {
    "distilbert": [
        *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
        *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ],
    "mpnet": [*(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm", *_BERT_PARTS[5:]],
    "deberta-v2": [*(f"{part}_proj" for part in _BERT_PARTS[:3]), *_BERT_PARTS[3:]],
}
_CLASSIFIERS = {
    "bert": ("bert.pooler.dense", "classifier"),
    "distilbert": ("pre_classifier", "classifier"),
    "nomic_bert": ("nomic_bert.pooler.dense", "classifier"),
    "deberta-v2": ("pooler.dense", "classifier"),
}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_encoder(
    folder,
    kind="embedding",
    family="bert",
    *,
    context=CONTEXT,
    pooling="mean",
    dense=None,
    normalize=True,
    edit=None,
    **settings,
):
    """`kind` is a model's. `pooling` is a mode, a whole config, or None for no modules.json.

    `dense` is the width of a Dense module, `edit` changes the weights, and `settings` go into config.json.
    """
    folder.mkdir(parents=True, exist_ok=True)
    positions = context + (2 if family in ("roberta", "xlm-roberta", "mpnet") else 0)
    sizes = {"vocab_size": _write_tokenizer(folder, family, context), "max_position_embeddings": positions}
    if family == "distilbert":
        sizes |= {"dim": WIDTH, "hidden_dim": INNER, "n_layers": LAYERS, "n_heads": HEADS}
    else:
        sizes |= {"hidden_size": WIDTH, "intermediate_size": INNER, "layer_norm_eps": 1e-3}
        sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    config = {"model_type": family, "architectures": [_CLASSES[family] + _TASKS[kind]], **sizes}
    config |= (
        {"id2label": dict(enumerate(LABELS.get(kind, ["LABEL_0"])))} | _DEFAULTS.get(family, {}) | settings
    )
    write_json(folder / "config.json", config)

    weights = random_weights(_shapes(family, kind, config))
    if edit:
        edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if kind == "embedding" and pooling is not None:
        write_modules(folder, pooling, dense, normalize, context)
    return folder


def with_biases(parts):
    return {f"{part}.{end}": shape[:size] for part, shape in parts.items() for end, size in _ENDS}


_ENDS = (("weight", 2), ("bias", 1))


def _shapes(family, kind, config):
    own = {"modernbert": _modernbert_shapes, "nomic_bert": _nomic_shapes, "deberta-v2": _deberta_shapes}
    shapes = own[family](config) if family in own else _bert_shapes(family, config)
    if kind == "embedding":
        return shapes | with_biases(
            {} if family in (*own, "distilbert") else {"pooler.dense": (WIDTH, WIDTH)}
        )
    prefix = {"modernbert": "model", "deberta-v2": "deberta"}.get(family, family.removeprefix("xlm-"))
    shapes, last = (
        {f"{prefix}.{name}": shape for name, shape in shapes.items()},
        (len(config["id2label"]), WIDTH),
    )
    if family == "modernbert":
        head = _parts({"head.dense": (WIDTH, WIDTH)}, config.get("classifier_bias"))
        return (
            shapes
            | head
            | _parts({"head.norm": (WIDTH,)}, config.get("norm_bias"))
            | with_biases({"classifier": last})
        )
    if kind == "token_classification":
        return shapes | with_biases({"classifier": last})
    first, second = _CLASSIFIERS.get(family, ("classifier.dense", "classifier.out_proj"))
    return shapes | with_biases({first: (WIDTH, WIDTH), second: last})


def _parts(parts, has_biases):
    return with_biases(parts) if has_biases else {f"{part}.weight": shape for part, shape in parts.items()}


def _bert_shapes(family, config):
    tables = {"word": config["vocab_size"], "position": config["max_position_embeddings"]}
    tables |= {} if family in _PARTS else {"token_type": config.get("type_vocab_size", 2)}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items()}
    shapes |= {"encoder.relative_attention_bias.weight": (32, HEADS)} if family == "mpnet" else {}
    parts, stack = {"embeddings.LayerNorm": (WIDTH,)}, "transformer" if family == "distilbert" else "encoder"
    sizes = [*[(WIDTH, WIDTH)] * 4, (WIDTH,), (INNER, WIDTH), (WIDTH, INNER), (WIDTH,)]
    for index in range(config.get("num_hidden_layers", LAYERS)):
        names = (f"{stack}.layer.{index}.{part}" for part in _PARTS.get(family, _BERT_PARTS))
        parts |= dict(zip(names, sizes, strict=True))
    return shapes | with_biases(parts)


def _deberta_shapes(config):
    shapes, parts, size = _bert_shapes("deberta-v2", config), {}, config.get("embedding_size", WIDTH)
    tables = {"word": config["vocab_size"], "token_type": config.get("type_vocab_size")}
    tables["position"] = config["position_biased_input"] and config["max_position_embeddings"]
    del shapes["embeddings.position_embeddings.weight"]
    shapes |= {f"embeddings.{name}_embeddings.weight": (rows, size) for name, rows in tables.items() if rows}
    shapes |= {"embeddings.embed_proj.weight": (WIDTH, size)} if size != WIDTH else {}
    if config["relative_attention"]:
        spans = (
            config["position_buckets"],
            config.get("max_relative_positions", 0),
            config["max_position_embeddings"],
        )
        shapes["encoder.rel_embeddings.weight"] = (2 * next(span for span in spans if span > 0), WIDTH)
        for term, role in (("c2p", "key"), ("p2c", "query")):
            if term in config["pos_att_type"] and not config["share_att_key"]:
                parts |= {
                    f"encoder.layer.{at}.attention.self.pos_{role}_proj": (WIDTH, WIDTH)
                    for at in range(LAYERS)
                }
    parts |= {"encoder.LayerNorm": (WIDTH,)} if config["norm_rel_ebd"] == "layer_norm" else {}
    if taps := config.get("conv_kernel_size"):
        parts |= {"encoder.conv.conv": (WIDTH, WIDTH), "encoder.conv.LayerNorm": (WIDTH,)}
    kernel = (
        {"encoder.conv.conv.weight": (WIDTH, WIDTH // config.get("conv_groups", 1), taps)} if taps else {}
    )
    return shapes | with_biases(parts) | kernel


def _modernbert_shapes(config):
    shapes = {"embeddings.tok_embeddings.weight": (config["vocab_size"], WIDTH)}
    norms = ["embeddings.norm", "final_norm"]
    for index in range(config["num_hidden_layers"]):
        own = f"layers.{index}"
        norms += [f"{own}.mlp_norm", *[f"{own}.attn_norm"] * bool(index)]
        attention = {f"{own}.attn.Wqkv": (3 * WIDTH, WIDTH), f"{own}.attn.Wo": (WIDTH, WIDTH)}
        mlp = {f"{own}.mlp.Wi": (2 * INNER, WIDTH), f"{own}.mlp.Wo": (WIDTH, INNER)}
        shapes |= _parts(attention, config.get("attention_bias")) | _parts(mlp, config.get("mlp_bias"))
    return shapes | _parts(dict.fromkeys(norms, (WIDTH,)), config.get("norm_bias"))


def _nomic_shapes(config):
    """Under the published names, which transformers writes too."""
    heads = HEADS * config.get("head_dim", WIDTH // HEADS)
    parts = {
        "embeddings.word_embeddings": (config["vocab_size"], WIDTH),
        "embeddings.token_type_embeddings": (2, WIDTH),
    }
    products = {"attn.Wqkv": (3 * heads, WIDTH), "attn.out_proj": (WIDTH, heads), "mlp.fc2": (WIDTH, INNER)}
    products |= dict.fromkeys(("mlp.fc11", "mlp.fc12"), (INNER, WIDTH))
    parts |= {
        f"encoder.layers.{at}.{part}": shape for at in range(LAYERS) for part, shape in products.items()
    }
    norms = ["emb_ln", *(f"encoder.layers.{at}.norm{number}" for at in range(LAYERS) for number in (1, 2))]
    return _parts(parts, False) | with_biases(dict.fromkeys(norms, (WIDTH,)))


def random_weights(shapes):
    random, weights = np.random.RandomState(1), {}
    for name, shape in shapes.items():
        values = random.randn(*shape) * (1.2 / np.sqrt(shape[1]) if shape[1:] else 0.2)
        weights[name] = (values + (not shape[1:] and name.endswith("weight"))).astype(np.float32)
    return weights


def write_modules(folder, pooling, dense, normalize, context):
    if isinstance(pooling, str):
        pooling = {"pooling_mode": pooling}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH} | pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": context, "do_lower_case": False})
    kinds = ["Transformer", "Pooling", *["Dense"] * bool(dense), *["Normalize"] * normalize]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    if dense:
        tanh = "torch.nn.modules.activation.Tanh"
        config = {"in_features": WIDTH, "out_features": dense, "bias": True, "activation_function": tanh}
        write_json(folder / "2_Dense/config.json", config)
        save_file(
            random_weights(with_biases({"linear": (dense, WIDTH)})), folder / "2_Dense/model.safetensors"
        )


def _write_tokenizer(folder, family, context):
    """Each family's own kind: word pieces, bytes or a unigram model. Returns the size of its vocabulary."""
    models, pre, processors = tokenizers.models, tokenizers.pre_tokenizers, tokenizers.processors
    is_bert, letters = family not in ("roberta", "xlm-roberta", "mpnet"), string.ascii_letters + string.digits
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    if not is_bert:
        special = ["<s>", "<pad>", "</s>", "[UNK]" if family == "mpnet" else "<unk>", "<mask>"]

    def numbered(pieces):
        return {piece: id for id, piece in enumerate(dict.fromkeys([*special, *pieces]))}

    if family in ("roberta", "modernbert"):
        tokenizer = tokenizers.Tokenizer(models.BPE(numbered(sorted(pre.ByteLevel.alphabet())), []))
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    elif family in ("xlm-roberta", "deberta-v2"):
        pieces = numbered(["▁", *letters, *string.punctuation, *(f"▁{word}" for word in WORDS)])
        tokenizer = tokenizers.Tokenizer(
            models.Unigram([(piece, -1.0) for piece in pieces], 1 if is_bert else 3)
        )
        tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
    else:
        pieces = numbered([*letters, *string.punctuation, *(f"##{each}" for each in letters), *WORDS])
        tokenizer = tokenizers.Tokenizer(models.WordPiece(pieces, unk_token="[UNK]"))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
        tokenizer.pre_tokenizer, tokenizer.decoder = pre.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    tokenizer.post_processor = (
        processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        if is_bert
        else processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    )
    tokenizer.add_special_tokens(special)
    # Published files have these, and neither may take effect.
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(folder / "tokenizer.json"))
    name = {"modernbert": "PreTrainedTokenizerFast", "nomic_bert": "BertTokenizer"}.get(family)
    config = {"tokenizer_class": name or f"{_CLASSES[family]}Tokenizer", "model_max_length": context}
    if family == "modernbert":
        config |= {"pad_token": "[PAD]", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / "tokenizer_config.json", config)
    return tokenizer.get_vocab_size()
