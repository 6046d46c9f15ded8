"""An expert cache on its device's thread, whose slow tier is files."""

import ctypes
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwrt.bricks.operands import require_in_range
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts.pool import SlotPool
from hwrt.hardware.experts.reads import Read, Reader
from hwrt.hardware.experts.routes import LayerRoutes, needed_experts
from hwrt.hardware.experts.slot_table import ABSENT, slot_line
from hwrt.hardware.experts.types import ExpertLayer, ExpertPass, ExpertSource
from hwrt.values.dtypes import Array
from hwrt.values.errors import UseAfterFreeError
from hwrt.values.memory import DeviceMemory

_POLL_S = 0.005
"""A run that waits for the slow tier looks this often for a call that it should pause for."""
_READ_AHEAD_SHARE = 0.7
"""If the rows of a pass need this share of a layer's experts, the next layer's are read ahead."""

Steps = Generator[None, None, Array]
"""Work that yields wherever it can pause, and returns a layer's output."""


class Worth(NamedTuple):
    """What a policy thinks of each expert."""

    table: Array
    """Layers × experts."""
    per_use: float
    """About how much a use adds. It stands in for the policy during a pass, whose routes it has not seen."""


class DeviceExpertCache:
    """Computes layers from the experts in a device's slots, and reads the missing ones meanwhile.

    The loop sets `next_pass` and `next_worth`, which the next run takes. All else is for the device's thread.
    """

    def __init__(self, memory: DriverMemory, layers: Sequence[ExpertLayer], source: ExpertSource) -> None:
        self.layers, self.source, self._memory = layers, source, memory
        self.next_pass: ExpertPass | None = None
        self.next_worth: deque[Worth] = deque(maxlen=1)
        self.pools: Sequence[SlotPool] = ()
        self.pools_version = 0
        self.is_closed = False
        self._experts, self._expert_bytes = layers[0].experts, [layer.expert_bytes for layer in layers]
        self._worth = Worth(np.zeros((len(layers), self._experts)), 1.0)
        self._places: dict[int, tuple[SlotPool, int]] = {}
        """Each layer's pool, and its number there."""
        self._pool_worth: dict[SlotPool, Array] = {}
        self._reader = Reader(self.source)
        self._pass = ExpertPass()
        self._on_stall: Callable[[float], None] = lambda seconds: None
        self._unreported_s = 0.0
        self._last_waves: int | None = None
        """The layer that last ran in waves."""
        self._outputs = np.empty(0, np.float32)

    @property
    def handles(self) -> list[DeviceMemory]:
        return [handle for pool in self.pools for handle in pool.handles]

    def use_pools(self, pools: Sequence[SlotPool]) -> None:
        """Forget every resident expert, and go on with these slots."""
        self._reader.close()
        self._reader, self.pools, self.pools_version = Reader(self.source), pools, self.pools_version + 1
        self._places = {layer: (pool, at) for pool in pools for at, layer in enumerate(pool.layers)}
        self._apply(self._worth)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.use_pools(())
            self.source.close()

    @contextmanager
    def running(self, on_stall: Callable[[float], None] = lambda seconds: None) -> Iterator[None]:
        """Enclose one run. `on_stall` is told the seconds of each wait for the slow tier."""
        self._refresh()
        self._pass = self.next_pass or ExpertPass()
        self._on_stall = on_stall
        try:
            yield
        except BaseException:
            if self.next_pass is self._pass:
                self.next_pass = None
            raise
        finally:
            # A run that is checked or observed comes in several parts, which share a report.
            if self.next_pass is self._pass and len(self._pass.routes) == len(self.layers):
                self.next_pass = None
            self._pass, self._on_stall = ExpertPass(), lambda seconds: None
            self._outputs = np.empty(0, np.float32)

    def best_experts(self) -> list[tuple[int, int]]:
        """List the layer and number of as many experts as there are slots: each layer's most worthy."""
        self._refresh()
        best = []
        for pool in self.pools:
            worth = self._pool_worth[pool]
            by_rank = enumerate(np.argsort(-worth, kind="stable").T.ravel()[: pool.table.slots].tolist())
            placed = ((index % len(worth), expert) for index, expert in by_rank)
            best += [(pool.layers[at], expert) for at, expert in placed if worth[at, expert] > -math.inf]
        return sorted(best)

    def preload(self, experts: Iterable[tuple[int, int]]) -> None:
        """Bring experts in, and wait for them."""
        self._refresh()
        for layer, expert in experts:
            pool, at = self._places[layer]
            while pool.table.slot_of[at, expert] == ABSENT and (layer, expert) not in self._reader.reads:
                if not self._start(layer, expert, layer):
                    self._finish_one()
        while self._reader.reads:
            self._finish_one()

    def slots_of(self, layer: int) -> tuple[Sequence[Any], Array]:
        """Return a layer's stacks of slots, and its line of their table."""
        pool, at = self._places[layer]
        return pool.buffers, pool.table.slot_of[at]

    def look_up(self, layer: int, experts: Array) -> tuple[dict[int, int], set[int]]:
        """Count a layer's routes. Return the slots of the resident experts, and the missing experts."""
        (pool, at), report, needed = self._places[layer], self._pass, needed_experts(experts, self._experts)
        report.routes[layer] = experts.copy()
        self._count_uses(pool, at, experts)
        hits, missing = self._find(layer, needed)
        report.hits += len(hits)
        report.misses += len(missing)
        return hits, missing

    def _find(self, layer: int, needed: set[int]) -> tuple[dict[int, int], set[int]]:
        pool, at = self._places[layer]
        slot_of = pool.table.slot_of[at].tolist()
        hits = {expert: slot_of[expert] for expert in needed if slot_of[expert] != ABSENT}
        return hits, needed - hits.keys()

    def run_layer(self, layer: int, x: Array, experts: Array, gates: Array, interrupt: ctypes.c_int) -> Steps:
        """Compute one `ExpertFeedForward`. Yield, while `interrupt` is set, wherever the run can pause."""
        (pool, at), (hits, missing) = self._places[layer], self.look_up(layer, experts)
        routes = LayerRoutes(x, experts, gates)
        if not missing and routes.fits_one_call(pool):
            return routes.compute_all(pool, pool.table.slot_of[at])
        width = self.layers[layer].stacks[2].spec.shape[1]
        if len(self._outputs) < experts.size * width:
            self._outputs = np.empty(experts.size * width, np.float32)
        routes.use_memory(self._outputs[: experts.size * width].reshape(experts.size, width))
        yield from self.run_in_waves(layer, hits, missing, partial(routes.compute, pool), interrupt)
        return routes.mixed()

    def run_in_waves(
        self,
        layer: int,
        hits: dict[int, int],
        missing: set[int],
        compute: Callable[[Array], Iterator[None]],
        interrupt: ctypes.c_int,
    ) -> Generator[None, None, None]:
        """Compute the hits while the misses are read, and then each miss as it arrives.

        `compute` gets each expert's slot, or `ABSENT` for those that are not in the wave.
        """
        if self._last_waves == layer:  # What it read ahead the last time could hold all the room for reads.
            self._finish_reads()
            hits, missing = self._find(layer, hits.keys() | missing)
        self._last_waves = layer
        self._settle(layer, missing)
        wanted = deque((layer, each) for each in sorted(missing) if (layer, each) not in self._reader.reads)
        wanted += self._read_ahead(layer, len(hits) + len(missing))
        self._start_some(wanted, layer, hits)
        while hits or missing:
            arrived = self._arrived(layer) if hits else (yield from self._wait(layer, missing, interrupt))
            if wave := hits | {read.expert: read.slot for read in arrived}:
                for _ in compute(slot_line(wave, self._experts)):
                    if interrupt.value:
                        yield
            hits = {}
            for read in arrived:
                missing.remove(read.expert)
                self._enter(read)
            self._start_some(wanted, layer, hits)

    def _start_some(self, wanted: deque[tuple[int, int]], running: int, spared: Iterable[int]) -> None:
        while wanted and self._start(*wanted[0], running, spared):
            wanted.popleft()

    def _arrived(self, layer: int) -> list[Read]:
        """Return a layer's reads that have ended, or raise the error of one that has failed."""
        arrived = [read for read in self._reader.reads.values() if read.is_done and read.layer == layer]
        for read in arrived:
            if read.error is not None:
                self._enter(read)
                raise read.error
        return arrived

    def _wait(
        self, layer: int, missing: set[int], interrupt: ctypes.c_int
    ) -> Generator[None, None, list[Read]]:
        """Wait until some read has ended, and return those of the missing experts that have."""
        reads, has_news = self._reader.reads, False
        while True:
            has_news |= self._settle(layer, missing)
            if (arrived := self._arrived(layer)) or has_news or not reads:
                return arrived
            if interrupt.value:
                yield
            start = time.perf_counter()
            has_news = self._reader.next_ended(_POLL_S) is not None
            self._note_stall(time.perf_counter() - start, has_news)

    def _read_ahead(self, layer: int, needed: int) -> list[tuple[int, int]]:
        """List the next layer's absent experts, the most worthy first, if it will need about all of them."""
        is_dense = len(self._pass.routes[layer]) > 1 and needed >= _READ_AHEAD_SHARE * self._experts
        if not is_dense or layer + 1 not in self._places:
            return []
        pool, at = self._places[layer + 1]
        absent = np.flatnonzero(pool.table.slot_of[at, :-1] == ABSENT)
        ranked = absent[np.argsort(-self._pool_worth[pool][at, absent], kind="stable")].tolist()
        return [(layer + 1, expert) for expert in ranked if (layer + 1, expert) not in self._reader.reads]

    def _start(self, layer: int, expert: int, running: int, spared: Iterable[int] = ()) -> bool:
        """Start to read an expert while a layer is `running`, if there is a slot for it."""
        (pool, at), (running_pool, running_at) = self._places[layer], self._places[running]
        if not self._reader.has_room(pool, self._expert_bytes[layer]):
            return False
        running_at, spared = (running_at, list(spared)) if pool is running_pool else (at, [])
        if (slot := pool.table.take(self._pool_worth[pool], running_at, spared)) is None:
            return False
        self._read_into(layer, expert, slot)
        return True

    def _read_into(self, layer: int, expert: int, slot: int) -> None:
        self._pass.bytes_read += self._expert_bytes[layer]
        self._reader.start(layer, expert, self._places[layer][0], slot)

    def _settle(self, layer: int, needed: set[int]) -> bool:
        """Enter the ended reads that neither this layer nor the next waits for. Tell whether any were."""
        while self._reader.next_ended():
            pass
        idle = [
            read
            for read in self._reader.reads.values()
            if read.is_done
            and read.layer != layer + 1
            and not (read.layer == layer and read.expert in needed)
        ]
        for read in idle:
            self._enter(read)
        return bool(idle)

    def _enter(self, read: Read) -> None:
        """Make a read that has ended resident. One that failed only gives its slot back."""
        del self._reader.reads[read.layer, read.expert]
        if read.error is None:
            read.pool.table.enter(self._places[read.layer][1], read.expert, read.slot)
        else:
            read.pool.table.give_back(read.slot)

    def _next_done(self) -> Read:
        read = next((each for each in self._reader.reads.values() if each.is_done), None)
        read = read or self._reader.next_ended(None)
        assert read is not None
        return read

    def _finish_one(self) -> None:
        self._enter(read := self._next_done())
        if read.error is not None:
            raise read.error

    def _count_uses(self, pool: SlotPool, at: int, experts: Array) -> None:
        rows = self._pass.learned_rows
        if rows is not None and len(rows) < len(experts):
            require_in_range(np.array(rows, np.int64), len(experts))
            experts = experts[list(rows)]
        worth = self._pool_worth[pool][at]
        np.add.at(worth, experts[experts >= 0], self._worth.per_use)

    def _note_stall(self, seconds: float, has_ended: bool = True) -> None:
        self._pass.stalled_s += seconds
        self._unreported_s += seconds
        if has_ended:  # A read that never ends must still count as a hang.
            self._on_stall(self._unreported_s)
            self._unreported_s = 0.0

    def _refresh(self) -> None:
        """Check that the slots are still there, take in what an earlier run left, and apply the policy."""
        if not self.pools:
            raise UseAfterFreeError("the expert cache has been closed, or has lost its memory in a resize")
        for handle in self.handles:
            self._memory.allocations.get(handle)
        self._finish_reads()
        if self.next_worth:
            self._apply(self.next_worth.pop())

    def _finish_reads(self) -> None:
        """Wait for what a run that failed has left under way. It could hold all the room for reads."""
        while self._reader.reads:
            self._enter(self._next_done())

    def _apply(self, worth: Worth) -> None:
        self._worth = worth
        self._pool_worth = {pool: worth.table[pool.layers] for pool in self.pools}
        for pool, table in self._pool_worth.items() if worth.table.min() == -math.inf else ():
            pool.table.drop_worthless(table)
