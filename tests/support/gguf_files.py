"""Tiny GGUF files, written by the gguf package as benchmarks/make_gguf.py has it write the real ones."""

import functools
import runpy
from collections import Counter
from itertools import pairwise

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from tokenizers.pre_tokenizers import ByteLevel

from support import ROOT
from support.checkpoints import write_checkpoint

make_gguf = runpy.run_path(str(ROOT / "benchmarks" / "make_gguf.py"))

AWKWARD = (
    "It's DON'T, we'll've I'M 'sam' they'Re; camelCaseWord HTTPServer ÉcoleÉté e\u0301tude ǅa",
    "1 12 123 1234 12345678 3.14159 1,000,000 x86_64 ٣٤٥٦ ½ Ⅷ a1b22c333  42",
    " lead  two   three    four\n\n\nlines \n \n\ttabs\t\tand\r\nCRLF\r\r "
    "\u00a0\u2003\u3000wide \x0b\x0c\x85 end   ",
    "f(x)=`a`+b<=>c^~|$5 path/to//file!\n/x ...?!\n\n (a|b) «quoted» — dash… 。，、।",
    "潮が満ちる 한국어 русский Текст हिन्दी ไทย 🌊🌊 👩‍👩‍👧 \x00\x04\x7f ▁ \ufffd",
    "<s>a</s> <s> b<|im_end|>\n<think> c</think><think><|im_ <unk> [PAD5][PAD]",
    " ",
    "",
)
"""Texts on which ways to cut words differ."""

_ADDED = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    "<|im_end|>": TokenType.NORMAL,  # Converters have marked it so by mistake.
    "<think>": TokenType.USER_DEFINED,
    "[PAD5]": TokenType.UNUSED,
    "[PAD]": TokenType.NORMAL,
}


def as_float32(name, values):
    return values, GGMLQuantizationType.F32


def write_gguf(folder, encode=as_float32, part_tensors=0, metadata=None, change=None, **settings):
    """The first file of `write_checkpoint(**settings)` in GGUF. A None in `metadata` removes its key."""
    source = write_checkpoint(folder / "source", **settings)
    writer = make_gguf["draft"](source, folder / "tiny.gguf", encode, part_tensors)
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            is_count = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    if change:
        change(writer)
    make_gguf["save"](writer)
    return min(folder.glob("*.gguf"))


def random_blocks(shape, kind, seed):
    """Bytes that are valid in any block type, and whose values are about the size of a weight."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    pool = random.integers(0, 256, (2048, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(pool, kind)).max(-1)
    pool = pool[
        np.argsort(np.abs(np.log(np.nan_to_num(peaks).astype(float) * 5 + 1e-30)), kind="stable")[:16]
    ]
    return pool[random.integers(0, len(pool), (*shape[:-1], shape[-1] // block))].reshape(*shape[:-1], -1)


def to_nvfp4(writer):
    """The queries and experts as llama.cpp's converter writes them, each with tensors of factors."""
    kind = GGMLQuantizationType.NVFP4
    for seed, name in enumerate(list(writer.tensors[0])):
        if name.endswith(("attn_q.weight", "_exps.weight")):
            shape = writer.tensors[0].pop(name).shape
            writer.add_tensor(name, random_blocks(shape, kind, seed), raw_dtype=kind)
            factors = np.linspace(0.5, 2, shape[0] if len(shape) == 3 else 1, dtype=np.float32)
            writer.add_tensor(name.replace(".weight", ".scale"), factors)
            writer.add_tensor(name.replace(".weight", ".input_scale"), factors * 3)


@functools.cache
def _learn(words, count):
    """The commonest pairs in turn. They cross the ends of words, so that a wrong cut shows in the ids."""
    words, merges = [list(word) for word in words], []
    while len(merges) < count and (pairs := Counter(pair for word in words for pair in pairwise(word))):
        merges.append(best := pairs.most_common(1)[0][0])
        for word in words:
            for at in range(len(word)):
                if tuple(word[at : at + 2]) == best:
                    word[at : at + 2] = ["".join(best)]
    return merges


