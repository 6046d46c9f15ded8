"""What `rt.expert_cache` gives: experts of which only some are in a device's memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import anyio
import numpy as np

from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts import pool as pools
from hwrt.hardware.experts.cache import DeviceExpertCache, Worth
from hwrt.hardware.experts.offloading import OffloadingExpertCache
from hwrt.hardware.experts.stack import TieredStack
from hwrt.hardware.experts.types import ExpertLayer, ExpertPass, SlotDriver
from hwrt.memory.expert_host import HostTier, find_host
from hwrt.memory.expert_tier import ExpertTier, call_on, needs_of
from hwrt.memory.scope import Origin
from hwrt.memory.tensors import Tensors
from hwrt.values.dtypes import Array
from hwrt.values.errors import HwrtError, OutOfMemoryError, UseAfterFreeError, require
from hwrt.values.memory import DeviceMemory, MemoryType, Tensor
from hwrt.values.spec import Spec

if TYPE_CHECKING:  # Its modules are imported only when a cache is made.
    from hwrt.memory.expert_source import FileSource
    from hwrt.memory.packing import CacheContext


class ExpertCache:
    """Keeps some experts of each layer on a device, and runs the others from a slower tier.

    `tensors` has each layer's stacks, for its `ExpertFeedForward` in a program. Keep the cache for as long as
    the program runs.
    """

    def __init__(self, owner: Tensors, source: "FileSource", tier: ExpertTier, host: HostTier | None) -> None:
        self._owner, self._source, self._tier, self._host = owner, source, tier, host
        self.tensors: list[tuple[Tensor, ...]] = []
        self.device_id = tier.supervisor.id

    @property
    def host_id(self) -> str | None:
        """The device that holds the other experts and computes the misses. Without one they are on disk."""
        return self._host.supervisor.id if self._host and not self._host.has_failed else None

    @property
    def memory(self) -> int:
        """The bytes of its slots."""
        return self._tier.memory

    @property
    def slots(self) -> int:
        """How many experts it holds, in all layers together."""
        return self._tier.slots

    @property
    def path(self) -> Path | None:
        """The entry under `cache_dir` that holds the experts packed, if there is one."""
        return self._source.path

    @property
    def packed_bytes(self) -> int:
        """The size of that entry."""
        return self._source.packed_bytes

    @property
    def identity(self) -> str:
        """A text that differs if the source files do. It can be the `version` of their other tensors."""
        return self._source.identity

    @classmethod
    async def open(
        cls,
        context: "CacheContext",
        supervisor: DeviceSupervisor,
        layers: Sequence[ExpertLayer],
        memory: int,
        routes: int,
        sources: Sequence[Path],
        title: str,
        version: str,
        progress: Callable[[int], None],
    ) -> Self:
        from hwrt.memory.expert_source import FileSource

        owner, needs = context.tensors, needs_of(supervisor, layers, routes)
        _require_least(memory, needs.least)
        host, host_memory = await find_host(owner.devices.values(), supervisor, layers, routes)
        reader = host or supervisor
        driver = await call_on(reader, lambda memory: memory.driver)
        pack = driver.pack_slot if isinstance(driver, SlotDriver) else None
        source = await context.pool.call(partial(FileSource, title, layers, sources, pack))
        host_holds_all = host is not None and host_memory >= needs_of(host, layers, routes).most
        if isinstance(driver, SlotDriver) and context.config.packed_cache_size and not host_holds_all:
            await source.open_entry(
                context, version, await call_on(reader, lambda _: driver.image_layout()), progress
            )

        on_disk = await call_on(reader, lambda memory: DeviceExpertCache(memory, layers, source))
        host_tier = HostTier(owner, host, on_disk, title, routes) if host else None
        on_device = await host_tier.cache_on(supervisor) if host_tier else on_disk
        cache = cls(owner, source, ExpertTier(owner, supervisor, on_device, title, routes), host_tier)
        try:
            if host_tier is not None:
                await host_tier.allocate(host_memory)
                if host_holds_all:
                    await host_tier.preload(progress)
            await cache._tier.allocate(memory)
            await cache._make_tensors(layers, title)
        except BaseException:
            await cache.close()
            raise
        return cache

    def next_pass(self, learned_rows: Sequence[int] | None = None) -> ExpertPass:
        """Return the report that the next run fills in.

        Only the experts of `learned_rows` displace others during that run, so that a prompt's rows need not.
        """
        report = self._tier.cache.next_pass = ExpertPass(learned_rows)
        return report

    def set_worth(self, worth: Array, per_use: float = 1.0) -> None:
        """Say what each layer's experts are worth, from the next run on. The least worthy are evicted first.

        One that is worth -inf does not stay. Until the next call, each use adds `per_use`.
        """
        layers, table = self._tier.cache.layers, np.asarray(worth, np.float64)
        require(table.shape == (len(layers), layers[0].experts), "worth must be (layers, experts)")
        self._tier.cache.next_worth.append(Worth(table, per_use))
        if isinstance(self._tier.cache, OffloadingExpertCache):
            self._tier.cache.note_new_worth()

    async def preload(self, progress: Callable[[int], None] = lambda count: None) -> None:
        """Fill the slots with the most worthy experts. `progress` counts bytes."""
        async with self._between_runs():
            self._require_open()
            await self._tier.preload(progress)

    async def resize(self, memory: int) -> None:
        """Replace the slots by empty ones that take so many bytes. After a failure, runs fail too."""
        tier = self._tier
        sizes = pools.pool_sizes(tier.cache.layers, tier.supervisor.footprint)
        _require_least(memory, sum(size.fewest * size.slot_bytes for size in sizes))
        async with self._between_runs():
            self._require_open()
            with anyio.CancelScope(shield=True):
                await tier.allocate(memory)

    def require_unchanged(self) -> None:
        """Raise `ExpertReadError` if a source file has changed since the cache was made. This blocks."""
        self._source.require_unchanged()

    async def close(self) -> None:
        """Free its tensors and its memory, after the runs that were started before."""
        with anyio.CancelScope(shield=True):
            async with self._between_runs():
                for tier in filter(None, (self._tier, self._host)):
                    await tier.close()
                for tensor in self._all_tensors():
                    with contextlib.suppress(HwrtError):
                        await self._owner.free(tensor)

    def _require_open(self) -> None:
        if self._tier.cache.is_closed:
            raise UseAfterFreeError("the expert cache has been closed")

    def _all_tensors(self) -> Iterator[Tensor]:
        return (tensor for stacks in self.tensors for tensor in stacks)

    def _between_runs(self) -> contextlib.AbstractAsyncContextManager[None]:
        tensors = set(self._all_tensors())
        return self._owner.dependencies.enqueue(tensors, tensors)

    async def _make_tensors(self, layers: Sequence[ExpertLayer], title: str) -> None:
        def add(memory: DriverMemory, layer: int, position: int) -> tuple[DeviceMemory, Spec]:
            spec = layers[layer].stacks[position].spec
            stack = TieredStack(memory.driver, self._tier.cache, spec, layer, position)
            return memory.allocations.add(stack, 0, MemoryType.TIERED), spec

        def add_all(memory: DriverMemory) -> list[list[tuple[DeviceMemory, Spec]]]:
            return [[add(memory, at, n) for n in range(len(layer.stacks))] for at, layer in enumerate(layers)]

        with anyio.CancelScope(shield=True):
            origin = Origin(f"the experts of {title}")
            for stacks in await call_on(self._tier.supervisor, add_all):
                self.tensors.append(tuple(self._owner.adopt(handle, spec, origin) for handle, spec in stacks))


def _require_least(memory: int, least: int) -> None:
    require(
        isinstance(memory, int) and memory >= 0,
        f"an expert cache's memory is a count of bytes, not {memory!r}",
    )
    if memory < least:
        raise OutOfMemoryError(
            f"an expert cache of {memory:,} bytes is too small. The minimum is {least:,} bytes"
        )
