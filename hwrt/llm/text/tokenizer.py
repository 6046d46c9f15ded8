"""Text and conversations to token ids, and back."""

import copy
from collections.abc import Callable, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import cast

import tokenizers

from hwrt import InvalidInputError
from hwrt.llm.text.chat import ChatTemplate, Message, normalize
from hwrt.llm.text.detokenizer import Detokenizer
from hwrt.llm.text.turn_guard import Tokens, TurnGuard

_WINDOW = 1 << 13
"""The tokens of a text that may be too long are counted in windows of this many characters."""
_TOKENS_PER_CUT = 64
"""The end of a window may cut a token into several. This many are allowed for that."""
_USUAL_CHARACTERS = 6
"""A text with at most this many characters for each allowed token is encoded without being counted."""


class TextTooLongError(Exception):
    """A text was found to have more tokens than its limit, without encoding all of it."""

    def __init__(self, characters: int) -> None:
        self.characters = characters


class Tokenizer:
    """A model's tokenizer and chat template. Encoding blocks, so call it off the loop, on any threads."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        template: ChatTemplate,
        *,
        unused: Set[int] = frozenset(),
        control: Set[int] = frozenset(),
        merge: Callable[[list[int]], list[int]] | None = None,
        cleans_spaces: bool = False,
    ) -> None:
        """`unused` tokens only pad the vocabulary. `control` tokens are not special, but only the template
        may write them. `merge` joins the tokens of single characters that `tokenizer` gives into pieces.
        `cleans_spaces` is transformers' `clean_up_tokenization_spaces`.
        """
        self._tokenizer, self.template, self._control, self._merge = tokenizer, template, control, merge
        self.detokenizer = Detokenizer(tokenizer, unused, cleans_spaces)
        if isinstance(model := tokenizer.model, tokenizers.models.BPE | tokenizers.models.Unigram):
            # Each thread would keep 10,000 words, of up to several KB each.
            model._resize_cache(0)  # noqa: SLF001 (the library has no public call for it)

    def with_template(self, source: object, path: Path) -> "Tokenizer":
        """Return the same tokenizer with the chat template that is `source`, from the file at `path`."""
        other = copy.copy(self)
        other.template = self.template.with_source(source, path)
        vars(other).pop("_guard", None)
        return other

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Encode with the tokenizer's defaults, which may add a BOS and do parse special tokens.

        A text that is plainly longer than `limit` tokens raises `TextTooLongError`.
        """
        self._check(text, limit)
        return self._encode_plain(text, add_defaults=True)

    def encode_chat(self, messages: Sequence[Message], limit: int | None = None) -> list[int]:
        """Encode a conversation through the chat template.

        Only the template can write a special token or mark a turn. A message's spelling stays text.
        """
        text = self.template.render([normalize(message) for message in messages])
        self._check(text, limit)
        omitted = (self._tokenizer.token_to_id(each) if each else None for each in self.template.omitted)
        bos, eos = ([] if id is None else [id] for id in omitted)
        return [*bos, *self._guard.encode(text, self._encode), *eos]

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens, without the special ones."""
        return self.detokenizer.decode(tokens)

    def token_bytes(self, token: int) -> bytes:
        return self.detokenizer.token_bytes(token)

    @cached_property
    def _guard(self) -> TurnGuard:
        return TurnGuard(self._tokenizer, self.detokenizer, self.template, self._control)

    def _check(self, text: str, limit: int | None) -> None:
        may_be_too_long = limit is not None and len(text) > max(_USUAL_CHARACTERS * limit, _WINDOW)
        count = 0
        for start in range(0, len(text), _WINDOW):
            window = text[start : start + _WINDOW]
            try:
                window.encode()
            except UnicodeEncodeError as error:
                raise InvalidInputError(
                    f"the text is not valid Unicode: it has the lone surrogate {window[error.start]!a}"
                ) from None
            if limit is not None and may_be_too_long:
                count += len(self._encode_plain(window, add_defaults=False)) - _TOKENS_PER_CUT
                if count > limit:
                    raise TextTooLongError(len(text))

    def _encode_plain(self, text: str, *, add_defaults: bool) -> list[int]:
        # Unlike `encode`, the batch forms release the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_defaults)[0].ids
        return self._merge(ids) if self._merge else ids

    def _encode(self, library: tokenizers.Tokenizer, text: str) -> Tokens:
        """Encode with a tokenizer that shares this one's vocabulary, and keep the place of each token."""
        encoding = library.encode_batch([text], add_special_tokens=False)[0]
        place = cast(Callable[[int], tuple[int, int]], encoding.token_to_chars)  # Every token has one.
        if self._merge is None:
            return Tokens(encoding.ids, place)
        characters, starts = encoding.ids, [0]
        for id in (ids := self._merge(characters)):
            length = 1 if id == characters[starts[-1]] else len(library.id_to_token(id) or "")
            starts.append(starts[-1] + length)
        return Tokens(ids, lambda index: (place(starts[index])[0], place(starts[index + 1] - 1)[1]))
