"""Tiny tokenizers with randomly chosen classes, settings and layouts, the same on every machine."""

import functools
import io
import json
import random
import string

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from support.encoders import write_json

TEXTS = [
    "",
    "The cat, don't . Café cafe\u0301 q\u0301 東京 ``ﬁ''",
    "  two  1 12\n\n1.\tend ",
    "<s>a </s> b<unk> <mask> c [MASK] [mask] [SEP]<|endoftext|> <pad>",
    "a [QRY] b[qry]c <role> d<role>e Zorb zorbs zorb <image> <absent> <s>NOTUSED",
]
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": " two 1"}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{{ image_token }}\n{% endfor %}"
)

CLASSES = {
    "pieces": ["Llama", "CodeLlama", "Gemma", "Herbert"],
    "bytes": ["GPT2", "GPTNeoX", "Qwen2", "Qwen3_5", "Roberta", "Bart", "Longformer", "Llama", "Bloom"],
    "words": ["Bert", "DistilBert", "MPNet", "Electra", "LayoutLM", "MobileBert", "SqueezeBert"],
    "unigram": ["XLMRoberta", "Camembert", "Albert", "DebertaV2"],
}
"""For each kind of vocabulary, the classes that go with it."""

_MODEL_TYPES = {
    "pieces": ["llama", "granitemoe", "mistral", "mixtral", "phi3", "gemma2", "gemma3", "gemma3_text"],
    "bytes": [
        *("llama", "qwen3", "qwen3_moe", "roberta", "granitemoe", "granite", "granitemoehybrid", "mistral3"),
        *("qwen2", "qwen2_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "phi3"),
        *("smollm3", "olmoe", "gpt_oss", "deepseek_v3", "lfm2", "modernbert"),
    ],
    "words": ["bert", "distilbert", "mpnet", "nomic_bert"],
    "unigram": ["xlm-roberta", "deberta-v2"],
}
_NEED_TOKENIZER_JSON = ("granite", "mistral", "mixtral", "phi3", "modernbert", "qwen3_5")
_SENTENCEPIECE_FILES = {
    ("pieces", "Llama"): ("tokenizer.model", "bpe"),
    ("pieces", "CodeLlama"): ("tokenizer.model", "bpe"),
    ("unigram", "XLMRoberta"): ("sentencepiece.bpe.model", "unigram"),
    ("unigram", "DebertaV2"): ("spm.model", "unigram"),
}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_UNKNOWN_IDS = {"Albert": 1, "DebertaV2": 6}
_ADDED = ["[QRY]", "<role>", "zorb"]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SWITCHES = (
    *("legacy", "add_prefix_space", "add_bos_token", "add_eos_token", "do_lower_case", "strip_accents"),
    *("tokenize_chinese_chars", "keep_accents", "split_by_punct", "split_special_tokens"),
    "clean_up_tokenization_spaces",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)


def tiny_library(kind, unk_id=3):
    """A tokenizer of one of the four kinds, whose own steps are not quite those of any class."""
    letters, merges = [*string.printable[:95], "é", "東", "京"], [("c", "a"), ("ca", "t"), ("1", "2")]

    def numbered(pieces):
        return {piece: id for id, piece in enumerate(dict.fromkeys([*_SPECIAL, *pieces]))}

    if kind == "pieces":
        merges += [("▁", "▁"), ("▁", "cat")]
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        pieces = numbered([*fallback, "▁", *letters, *map("".join, merges)])
        library = tokenizers.Tokenizer(models.BPE(pieces, merges, unk_token="<unk>"))
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        library.decoder = decoders.Metaspace()
    elif kind == "bytes":
        merges += [("Ġ", "Ġ"), ("Ċ", "Ċ"), ("Ġ", "cat"), ("q", "Ì")]
        pieces = numbered([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)])
        library = tokenizers.Tokenizer(models.BPE(pieces, merges))
        library.pre_tokenizer, library.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    elif kind == "words":
        letters.remove(" ")
        pieces = numbered([*letters, *(f"##{letter}" for letter in letters), "cat", "東京"])
        library = tokenizers.Tokenizer(
            models.WordPiece(pieces, unk_token="[UNK]", max_input_chars_per_word=4)
        )
        library.normalizer = normalizers.BertNormalizer(lowercase=False)
        library.pre_tokenizer, library.decoder = (
            pre_tokenizers.Whitespace(),
            decoders.WordPiece(cleanup=False),
        )
    else:
        library = tokenizers.Tokenizer(
            models.Unigram(
                [(p, 0.0 if p in _SPECIAL else -1.0) for p in numbered(["▁", *letters, "▁cat"])], unk_id
            )
        )
        library.normalizer = normalizers.Replace("  ", " ")
        library.pre_tokenizer, library.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return library


