"""Token ids to text, whole or one token at a time."""

import codecs
import re
from collections.abc import Sequence, Set
from itertools import islice
from os.path import commonprefix

import tokenizers

# A byte-level vocabulary spells a visible byte as in Latin-1, and the others in their order from U+0100.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTES = {chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte): byte for byte in range(256)}
_REPLACEMENT = "\ufffd"
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), _REPLACEMENT)
_JOINED_ENDINGS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""`clean_up_tokenization_spaces` removes the spaces from these, in this order."""
_UNFINISHED_ENDING = " 'nvr"
"""The characters that those have before their last."""
_PROMPT_TOKENS = 8
"""A continuation depends on no more of the prompt than this: one character, or one such ending."""


class Detokenizer:
    """What a vocabulary's tokens stand for."""

    def __init__(self, library: tokenizers.Tokenizer, unused: Set[int], cleans_spaces: bool) -> None:
        self._library, self._unused, self.cleans_spaces = library, unused, cleans_spaces
        added = library.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        self._size = max(library.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        self.has_byte_tokens = library.token_to_id("<0xFF>") is not None
        """Whether it falls back on a token for each byte, as SentencePiece does."""

    def is_text(self, token: int) -> bool:
        return token < self._size and token not in self._special and token not in self._unused

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens, without the special ones."""
        # Unlike `decode`, the batch form releases the GIL.
        text: str = self._library.decode_batch([[token for token in tokens if self.is_text(token)]])[0]
        if not (self.has_byte_tokens and _REPLACEMENT in text):
            return _cleaned(text) if self.cleans_spaces else text
        # One invalid byte makes the library replace the valid characters in the same run of byte tokens.
        decoder = IncrementalDecoder(self)
        return "".join(decoder.push(token)[1] for token in tokens) + decoder.flush()

    def token_bytes(self, token: int) -> bytes:
        """Return what a token stands for in the middle of a text. A special one gives its spelling."""
        if not self.is_text(token):
            return self._special.get(token, "").encode()
        return self.bytes_after(token, token)

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """Return what a text token adds after another. With None it is first, and may lose a space."""
        decode = self._library.decode
        alone: str = decode([token])
        if _REPLACEMENT in alone:
            spelling = self._library.id_to_token(token) or ""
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
    """Decodes a token in constant time. It holds back an incomplete character, and spaces that may go."""

    def __init__(self, detokenizer: Detokenizer, prompt: Sequence[int] = ()) -> None:
        """The text continues that of `prompt`, which may end inside a character."""
        self._detokenizer = detokenizer
        self._previous: int | None = None
        # SentencePiece replaces each invalid byte, and a byte-level decoder each broken character.
        errors = "surrogateescape" if detokenizer.has_byte_tokens else "replace"
        self._characters = codecs.getincrementaldecoder("utf-8")(errors)
        self._unfinished: list[str] = []
        """The end of the text from a space that the clean-up may yet remove."""
        self._shown = ""
        """What the prompt's own text ends with in place of what is held back."""
        self.replaced = 0
        """How many of those characters the latest token changed."""
        tail = list(islice(filter(detokenizer.is_text, reversed(prompt)), _PROMPT_TOKENS))
        for token in reversed(tail):
            self.push(token)
        incomplete = self._characters.getstate()[0].decode(errors=errors).translate(_ESCAPED_BYTES)
        self._shown = _cleaned("".join(self._unfinished)) + incomplete

    def push(self, token: int | None) -> tuple[bytes, str]:
        """Return the bytes that a token adds, and the characters that they complete."""
        data = b""
        if token is not None and self._detokenizer.is_text(token):
            data, self._previous = self._detokenizer.bytes_after(self._previous, token), token
        self.replaced = 0
        return data, self._decode(data, final=False)

    def flush(self) -> str:
        """Return what is still held back. An incomplete character is replaced."""
        return self._decode(b"", final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        text = self._characters.decode(data, final).translate(_ESCAPED_BYTES)
        if self._detokenizer.cleans_spaces:
            text = self._clean(text, final)
        if text and self._shown:
            kept = len(commonprefix([text, self._shown]))  # noqa: RUF071 (these are not paths)
            text, self.replaced, self._shown = text[kept:], len(self._shown) - kept, ""
        return text

    def _clean(self, text: str, final: bool) -> str:
        settled = len(text.rstrip(_UNFINISHED_ENDING))
        if self._unfinished and not settled and not final:
            self._unfinished.append(text)
            return ""
        end = len(text) if final or (space := text.find(" ", settled)) < 0 else space
        ready = "".join(self._unfinished) + text[:end]
        self._unfinished = [text[end:]] if text[end:] else []
        return _cleaned(ready)


def _cleaned(text: str) -> str:
    for ending in _JOINED_ENDINGS:
        text = text.replace(ending, ending.strip())
    return text
