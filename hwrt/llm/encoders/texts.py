"""Texts and pairs of texts to an encoder's tokens, within its length."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from hwrt import Array, ContextLengthError, InvalidInputError, ModelError
from hwrt.llm.text.tokenizer_files import LoadedTokenizer

MAX_CHARACTERS = 1 << 20
"""No more of one text is ever tokenised."""

_SAMPLE_CHARACTERS = 12
"""For each token that is needed. Of a longer text, so much is tokenised first."""
_UNSETTLED = 128
"""So many tokens at a sample's cut may change with the rest of the text. WordPiece's longest word has 100."""


class Window(NamedTuple):
    """The tokens that one run of a token classifier labels. A long text has several."""

    text: int
    """Its index in the call."""
    rows: slice
    offsets: Array
    """For each of those rows, where its token starts and ends in the text."""
    continues: Array
    """For each of those rows, whether its token continues a word."""


class Text(NamedTuple):
    """What the model reads for one text or one pair."""

    tokens: Array
    second_at: int
    """The place from which on its tokens have the second type."""
    prompt_tokens: int = 0
    window: Window | None = None


class Tokenized(NamedTuple):
    """A text's own tokens."""

    tokens: list[int]
    characters: int
    sampled: int
    """How many of its characters were read."""
    is_whole: bool


class TextFormat(NamedTuple):
    """What all texts of one call share."""

    query: str | None = None
    prompt: str = ""
    truncate: bool = False
    max_document_tokens: int | None = None
    """Each document is cut to its first so many tokens before it is paired with the query."""
    takes_pairs: bool = False
    """Whether a text may be two strings."""
    in_windows: bool = False