def write_folder(folder, kind, model_type, library=None, **config):
    """A folder with a tokenizer.json, whose tokenizer_config.json is `config`."""
    write_json(folder / "config.json", {"model_type": model_type})
    write_json(folder / "tokenizer_config.json", config)
    (library or tiny_library(kind)).save(str(folder / "tokenizer.json"))
    return folder


def to_old_layout(folder):
    """Replace tokenizer.json by vocab.txt, or by vocab.json and merges.txt."""
    model = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    (folder / "tokenizer.json").unlink()
    if model["type"] == "WordPiece":
        (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in model["vocab"]), "utf-8")
    else:
        write_json(folder / "vocab.json", model["vocab"])
        merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
        (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}", "utf-8")


@functools.cache
def _sentencepiece(algorithm):
    sentencepiece = pytest.importorskip("sentencepiece", reason="needs its oracle: run `make oracles`")
    model, is_llama = io.BytesIO(), algorithm == "bpe"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS[1:3], "the cat and the cats end at two, then the others"] * 3),
        model_writer=model,
        model_type=algorithm,
        vocab_size=330 if is_llama else 40,
        hard_vocab_limit=False,
        byte_fallback=is_llama,
        user_defined_symbols=["<role>"],
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_random_folder(folder, seed):
    """Each class comes up in turn. Returns a description of the folder for a failing test."""
    rng = random.Random(seed)
    choices = [(kind, name) for kind, names in CLASSES.items() for name in (*names, "PreTrained", None)]
    kind, name = choices[seed % len(choices)]
    model_type = rng.choice(_MODEL_TYPES[kind])
    default = "DebertaV2" if model_type == "deberta-v2" else None
    library = tiny_library(kind, _UNKNOWN_IDS.get(name or default, 3))

    def token(content, **flags):
        return {"content": content, **{flag: rng.random() < 0.4 for flag in _FLAGS}, **flags}

    def some(items, share=0.5):
        return [item for item in items if rng.random() < share]

    def special_tokens(as_object):
        """Tokens in roles and in lists, spelled out or as objects."""
        roles = {"bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>", "pad_token": "<absent>"}
        named = {role: rng.choice([text, as_object(text)]) for role, text in some(roles.items())}
        extra = [
            {"additional_special_tokens": some([*_ADDED, "<absent>"])},
            {"extra_special_tokens": ["<role>"]},
        ]
        return named | rng.choice([{}, {"extra_special_tokens": {"image_token": "<image>"}}, *extra])

    size = library.get_vocab_size()
    library.add_tokens([AddedToken(**token(text, special=True)) for text in some(_SPECIAL, 0.8)])
    library.add_tokens([AddedToken(**token(text)) for text in some(_ADDED)])
    if rng.random() < 0.7:
        library.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B:1", [("<s>", 0)])
    if rng.random() < 0.5:
        library.enable_truncation(5, direction=rng.choice(["left", "right"]))
        library.enable_padding(length=9, pad_token="<pad>")

    config = {key: rng.random() < 0.5 for key in some(_SWITCHES, 0.3)} | {"chat_template": TEMPLATE}
    config |= special_tokens(lambda text: token(text, __type="AddedToken"))
    config |= dict(some([("truncation_side", rng.choice(["left", "right"]))], 0.3))
    config |= dict(some([("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])], 0.2))
    if rng.random() < 0.5:
        added = some(sorted(library.get_added_tokens_decoder().items()), 0.9)
        config["added_tokens_decoder"] = {id: token(each.content, special=each.special) for id, each in added}
    class_name = f"{name}Tokenizer{'Fast' if name == 'PreTrained' else rng.choice(['', 'Fast'])}"
    is_in_model = rng.random() < 0.2
    config |= {"tokenizer_class": class_name} if name and not is_in_model else {}
    write_folder(folder, kind, model_type, library, **config)
    if name and is_in_model:
        write_json(folder / "config.json", {"model_type": model_type, "tokenizer_class": class_name})
    if rng.random() < 0.5:
        write_json(folder / "special_tokens_map.json", special_tokens(token))
    if rng.random() < 0.5:
        write_json(folder / "added_tokens.json", {text: size + at for at, text in enumerate(some(_ADDED))})

    needs_json = model_type.startswith(_NEED_TOKENIZER_JSON) or name in ("PreTrained", "Qwen3_5")
    if rng.random() < 0.4 and not needs_json:
        if (kind, name) in _SENTENCEPIECE_FILES:
            file, algorithm = _SENTENCEPIECE_FILES[kind, name]
            (folder / "tokenizer.json").unlink()
            (folder / file).write_bytes(_sentencepiece(algorithm))
        elif kind == "words" or (kind == "bytes" and name not in ("Llama", "Bloom", None)):
            to_old_layout(folder)
    return f"seed {seed}: {name} for {model_type}, with {sorted(path.name for path in folder.iterdir())}"
