"""Encode a rendered chat so that only the template can write the tokens that mark its turns."""

import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence, Set
from functools import cache
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken

from hwrt import InvalidInputError
from hwrt.llm.text.chat import ChatTemplate
from hwrt.llm.text.detokenizer import Detokenizer
from hwrt.llm.text.template_text import concatenate, is_trusted

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation", "model")
_LONGEST_MARKER = 64
_BRACKETED = re.compile(r"[<\[].*[^\W\d_].*[>\]]")
_TAG = re.compile(r"<<?[|｜/]?[A-Za-z_]{2,32}[|｜]?>>?|\[/?[A-Z_]{2,32}\]")
_PROSE = re.compile(r"[a-z\s]*|[\s\d!-/:-@\[-`{-~]*")
"""Some vocabularies add tokens for words, white space or punctuation, which ordinary messages contain."""
_ROLE_TAG = re.compile(rf"[<\[][|｜/]*({'|'.join(_ROLES)})[|｜]?[>\]]", re.IGNORECASE)
_WITHIN_A_TURN = re.compile(r"[<\[]/?(\w+:)?(think|thinking|tool_call)[>\]]", re.IGNORECASE)
"""A model writes these inside its own answer, which comes back as a message and must keep its tokens."""


class Tokens(NamedTuple):
    """The ids of an encoded text, with their positions in it."""

    ids: list[int]
    span: Callable[[int], tuple[int, int]]
    """Where the token at an index starts and ends in the text."""


Encode = Callable[[tokenizers.Tokenizer, str], Tokens]


class TurnGuard:
    """Keeps a message's text from becoming a turn marker.

    A chat is encoded whole, as in transformers. If a caller spelled a marker, it is encoded again.

    The markers are the special tokens, the `control` tokens, and the added or bracketed tokens that the
    template can write. The second encoding knows no added tokens: those that are to stay are replaced by a
    secret separator, and the rest is text. Where that text would still give the template's own tokens, as it
    would for a tag like `[INST]` that has no token to itself, it is encoded character by character.
    """

    def __init__(
        self,
        library: tokenizers.Tokenizer,
        detokenizer: Detokenizer,
        template: ChatTemplate,
        control: Set[int],
    ) -> None:
        self._library, self._detokenizer, self._control = library, detokenizer, control
        self._added: dict[int, AddedToken] = library.get_added_tokens_decoder()
        self._whole = _with_added(library, self._added.values())
        self._original_ids = {self._whole.token_to_id(token.content): id for id, token in self._added.items()}
        self._separator = f"\ufdd0{secrets.token_hex(16)}\ufdd0"
        self._bare = _with_added(library, [AddedToken(self._separator, normalized=False)])
        samples = template.samples()
        self._is_marker = cache(_Markers(template.literals, samples, self._added, detokenizer).has)
        tags = {
            tag for sample in samples for tag in _TAG.findall(sample) if not _WITHIN_A_TURN.fullmatch(tag)
        }
        self._tags = tags - {token.content.strip() for token in self._added.values()}

    def encode(self, text: str, encode: Encode) -> list[int]:
        ids, span = encode(self._whole, text)
        ids = [self._original_ids.get(id, id) for id in ids]
        forged = self._forged(text, Tokens(ids, span))
        if not forged and not self._forged_tags(text):
            return ids

        parts, kept, end = list[str](), list[int](), 0
        for index, id in enumerate(ids):
            if id in self._added and index not in forged:
                start, stop = span(index)
                if self._is_spelled(id, text[start:stop]):
                    parts += text[end:start], self._separator
                    kept.append(id)
                    end = stop
        return self._encode_around(concatenate([*parts, text[end:]]), kept, encode)

    def _encode_around(self, text: str, kept: Sequence[int], encode: Encode) -> list[int]:
        """Put the `kept` tokens in place of the separators. The base vocabulary may have a marker too."""
        tokens, separator = encode(self._bare, text), self._bare.token_to_id(self._separator)
        forged, remaining, ids = self._forged(text, tokens), iter(kept), list[int]()
        indices = range(len(tokens.ids))
        for start, end in self._forged_tags(text):
            for index in indices[bisect_right(indices, start, key=lambda index: tokens.span(index)[1]) :]:
                first, last = tokens.span(index)
                if first >= end:
                    break
                if last - first > 1 and tokens.ids[index] not in self._added:
                    forged.add(index)
        for index, id in enumerate(tokens.ids):
            if id == separator:
                ids.append(next(remaining))
            else:
                ids += self._by_character(id) if index in forged else [id]
        return ids

    def _forged(self, text: str, tokens: Tokens) -> set[int]:
        """Return the indices of the markers that hold a caller's character, other than outer spaces."""
        markers = {id for id in set(tokens.ids) if id in self._control or self._is_marker(id)}
        forged = set()
        for index, id in enumerate(tokens.ids):
            if id in markers:
                source = text[slice(*tokens.span(index))]
                if not is_trusted(source.strip() or source) and self._is_spelled(id, source):
                    forged.add(index)
        return forged

    def _forged_tags(self, text: str) -> list[tuple[int, int]]:
        """Return where a caller spelled one of the template's tags that are plain text to the vocabulary."""
        matches = (match for tag in self._tags for match in re.finditer(re.escape(tag), text))
        return [match.span() for match in matches if not is_trusted(text[match.start() : match.end()])]

    def _is_spelled(self, id: int, source: str) -> bool:
        """Whether a token is written in the text.

        The unknown token is not, where it stands for other characters.
        """
        spelling = _spelling(id, self._added, self._detokenizer)
        if spelling in source or (normalizer := self._library.normalizer) is None:
            return spelling in source
        return normalizer.normalize_str(spelling).strip(" ▁") in normalizer.normalize_str(source)

    def _by_character(self, id: int) -> list[int]:
        model, spelling = self._library.model, self._library.id_to_token(id) or ""
        if len(spelling) > 1:
            return [token.id for character in spelling for token in model.tokenize(character)]
        ids = [model.token_to_id(f"<0x{byte:02X}>") for byte in spelling.encode()]
        if None in ids:
            raise InvalidInputError(
                f"a message contains {spelling!r}, which this model reads only as a control token. Remove it"
            )
        return ids


