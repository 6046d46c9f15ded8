"""An expert cache whose slow tier is another device's memory. That device computes the misses."""

import ctypes
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from hwrt.hardware.driver import NEVER, run_to_end
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts.admissions import Admissions
from hwrt.hardware.experts.cache import DeviceExpertCache, Steps, Worth
from hwrt.hardware.experts.pool import SlotPool
from hwrt.hardware.experts.routes import LayerRoutes, needed_experts
from hwrt.hardware.experts.slot_table import ABSENT, slot_line
from hwrt.hardware.experts.types import ExpertPass
from hwrt.values.dtypes import Array
from hwrt.values.errors import ComputeError, DeviceError, HandleError, OutOfMemoryError

_POLL_S = 0.005
"""A run that waits for the host looks this often for an expert to copy, or a call to pause for."""

Submit: TypeAlias = Callable[[Callable[[], Any]], Future[Any]]
"""Queues a call on a device's thread, from any thread."""


class OffloadingExpertCache(DeviceExpertCache):
    """Computes the hits while the host computes the misses, so no run needs a copy.

    Admitted experts are written by I/O threads if the driver allows it, and otherwise while the device waits
    for the host or has no run. If the host fails, the cache goes on with the disk as its slow tier.
    """

    def __init__(
        self,
        memory: DriverMemory,
        host: DeviceExpertCache,
        on_host: Submit,
        when_idle: Submit,
        on_host_failure: Callable[[Exception], None],
    ) -> None:
        """`when_idle` queues a call on this device, behind all of its runs."""
        super().__init__(memory, host.layers, _HostSource(host))
        self._host, self._on_host, self._when_idle = host, on_host, when_idle
        self._on_host_failure, self._has_host = on_host_failure, True
        self._admissions, self._is_idle_call_queued = self._new_admissions(), False

    def use_pools(self, pools: Sequence[SlotPool]) -> None:
        self._drop_admissions()
        super().use_pools(pools)

    def preload(self, experts: Iterable[tuple[int, int]]) -> None:
        self._refresh()
        self._drop_admissions()
        super().preload(experts)

    def note_new_worth(self) -> None:
        """Choose the admissions without waiting for the next run. Any thread may call this."""
        if self._admissions.has_new_misses:
            self._queue_idle_call()

    @contextmanager
    def running(self, on_stall: Callable[[float], None] = lambda seconds: None) -> Iterator[None]:
        with super().running(on_stall):
            if self._admissions.has_new_misses:  # No new worth has come since, so the counted uses decide.
                self._admissions.choose(self._pool_worth)
            try:
                yield
            finally:
                self._pass.bytes_read += self._admissions.copied_bytes
                self._admissions.copied_bytes = 0

    def run_layer(self, layer: int, x: Array, experts: Array, gates: Array, interrupt: ctypes.c_int) -> Steps:
        self._admissions.finish_written()
        pool, at = self._places[layer]
        needed, slot_of = needed_experts(experts, self._experts), pool.table.slot_of[at].tolist()
        missing = {expert for expert in needed if slot_of[expert] == ABSENT}
        if missing and self._has_host:
            hits = {expert: slot_of[expert] for expert in needed - missing}
            routes = LayerRoutes(x, experts, gates)
            output = yield from self._run_on_both(layer, routes, hits, missing, interrupt)
            if output is not None:
                self._note_routes(layer, experts, len(hits), missing)
                return output
        return (yield from super().run_layer(layer, x, experts, gates, interrupt))

    def _run_on_both(
        self,
        layer: int,
        routes: LayerRoutes,
        hits: dict[int, int],
        missing: set[int],
        interrupt: ctypes.c_int,
    ) -> Generator[None, None, Array | None]:
        """Return the layer's output, or `None` if the host has failed."""
        x, experts, gates = routes.split_off(missing)
        # The host may still be reading the rows after a cancelled run has freed them.
        inputs = self._pass.learned_rows, layer, x.copy(), experts, gates
        on_host = self._on_host(partial(self._compute_on_host, *inputs))
        width = self.layers[layer].stacks[2].spec.shape[1]
        routes.use_memory(np.empty((experts.size, width), np.float32))
        for _ in routes.compute(self._places[layer][0], slot_line(hits, self._experts)):
            if interrupt.value:
                yield
        mixed = routes.mixed()
        while not on_host.done():
            if interrupt.value:
                yield
            start = time.perf_counter()
            if not self._admissions.finish_one():
                wait([on_host], _POLL_S)
            # The host's own watchdog notices if it hangs.
            self._note_stall(time.perf_counter() - start)
        try:
            others, bytes_read = on_host.result()
        except OutOfMemoryError:
            raise
        except (ComputeError, DeviceError, HandleError) as error:  # It must not pass for this device's fault.
            self._leave_host(error)
            return None
        self._pass.bytes_read += bytes_read
        mixed += others
        return mixed

    def _compute_on_host(
        self, learned_rows: Sequence[int] | None, layer: int, x: Array, experts: Array, gates: Array
    ) -> tuple[Array, int]:
        report = self._host.next_pass = ExpertPass(learned_rows)
        with self._host.running():
            return run_to_end(self._host.run_layer(layer, x, experts, gates, NEVER)), report.bytes_read

    def _note_routes(self, layer: int, experts: Array, hits: int, missing: set[int]) -> None:
        (pool, at), report = self._places[layer], self._pass
        report.routes[layer] = experts.copy()
        report.hits += hits
        report.misses += len(missing)
        self._count_uses(pool, at, experts)
        if report.learned_rows is not None and len(report.learned_rows) < len(experts):
            missing = missing.intersection(experts[list(report.learned_rows)].ravel().tolist())
        if missing:
            self._admissions.note_misses(pool, at, list(missing))

    def _leave_host(self, error: Exception) -> None:
        self._drop_admissions()
        self._has_host = False
        self._on_host_failure(error)

    def _apply(self, worth: Worth) -> None:
        super()._apply(worth)
        self._admissions.choose(self._pool_worth)
        if self._has_host and not _holds_all(self._host):
            self._host.next_worth.append(Worth(self._worth_on_host(worth.table), worth.per_use))

    def _worth_on_host(self, worth: Array) -> Array:
        """Rank last what this device holds, so that the two tiers hold different experts."""
        lowest = worth[np.isfinite(worth)].min(initial=0)
        table: Array = np.maximum(worth, lowest - 1)
        for pool in self.pools:
            is_resident = pool.table.slot_of[:, :-1] != ABSENT
            table[pool.layers] = np.where(is_resident, lowest - 2, table[pool.layers])
        return table

    def _queue_idle_call(self) -> None:
        if not self._is_idle_call_queued:
            self._is_idle_call_queued = True
            self._when_idle(self._admit_one).add_done_callback(self._after_idle_call)

    def _admit_one(self) -> None:
        """Copy no more than one expert, as a run may arrive at any time."""
        if self.pools:
            self._refresh()
            self._admissions.finish_one()
            self._admissions.finish_written()

    def _after_idle_call(self, ended: Future[None]) -> None:
        self._is_idle_call_queued = False
        if ended.exception() is None and self.pools and (self._admissions.has_ready or self.next_worth):
            self._queue_idle_call()

    def _drop_admissions(self) -> None:
        self._admissions.close()
        self._admissions = self._new_admissions()

    def _new_admissions(self) -> Admissions:
        return Admissions(self._memory, self.layers, self.source, self._queue_idle_call)


class _HostSource:
    """Reads experts from the host's slots if those hold them all, and so never change, or else from disk."""

    def __init__(self, host: DeviceExpertCache) -> None:
        self._host = host

    def read(self, layer: int, expert: int) -> Sequence[Array]:
        for pool in self._host.pools if _holds_all(self._host) else ():
            if layer in pool.layers:
                slot = int(pool.table.slot_of[pool.layers.index(layer), expert])
                if slot != ABSENT:
                    return pool.unpack(slot)
        return self._host.source.read(layer, expert)

    def fill(self, layer: int, expert: int, slots: Sequence[Array]) -> bool:
        return False

    def close(self) -> None:
        """The host's cache closes its own files."""


def _holds_all(cache: DeviceExpertCache) -> bool:
    return all(pool.holds_all for pool in cache.pools)
