"""Token ids to text, whole or one token at a time."""

import codecs
import re
from collections.abc import Sequence, Set
from itertools import islice

import tokenizers

# A byte-level vocabulary spells a visible byte as in Latin-1, and the others in their order from U+0100.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTES = {chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte): byte for byte in range(256)}
_REPLACEMENT = "\ufffd"
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), _REPLACEMENT)
_LONGEST_CHARACTER = 4
"""In bytes of UTF-8."""


class Detokenizer:
    """What a vocabulary's tokens stand for."""

    def __init__(self, library: tokenizers.Tokenizer, unused: Set[int]) -> None:
        self._library, self._unused = library, unused
        added = library.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        self._size = max(library.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        self.has_byte_tokens = library.token_to_id("<0xFF>") is not None
        """Whether it falls back on a token for each byte, as SentencePiece does."""

    def is_text(self, token: int) -> bool:
        return token < self._size and token not in self._special and token not in self._unused

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of the tokens, without the special ones."""
        # Unlike `decode`, the batch form releases the GIL.
        text: str = self._library.decode_batch([[token for token in tokens if self.is_text(token)]])[0]
        if not (self.has_byte_tokens and _REPLACEMENT in text):
            return text
        # One invalid byte makes the library replace the valid characters in the same run of byte tokens.
        decoder = IncrementalDecoder(self)
        return "".join(decoder.push(token)[1] for token in tokens) + decoder.flush()

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text. A special one gives its spelling."""
        if not self.is_text(token):
            return self._special.get(token, "").encode()
        return self.bytes_after(token, token)

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """What a text token adds after another, or with None at the start, where a space may be stripped."""
        decode = self._library.decode
        alone: str = decode([token])
        if _REPLACEMENT in alone:
            spelling = self._library.id_to_token(token)
            if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelling):
                return bytes.fromhex(byte[1])
            if all(character in _BYTES for character in spelling):
                return bytes(_BYTES[character] for character in spelling)
        if previous is None:
            return alone.encode()
        if _REPLACEMENT in (before := decode([previous])):  # Its bytes would spoil those that follow.
            previous, before = token, alone
        text: str = decode([previous, token])
        return text[len(before) :].encode()


class IncrementalDecoder:
    """Decodes a token in constant time. It holds back only the bytes of an incomplete character."""

    def __init__(self, detokenizer: Detokenizer, prompt: Sequence[int] = ()) -> None:
        """The text continues that of `prompt`, which may end inside a character."""
        self._detokenizer = detokenizer
        self._previous: int | None = None
        # SentencePiece replaces each invalid byte, and a byte-level decoder each broken character.
        errors = "surrogateescape" if detokenizer.has_byte_tokens else "replace"
        self._characters = codecs.getincrementaldecoder("utf-8")(errors)
        self._shown = 0
        """How many replacement characters the prompt's own text has for the bytes that are held back."""
        self.replaced = 0
        """How many of those the latest token replaced, by completing their character."""
        for token in reversed(
            list(islice(filter(detokenizer.is_text, reversed(prompt)), _LONGEST_CHARACTER))
        ):
            self.push(token)
        held = self._characters.getstate()[0]
        self._shown = len(held.decode(errors=errors))

    def push(self, token: int | None) -> tuple[bytes, str]:
        """The bytes that a token adds, and the characters that they complete."""
        data = b""
        if token is not None and self._detokenizer.is_text(token):
            data, self._previous = self._detokenizer.bytes_after(self._previous, token), token
        self.replaced = 0
        return data, self._decode(data, final=False)

    def flush(self) -> str:
        """Replacement characters for a character that the text ends inside."""
        return self._decode(b"", final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        text = self._characters.decode(data, final).translate(_ESCAPED_BYTES)
        if text and self._shown:
            shown, self._shown = self._shown, 0
            if text.startswith(_REPLACEMENT * shown):
                return text[shown:]
            self.replaced = shown
        return text
