"""Divide the rows of a forward pass between the sequences that want some."""

from collections.abc import Sequence

from hwrt.llm.engine.pages import PAGE_SIZE, CachedSequence

_PROMPT_SECONDS = 0.08
"""About how long prompts may hold up the answers under way, in each pass."""


class Batcher:
    """Chunked prefill: chooses each sequence's tokens for a step, so that prefill does not stall decoding."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows, self._prompt_rows = max_rows, 2 * PAGE_SIZE

    def divide(self, sequences: Sequence[CachedSequence], is_shared: bool) -> dict[CachedSequence, int]:
        """Give a row to each answer under way, and the rest to prompts. `sequences` are oldest first.

        The oldest prompt gets at least half of the rest, so it cannot starve. The shortest come next,
        so they are not stuck behind a long one. If the device `is_shared`, another model's work waits
        for each pass as an answer does.
        """
        rows = {sequence: 1 for sequence in sequences if _uncomputed(sequence) == 1}
        if len(rows) == len(sequences):
            return rows
        room = min(self._max_rows - len(rows), self._prompt_rows) if rows or is_shared else self._max_rows
        if prompts := _leaders([sequence for sequence in sequences if sequence not in rows]):
            oldest, *others = prompts
            rows[oldest] = min(_uncomputed(oldest), room - min(room // 2, sum(map(_uncomputed, others))))
            room -= rows[oldest]
            for sequence in sorted(others, key=_uncomputed):
                if room:
                    rows[sequence] = min(_uncomputed(sequence), room)
                    room -= rows[sequence]
        return rows

    def record_step_time(self, rows: int, seconds: float, stalled_s: float = 0.0) -> None:
        """Learn from a pass how many rows fit the time. That depends on the model, device and depth.

        Time that it stalled for experts is spent however few the rows are, so more rows may fill it.
        """
        if rows >= PAGE_SIZE:
            share = (_PROMPT_SECONDS + stalled_s) / max(seconds - stalled_s, 1e-6)
            self._prompt_rows = max(PAGE_SIZE, int(rows * share))


def _uncomputed(sequence: CachedSequence) -> int:
    return sequence.num_tokens - sequence.num_computed


def _leaders(prompts: Sequence[CachedSequence]) -> list[CachedSequence]:
    """Keep only the first of the prompts that would compute the same page.

    The others then find it in the cache.
    """
    leaders: dict[object, CachedSequence] = {}
    for sequence in prompts:
        leaders.setdefault(sequence.next_digest or sequence, sequence)
    return list(leaders.values())