class _Markers:
    """Tells from a template's string literals which tokens it can write to mark a turn."""

    def __init__(
        self,
        literals: Set[str],
        samples: Sequence[str],
        added: dict[int, AddedToken],
        detokenizer: Detokenizer,
    ) -> None:
        literals = {*literals, *samples}
        tags = [each.content for each in added.values() if each.special or not _PROSE.fullmatch(each.content)]
        self._marks_with_prose = not any(sample.count(tag) > 1 for sample in samples for tag in tags)
        """Whether no other added token stands at each turn, so that words or punctuation must mark them."""
        self._literals, self._added, self._detokenizer = "\0".join(literals), added, detokenizer
        sizes = range(1, _LONGEST_MARKER)
        self._starts = {literal[:size] for literal in literals for size in sizes}
        self._ends = {literal[-size:] for literal in literals for size in sizes}

    def has(self, id: int) -> bool:
        if id in self._added and self._added[id].special:
            return True
        text = _spelling(id, self._added, self._detokenizer)
        if id in self._added and _ROLE_TAG.fullmatch(text):
            return True
        is_prose = not text or (_PROSE.fullmatch(text) and not self._marks_with_prose)
        is_candidate = not is_prose if id in self._added else _BRACKETED.fullmatch(text)
        if not is_candidate or _WITHIN_A_TURN.fullmatch(text):
            return False
        return text in self._literals or (len(text) <= _LONGEST_MARKER and self._can_assemble(text))

    def _can_assemble(self, text: str) -> bool:
        """Whether two literals spell it around a role, as in `'<|' + message.role + '|>'`."""
        starts = [0, *(at for at in range(1, len(text)) if text[:at] in self._ends)]
        ends = [len(text), *(at for at in range(1, len(text)) if text[at:] in self._starts)]
        return any(
            text[start:end].lower() in ("", *_ROLES)
            or (min(start, len(text) - end) > 1 and text[start:end].isalpha())
            for start in starts
            for end in ends
            if start <= end
        )


def _spelling(id: int, added: dict[int, AddedToken], detokenizer: Detokenizer) -> str:
    text: str = added[id].content if id in added else detokenizer.token_bytes(id).decode(errors="replace")
    return text.strip()


def _with_added(library: tokenizers.Tokenizer, added: Iterable[AddedToken]) -> tokenizers.Tokenizer:
    """Return a tokenizer with other added tokens, which it numbers in its own way.

    It shares the vocabulary.
    """
    other = tokenizers.Tokenizer(library.model)
    other.normalizer, other.pre_tokenizer = library.normalizer, library.pre_tokenizer
    other.add_tokens(list(added))
    return other
