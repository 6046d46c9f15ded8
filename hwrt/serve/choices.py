"""One answer, in the words of the chat endpoint or of the completions endpoint."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from hwrt.llm import Generation, Piece

Spelling = Callable[[int], bytes]

_UNLIKELY = -9999.0
"""What the protocol has in place of minus infinity."""
_MOST_HELD_PIECES = 64


class Choice(ABC):
    """Gathers pieces, and gives them out as chunks or as a whole. With a `spelling` it has logprobs.

    Its tables of logprobs are iterators, so that their entries exist only while they are being encoded.
    """

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, index: int, generation: Generation, spelling: Spelling | None) -> None:
        self.generation, self._index, self._spelling = generation, index, spelling
        self.usage, self._finish_reason = generation.usage, generation.finish_reason
        self._pieces = list[Piece]()

    @property
    def has_chunk(self) -> bool:
        """Whether a stream should send what has been added. Tokens without text wait, up to a point."""
        return bool(self._pieces[-1].text) or len(self._pieces) >= _MOST_HELD_PIECES

    def add(self, piece: Piece) -> None:
        self._pieces.append(piece)

    def finish(self) -> None:
        """Let go of the generation, which holds every piece, also those that a stream has sent."""
        self.usage, self._finish_reason = self.generation.usage, self.generation.finish_reason
        del self.generation

    def chunks(self) -> Iterator[dict[str, Any]]:
        """Yield what has been added since the call before."""
        yield self._take(self._text_in_chunk)

    def whole(self) -> dict[str, Any]:
        return self._take(self._text_in_whole)

    def _take(self, wrap: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        pieces, self._pieces = self._pieces, []
        text = wrap("".join(piece.text for piece in pieces))
        logprobs = self._table(pieces, self._spelling) if pieces and self._spelling else None
        return {"index": self._index, **text, "logprobs": logprobs, "finish_reason": self._finish_reason}

    @abstractmethod
    def _text_in_whole(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _text_in_chunk(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _table(self, pieces: list[Piece], spelling: Spelling) -> dict[str, Any]: ...


class ChatChoice(Choice):
    """One answer of the chat endpoint."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    _has_begun = False

    def chunks(self) -> Iterator[dict[str, Any]]:
        """Return the new chunks.

        The role goes alone, since the openai client counts the logprobs of a first chunk twice.
        """
        if not self._has_begun:
            self._has_begun, delta = True, {"role": "assistant", "content": ""}
            yield {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}
        yield from super().chunks()

    def _text_in_whole(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _text_in_chunk(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}

    def _entry(self, piece: Piece, spelling: Spelling) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            data = _spelled(token, piece, spelling)
            text = data.decode(errors="backslashreplace")
            return {"token": text, "logprob": max(logprob, _UNLIKELY), "bytes": tuple(data)}

        likeliest = [described(*each) for each in piece.top_logprobs]
        return described(piece.token, piece.logprob) | {"top_logprobs": likeliest}

    def _table(self, pieces: list[Piece], spelling: Spelling) -> dict[str, Any]:
        return {"content": (self._entry(piece, spelling) for piece in pieces), "refusal": None}


class TextChoice(Choice):
    """One answer of the completions endpoint."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, index: int, generation: Generation, spelling: Spelling | None, prompt: str, echo: bool
    ) -> None:
        super().__init__(index, generation, spelling)
        self._echo = prompt if echo else ""
        self._offset, self._characters = len(prompt), codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, piece: Piece) -> None:
        super().add(piece)
        if piece.replaces:  # The prompt ends inside a character, which this token completes.
            self._echo, self._offset = self._echo[: -piece.replaces], self._offset - piece.replaces

    def _text_in_whole(self, text: str) -> dict[str, Any]:
        echo, self._echo = self._echo, ""
        return {"text": echo + text}

    _text_in_chunk = _text_in_whole

    def _table(self, pieces: list[Piece], spelling: Spelling) -> dict[str, Any]:
        def likeliest(piece: Piece) -> dict[str, float]:
            named: dict[str, float] = {}
            for token, logprob in (*piece.top_logprobs, (piece.token, piece.logprob)):
                named.setdefault(_name(_spelled(token, piece, spelling)), max(logprob, _UNLIKELY))
            return named

        offsets = []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(piece.bytes))
        return {
            "tokens": [_name(_spelled(piece.token, piece, spelling)) for piece in pieces],
            "token_logprobs": [max(piece.logprob, _UNLIKELY) for piece in pieces],
            "top_logprobs": map(likeliest, pieces),
            "text_offset": offsets,
        }


def _spelled(token: int, piece: Piece, spelling: Spelling) -> bytes:
    """Spell a token and its alternatives.

    The chosen token is spelled as it stands in the answer, where it may have lost a leading space.
    """
    return piece.bytes if token == piece.token and piece.bytes else spelling(token)


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
