"""The tokens of a GGUF file, with the types and roles that llama.cpp gives them."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from hwrt import Array
from hwrt.llm.checkpoints.files import damaged
from hwrt.llm.gguf.header import Header

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ROLES = {role: role for role in ("bos", "eos", "eot", "eom", "mask")} | {
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",
}
"""As a chat template calls them, and as the file does, with its misspelling."""
_ENDINGS = (
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
)
"""Many files name one EOS where their model has several, and rely on llama.cpp to know their spellings."""
_NOT_ENDINGS = (
    ("<|end|>", USER_DEFINED, ("<|return|>", "<|call|>")),
    ("<|end|>", USER_DEFINED, ("<|return|>", "<|calls|>")),
    ("<|end|>", USER_DEFINED, ("<|flush|>", "<|call|>")),
    ("<|end|>", USER_DEFINED, ("<|flush|>", "<|calls|>")),
    ("</s>", NORMAL, ("<|tool_response>",)),
)
"""A token that ends no answer, and the type that it has instead, in a vocabulary with all of these others."""
_SHOWN = ("<|channel|>", "<|constrain|>", "<|message|>", "<|start|>")
"""These divide an answer into its parts, so they appear in its text whatever their type."""
_INFILLING = {
    "fim_pre prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    "fim_suf suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    "fim_mid middle": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
"""llama.cpp takes these for control tokens too, unless the file names a token for the same role."""
_ENDS_OF_FILES = ("fim_pad", "fim_rep", "fim_sep")
"""A model for code writes these where a file is over, and would go on to invent the next."""


class TokenTable:
    """A vocabulary's spellings, the ids of its special tokens by role, and the tokens that end an answer."""

    def __init__(self, header: Header, rows: int, default_roles: Mapping[str, int]) -> None:
        self._header, self._path = header, header.path
        spelled = header.need("tokenizer.ggml.tokens", list)
        if not 0 < len(spelled) <= rows:
            raise damaged(self._path, f"it has {len(spelled):,} tokens, and an embedding for {rows:,}")
        self.tokens: list[str] = [token or f"[EMPTY_{id}]" for id, token in enumerate(spelled)]
        self.ids = {token: id for id, token in enumerate(self.tokens)}
        if len(self.ids) < len(spelled):
            twice = Counter(self.tokens).most_common(1)[0][0]
            raise damaged(self._path, f"tokenizer.ggml.tokens has {twice!r:.60} twice")

        self.roles = {role: id for role, id in default_roles.items() if id < len(spelled)}
        for role, key in ROLES.items():
            if (id := self._named(key)) is not None:
                self.roles[role] = id
        by_spelling = [self.ids[token] for token in _ENDINGS if token in self.ids]
        named = [self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles]
        self._types = self.for_each("tokenizer.ggml.token_type", NORMAL)
        self._types[by_spelling] = CONTROL
        for keys, spellings in _INFILLING.items():
            ids = [id for key in keys.split() if (id := self._named(key)) is not None]
            if not ids:
                ids = [self.ids[each] for each in spellings.split() if each in self.ids][:1]
                self._types[ids] = CONTROL
            if keys in _ENDS_OF_FILES:
                named += ids
        self._types[[self.ids[token] for token in _SHOWN if token in self.ids]] = USER_DEFINED
        self.endings = frozenset(by_spelling + named)
        for token, kind, others in _NOT_ENDINGS:
            if all(each in self.ids for each in (token, *others)):
                self._types[self.ids[token]] = kind
                self.endings -= {self.ids[token]}

    def of_type(self, *types: int) -> list[int]:
        return np.flatnonzero(np.isin(self._types, types)).tolist()

    def for_each(self, key: str, default: int) -> Array:
        """Return the numbers that a setting has, one for each token."""
        values, count = self._header.get(key, np.ndarray), len(self.tokens)
        if values is not None and len(values) < count:
            raise damaged(self._path, f"{key} has {len(values):,} values for {count:,} tokens")
        return np.full(count, default) if values is None else values[:count].copy()

    def _named(self, key: str) -> int | None:
        id = self._header.get(f"tokenizer.ggml.{key}_token_id", int)
        return id if id is not None and 0 <= id < len(self.tokens) else None  # Converters have written -1.
