"""Bring the experts that the policy wants into a device's slots, without any run waiting for them."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from hwrt.hardware.background import BackgroundDriver
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts.pool import SlotPool
from hwrt.hardware.experts.slot_table import ABSENT
from hwrt.hardware.experts.types import ExpertLayer, ExpertSource
from hwrt.values.dtypes import Array
from hwrt.values.errors import DeviceLostError, describe

logger = logging.getLogger("hwrt")

_THREADS = 2
"""They share the processor with the misses that it computes."""
_STAGED_BYTES = 64 << 20
"""Bounds the experts that wait in host arrays, which no memory limit counts."""


class _Newcomer(NamedTuple):
    pool: SlotPool
    at: int
    """Its layer's number in the pool."""
    expert: int

    @property
    def layer(self) -> int:
        return self.pool.layers[self.at]


class Admissions:
    """The experts that have been missed, and that the policy values more than resident ones.

    As in a replay, the most worthy of a layer's resident and missed experts stay. An I/O thread reads each
    newcomer. With a `BackgroundDriver` it also writes it. With any other, `finish_one` does, and only then is
    the victim evicted. Use it on the device's thread.
    """

    def __init__(
        self,
        memory: DriverMemory,
        layers: Sequence[ExpertLayer],
        source: ExpertSource,
        on_ready: Callable[[], object],
    ) -> None:
        """`on_ready` is called on an I/O thread when there is work for `finish_one`."""
        self._memory, self._layers, self._source, self._on_ready = memory, layers, source, on_ready
        self._writer = memory.driver if isinstance(memory.driver, BackgroundDriver) else None
        largest = max(layer.expert_bytes for layer in layers)
        self._most_started = 2 * _THREADS if self._writer else max(_STAGED_BYTES // largest, 1)
        self._worth: Mapping[SlotPool, Array] = {}
        self._candidates: dict[SlotPool, Array] = {}
        """Layers × experts: whether one has been missed, and has been neither admitted nor turned down."""
        self._waiting = deque[_Newcomer]()
        self._started: dict[_Newcomer, int | None] = {}
        """Each has its slot if an I/O thread writes it."""
        self._ready = deque[tuple[_Newcomer, Sequence[Array] | None]]()
        """With its values, unless there was an error."""
        self._threads = ThreadPoolExecutor(_THREADS, "hwrt admissions")
        self.has_new_misses = False
        """Whether there were any since the last `choose`."""
        self.copied_bytes = 0
        """What has been admitted since somebody last set this to zero."""

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def note_misses(self, pool: SlotPool, at: int, experts: Sequence[int]) -> None:
        if pool not in self._candidates:
            self._candidates[pool] = np.zeros((len(pool.layers), self._layers[0].experts), bool)
        self._candidates[pool][at, experts] = self.has_new_misses = True

    def choose(self, worth: Mapping[SlotPool, Array]) -> None:
        """Turn down the candidates that would not stay, and start to read the others, best first."""
        self._worth, self.has_new_misses, chosen = worth, False, []
        for pool, candidates in self._candidates.items():
            candidates &= _would_stay(pool, worth[pool], candidates)
            for at, expert in np.argwhere(candidates).tolist():
                chosen.append((worth[pool][at, expert], _Newcomer(pool, at, expert)))
        chosen.sort(key=lambda pair: -pair[0])
        self._waiting = deque(each for _, each in chosen if each not in self._started)
        self._start_more()

    def finish_written(self) -> None:
        """Make the experts resident that I/O threads have written, which takes no copy."""
        while self._writer and self.finish_one():
            pass

    def finish_one(self) -> bool:
        """Make an expert that has been read resident, if it is still wanted. Tell whether there was one."""
        if not self._ready:
            return False
        self._finish(*self._ready.popleft())
        self._start_more()
        return True

    def close(self) -> None:
        """Wait for the reads that have started, and admit none of them."""
        self._threads.shutdown(cancel_futures=True)
        for newcomer, slot in self._started.items():
            if slot is not None:
                newcomer.pool.table.give_back(slot)

    def _start_more(self) -> None:
        postponed = []
        while self._waiting and len(self._started) < self._most_started:
            newcomer = self._waiting.popleft()
            if self._writer is None:
                self._start(newcomer, None, ())
            elif any(each[:2] == newcomer[:2] for each in self._started):
                # Its layer is short of a slot for the moment, and would take one from another layer.
                postponed.append(newcomer)
            elif (slot := self._take_slot(newcomer)) is not None:
                stacks = newcomer.pool.handles[: len(self._layers[newcomer.layer].stacks)]
                self._start(newcomer, slot, [self._memory.stored(handle).buffer for handle in stacks])
        self._waiting.extendleft(reversed(postponed))

    def _start(self, newcomer: _Newcomer, slot: int | None, buffers: Sequence[Any]) -> None:
        self._started[newcomer] = slot
        self._threads.submit(self._bring, newcomer, slot, buffers)

    def _bring(self, newcomer: _Newcomer, slot: int | None, buffers: Sequence[Any]) -> None:
        arrays: Sequence[Array] | None
        try:
            arrays = self._source.read(newcomer.layer, newcomer.expert)
            if self._writer is not None and slot is not None:
                for buffer, array in zip(buffers, arrays, strict=True):
                    self._writer.write_in_background(buffer, np.ascontiguousarray(array), slot)
        except Exception as error:
            _log_failure(newcomer, error)
            arrays = None
        self._ready.append((newcomer, arrays))
        self._on_ready()

    def _take_slot(self, newcomer: _Newcomer) -> int | None:
        """End an expert's time as a candidate. Evict another for it, if it is still wanted."""
        pool, at, expert = newcomer
        is_wanted = self._candidates[pool][at, expert] and pool.table.slot_of[at, expert] == ABSENT
        self._candidates[pool][at, expert] = False
        return pool.table.take_for(self._worth[pool], at, expert) if is_wanted else None

    def _finish(self, newcomer: _Newcomer, arrays: Sequence[Array] | None) -> None:
        (pool, at, expert), slot = newcomer, self._started.pop(newcomer)
        if arrays is None:
            self._candidates[pool][at, expert] = False
            if slot is not None:
                pool.table.give_back(slot)
            return
        if slot is None:
            if (slot := self._take_slot(newcomer)) is None:
                return
            try:
                pool.write(slot, arrays)
            except DeviceLostError:
                raise
            except Exception as error:  # The slot may be half written, so it must not become resident.
                _log_failure(newcomer, error)
                pool.table.give_back(slot)
                return
        pool.table.enter(at, expert, slot)
        self.copied_bytes += self._layers[newcomer.layer].expert_bytes


def _log_failure(newcomer: _Newcomer, error: Exception) -> None:
    """Do no more about it, as no result depends on an admission. A run meets a lasting fault by itself."""
    logger.debug(
        "expert %d of layer %d is not admitted: %s", newcomer.expert, newcomer.layer, describe(error)
    )


def _would_stay(pool: SlotPool, worth: Array, candidates: Array) -> Array:
    """Mark the candidates that are among the most worthy of their layer. Residents win a tie."""
    is_resident = pool.table.slot_of[:, :-1] != ABSENT
    held, share = is_resident.sum(1), pool.table.slots / len(pool.layers)
    room = np.maximum(held, math.ceil(share) if held.sum() < pool.table.slots else math.floor(share))
    worth = np.where(is_resident | candidates, worth, -math.inf)
    ranks = np.lexsort((~is_resident, -worth)).argsort()
    stays: Array = (ranks < room[:, None]) & (worth > -math.inf) & ~is_resident
    return stays
