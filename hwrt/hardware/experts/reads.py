"""Fill slots from the slow tier, on I/O threads."""

import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hwrt.hardware.experts.pool import SlotPool
from hwrt.hardware.experts.types import ExpertSource
from hwrt.values.dtypes import Array

IO_THREADS = 8
_CONVERTING_BYTES = 64 << 20
"""Bounds the experts that are on their way through host arrays at once, which no memory limit counts."""


@dataclass(eq=False, slots=True)
class Read:
    """One expert on its way into a slot."""

    layer: int
    expert: int
    pool: SlotPool
    slot: int
    arrays: Sequence[Array] | None = None
    """Its values, if they still have to be written on the device's thread."""
    error: Exception | None = None
    is_done: bool = False
    """Whether the device's thread has seen it end."""


class Reader:
    """Starts reads, and hands them back as they end. Use it on the device's thread."""

    def __init__(self, source: ExpertSource) -> None:
        self.reads: dict[tuple[int, int], Read] = {}
        """By layer and expert, those that hold a slot which is not in its table yet."""
        self._source = source
        self._ended = queue.SimpleQueue[Read]()
        self._threads = ThreadPoolExecutor(IO_THREADS, "hwrt experts")

    def has_room(self, pool: SlotPool, expert_bytes: int) -> bool:
        """Whether another read may start. Each takes its slot from the resident experts."""
        slots = pool.table.slots
        most = max(min(slots, IO_THREADS), min(slots // 16, 64))
        if not pool.bytes:
            most = min(most, max(_CONVERTING_BYTES // expert_bytes, 1))
        return len(self.reads) < most

    def start(self, layer: int, expert: int, pool: SlotPool, slot: int) -> None:
        read = self.reads[layer, expert] = Read(layer, expert, pool, slot)
        self._threads.submit(self._fill, read)

    def next_ended(self, timeout: float | None = 0) -> Read | None:
        """Return a read that has ended, with its slot filled unless it has an error."""
        try:
            read = self._ended.get(timeout != 0, timeout)
        except queue.Empty:
            return None
        arrays, read.arrays, read.is_done = read.arrays, None, True
        if arrays is not None:
            try:
                read.pool.write(read.slot, arrays)
            except Exception as error:  # The slot may be half written, so it must not become resident.
                read.error = error
                raise
        return read

    def close(self) -> None:
        """Drop the reads that have not started, and wait for the others."""
        self._threads.shutdown(cancel_futures=True)
        self.reads.clear()
        self._ended = queue.SimpleQueue()

    def _fill(self, read: Read) -> None:
        try:
            slots = [stack[read.slot] for stack in read.pool.bytes]
            if not (slots and self._source.fill(read.layer, read.expert, slots)):
                read.arrays = self._source.read(read.layer, read.expert)
        except Exception as error:
            read.error = error
        self._ended.put(read)
