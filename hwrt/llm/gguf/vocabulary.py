"""The tokenizer that a GGUF file describes, built to give the ids that llama.cpp gives."""

import logging
import re
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from hwrt import ModelError
from hwrt.llm.checkpoints.files import damaged
from hwrt.llm.gguf.header import Header
from hwrt.llm.gguf.pretokenizers import PRETOKENIZERS, Pretokenizer
from hwrt.llm.gguf.sentencepiece import SPACE, Merger
from hwrt.llm.gguf.tokens import BYTE, CONTROL, NORMAL, ROLES, UNKNOWN, UNUSED, USER_DEFINED, TokenTable
from hwrt.llm.text.chat import ChatTemplate
from hwrt.llm.text.tokenizer import Tokenizer
from hwrt.llm.text.tokenizer_files import LoadedTokenizer

logger = logging.getLogger("hwrt.llm")

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
"""What a file means whose whole template is the word "chatml"."""
_MASK_TAKES_SPACE = (
    ("tokenizer.ggml.pre", "jina-v2-(de|es|code)|mmbert", "<mask>"),
    ("general.architecture", "nomic-bert-moe|jina-bert-v3", "<mask>"),
    ("general.name", "modern-bert", "[MASK]"),
)
"""GGUF cannot say that a token takes in the spaces before it, and llama.cpp knows these by name."""


def read_vocabulary(header: Header, rows: int) -> tuple[Tokenizer | None, frozenset[int]]:
    """Return the tokenizer of a model whose embedding has `rows`, and every token that ends an answer."""
    if header.get("tokenizer.ggml.model", str) in (None, "none", "no_vocab"):
        eos = header.get("tokenizer.ggml.eos_token_id", int)
        return None, frozenset(() if eos is None else (eos,))
    vocabulary = _open(header, rows)
    return vocabulary.load().tokenizer, vocabulary.table.endings


def load_tokenizer(header: Header, rows: int) -> LoadedTokenizer:
    """Return the tokenizer with what an encoder needs besides. A file that has none is refused."""
    return _open(header, rows).load()


def _open(header: Header, rows: int) -> "_Vocabulary":
    kind = header.need("tokenizer.ggml.model", str)
    if kind not in _KINDS:
        raise ModelError(
            f"{header.path}: tokenizer.ggml.model is {kind!r:.60}, and hwrt implements only gpt2 and gemma4 "
            "(BPE), llama (SentencePiece), bert (WordPiece) and t5 (Unigram)"
        )
    return _KINDS[kind](header, rows)


class _Vocabulary:
    """What the kinds of vocabulary share: added tokens, the tokens around a text, and the chat template."""

    default_roles: ClassVar[Mapping[str, int]] = {}
    has_token_types: ClassVar[bool] = False

    def __init__(self, header: Header, rows: int) -> None:
        self.header, self.path = header, header.path
        self.table = TokenTable(header, rows, self.default_roles)

    def assemble(self) -> tokenizers.Tokenizer:
        """Return the model, with its normalizer, pre-tokenizer and decoder."""
        raise NotImplementedError

    def merger(self) -> Merger | None:
        return None

    def added_by_default(self) -> tuple[str, ...]:
        """Return the roles whose tokens are put around a text, if the file does not say."""
        return ()

    def frame(self) -> tuple[list[str], list[str], list[str]]:
        """Return the roles before a text and after it, and what follows those in a pair."""
        bos, eos, sep = (
            [role] * self.flag(f"add_{role}_token", role in self.added_by_default())
            for role in ("bos", "eos", "sep")
        )
        return bos, eos, [*(role for role in sep if role in self.table.roles), "$B", *eos]

    def added_tokens(self) -> list[AddedToken]:
        """Return the tokens that are found in a text before the rest is tokenised."""
        masks = {mask for key, pattern, mask in _MASK_TAKES_SPACE if self._mentions(key, pattern)}
        # Phi-3's tokens take in the spaces after them, which llama.cpp also knows by the name.
        is_phi = self._mentions("general.name", "phi-?3")
        return [
            AddedToken(
                token,
                special=special,
                normalized=False,
                lstrip=token in masks,
                rstrip=is_phi and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for types, special in (((UNKNOWN, CONTROL), True), ((USER_DEFINED,), False))
            for token in map(self.table.tokens.__getitem__, self.table.of_type(*types))
        ]

    def load(self) -> LoadedTokenizer:
        table, library, merge = self.table, self.assemble(), self.merger()
        library.add_tokens(self.added_tokens())
        before, after, second = self.frame()
        roles = [role for role in dict.fromkeys([*before, *after, *second]) if role != "$B"]
        single = [*before, "$A", *after]
        library.post_processor = processors.TemplateProcessing(
            single,
            [*single, *(f"{part}:{int(self.has_token_types)}" for part in second)],
            [(role, self.id_of(role)) for role in roles],
        )
        named = {f"{role}_token": table.tokens[id] for role, id in table.roles.items()}
        template = ChatTemplate(
            self._template(), self.path, named, adds_bos="bos" in before, adds_eos="eos" in after
        )
        return LoadedTokenizer(
            Tokenizer(library, template, unused=frozenset(table.of_type(UNUSED)), merge=merge),
            library,
            table.roles.get("eos"),
            truncates_left=False,
            has_token_types=self.has_token_types,
            merge=merge,
        )

    def id_of(self, role: str) -> int:
        if role not in self.table.roles:
            raise ModelError(
                f"{self.path} needs a {role} token, but has no tokenizer.ggml.{ROLES[role]}_token_id"
            )
        return self.table.roles[role]

    def flag(self, name: str, default: bool) -> bool:
        value = self.header.get(f"tokenizer.ggml.{name}", bool)
        return default if value is None else value

    def _template(self) -> str | None:
        """Return the default chat template, or else the one for tools."""
        source = self.header.get("tokenizer.chat_template", str)
        if source and source != "chatml":
            return source
        return self.header.get("tokenizer.chat_template.tool_use", str) or (source and _CHATML)

    def _mentions(self, key: str, pattern: str) -> bool:
        return bool(re.search(pattern, self.header.get(key, str) or "", re.IGNORECASE))


def _piece_decoder(strips_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Replace(Regex(r"\A "), "")] if strips_space else steps)


