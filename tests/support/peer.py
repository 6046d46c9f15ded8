"""What llama.cpp gives for the tiny GGUF files.

It takes long to compile, so its figures are kept in peer.json. `python -m support.peer`, run in tests/ with
llama-cpp-python installed, records them again.
"""

import json
import tempfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from hwrt.llm.gguf.pretokenizers import PRETOKENIZERS
from support.checkpoints import IDS, KINDS
from support.gguf_files import (
    AWKWARD,
    byte_level,
    characters,
    sentencepiece,
    to_nvfp4,
    unigram,
    word_pieces,
    write_gguf,
    write_vocabulary,
)

MODELS = {
    **{kind: KINDS[kind] for kind in ("plain", "tied", "own head_dim", "llama3 rope_scaling")},
    **{kind: KINDS[kind] for kind in ("granitemoe", "qwen3", "qwen3_moe")},
    "linear rope": {"metadata": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}},
    "granitemoe without its optional scales": KINDS["granitemoe"]
    | {"metadata": {f"granitemoe.{key}scale": None for key in ("embedding_", "residual_", "attention.")}},
    "nvfp4": KINDS["granitemoe"] | {"intermediate_size": 64, "change": to_nvfp4},
}
VOCABULARIES = {
    **{
        name: partial(byte_level if each.on_bytes else characters, name)
        for name, each in PRETOKENIZERS.items()
    },
    "word pieces": word_pieces,
    "word pieces with case": partial(word_pieces, lowercase=False),
    "word pieces with accents": partial(word_pieces, strip_accents=False),
    "unigram": unigram,
    "unigram with a prefix": partial(unigram, add_space_prefix=True, add_bos_token=True),
    "unigram without extra spaces": partial(unigram, remove_extra_whitespaces=True, add_eos_token=False),
    "unnamed": lambda: byte_level(None),
    "sentencepiece": sentencepiece,
    "sentencepiece across words": lambda: sentencepiece(spans_words=True),
    "sentencepiece of Phi-3": lambda: (
        sentencepiece(more=["<|endoftext|>"]) | {"general.name": "Phi-3.5-mini"}
    ),
    "sentencepiece with other flags": lambda: (
        sentencepiece()
        | {
            "tokenizer.ggml.add_space_prefix": False,
            "tokenizer.ggml.add_bos_token": False,
            "tokenizer.ggml.add_eos_token": True,
        }
    ),
}

_RECORDED = Path(__file__).with_name("peer.json")


def recorded():
    return json.loads(_RECORDED.read_text())


def checksums(encode):
    return [zlib.crc32(json.dumps(encode(text)).encode()) for text in AWKWARD]


def _ask(name, folder):
    from llama_cpp import Llama

    if name in VOCABULARIES:
        peer = Llama(str(write_vocabulary(folder, VOCABULARIES[name]())), vocab_only=True, verbose=False)
        return checksums(lambda text: peer.tokenize(text.encode(), add_bos=True, special=True))
    # llama.cpp wants some merges, and the ids are given.
    metadata = MODELS[name].get("metadata", {}) | {"tokenizer.ggml.merges": ["a b"]}
    path = write_gguf(folder, **MODELS[name] | {"metadata": metadata})
    peer = Llama(str(path), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    peer.eval(IDS)
    table = Llama.logits_to_logprobs(peer.scores[: len(IDS) - 1]).astype(float)
    return {"logprobs": table[np.arange(len(table)), IDS[1:]].round(4).tolist()}


if __name__ == "__main__":
    lines = []
    for name in (*MODELS, *VOCABULARIES):
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f"{json.dumps(name)}: {json.dumps(_ask(name, Path(folder)))}")
    _RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
