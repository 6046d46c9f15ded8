"""SentencePiece's merging, by the scores of the pieces.

A list of merges, as the tokenizers library takes it, cannot say that two pieces have the same score and
the leftmost goes first. Llama's runs of spaces are such pieces.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

SPACE = "▁"
_CACHED_WORDS = 1 << 14
_LONGEST_CACHED = 32


class Merger:
    """Merges a text's characters into pieces, highest score first."""

    def __init__(self, pieces: Mapping[int, str], scores: Sequence[float]) -> None:
        """`pieces` are the tokens that stand for their own spelling. No other token is merged."""
        self._pieces, self._scores = pieces, scores
        self._ids = {piece: id for id, piece in pieces.items()}
        self._space = self._ids.get(SPACE)
        spanning = [piece for piece in self._ids if SPACE in piece[1:]]
        before_space = {before for piece in spanning for before, after in pairwise(piece) if after == SPACE}
        self._joins_space = {self._ids.get(character) for character in before_space}
        """The characters after which some piece has a space."""
        self._merge_short = lru_cache(_CACHED_WORDS)(self._merge)

    def __call__(self, characters: Sequence[int]) -> list[int]:
        """Turn a token for each character into the tokens of the text."""
        tokens: list[int] = []
        for word in self._words(characters):
            tokens += (self._merge_short if len(word) <= _LONGEST_CACHED else self._merge)(tuple(word))
        return tokens

    def _words(self, characters: Sequence[int]) -> Iterator[Sequence[int]]:
        """Cut where no piece can reach across."""
        start = 0
        for at in range(1, len(characters)):
            before, id = characters[at - 1], characters[at]
            starts_word = id == self._space and before not in self._joins_space
            if starts_word or id not in self._pieces or before not in self._pieces:
                yield characters[start:at]
                start = at
        yield characters[start:]

    def _merge(self, word: tuple[int, ...]) -> Sequence[int]:
        if len(word) < 2:
            return word
        # A piece is kept at the place of its first character, and the places that it swallowed are empty.
        pieces = [self._pieces[id] for id in word]
        previous = list(range(-1, len(word)))
        offers: list[tuple[float, int, str]] = []

        def pair_at(left: int) -> str | None:
            right = left + len(pieces[left])
            return pieces[left] + pieces[right] if left < right < len(pieces) else None

        def offer(left: int) -> None:
            if left >= 0 and (pair := pair_at(left)) and pair in self._ids:
                heapq.heappush(offers, (-self._scores[self._ids[pair]], left, pair))

        for left in range(len(word)):
            offer(left)
        while offers:
            _, left, pair = heapq.heappop(offers)
            if pair_at(left) == pair:
                pieces[left + len(pieces[left])], pieces[left] = "", pair
                previous[left + len(pair)] = left
                offer(previous[left])
                offer(left)
        return [self._ids[piece] for piece in pieces if piece]
