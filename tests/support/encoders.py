"""Tiny random encoders, in the files of transformers and sentence-transformers, the same on every machine."""

import json
import string

import numpy as np
import tokenizers
from safetensors.numpy import save_file

FAMILIES = ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet")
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
}
_CLASSIFIERS = {"bert": ("bert.pooler.dense", "classifier"), "distilbert": ("pre_classifier", "classifier")}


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
    """`kind` is "embedding" or "reranking". `pooling` is a mode, a whole config, or None for no modules.json.

    `dense` is the width of a Dense module, `edit` changes the weights, and `settings` go into config.json.
    """
    folder.mkdir(parents=True, exist_ok=True)
    positions = context + (0 if family in ("bert", "distilbert") else 2)
    sizes = {"vocab_size": _write_tokenizer(folder, family, context), "max_position_embeddings": positions}
    if family == "distilbert":
        sizes |= {"dim": WIDTH, "hidden_dim": INNER, "n_layers": LAYERS, "n_heads": HEADS}
    else:
        sizes |= {"hidden_size": WIDTH, "intermediate_size": INNER, "layer_norm_eps": 1e-3}
        sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    sizes |= {"type_vocab_size": 1} if "roberta" in family else {}
    task = "Model" if kind == "embedding" else "ForSequenceClassification"
    config = {"model_type": family, "architectures": [_CLASSES[family] + task], **sizes}
    write_json(folder / "config.json", config | {"id2label": {"0": "LABEL_0"}} | settings)

    weights = _random(_shapes(family, kind, config))
    if edit:
        edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if kind == "embedding" and pooling is not None:
        _write_modules(folder, pooling, dense, normalize, context)
    return folder


def _with_biases(parts):
    return {f"{part}.{end}": shape[:size] for part, shape in parts.items() for end, size in _ENDS}


_ENDS = (("weight", 2), ("bias", 1))


def _shapes(family, kind, config):
    tables = {"word": config["vocab_size"], "position": config["max_position_embeddings"]}
    tables |= {} if family in _PARTS else {"token_type": config.get("type_vocab_size", 2)}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items()}
    shapes |= {"encoder.relative_attention_bias.weight": (32, HEADS)} if family == "mpnet" else {}
    parts, stack = {"embeddings.LayerNorm": (WIDTH,)}, "transformer" if family == "distilbert" else "encoder"
    sizes = [*[(WIDTH, WIDTH)] * 4, (WIDTH,), (INNER, WIDTH), (WIDTH, INNER), (WIDTH,)]
    for index in range(LAYERS):
        names = (f"{stack}.layer.{index}.{part}" for part in _PARTS.get(family, _BERT_PARTS))
        parts |= dict(zip(names, sizes, strict=True))
    if kind == "embedding":
        pooler = {} if family == "distilbert" else {"pooler.dense": (WIDTH, WIDTH)}
        return shapes | _with_biases(parts | pooler)
    prefix = family.removeprefix("xlm-")
    first, second = _CLASSIFIERS.get(family, ("classifier.dense", "classifier.out_proj"))
    encoder = {f"{prefix}.{name}": shape for name, shape in (shapes | _with_biases(parts)).items()}
    return encoder | _with_biases({first: (WIDTH, WIDTH), second: (1, WIDTH)})


def _random(shapes):
    random, weights = np.random.RandomState(1), {}
    for name, shape in shapes.items():
        values = random.randn(*shape) * (1.2 / np.sqrt(shape[1]) if shape[1:] else 0.2)
        weights[name] = (values + (not shape[1:] and name.endswith("weight"))).astype(np.float32)
    return weights


def _write_modules(folder, pooling, dense, normalize, context):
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
        save_file(_random(_with_biases({"linear": (dense, WIDTH)})), folder / "2_Dense/model.safetensors")


def _write_tokenizer(folder, family, context):
    """Each family's own kind: word pieces, bytes or a unigram model. Returns the size of its vocabulary."""
    models, pre, processors = tokenizers.models, tokenizers.pre_tokenizers, tokenizers.processors
    is_bert, letters = family in ("bert", "distilbert"), string.ascii_letters + string.digits
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    if not is_bert:
        special = ["<s>", "<pad>", "</s>", "[UNK]" if family == "mpnet" else "<unk>", "<mask>"]

    def numbered(pieces):
        return {piece: id for id, piece in enumerate(dict.fromkeys([*special, *pieces]))}

    if family == "roberta":
        tokenizer = tokenizers.Tokenizer(models.BPE(numbered(sorted(pre.ByteLevel.alphabet())), []))
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    elif family == "xlm-roberta":
        pieces = numbered(["▁", *letters, *string.punctuation, *(f"▁{word}" for word in WORDS)])
        tokenizer = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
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
    config = {"tokenizer_class": f"{_CLASSES[family]}Tokenizer", "model_max_length": context}
    write_json(folder / "tokenizer_config.json", config)
    return tokenizer.get_vocab_size()
