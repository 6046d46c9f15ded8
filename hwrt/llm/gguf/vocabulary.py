"""The tokenizer that a GGUF file describes, built to give the ids that llama.cpp gives."""

import logging
import re
from collections import Counter

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from hwrt import Array, ModelError
from hwrt.llm.gguf.header import Header, damaged
from hwrt.llm.gguf.pretokenizers import CUTTINGS, Pretokenizer
from hwrt.llm.gguf.sentencepiece import SPACE, Merger
from hwrt.llm.text.chat import ChatTemplate
from hwrt.llm.text.tokenizer import Tokenizer

logger = logging.getLogger("hwrt.llm")

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown", "pad": "padding"}
"""As a chat template calls them, and as the file does."""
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
    ("<|end|>", _USER_DEFINED, ("<|return|>", "<|call|>")),
    ("<|end|>", _USER_DEFINED, ("<|return|>", "<|calls|>")),
    ("<|end|>", _USER_DEFINED, ("<|flush|>", "<|call|>")),
    ("<|end|>", _USER_DEFINED, ("<|flush|>", "<|calls|>")),
    ("</s>", _NORMAL, ("<|tool_response>",)),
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
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
"""What a file means whose whole template is the word "chatml"."""


def read_vocabulary(header: Header, rows: int) -> tuple[Tokenizer | None, frozenset[int]]:
    """Return the tokenizer of a model whose embedding has `rows`, and every token that ends an answer."""
    kind = header.get("tokenizer.ggml.model", str)
    if kind in (None, "none", "no_vocab"):
        eos = header.get("tokenizer.ggml.eos_token_id", int)
        return None, frozenset(() if eos is None else (eos,))
    if kind not in ("gpt2", "llama"):
        raise ModelError(
            f"{header.path}: tokenizer.ggml.model is {kind!r:.60}, "
            "and hwrt implements only gpt2 (byte-level BPE) and llama (SentencePiece)"
        )
    if kind == "gpt2":
        cutting = _cutting(header)
        vocabulary = _Vocabulary(header, rows, {})
        tokenizer = vocabulary.byte_level(cutting)
    else:
        vocabulary = _Vocabulary(header, rows, {"unk": 0, "bos": 1, "eos": 2})
        tokenizer = vocabulary.sentencepiece()
    return tokenizer, vocabulary.endings


def _cutting(header: Header) -> Pretokenizer:
    name = header.get("tokenizer.ggml.pre", str)
    if not name:
        logger.warning(
            "%s lacks tokenizer.ggml.pre, so its text may be cut into other words than in training. "
            "Convert the model again",
            header.path,
        )
    elif name not in CUTTINGS:
        raise ModelError(
            f"{header.path}: tokenizer.ggml.pre is {name!r:.60}, "
            f"and hwrt implements only: {', '.join(sorted(CUTTINGS))}"
        )
    key = "tokenizer.ggml.metaspace.prepend_scheme"
    if (scheme := header.get(key, str)) not in (None, "never"):
        raise ModelError(
            f"{header.path}: {key} is {scheme!r:.60}, and hwrt implements only 'never' for byte-level BPE"
        )
    return CUTTINGS[name or "default"]


