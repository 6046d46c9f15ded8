"""Texts to the tokens that a token classifier labels, in overlapping windows if they are too long."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import tokenizers

from hwrt import InvalidInputError
from hwrt.llm.encoders.texts import MAX_CHARACTERS, Reader, Text, TextFormat, Window

_OVERLAP = 0.5
"""The share of a window that the next one repeats. No token is labelled from a quarter at an inner edge."""


class WindowReader(Reader):
    """A reader that can keep each token's place in its text."""

    def __init__(self, unknown: str | None, *arguments: Any) -> None:
        """`unknown` is the token for what the vocabulary lacks."""
        super().__init__(*arguments)
        self._unknown = None if unknown is None else self._library.token_to_id(unknown)

    def read(self, texts: Sequence[Any], first: int, text_format: TextFormat) -> list[Text]:
        if not text_format.in_windows:
            return super().read(texts, first, text_format)
        windows = []
        for index, text in enumerate(texts, first):
            label = f"text {index}"
            if not isinstance(text, str):
                raise InvalidInputError(f"{label} must be a string, not this {type(text).__name__}")
            keeps_start = text_format.truncate and not self._truncates_left
            if len(text) > MAX_CHARACTERS and not keeps_start:
                raise self._too_long(label, f"{len(text):,} characters", f"{MAX_CHARACTERS:,}")
            [encoding] = self._encodings([text[:MAX_CHARACTERS]], [label], with_offsets=True)
            own = self._windows(index, text, encoding, text_format.truncate)
            windows += [self._checked(each, label) for each in own]
        return windows

    def _windows(self, index: int, text: str, encoding: tokenizers.Encoding, truncate: bool) -> list[Text]:
        (before, after), ids = self._single, encoding.ids
        room = self._room(len(before) + len(after))
        kept = self._kept(range(len(ids)), room) if truncate else range(len(ids))
        last = max(kept.stop - room, kept.start)
        starts = [*range(kept.start, last, max(int(room * (1 - _OVERLAP)), 1)), last]
        # Each token is labelled in the window whose middle it is nearest to.
        bounds = [kept.start, *((one + other + room) // 2 for one, other in pairwise(starts)), kept.stop]
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        continues, windows = np.array(self._continues(text, encoding), bool), []
        for start, (low, high) in zip(starts, pairwise(bounds), strict=True):
            # A text without any token still runs, so that every text has a window.
            tokens = [*before, *ids[start : start + room], *after] or [0]
            rows = slice(len(before) + low - start, len(before) + high - start)
            window = Window(index, rows, offsets[low:high], continues[low:high])
            windows.append(Text(np.array(tokens, np.int32), len(tokens), window=window))
        return windows

    def _continues(self, text: str, encoding: tokenizers.Encoding) -> list[bool]:
        """Tell for each token whether it continues a word, as transformers' pipeline does."""
        is_marked = getattr(self._library.model, "continuing_subword_prefix", None)

        def continues(token: str, start: int, end: int) -> bool:
            return (
                len(token) != end - start
                if is_marked
                else start > 0 and " " not in text[start - 1 : start + 1]
            )

        tokens = zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True)
        return [id != self._unknown and continues(token, *place) for id, token, place in tokens]