class _BytePairs(_Vocabulary):
    """BPE with a list of merges, over bytes or over characters."""

    def __init__(self, header: Header, rows: int) -> None:
        self._pretokenizer = self._read_pretokenizer(header)
        super().__init__(header, rows)

    def added_by_default(self) -> tuple[str, ...]:
        return self._pretokenizer.adds

    def frame(self) -> tuple[list[str], list[str], list[str]]:
        before, after, second = super().frame()
        return ["bos"] if self._pretokenizer.needs_bos else before, after, second

    def assemble(self) -> tokenizers.Tokenizer:
        ids, options = self.table.ids, self._pretokenizer
        library = tokenizers.Tokenizer(
            models.BPE(
                ids, self._merges(), ignore_merges=options.whole_words, byte_fallback=not options.on_bytes
            )
        )
        steps: list[pre_tokenizers.PreTokenizer] = [
            pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in options.patterns
        ]
        if options.on_bytes:
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
            # A byte that has no token is dropped, and its neighbours must not merge across the gap.
            if lacking := [byte for byte in pre_tokenizers.ByteLevel.alphabet() if byte not in ids]:
                steps.append(pre_tokenizers.Split(Regex(f"[{re.escape(''.join(lacking))}]"), "removed"))
            library.decoder = decoders.ByteLevel()
        else:
            library.normalizer = normalizers.Replace(" ", SPACE)
            library.decoder = _piece_decoder(options.prefixes_words)
        if options.prefixes_words:
            no_prefix = pre_tokenizers.Split(Regex(rf"\A{SPACE}(?=\n)"), "removed")
            steps += [pre_tokenizers.Metaspace(SPACE, "always"), no_prefix]
        library.pre_tokenizer = pre_tokenizers.Sequence(steps)
        return library

    def _merges(self) -> list[tuple[str, str]]:
        """Return the merges. If one is listed twice, the first counts."""
        key, table, ids, pairs = "tokenizer.ggml.merges", self.table, self.table.ids, []
        if key not in self.header.settings and all(
            len(table.tokens[id]) == 1 for id in table.of_type(NORMAL)
        ):
            return []
        for merge in dict.fromkeys(self.header.need(key, list)):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise damaged(
                    self.path, f"{key} has {merge!r:.60}, which is not two tokens that make a third"
                )
            pairs.append((left, right))
        return pairs

    @staticmethod
    def _read_pretokenizer(header: Header) -> Pretokenizer:
        is_gemma = header.get("tokenizer.ggml.model", str) == "gemma4"
        name = "gemma4" if is_gemma else header.get("tokenizer.ggml.pre", str)
        if not name:
            logger.warning(
                "%s lacks tokenizer.ggml.pre, so its text may be cut into other words than in training. "
                "Convert the model again",
                header.path,
            )
        elif name not in PRETOKENIZERS:
            raise ModelError(
                f"{header.path}: tokenizer.ggml.pre is {name!r:.60}, "
                f"and hwrt implements only: {', '.join(sorted(PRETOKENIZERS))}"
            )
        key = "tokenizer.ggml.metaspace.prepend_scheme"
        if (scheme := header.get(key, str)) not in (None, "never"):
            raise ModelError(
                f"{header.path}: {key} is {scheme!r:.60}, and hwrt implements only 'never' for BPE"
            )
        return PRETOKENIZERS[name or "default"]


