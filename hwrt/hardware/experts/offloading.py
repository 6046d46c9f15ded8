"""An expert cache whose slow tier is another device's memory. That device computes the misses."""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias

from hwrt.hardware.driver import NEVER, run_to_end
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts.cache import DeviceExpertCache, Steps
from hwrt.hardware.experts.reads import Reader
from hwrt.hardware.experts.routes import LayerRoutes
from hwrt.hardware.experts.slot_table import ABSENT
from hwrt.hardware.experts.types import ExpertPass
from hwrt.values.dtypes import Array

_COPYING_S = 0.002
"""About how long the copies of admitted experts may hold the device between two runs."""

Submit: TypeAlias = Callable[[Callable[[], Any]], Future[Any]]
"""Queues a call on a device's thread, from any thread."""


class OffloadingExpertCache(DeviceExpertCache):
    """Computes the hits while the host computes the misses, so no run waits for a copy.

    A missed expert that the policy values more than a resident one is admitted in the background: an I/O
    thread unpacks it, and it is written while the device waits for the host or has no run.
    """

    reads_ahead = False

    def __init__(
        self, memory: DriverMemory, host: DeviceExpertCache, on_host: Submit, on_device: Submit
    ) -> None:
        self._host, self._on_host, self._on_device = host, on_host, on_device
        super().__init__(memory, host.layers, _HostSource(host))

    def _run_with_misses(
        self, layer: int, routes: LayerRoutes, hits: dict[int, int], outputs: Array, interrupt: ctypes.c_int
    ) -> Steps:
        missing, (pool, at) = routes.needed - hits.keys(), self._places[layer]
        on_host = None
        if missing:
            on_host = self._on_host(partial(self._compute_on_host, layer, *routes.split_off(missing)))
        routes.use_memory(outputs)
        for _ in routes.compute(pool, hits):
            if interrupt.value:
                yield
        mixed = routes.mixed()
        if on_host is None:
            return mixed
        rows, chosen, worth = self._pass.learned_rows, self._pass.routes[layer], self._pool_worth[pool]
        learned = missing if rows is None else missing.intersection(chosen[list(rows)].ravel().tolist())
        for expert in sorted(learned, key=lambda expert: -worth[at, expert]):
            self._admit(layer, expert)
        while not on_host.done() and self._copy_one():
            pass
        start = time.perf_counter()
        others, bytes_read = on_host.result()
        self._note_stall(time.perf_counter() - start)
        self._pass.bytes_read += bytes_read
        mixed += others
        return mixed

    def _compute_on_host(self, layer: int, x: Array, experts: Array, gates: Array) -> tuple[Array, int]:
        host, report = self._host, ExpertPass(self._pass.learned_rows)
        host.next_pass = report
        with host.running():
            return run_to_end(host.run_layer(layer, x, experts, gates, NEVER)), report.bytes_read

    def _admit(self, layer: int, expert: int) -> None:
        (pool, at), reader = self._places[layer], self._reader
        worth = self._pool_worth[pool]
        if worth[at, expert] == -math.inf or (layer, expert) in reader.reads:
            return
        has_room = reader.has_room(pool, self._expert_bytes[layer])
        if has_room and (slot := pool.table.take_for(worth, at, expert)) is not None:
            self._read_into(layer, expert, slot)

    def _copy_one(self) -> bool:
        """Write an admitted expert that is ready, and tell whether there was one."""
        read = next((each for each in self._reader.reads.values() if each.is_done), None)
        if read := read or self._reader.next_ended():
            self._enter(read)
        return read is not None

    def _copy_some(self) -> None:
        end = time.perf_counter() + _COPYING_S
        while self._copy_one() and time.perf_counter() < end:
            pass

    def _settle(self, layer: int, needed: set[int]) -> bool:
        """A run leaves the copies to the times when the device is idle."""
        return False

    def _finish_reads(self) -> None:
        """Admissions go on across runs."""

    def _new_reader(self) -> Reader:
        return Reader(self.source, partial(self._on_device, self._copy_some))


class _HostSource:
    """Reads experts from the host's slots if those hold them all, and so never change, or else from disk."""

    def __init__(self, host: DeviceExpertCache) -> None:
        self._host = host

    def read(self, layer: int, expert: int) -> Sequence[Array]:
        for pool in self._host.pools:
            if layer in pool.layers and pool.holds_all:
                slot = int(pool.table.slot_of[pool.layers.index(layer), expert])
                if slot != ABSENT:
                    return pool.unpack(slot)
        return self._host.source.read(layer, expert)

    def fill(self, layer: int, expert: int, slots: Sequence[Array]) -> bool:
        return False

    def close(self) -> None:
        """The host's cache closes its own files."""