class _Vocabulary:
    def __init__(self, header: Header, rows: int, default_roles: dict[str, int]) -> None:
        self._header, self._path = header, header.path
        spelled = header.need("tokenizer.ggml.tokens", list)
        if not 0 < len(spelled) <= rows:
            raise damaged(self._path, f"it has {len(spelled):,} tokens, and an embedding for {rows:,}")
        self._tokens: list[str] = [token or f"[EMPTY_{id}]" for id, token in enumerate(spelled)]
        self._ids = {token: id for id, token in enumerate(self._tokens)}
        if len(self._ids) < len(spelled):
            twice = Counter(self._tokens).most_common(1)[0][0]
            raise damaged(self._path, f"tokenizer.ggml.tokens has {twice!r:.60} twice")

        self._roles = {role: id for role, id in default_roles.items() if id < len(spelled)}
        for role, key in _ROLES.items():
            if (id := self._named(key)) is not None:
                self._roles[role] = id
        by_spelling = [self._ids[token] for token in _ENDINGS if token in self._ids]
        named = [self._roles[role] for role in ("eos", "eot", "eom") if role in self._roles]
        self._types = self._for_each_token("tokenizer.ggml.token_type", _NORMAL)
        self._types[by_spelling] = _CONTROL
        for keys, spellings in _INFILLING.items():
            ids = [id for key in keys.split() if (id := self._named(key)) is not None]
            if not ids:
                ids = [self._ids[each] for each in spellings.split() if each in self._ids][:1]
                self._types[ids] = _CONTROL
            if keys in _ENDS_OF_FILES:
                named += ids
        self._types[[self._ids[token] for token in _SHOWN if token in self._ids]] = _USER_DEFINED
        self.endings = frozenset(by_spelling + named)
        for token, kind, others in _NOT_ENDINGS:
            if all(each in self._ids for each in (token, *others)):
                self._types[self._ids[token]] = kind
                self.endings -= {self._ids[token]}

    def byte_level(self, cutting: Pretokenizer) -> Tokenizer:
        model = models.BPE(self._ids, self._merges(), ignore_merges=cutting.whole_words)
        library = tokenizers.Tokenizer(model)
        steps: list[pre_tokenizers.PreTokenizer] = [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in cutting.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
        # A byte that has no token is dropped, and its neighbours must not merge across the gap.
        if lacking := [byte for byte in pre_tokenizers.ByteLevel.alphabet() if byte not in self._ids]:
            steps.append(pre_tokenizers.Split(Regex(f"[{re.escape(''.join(lacking))}]"), "removed"))
        library.pre_tokenizer = pre_tokenizers.Sequence(steps)
        library.decoder = decoders.ByteLevel()
        return self._finish(library, cutting.adds_bos, None)

    def sentencepiece(self) -> Tokenizer:
        """Build a SentencePiece tokenizer.

        The library finds the added tokens and the characters, and `Merger` joins those.
        """
        unknown = self._tokens[self._roles["unk"]]
        library = tokenizers.Tokenizer(models.BPE(self._ids, [], unk_token=unknown, byte_fallback=True))
        escape: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
        restore = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._flag("add_space_prefix", True):
            escape.append(normalizers.Prepend(SPACE))
            restore.append(decoders.Replace(Regex(r"\A "), ""))
        library.normalizer, library.decoder = normalizers.Sequence(escape), decoders.Sequence(restore)
        apart = {*self._of_type(_UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE), self._roles["unk"]}
        pieces = {id: token for id, token in enumerate(self._tokens) if id not in apart}
        scores = self._for_each_token("tokenizer.ggml.scores", 0).tolist()
        return self._finish(library, True, Merger(pieces, scores))

    def _merges(self) -> list[tuple[str, str]]:
        """Return the merges. If one is listed twice, the first counts."""
        key, ids, pairs = "tokenizer.ggml.merges", self._ids, []
        if key not in self._header.settings and all(
            len(self._tokens[id]) == 1 for id in self._of_type(_NORMAL)
        ):
            return []
        for merge in dict.fromkeys(self._header.need(key, list)):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise damaged(
                    self._path, f"{key} has {merge!r:.60}, which is not two tokens that make a third"
                )
            pairs.append((left, right))
        return pairs

    def _finish(self, library: tokenizers.Tokenizer, adds_bos: bool, merge: Merger | None) -> Tokenizer:
        for types, special in (((_UNKNOWN, _CONTROL), True), ((_USER_DEFINED,), False)):
            added = [self._tokens[id] for id in self._of_type(*types)]
            library.add_tokens(
                [
                    AddedToken(token, special=special, normalized=False, rstrip=self._swallows_spaces(token))
                    for token in added
                ]
            )

        bos, eos = self._around("bos", adds_bos), self._around("eos", False)
        library.post_processor = processors.TemplateProcessing(
            [*bos, "$A", *eos], special_tokens=[(role, self._roles[role]) for role in bos + eos]
        )
        named = {f"{role}_token": self._tokens[id] for role, id in self._roles.items()}
        template = ChatTemplate(self._template(), self._path, named, adds_bos=bool(bos), adds_eos=bool(eos))
        return Tokenizer(library, template, unused=frozenset(self._of_type(_UNUSED)), merge=merge)

    def _template(self) -> str | None:
        """Return the default chat template, or else the one for tools."""
        source = self._header.get("tokenizer.chat_template", str)
        if source and source != "chatml":
            return source
        return self._header.get("tokenizer.chat_template.tool_use", str) or (source and _CHATML)

    def _around(self, role: str, default: bool) -> list[str]:
        """Return the role, if its token is added to each text."""
        is_added = self._flag(f"add_{role}_token", default)
        if is_added and role not in self._roles:
            raise ModelError(
                f"{self._path} adds a token to each text, but has no tokenizer.ggml.{role}_token_id"
            )
        return [role] * is_added

    def _named(self, key: str) -> int | None:
        id = self._header.get(f"tokenizer.ggml.{key}_token_id", int)
        return id if id is not None and 0 <= id < len(self._tokens) else None  # Converters have written -1.

    def _swallows_spaces(self, token: str) -> bool:
        """Whether a token takes in the spaces after it.

        GGUF cannot say so, and llama.cpp knows Phi-3, often stored as llama, by name.
        """
        is_phi = re.search("phi-?3", self._header.get("general.name", str) or "", re.IGNORECASE)
        return bool(is_phi) and token not in ("<unk>", "<s>", "<|endoftext|>")

    def _flag(self, name: str, default: bool) -> bool:
        value = self._header.get(f"tokenizer.ggml.{name}", bool)
        return default if value is None else value

    def _of_type(self, *types: int) -> list[int]:
        return np.flatnonzero(np.isin(self._types, types)).tolist()

    def _for_each_token(self, key: str, default: int) -> Array:
        values, count = self._header.get(key, np.ndarray), len(self._tokens)
        if values is not None and len(values) < count:
            raise damaged(self._path, f"{key} has {len(values):,} values for {count:,} tokens")
        return np.full(count, default) if values is None else values[:count].copy()
