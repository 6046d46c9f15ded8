"""How each byte-level vocabulary splits a text into words.

A file gives only the name of its pre-tokenizer.
"""

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    """The patterns and options of one of llama.cpp's pre-tokenizers."""

    patterns: tuple[str, ...]
    """Each in turn cuts the pieces that the last one left, before and after every match."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken without asking the merges."""
    adds_bos: bool = False
    """Whether a BOS token is added, if the file does not say."""


_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_CLAUSES = r" ?[^(\s|.,!?…。，、।۔،)]+"

# As in llama.cpp, only the letters of ASCII have a case here, and any other counts as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"


def _words(letters: str, digits: str, signs: str = rf"{_SIGNS}[\r\n]*") -> str:
    return f"{letters}|{digits}|{signs}|{_SPACES}"


_GROUPS = {
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion granite-docling": Pretokenizer((_GPT2,)),
    "smollm refact starcoder command-r codeshell exaone minerva-7b": Pretokenizer((_DIGIT, _GPT2)),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Pretokenizer((_words(_LETTERS, _DIGITS),), True, True),
    "dbrx smaug-bpe": Pretokenizer((_words(_LETTERS, _DIGITS),)),
    "minicpm5": Pretokenizer((_DIGITS, _words(_LETTERS, r"\p{N}+")), True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo": Pretokenizer((_words(_LETTERS, _DIGIT),)),
    "seed-coder": Pretokenizer((_words(_LETTERS, _DIGIT, _SIGNS),)),
    "tekken pixtral": Pretokenizer((_words(_CASED, _DIGIT, rf"{_SIGNS}[\r\n/]*"),), True, True),
    "gpt-4o llama4": Pretokenizer((_words(f"{_CASED}(?:{_SUFFIX})?", _DIGITS, rf"{_SIGNS}[\r\n/]*"),)),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "poro-chat bloom gpt3-finnish": Pretokenizer((_CLAUSES,)),
    "viking": Pretokenizer((_CLAUSES, _DIGIT)),
}
CUTTINGS = {name: cutting for names, cutting in _GROUPS.items() for name in names.split()}
"""By `tokenizer.ggml.pre`."""