def _vocabulary(model, tokens, types):
    tokens = _ADDED | {token: types.get(token, TokenType.NORMAL) for token in tokens if token not in _ADDED}
    return {
        "tokenizer.ggml.model": model,
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.token_type": list(map(int, tokens.values())),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": None,
        "tokenizer.ggml.pre": None,
        "llama.vocab_size": None,
    }


def byte_level(pre):
    """It lacks the byte 4, as SmolLM2's does, and has a word that no merge makes."""
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    words = [spell(text)[0][0].replace("Ą", "") for text in AWKWARD[:5]]
    merges = list(
        dict.fromkeys([*_learn(tuple(words), 60), *(pair for word in words for pair in pairwise(word))])
    )
    tokens = [*sorted(set(ByteLevel.alphabet()) - {"Ą"}), *map("".join, merges), "Ġthree"]
    merges = [" ".join(merge) for merge in [*merges, merges[0]]]
    return _vocabulary("gpt2", tokens, {}) | {"tokenizer.ggml.merges": merges, "tokenizer.ggml.pre": pre}


def sentencepiece(spans_words=False, more=()):
    """Many of its pieces have the same score, and many characters are left to bytes."""
    texts = [text.replace(" ", "▁") for text in AWKWARD[:4]]
    words = texts if spans_words else [word for text in texts for word in text.replace("▁", " ▁").split(" ")]
    raw = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    pieces = [*sorted(set("".join(texts))), "▁▁", "▁▁▁", *map("".join, _learn(tuple(words), 150))]
    vocabulary = _vocabulary("llama", [*raw, *(piece for piece in pieces if "\n" not in piece), *more], raw)
    count = len(vocabulary["tokenizer.ggml.tokens"])
    return vocabulary | {"tokenizer.ggml.scores": [-float(id * 7 % 11) for id in range(count)]}


def characters(pre):
    """BPE over characters, with bytes for those that it lacks."""
    lines = [line for text in AWKWARD[:4] for line in text.replace(" ", "▁").split("\n")]
    merges = [("\n", "\n"), ("\n\n", "\n"), *_learn(tuple(lines), 150)]
    raw = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    tokens = [*raw, "\n", *sorted(set("".join(lines))), *map("".join, merges), "<mask>"]
    vocabulary = _vocabulary("gpt2", tokens, raw | {"<mask>": TokenType.CONTROL})
    return vocabulary | {"tokenizer.ggml.merges": list(map(" ".join, merges)), "tokenizer.ggml.pre": pre}


def word_pieces(**flags):
    """The pieces that start a word are marked, as the converter has them. Some words have no pieces."""
    text = "".join(AWKWARD)
    letters = sorted(set(text + text.lower() + "ᄒᄀ") - set(" \0▁ไr"))
    pieces = [*letters, *map("".join, _learn(tuple(text.lower().split()), 60))]
    tokens = [*pieces, *(f"▁{piece}" for piece in pieces), "▁three"]
    return (
        _vocabulary("bert", tokens, {"▁three": TokenType.USER_DEFINED})
        | {"tokenizer.ggml.unknown_token_id": 0, "tokenizer.ggml.seperator_token_id": 2}
        | {f"tokenizer.ggml.normalizer.{name}": value for name, value in flags.items()}
    )


def unigram(**flags):
    """Its pieces span words, and some characters are unknown."""
    texts = [text.replace(" ", "▁") for text in AWKWARD[:4]]
    vocabulary = _vocabulary(
        "t5", [*sorted(set("".join(texts))), *map("".join, _learn(tuple(texts), 150))], {}
    )
    scores = np.random.default_rng(0).uniform(-9, -2, len(vocabulary["tokenizer.ggml.tokens"])).astype("f")
    return (
        vocabulary
        | {"tokenizer.ggml.scores": scores.tolist(), "tokenizer.ggml.unknown_token_id": 0}
        | {f"tokenizer.ggml.{name}": value for name, value in flags.items()}
    )


def write_vocabulary(folder, vocabulary):
    size = len(vocabulary["tokenizer.ggml.tokens"])
    return write_gguf(folder, metadata=vocabulary, vocab_size=size, num_hidden_layers=1)