class Reader:
    """Tokenises an encoder's texts. Its work blocks, so use it off the loop. Threads may share it."""

    def __init__(self, name: str, tokenizer: LoadedTokenizer, context: int, vocab_size: int) -> None:
        library, has_types = tokenizer.library, tokenizer.has_token_types
        self._truncates_left, self._merge = tokenizer.truncates_left, tokenizer.merge or (lambda ids: ids)
        self._special = {id for id, token in library.get_added_tokens_decoder().items() if token.special}
        self._name, self._library, self._context, self._vocab_size = name, library, context, vocab_size
        self._sample = _SAMPLE_CHARACTERS * (context + _UNSETTLED)
        try:
            single, pair = library.encode("a"), library.encode("a", "a")
            second = pair.sequence_ids.index(1)
        except Exception as error:  # The library raises nothing more exact.
            raise ModelError(f"the tokenizer of {name} cannot encode a pair of texts: {error}") from None
        self._single, self._pair = _frame(single, 1), _frame(pair, 2)
        self._early = sum(pair.type_ids[:second]) if has_types and pair.type_ids[second] else None
        """If a pair's second text has a type of its own: how many special tokens before it share that."""

    def effort(self, text: Any) -> int:
        """Estimate the most work that a text can take, in characters."""
        if is_pair(text):
            return sum(map(self.effort, text))
        return 32 + (min(len(text), MAX_CHARACTERS) if isinstance(text, str) else self._context)

    def read(self, texts: Sequence[Any], first: int, text_format: TextFormat) -> list[Text]:
        """Tokenise texts. `first` is the index of the first of these texts in their call."""
        query, prompt, truncate, most = text_format[:4]
        noun = "text" if query is None else "document"
        labels = {at: f"{noun} {first + at}" for at, text in enumerate(texts) if isinstance(text, str)}
        before = prompt if query is None else ""
        from_end = self._truncates_left
        own = self._tokenize(
            [texts[at] for at in labels], labels.values(), before, from_end and not most, most
        )
        read = dict(zip(labels, own, strict=True))
        asked = None if query is None else self._tokenize([query], ["the query"], prompt, from_end)[0]
        skipped = self._prompt_length(prompt) if prompt else 0

        results = []
        for at, text in enumerate(texts):
            label = f"{noun} {first + at}"
            if text_format.takes_pairs and is_pair(text):
                [one] = self._tokenize(text[:1], [label], prompt, from_end)
                [other] = self._tokenize(text[1:], [label], "", from_end)
                result = self._paired(one, other, label, truncate)
            elif at not in read:
                tokens = self._given(text, label, text_format)
                result = Text(np.array(tokens, np.int64), len(tokens))
            elif asked is None:
                result = self._framed(read[at], label, truncate)._replace(prompt_tokens=skipped)
            else:
                if not truncate:
                    self._require_fit("the query", sum(map(len, self._pair)), asked)
                result = self._paired(asked, read[at], f"{label} with the query", truncate)
            results.append(self._checked(result, label))
        return results

    def _checked(self, text: Text, label: str) -> Text:
        if not len(text.tokens):
            raise InvalidInputError(f"{label} has no tokens")
        if (largest := text.tokens.max()) >= self._vocab_size:
            raise ModelError(
                f"{label} has the token {largest}, but {self._name} has only {self._vocab_size:,} "
                "embeddings: its tokenizer does not match its weights"
            )
        return text

    def _prompt_length(self, prompt: str) -> int:
        """Return how many leading tokens are the prompt's, as sentence-transformers counts them."""
        [own] = self._tokenize([prompt], ["the prompt"])
        tokens = self._framed(own, "the prompt", truncate=True).tokens.tolist()
        return len(tokens) - (bool(tokens) and tokens[-1] in self._special)

    def _tokenize(
        self,
        texts: Sequence[str],
        labels: Any,
        prompt: str = "",
        from_end: bool = False,
        most: int | None = None,
    ) -> list[Tokenized]:
        """Tokenise a text.

        Of a long one, read no more than about four times what it takes to fill the context.

        That is taken from its end if `from_end` is set. A text of more than `most` tokens ends after them.
        """

        def sample(text: str, size: int) -> str:
            return text[-size:] if from_end and size < len(text) else prompt + text[:size]

        samples = [sample(text, self._sample) for text in texts]
        enough = _UNSETTLED + (most if most and self._truncates_left else self._context)
        results = []
        for text, label, tokens in zip(texts, labels, self._encode(samples, labels), strict=True):
            size = self._sample
            while size < min(len(text), MAX_CHARACTERS) and len(tokens) <= enough:
                size = min(4 * size, MAX_CHARACTERS)
                [tokens] = self._encode([sample(text, size)], [label])
            is_cut = most is not None and len(tokens) > most
            results.append(Tokenized(tokens[:most], len(text), size, is_cut or size >= len(text)))
        return results

    def _encode(self, texts: Sequence[str], labels: Any) -> list[list[int]]:
        return [self._merge(encoding.ids) for encoding in self._encodings(texts, labels)]

    def _encodings(
        self, texts: Sequence[str], labels: Any, with_offsets: bool = False
    ) -> list[tokenizers.Encoding]:
        for text, label in zip(texts, labels, strict=True):
            self._require_unicode(text, label)
        # Unlike `encode`, the batch forms release the GIL.
        encode = self._library.encode_batch if with_offsets else self._library.encode_batch_fast
        try:
            return list(encode(list(texts), add_special_tokens=False))
        except Exception as error:  # The library raises nothing more exact.
            raise ModelError(f"the tokenizer of {self._name} failed: {error}") from None

    @staticmethod
    def _require_unicode(text: str, label: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"{label} is not valid Unicode: {error}") from None

    def _framed(self, text: Tokenized, label: str, truncate: bool) -> Text:
        (before, after), frame = self._single, sum(map(len, self._single))
        if not truncate:
            self._require_fit(label, frame, text)
        tokens = [*before, *self._kept(text.tokens, self._room(frame)), *after]
        return Text(np.array(tokens, np.int32), len(tokens))

    def _paired(self, query: Tokenized, document: Tokenized, label: str, truncate: bool) -> Text:
        (before, between, after), frame = self._pair, sum(map(len, self._pair))
        if not truncate:
            self._require_fit(label, frame, query, document)
        asked, answered = _shares(len(query.tokens), len(document.tokens), self._room(frame))
        first = [*before, *self._kept(query.tokens, asked), *between]
        tokens = [*first, *self._kept(document.tokens, answered), *after]
        return Text(
            np.array(tokens, np.int32), len(tokens) if self._early is None else len(first) - self._early
        )

    def _given(self, text: Any, label: str, text_format: TextFormat) -> Sequence[int]:
        """Check token ids, which are run as they are."""
        is_list = isinstance(text, list | tuple | range) or (isinstance(text, np.ndarray) and text.ndim == 1)
        tokens = list(self._kept(text, self._context)) if is_list else []
        if text_format.query is not None or not is_list or not all(isinstance(id, Integral) for id in tokens):
            allowed = "a string" if text_format.query is not None else "a string or a list of token ids"
            allowed = "a string or a pair of strings" if text_format.takes_pairs else allowed
            raise InvalidInputError(f"{label} must be {allowed}, not this {type(text).__name__}")
        if len(text) > self._context and not text_format.truncate:
            raise self._too_long(label, f"{len(text):,} tokens")
        if outside := [id for id in tokens if not 0 <= id < self._vocab_size]:
            raise InvalidInputError(
                f"{label}: token id {outside[0]} is out of range for a vocabulary of {self._vocab_size:,}"
            )
        return tokens

    def _kept(self, tokens: Any, count: int) -> Any:
        """Return what truncation leaves of the tokens."""
        return tokens[max(len(tokens) - count, 0) :] if self._truncates_left else tokens[:count]

    def _room(self, frame: int) -> int:
        if frame >= self._context:
            raise ContextLengthError(
                f"{self._name} has a context of {self._context} tokens, and its special tokens take {frame}"
            )
        return self._context - frame

    def _require_fit(self, label: str, frame: int, *parts: Tokenized) -> None:
        count, characters = frame + sum(len(p.tokens) for p in parts), sum(p.characters for p in parts)
        if all(part.is_whole for part in parts):
            if count > self._context:
                raise self._too_long(label, f"{count:,} tokens")
        elif count > self._context:
            raise self._too_long(label, f"{characters:,} characters and over {self._context:,} tokens")
        else:
            raise self._too_long(label, f"{characters:,} characters", f"{MAX_CHARACTERS:,}")

    def _too_long(self, label: str, size: str, limit: str | None = None) -> ContextLengthError:
        return ContextLengthError(
            f"{label} has {size}, but {self._name} takes at most {limit or f'{self._context:,}'}. "
            "Split it, or set truncate"
        )


def is_pair(text: Any) -> bool:
    is_list = isinstance(text, list | tuple) or (isinstance(text, np.ndarray) and text.ndim == 1)
    return is_list and len(text) == 2 and all(isinstance(each, str) for each in text)


def _frame(encoding: tokenizers.Encoding, texts: int) -> list[list[int]]:
    """Return the special tokens before, between and after the texts."""
    parts, passed = [list[int]() for _ in range(texts + 1)], 0
    for id, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if text is None:
            parts[passed].append(id)
        else:
            passed = text + 1
    return parts


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """Divide the context between two texts.

    The longer text gives way, down to half of the room, as in transformers' `longest_first`.
    """
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
