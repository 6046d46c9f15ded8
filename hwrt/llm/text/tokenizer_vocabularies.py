"""Read a tokenizer's vocabulary, from tokenizer.json or from the files of the old layout."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import models, normalizers

from hwrt import ModelError
from hwrt.llm.checkpoints.files import MAX_TEXT_BYTES, read_json, read_text, require_content
from hwrt.llm.text.tokenizer_config import Token

_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = range(1, 5)


class Vocabulary(NamedTuple):
    """What a tokenizer's class builds on. From the old layout, `library` has little more than its model."""

    library: tokenizers.Tokenizer
    path: Path
    own_tokens: list[Token] | None = None
    """The pieces that a SentencePiece model finds whole in a text."""


def read_tokenizer_json(path: Path) -> Vocabulary:
    source = read_text(path)
    try:
        return Vocabulary(tokenizers.Tokenizer.from_str(source), path)
    except Exception as error:  # The library raises nothing more exact.
        raise _damaged(path, error) from None


def read_word_pieces(path: Path) -> Vocabulary:
    """Read a vocab.txt, in which a token's id is the number of its line."""
    lines = read_text(path).rstrip("\n\t ").split("\n")
    ids = {line.rstrip(): id for id, line in enumerate(lines)}
    return Vocabulary(tokenizers.Tokenizer(models.WordPiece(ids)), path)


def read_byte_pairs(path: Path, merges_path: Path) -> Vocabulary:
    """Read a vocab.json and its merges.txt."""
    ids, merges = read_json(path), []
    for number, line in enumerate(read_text(merges_path).split("\n"), 1):
        if line.strip() and not line.startswith("#version"):
            left, _, right = line.strip(" ").partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise _damaged(
                    merges_path, f"line {number} is not two tokens of {path.name} that make a third"
                )
            merges.append((left, right))
    try:
        return Vocabulary(tokenizers.Tokenizer(models.BPE(ids, merges)), path)
    except Exception as error:  # The library raises nothing more exact.
        raise _damaged(path, error) from None


def read_llama_pieces(path: Path) -> Vocabulary:
    """Read a SentencePiece BPE model. It stores no merges: they rank by the id of their result."""
    pieces, _ = _read_sentencepiece(path, _BPE)
    ids = {piece.text: id for id, piece in enumerate(pieces)}
    merges = [
        (text[:cut], text[cut:])
        for text in ids
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    own = [
        Token(content=piece.text, normalized=False, special=piece.type == _CONTROL)
        for piece in pieces
        if piece.type in (_CONTROL, _USER_DEFINED)
    ]
    return Vocabulary(tokenizers.Tokenizer(models.BPE(ids, merges)), path, own)


def read_fairseq_pieces(path: Path, first: list[str], last: str) -> Vocabulary:
    """Read a SentencePiece unigram model. `first` replaces its first three pieces, and `last` is added."""
    pieces, character_map = _read_sentencepiece(path, _UNIGRAM)
    scored = [*((text, 0.0) for text in first), *((p.text, p.score) for p in pieces[3:]), (last, 0.0)]
    return _unigram(path, scored, 3, pieces, character_map)


def read_unigram_pieces(path: Path) -> Vocabulary:
    """Read a SentencePiece unigram model, whose pieces keep their ids."""
    pieces, character_map = _read_sentencepiece(path, _UNIGRAM)
    if (unknown := next((id for id, piece in enumerate(pieces) if piece.type == _UNKNOWN), None)) is None:
        raise _damaged(path, "it has no piece for unknown characters")
    return _unigram(path, [(piece.text, piece.score) for piece in pieces], unknown, pieces, character_map)


def _unigram(
    path: Path, scored: list[tuple[str, float]], unknown: int, pieces: list["_Piece"], character_map: bytes
) -> Vocabulary:
    library = tokenizers.Tokenizer(models.Unigram(scored, unk_id=unknown))
    if character_map:
        try:
            library.normalizer = normalizers.Precompiled(character_map)
        except Exception as error:  # The library raises nothing more exact.
            raise _damaged(path, error) from None
    own = [Token(content=piece.text, special=True) for piece in pieces if piece.type == _CONTROL]
    return Vocabulary(library, path, own)


class _Piece(NamedTuple):
    text: str
    score: float
    type: int


def _read_sentencepiece(path: Path, algorithm: int) -> tuple[list[_Piece], bytes]:
    """Return the pieces and the normalizer's character map. Fields are numbered as in ModelProto."""
    require_content(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ModelError(f"{path} is larger than {MAX_TEXT_BYTES:,} bytes, the limit for a vocabulary")
    pieces, specs = [], {}
    try:
        for number, message in _fields(path.read_bytes()):
            fields = dict(_fields(message))
            if number == 1:
                [score] = struct.unpack("<f", fields.get(2, bytes(4)))
                pieces.append(_Piece(fields[1].decode(), score, fields.get(3, _NORMAL)))
            else:
                specs[number] = fields
        trainer, normalizer = specs[2], specs[3]
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise _damaged(path, "it is not a whole SentencePiece model") from None
    if trainer.get(3, _UNIGRAM) != algorithm:
        name = "BPE" if algorithm == _BPE else "unigram"
        raise ModelError(f"{path} is not a {name} model, as its tokenizer_class needs. Add a tokenizer.json")
    return pieces, normalizer.get(2, b"")


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the number and the value of each field of a protocol buffer. A value is an integer or bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        wire_type = tag & 7
        if wire_type == 0:
            value, at = _varint(message, at)
            yield tag >> 3, value
        else:
            size, at = _varint(message, at) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], at)
            if at + size > len(message):
                raise ValueError("a field reaches past the end")
            yield tag >> 3, message[at : at + size]
            at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """Return the integer that starts at `at`, and where it ends."""
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise ValueError("an integer has no end")


def _damaged(path: Path, cause: object) -> ModelError:
    return ModelError(f"{path} is not a valid tokenizer, so it may be damaged or cut short: {cause}")
