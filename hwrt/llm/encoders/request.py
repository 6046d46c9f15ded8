"""One call of an encoder, and how the rows of a pass are divided between calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio
import numpy as np

from hwrt import Array
from hwrt.llm.encoders.network import MAX_TEXTS
from hwrt.llm.encoders.texts import Reader, Text, TextFormat
from hwrt.llm.failures import without_frames


@dataclass(eq=False)
class EncodeRequest:
    """The texts of one call, and how far they have been tokenised and computed."""

    given: Sequence[Any]
    text_format: TextFormat
    output: Array
    """A row for each text. A token classifier's is empty."""
    rescales: bool
    """Whether its vectors are cut short, and have to get their length of one back."""
    texts: list[Text] = field(default_factory=list)
    """Those that have been tokenised. A token classifier has several for a long one."""
    read_count: int = 0
    """How many of the given texts those are."""
    by_token: list[Array] = field(default_factory=list)
    """A token classifier's rows for each of `texts`."""
    token_counts: list[int] = field(default_factory=list)
    done: int = 0
    rows_left: int = 0
    error: Exception | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)

    @property
    def is_read(self) -> bool:
        return self.read_count == len(self.given)

    def next_texts(self, reader: Reader, effort: int) -> tuple[int, int]:
        """Return how many unread texts it takes to pass `effort`, or all of them, and what they come to."""
        end, spent = self.read_count, reader.effort(self.text_format.query or "")
        while end < len(self.given) and (spent <= effort or end == self.read_count):
            end, spent = end + 1, spent + reader.effort(self.given[end]) + len(self.text_format.prompt)
        return end - self.read_count, spent

    def read(self, reader: Reader, effort: int) -> None:
        """Tokenise the next texts. It blocks."""
        first, count = self.read_count, self.next_texts(reader, effort)[0]
        texts = reader.read(self.given[first : first + count], first, self.text_format)
        counts = [len(text.tokens) for text in texts]
        self.token_counts += counts
        self.rows_left += sum(counts)
        self.texts += texts
        self.read_count += count

    def add(self, vectors: Array) -> None:
        kept = vectors[:, : self.output.shape[1]]
        if self.rescales:
            kept = kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12)
        self.output[self.done : self.done + len(kept)] = kept
        self._advance(len(kept))

    def add_tokens(self, rows: Array, count: int) -> None:
        """Take the rows of the next `count` texts."""
        self.by_token += np.split(
            rows.copy(), np.cumsum(self.token_counts[self.done : self.done + count - 1], dtype=int)
        )
        self._advance(count)

    def _advance(self, count: int) -> None:
        start, self.done = self.done, self.done + count
        self.rows_left -= sum(self.token_counts[start : self.done])
        if self.done == len(self.texts):
            self.ended.set()

    def fail(self, error: Exception) -> None:
        if not self.ended.is_set():
            self.error = without_frames(error)
            self.ended.set()


def divide(calls: Sequence[EncodeRequest], rows: int, limit: int) -> dict[EncodeRequest, int]:
    """Return how many texts each call has in a pass of about `rows` rows. `calls` are oldest first.

    The oldest get half of the rows, so none can starve. Those with least left to do get the rest, so they
    are not stuck behind a long one. The first of each order gets a text even if that is too long to fit,
    as long as the pass stays within `limit` rows.
    """
    shares, used, texts = dict[EncodeRequest, int](), 0, 0
    by_work = sorted(calls, key=lambda call: call.rows_left)
    for order, most_rows, most_texts in ((calls, rows // 2, MAX_TEXTS // 2), (by_work, rows, MAX_TEXTS)):
        for call in order:
            for at in range(call.done + shares.get(call, 0), len(call.texts)):
                fits = used + call.token_counts[at] <= most_rows and texts < most_texts
                is_owed = call is order[0] and call not in shares and used + call.token_counts[at] <= limit
                if not (fits or is_owed):
                    break
                shares[call], used, texts = shares.get(call, 0) + 1, used + call.token_counts[at], texts + 1
    return shares
