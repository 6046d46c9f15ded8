"""Turn tokens into text as they come, so that the pieces join to exactly the whole."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from hwrt.llm.text.detokenizer import IncrementalDecoder
from hwrt.llm.text.tokenizer import Tokenizer


class TextStream:
    """Turns one answer's tokens into text.

    Holds text back while it is half a character, or may yet turn out to be a stop string.

    Special tokens are no part of the text. A stop string is found with their spellings or without them.
    """

    def __init__(self, tokenizer: Tokenizer | None, stop: Sequence[str]) -> None:
        self.stopped = False
        self.latest_bytes = b""
        """What the latest token added to the text."""
        self._detokenizer = tokenizer.detokenizer if tokenizer else None
        self._decoder = IncrementalDecoder(self._detokenizer) if self._detokenizer else None
        self._has_stops = bool(stop)
        self._in_text, self._in_spellings = _StopSearch(stop), _StopSearch(stop)
        self._held = ""
        self._sent = 0
        """How many characters came before those that are held."""

    @property
    def latest_replaced(self) -> int:
        """How many characters at the end of the prompt's text the latest token replaced."""
        return self._decoder.replaced if self._decoder else 0

    def continue_from(self, prompt: Sequence[int]) -> None:
        """Make the text the continuation of a prompt's. Without this call it starts a new text."""
        self._decoder = IncrementalDecoder(self._detokenizer, prompt) if self._detokenizer else None

    def push(self, token: int | None, last: bool, *, is_eos: bool = False) -> str:
        """Return the text that is certain once `token` is added. With `last`, all that is left."""
        if self._detokenizer is None or self._decoder is None:
            return ""
        self.latest_bytes, text = self._decoder.push(None if is_eos else token)
        if last:
            text += self._decoder.flush()
        if not self._has_stops:
            return text
        spelling = ""
        if token is not None and (is_eos or not self._detokenizer.is_text(token)):
            spelling = self._detokenizer.token_bytes(token).decode(errors="replace")
        return self._before_stop(text, spelling, last)

    def close(self) -> None:
        """Drop the tokenizer, so that a finished answer does not keep a closed model's vocabulary."""
        self._detokenizer = self._decoder = None

    def _before_stop(self, text: str, spelling: str, last: bool) -> str:
        start = self._sent + len(self._held)
        end = start + len(text)
        self._held += text
        self._in_text.add(text, range(start, end))
        self._in_spellings.add(text + spelling, [*range(start, end), *[end] * len(spelling)])
        searches = self._in_text, self._in_spellings
        if matches := [at for search in searches for at in search.matches()]:
            self.stopped, end = True, min(matches)
        elif not last:
            end = min(search.drop_settled(end) for search in searches)
        certain, self._held = self._held[: end - self._sent], self._held[end - self._sent :]
        self._sent = end
        return certain


class _StopSearch:
    """Looks for stop strings in a growing text. A character is ruled out as the start of one only once."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._tail = ""
        self._positions: list[int] = []
        """For each character of the tail, where the answer would end if a stop string began there."""

    def add(self, text: str, positions: Iterable[int]) -> None:
        self._tail += text
        self._positions += positions

    def matches(self) -> list[int]:
        return [self._positions[at] for stop in self._stops if (at := self._tail.find(stop)) >= 0]

    def drop_settled(self, end: int) -> int:
        """Forget what cannot begin a stop string. Gives the position of what is left, or else `end`."""
        at = 0
        while at < len(self._tail) and not self._begins_stop(self._tail[at:]):
            at += 1
        self._tail = self._tail[at:]
        del self._positions[:at]
        return self._positions[0] if self._positions else end

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
