"""One answer, in the words of the chat endpoint or of the completions endpoint."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from hwrt.llm import Generation, Piece

Spelling = Callable[[int], bytes]

_UNLIKELY = -9999.0
"""What the protocol has in place of minus infinity."""


class Choice(ABC):
    """Gathers pieces, and gives them out as chunks or as a whole. With a `spelling` it has logprobs."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, index: int, generation: Generation, spelling: Spelling | None) -> None:
        self.generation, self._index, self._spelling = generation, index, spelling
        self._texts, self._logprobs = list[str](), list[Any]()

    def add(self, piece: Piece) -> None:
        self._texts.append(piece.text)
        if self._spelling:
            self._logprobs.append(self._entry(piece, self._spelling))

    def chunks(self, is_last: bool) -> Iterator[dict[str, Any]]:
        """What has been added since the call before."""
        yield self._take(self._text_in_chunk, self.generation.finish_reason if is_last else None)

    def whole(self) -> dict[str, Any]:
        return self._take(self._text_in_whole, self.generation.finish_reason)

    def _take(self, wrap: Callable[[str], dict[str, Any]], finish_reason: str | None) -> dict[str, Any]:
        text, entries, self._texts, self._logprobs = "".join(self._texts), self._logprobs, [], []
        logprobs = self._table(entries) if entries else None
        return {"index": self._index, **wrap(text), "logprobs": logprobs, "finish_reason": finish_reason}

    @abstractmethod
    def _text_in_whole(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _text_in_chunk(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _entry(self, piece: Piece, spelling: Spelling) -> Any: ...

    @abstractmethod
    def _table(self, entries: list[Any]) -> dict[str, Any]: ...


class ChatChoice(Choice):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    _has_begun = False

    def chunks(self, is_last: bool) -> Iterator[dict[str, Any]]:
        """The role goes alone, since the openai client counts the logprobs of a first chunk twice."""
        if not self._has_begun:
            self._has_begun, delta = True, {"role": "assistant", "content": ""}
            yield {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}
        yield from super().chunks(is_last)

    def _text_in_whole(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _text_in_chunk(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}

    def _entry(self, piece: Piece, spelling: Spelling) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            data = spelling(token)
            text = data.decode(errors="backslashreplace")
            return {"token": text, "logprob": max(logprob, _UNLIKELY), "bytes": tuple(data)}

        likeliest = [described(*each) for each in piece.top_logprobs]
        return described(piece.token, piece.logprob) | {"top_logprobs": likeliest}

    def _table(self, entries: list[Any]) -> dict[str, Any]:
        return {"content": entries, "refusal": None}


class TextChoice(Choice):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, index: int, generation: Generation, spelling: Spelling | None, prompt: str, echo: bool
    ) -> None:
        super().__init__(index, generation, spelling)
        self._texts += [prompt] * echo
        self._offset, self._characters = len(prompt), codecs.getincrementaldecoder("utf-8")("replace")

    def _text_in_whole(self, text: str) -> dict[str, Any]:
        return {"text": text}

    _text_in_chunk = _text_in_whole

    def _entry(self, piece: Piece, spelling: Spelling) -> tuple[str, float, dict[str, float], int]:
        likeliest: dict[str, float] = {}
        for token, logprob in (*piece.top_logprobs, (piece.token, piece.logprob)):
            likeliest.setdefault(_name(spelling(token)), max(logprob, _UNLIKELY))
        offset, data = self._offset, spelling(piece.token)
        self._offset += len(self._characters.decode(data))
        return _name(data), max(piece.logprob, _UNLIKELY), likeliest, offset

    def _table(self, entries: list[Any]) -> dict[str, Any]:
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return dict(zip(columns, zip(*entries, strict=True), strict=True))


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
