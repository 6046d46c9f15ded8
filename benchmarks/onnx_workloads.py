"""The rows of versus_onnx_runtime.py: for each a file, its inputs call by call, and the ratio to reach."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from make_onnx import FEATURES, NAMES, PAST

import hwrt

Feed = dict[str, hwrt.Array]

LENGTHS = range(5, 201)
PROMPT, CONTEXT = 16, 272
TEXTS = ((1, 16), (1, 128), (8, 128), (32, 32))
"""Sequences and tokens."""
WORDS = (
    "ðə tɹˈeɪn lˈɛft ˈɜːli ænd nˈoʊbɑːdi nˈuː wˌɛn ɪt wʊd ɹᵻtˈɜːn fɹʌm ɐ smˈɔːl tˈaʊn bᵻsˈaɪd ɹˈɪvɚ wˈɛðɚ "
    "tʃˈeɪndʒd kwˈɪkli ˈæftɚ mˈɪdnaɪt pˈiːpəl wˈeɪɾᵻd ɪnsˈaɪd stˈeɪʃən"
)
"""In espeak-ng's phonetic alphabet, which Piper's voices read."""


@dataclass(frozen=True)
class Workload:
    """One row. The file's first output is compared."""

    file: str
    """Its name in make_onnx.py."""
    label: str
    feeds: Callable[[Path], Iterator[Feed]]
    floor: float = 1.0
    tolerance: float = 1e-3
    """The largest difference from ONNX Runtime, as a share of its largest output."""
    carried: Mapping[str, str] = field(default_factory=dict)
    """The input that each of these outputs becomes in the next call, unless that call has its own."""
    is_fixed: bool = False


def lengths() -> Iterator[int]:
    """Yield lengths in random order. Each round has every length once."""
    random = np.random.default_rng(0)
    while True:
        yield from random.permutation(LENGTHS).tolist()


def text(sequences: int, tokens: int) -> Feed:
    """Return a batch whose first text fills it, and whose others are padded."""
    ids = np.random.default_rng([sequences, tokens]).integers(1000, 30000, (sequences, tokens))
    mask = (np.arange(tokens) < np.linspace(tokens, 4, sequences)[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def texts(path: Path) -> Iterator[Feed]:
    return (text(1, tokens) for tokens in lengths())


def signals(path: Path) -> Iterator[Feed]:
    random = np.random.default_rng(0)
    return ({"features": random.standard_normal((1, steps, FEATURES), np.float32)} for steps in lengths())


def decoding(path: Path) -> Iterator[Feed]:
    """Yield a prompt and then a token at a time. The tokens are given, so both sides see the same."""
    random = np.random.default_rng(0)
    no_past = {f"past_key_values.{name}": np.zeros((1, 12, 0, 64), np.float32) for name in PAST}
    for start, end in itertools.cycle(itertools.pairwise([0, *range(PROMPT, CONTEXT + 1)])):
        yield {
            "input_ids": random.integers(50000, size=(1, end - start)),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end)[None],
            **({} if start else no_past),
        }


def sentences(path: Path) -> Iterator[Feed]:
    """Yield sentences of 3 to 14 words, with the voice's noise turned off."""
    codes = json.loads(Path(f"{path}.json").read_bytes())["phoneme_id_map"]
    random = np.random.default_rng(0)
    while True:
        sentence = " ".join(random.choice(WORDS.split(), random.integers(3, 15)))
        ids = [code for mark in "_".join(f"^{sentence}.$") for code in codes[mark]]
        scales = np.array([0, 1, 0], np.float32)
        yield {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def _fixed(file: str, feed: Feed) -> Workload:
    shape = " × ".join(map(str, next(iter(feed.values())).shape))
    return Workload(file, shape, lambda path: itertools.repeat(feed), is_fixed=True)


def _fixed_shapes(file: str) -> list[Workload]:
    if file == "minilm":
        return [_fixed(file, text(*shape)) for shape in TEXTS]
    images = np.random.default_rng(0).standard_normal((4, 3, 224, 224), np.float32)
    return [_fixed(file, {"pixel_values": images[:n]}) for n in ((1, 4) if file.endswith("-new") else (1,))]


_RANGE = f"{LENGTHS[0]} to {LENGTHS[-1]}"
_CARRIED = {f"present.{name}": f"past_key_values.{name}" for name in PAST}
ROWS = {
    "lengths": [Workload("minilm", f"{_RANGE} tokens", texts)],
    "decoding": [Workload("distilgpt2", f"a past of up to {CONTEXT - 1}", decoding, carried=_CARRIED)],
    "bilstm": [Workload("bilstm", f"{_RANGE} steps", signals, floor=0.8)],
    "gru": [Workload("gru", f"{_RANGE} steps", signals, floor=0.8)],
    # A last bit that differs moves an activation by a whole step of 8 bits, and later layers spread that.
    # ONNX Runtime differs from itself by up to 0.06 on these inputs when its optimiser is off.
    "int8": [Workload("minilm-int8", f"{_RANGE} tokens", texts, tolerance=0.1)],
    "piper": [Workload("piper", "3 to 14 words", sentences, floor=0.9)],
    "fixed": [each for file in NAMES for each in _fixed_shapes(file)],
}
