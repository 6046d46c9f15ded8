"""How each BPE vocabulary splits a text into words.

A file gives only the name of its pre-tokenizer.
"""

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    """The patterns and options of one of llama.cpp's pre-tokenizers."""

    patterns: tuple[str, ...]
    """Each in turn cuts the pieces that the last one left, before and after every match."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken without asking the merges."""
    adds: tuple[str, ...] = ()
    """The roles whose tokens are put around a text or between a pair, if the file does not say."""
    needs_bos: bool = False
    """Whether a BOS token is added whatever the file says."""
    on_bytes: bool = True
    """Whether it merges bytes. If not, it merges characters, with SentencePiece's sign for a space."""
    prefixes_words: bool = False
    """Whether each line starts with a space, and each space starts a word."""


_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_CLAUSES = r" ?[^(\s|.,!?…。，、।۔،)]+"
_LINES = r"\n+"
_MARKED_LETTERS = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The letters that have a case, except Georgian's usual ones and the mathematical alphabets.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u2d00-\u2d2d\x{1d400}-\x{1d7ff}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"\s+\z",
    _ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)

# As in llama.cpp, only the letters of ASCII have a case here, and any other counts as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"


def _words(letters: str, digits: str, signs: str = rf"{_SIGNS}[\r\n]*") -> str:
    return f"{letters}|{digits}|{signs}|{_SPACES}"


_GPT4O = _words(f"{_CASED}(?:{_SUFFIX})?", _DIGITS, rf"{_SIGNS}[\r\n/]*")
_GROUPS = {
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion granite-docling modern-bert exaone4 a.x-4.0 "
    "jina-es jina-de jina-v2-es jina-v2-de": Pretokenizer((_GPT2,)),
    "roberta-bpe jina-v1-en jina-v2-code": Pretokenizer((_GPT2,), adds=("sep",)),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": Pretokenizer((_DIGIT, _GPT2)),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Pretokenizer(
        (_words(_LETTERS, _DIGITS),), True, ("bos",)
    ),
    "dbrx smaug-bpe": Pretokenizer((_words(_LETTERS, _DIGITS),)),
    "minicpm5": Pretokenizer((_DIGITS, _words(_LETTERS, r"\p{N}+")), True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2": Pretokenizer((_words(_LETTERS, _DIGIT),)),
    "qwen35": Pretokenizer((_words(_MARKED_LETTERS, _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": Pretokenizer((_words(_LETTERS, _DIGIT, _SIGNS),)),
    "tekken pixtral": Pretokenizer((_words(_CASED, _DIGIT, rf"{_SIGNS}[\r\n/]*"),), True, ("bos",)),
    "tekken-num3": Pretokenizer((_words(_CASED, _THOUSANDS, rf"{_SIGNS}[\r\n/]*"),), True, ("bos",)),
    "gpt-4o llama4 kanana2": Pretokenizer((_GPT4O,)),
    "granite-embed-multi-97m": Pretokenizer((_GPT4O,), True),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "deepseek-llm": Pretokenizer(_DEEPSEEK_LLM),
    "deepseek-v3 joyai-llm": Pretokenizer(_DEEPSEEK_V3),
    "poro-chat bloom gpt3-finnish": Pretokenizer((_CLAUSES,)),
    "viking": Pretokenizer((_CLAUSES, _DIGIT)),
    "gemma4 granite-embed-multi-311m": Pretokenizer((_LINES,), needs_bos=True, on_bytes=False),
    "mmbert": Pretokenizer((_LINES,), on_bytes=False, prefixes_words=True),
}
PRETOKENIZERS = {name: pretokenizer for names, pretokenizer in _GROUPS.items() for name in names.split()}
"""By `tokenizer.ggml.pre`."""
