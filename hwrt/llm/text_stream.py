"""Turn tokens into text as they come, so that the pieces join to exactly the whole."""

from collections.abc import Sequence

from hwrt.llm.tokenizer import Tokenizer


class TextStream:
    """Holds text back while it is half a character, or may yet turn out to be a stop string."""

    def __init__(self, tokenizer: Tokenizer | None, stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        # A token's text can depend on the one before it, so the last settled tokens are decoded again.
        self._settled: list[int] = []
        self._pending: list[int] = []
        self._held = ""

    def push(self, token: int | None, last: bool) -> str:
        """The text that is certain once `token` is added. With `last`, all that is left."""
        text = self._held + self._decode(token, last)
        if hits := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(hits)]
        certain = len(text) if last else self._first_doubt(text)
        self._held = text[certain:]
        return text[:certain]

    def _decode(self, token: int | None, last: bool) -> str:
        if self._tokenizer is None:
            return ""
        if token is not None and self._tokenizer.is_text(token):
            self._pending.append(token)
        before = self._tokenizer.decode(self._settled)
        text = self._tokenizer.decode(self._settled + self._pending)[len(before) :]
        if not last and (not text or text.endswith("\ufffd")):
            return ""
        self._settled, self._pending = self._pending, []
        return text

    def _first_doubt(self, text: str) -> int:
        longest = max(map(len, self._stop), default=0)
        starts = range(max(0, len(text) - longest + 1), len(text))
        return next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stop)), len(text)
        )