class _SentencePiece(_Vocabulary):
    """BPE by the scores of the pieces. The library finds the added tokens and the characters."""

    default_roles: ClassVar[Mapping[str, int]] = {"unk": 0, "bos": 1, "eos": 2}

    def added_by_default(self) -> tuple[str, ...]:
        return ("bos",)

    def assemble(self) -> tokenizers.Tokenizer:
        unknown, has_prefix = self.table.tokens[self.id_of("unk")], self.flag("add_space_prefix", True)
        library = tokenizers.Tokenizer(models.BPE(self.table.ids, [], unk_token=unknown, byte_fallback=True))
        library.normalizer = normalizers.Sequence(
            [normalizers.Replace(" ", SPACE), *([normalizers.Prepend(SPACE)] if has_prefix else [])]
        )
        library.decoder = _piece_decoder(has_prefix)
        return library

    def merger(self) -> Merger:
        table = self.table
        apart = {*table.of_type(UNKNOWN, CONTROL, USER_DEFINED, BYTE), self.id_of("unk")}
        pieces = {id: token for id, token in enumerate(table.tokens) if id not in apart}
        return Merger(pieces, table.for_each("tokenizer.ggml.scores", 0).tolist())


class _WordPiece(_Vocabulary):
    """BERT's vocabulary. The file marks the pieces that start a word, where BERT marks the others."""

    default_roles: ClassVar[Mapping[str, int]] = {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103}
    has_token_types = True

    def frame(self) -> tuple[list[str], list[str], list[str]]:
        return ["bos"], ["sep"], ["$B", "sep"]

    def added_tokens(self) -> list[AddedToken]:
        """The converter marks a user's token as the start of a word, and it then matches only there."""
        return [token for token in super().added_tokens() if not token.content.startswith(SPACE)]

    def assemble(self) -> tokenizers.Tokenizer:
        table, added = self.table, {token.content for token in self.added_tokens()}
        spelled = [
            token if token in added else token[1:] if token.startswith(SPACE) else f"##{token}"
            for token in table.tokens
        ]
        ids = {token: id for id, token in enumerate(spelled)} | {token: table.ids[token] for token in added}
        library = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=spelled[self.id_of("unk")]))
        lowercases = self.flag("normalizer.lowercase", True)
        # llama.cpp keeps only the first part of a decomposed character, and drops marks of every kind.
        without_accents = [normalizers.NFD(), normalizers.Replace(Regex(r"[\p{M}\u1160-\u11ff]"), "")]
        library.normalizer = normalizers.Sequence(
            [
                normalizers.Replace(Regex(r"[\x0b\x0c\u0085]"), " "),
                *(without_accents if self.flag("normalizer.strip_accents", lowercases) else []),
                normalizers.BertNormalizer(strip_accents=False, lowercase=lowercases),
            ]
        )
        library.pre_tokenizer, library.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        return library


class _Unigram(_Vocabulary):
    """SentencePiece's unigram model, as XLM-RoBERTa has it."""

    default_roles: ClassVar[Mapping[str, int]] = {"pad": 0, "eos": 1, "unk": 2}

    def added_by_default(self) -> tuple[str, ...]:
        return ("eos",)

    def assemble(self) -> tokenizers.Tokenizer:
        scores = self.table.for_each("tokenizer.ggml.scores", 0).astype(float)
        scores[self.table.of_type(USER_DEFINED)] = 0
        # The score of an unknown character follows from the lowest, which must not be that of padding.
        scores = np.nan_to_num(scores).clip(np.nan_to_num(scores[self.table.of_type(NORMAL)]).min(initial=0))
        pieces = list(zip(self.table.tokens, scores.tolist(), strict=True))
        library = tokenizers.Tokenizer(models.Unigram(pieces, self.id_of("unk")))

        steps: list[normalizers.Normalizer] = (
            [normalizers.NFC()] if self.flag("normalizer.nfc", False) else []
        )
        steps += self._character_map()
        if trims := self.flag("remove_extra_whitespaces", False):
            steps.append(normalizers.Replace(Regex(r"\A +|(?<! ) ++\z|(?<= ) +"), ""))
        if has_prefix := trims or self.flag("add_space_prefix", False):
            steps.append(normalizers.Prepend(" "))
        if has_prefix and not trims:  # A text of spaces alone gets no further one.
            steps.append(normalizers.Replace(Regex(r"\A (?= +\z)"), ""))
        library.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
        library.decoder = _piece_decoder(has_prefix)
        return library

    def _character_map(self) -> list[normalizers.Normalizer]:
        key = "tokenizer.ggml.precompiled_charsmap"
        if (stored := self.header.get(key, np.ndarray)) is None:
            return []
        data = stored.tobytes()
        if not 4 < 4 + int.from_bytes(data[:4], "little") < len(data):
            raise damaged(self.path, f"{key} is shorter than it says")
        try:
            return [normalizers.Precompiled(data)]
        except Exception as error:  # The library raises nothing more exact.
            raise damaged(self.path, f"{key} cannot be read: {error}") from None


_KINDS: dict[str, type[_Vocabulary]] = {
    "gpt2": _BytePairs,
    "gemma4": _BytePairs,
    "llama": _SentencePiece,
    "bert": _WordPiece,
    "t5": _Unigram,
}
"""By `tokenizer.ggml.model`."""
