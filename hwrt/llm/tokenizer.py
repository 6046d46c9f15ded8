"""Text and conversations to token ids, and back."""

import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cached_property
from itertools import pairwise
from typing import Any

import tokenizers

from hwrt import InvalidInputError
from hwrt.llm.chat import ChatTemplate, Message, normalize

_MAX_NESTING = 32
# A byte-level vocabulary spells a visible byte as in Latin-1, and the others in their order from U+0100.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTES = {chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte): byte for byte in range(256)}


class Tokenizer:
    """A model's tokenizer and chat template. Encoding blocks, so call it off the loop."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        template: ChatTemplate,
        *,
        unused: Set[int] = frozenset(),
        merge: Callable[[list[int]], list[int]] | None = None,
    ) -> None:
        """`unused` tokens only pad the vocabulary. `merge` finishes what `tokenizer` encodes."""
        self._tokenizer, self._template, self._unused, self._merge = tokenizer, template, unused, merge
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {id: token for id, token in added.items() if token.special}
        self._size = max(self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        self._guard = _Guard(self._tokenizer, self._special)
        self._lock = threading.Lock()
        if isinstance(model := tokenizer.model, tokenizers.models.BPE | tokenizers.models.Unigram):
            model._resize_cache(0)  # Each thread would keep 10,000 words, of up to several KB each.

    @cached_property
    def longest_token(self) -> int:
        with self._lock:
            return max(map(len, self._tokenizer.get_vocab()), default=1)

    def encode(self, text: str) -> list[int]:
        """With the tokenizer's defaults: it may add a BOS, and a special token's spelling is that token."""
        return self._encode(text, add_defaults=True, specials_are_text=False)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Only the template can write a special token. In a message, the same spelling stays text."""
        plain = [normalize(message) for message in messages]
        defused = self._guard.defuse(plain)
        if defused == plain:
            return self._encode(self._template.render(plain), add_defaults=False, specials_are_text=False)
        text = self._guard.alias(self._template.render(defused))
        return self._guard.restore(self._encode(text, add_defaults=False, specials_are_text=True))

    def is_text(self, token: int) -> bool:
        return token < self._size and token not in self._special and token not in self._unused

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of the tokens, without the special ones."""
        text: str = self._tokenizer.decode([token for token in tokens if self.is_text(token)])
        return text

    def token_bytes(self, token: int) -> bytes:
        if not self.is_text(token):
            return self._special[token].content.encode() if token in self._special else b""
        # Twice, since a decoder may strip the space that a text starts with.
        text = self.decode([token, token])[len(self.decode([token])) :]
        spelling = self._tokenizer.id_to_token(token) or ""
        if "\ufffd" in self.decode([token]):
            if byte := re.fullmatch("<0x(..)>", spelling):
                return bytes.fromhex(byte[1])
            if all(character in _BYTES for character in spelling):
                return bytes(_BYTES[character] for character in spelling)
        return text.encode()

    def _encode(self, text: str, *, add_defaults: bool, specials_are_text: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"the text is not valid Unicode: {error}") from None
        with self._lock:
            if self._tokenizer.encode_special_tokens != specials_are_text:
                self._tokenizer.encode_special_tokens = specials_are_text
            # Unlike `encode`, the batch form releases the GIL.
            ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_defaults)[0].ids
        return self._merge(ids) if self._merge else ids


class _Guard:
    """Tells the special tokens that a template wrote from those that a message spells.

    A secret mark is put inside each spelling in the messages. Whatever is still whole after rendering
    came from the template, and is replaced by a secret alias that the tokenizer knows. The marks are
    then removed, and the text is encoded with special tokens switched off.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, special: Mapping[int, tokenizers.AddedToken]) -> None:
        secret = secrets.randbits(64)
        self._mark = f"\ufdd0{secret}\ufdd0"  # U+FDD0 and U+FDD1 are set aside for a program's own use.
        self._aliases = {token.content: f"\ufdd1{secret}:{id}\ufdd1" for id, token in special.items()}
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for t in special.values()
            ]
        )
        self._originals = {tokenizer.token_to_id(self._aliases[t.content]): id for id, t in special.items()}
        self._spelled = re.compile(
            "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        )
        self._beginnings = {text[:end] for text in self._aliases for end in range(1, len(text))}
        self._longest = max(map(len, self._aliases), default=0)

    def defuse(self, value: Any, depth: int = 0) -> Any:
        if depth > _MAX_NESTING:
            raise InvalidInputError(f"a message is nested more than {_MAX_NESTING} deep")
        if isinstance(value, Mapping):
            return {self.defuse(key): self.defuse(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.defuse(item, depth + 1) for item in value]
        if not isinstance(value, str):
            return value
        # A mark follows the first character, of overlapping spellings too.
        cuts, start = [], 0
        while match := self._spelled.search(value, start):
            cuts.append(start := match.start() + 1)
        # The text that the template puts next could complete a spelling that this one only begins.
        end = len(value.rstrip())
        cuts += [
            at + 1 for at in range(max(0, end - self._longest), end) if value[at:end] in self._beginnings
        ]
        bounds = [0, *sorted(cuts), len(value)]
        return self._mark.join(value[a:b] for a, b in pairwise(bounds))

    def alias(self, rendered: str) -> str:
        def replace(match: re.Match[str]) -> str:
            is_marked = rendered.startswith(self._mark, match.start() + 1)  # a token of one character
            return match[0] if is_marked and len(match[0]) == 1 else self._aliases[match[0]]

        return self._spelled.sub(replace, rendered).replace(self._mark, "")

    def restore(self, ids: Sequence[int]) -> list[int]:
        return [self._originals.get(id, id) for id in ids]
