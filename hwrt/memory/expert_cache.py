"""What `rt.expert_cache` gives: experts of which only some are in a device's memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import anyio
import numpy as np

from hwrt.bricks.experts import ExpertFeedForward
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.memory_plan import plan_memory
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts import pool as pools
from hwrt.hardware.experts.cache import DeviceExpertCache, Worth
from hwrt.hardware.experts.executable import TieredStack
from hwrt.hardware.experts.offloading import OffloadingExpertCache
from hwrt.hardware.experts.types import ExpertLayer, ExpertPass, SlotDriver
from hwrt.hardware.types import Feature
from hwrt.memory.scope import Origin
from hwrt.memory.tensors import Tensors
from hwrt.values.dtypes import Array
from hwrt.values.errors import HwrtError, OutOfMemoryError, UnsupportedError, require
from hwrt.values.memory import DeviceMemory, MemoryType, Tensor
from hwrt.values.spec import Spec

if TYPE_CHECKING:  # Its modules are imported only when a cache is made.
    from hwrt.memory.expert_source import FileSource
    from hwrt.memory.packing import CacheContext

T = TypeVar("T")

_PRELOADED_AT_ONCE = 64 << 20
"""The device takes other calls between so many bytes."""
_SHARE_OF_HOST = 0.8
"""How much of the host's free memory may hold the experts of another device."""


class ExpertNeeds(NamedTuple):
    """What `rt.expert_needs` returns. Sizes are in bytes of the device's memory."""

    least: int
    """The smallest cache."""
    most: int
    """All of the experts."""
    working: int
    """What a cache takes beside its slots."""


def needs_of(supervisor: DeviceSupervisor, layers: Sequence[ExpertLayer], routes: int) -> ExpertNeeds:
    _require_valid(layers, routes)
    if supervisor.driver_device is None:
        raise UnsupportedError(
            f"{supervisor.id} cannot have an expert cache, as it has no driver in this process"
        )
    sizes, scratch, passing = pools.pool_sizes(layers, supervisor.footprint), 0, 0
    for first, *_ in pools.layers_by_kind(layers):
        stand_ins = [Spec(stack.spec.shape, stack.spec.dtype) for stack in layers[first].stacks]
        for count in _capacities(routes):
            graph = pools.routes_graph(layers[first], stand_ins, count, supervisor.supports)
            scratch += plan_memory(graph).size
            passing = max(passing, sum(value.spec.nbytes for value in (*graph.inputs, *graph.outputs)))
    return ExpertNeeds(
        sum(size.fewest * size.slot_bytes for size in sizes),
        sum(size.experts * size.slot_bytes for size in sizes),
        2 * scratch + passing,  # A driver may need more scratch memory than the graph shows.
    )


class _Tier:
    """The slots of one device. They are freed when this object is collected."""

    def __init__(
        self,
        tensors: Tensors,
        supervisor: DeviceSupervisor,
        cache: DeviceExpertCache,
        title: str,
        routes: int,
    ) -> None:
        self.supervisor, self.cache, self._tensors, self._routes = supervisor, cache, tensors, routes
        self._origin = Origin(f"the expert cache of {title}")
        self._stacks: list[Tensor] = []
        self._programs: list[Any] = []
        self.slots = self.memory = 0

    async def allocate(self, memory: int) -> None:
        """Replace the slots by as many empty ones as fit `memory`."""
        await self.free()
        layers, made = self.cache.layers, []
        counts = pools.slot_counts(pools.pool_sizes(layers, self.supervisor.footprint), memory)
        for members, count in zip(pools.layers_by_kind(layers), counts, strict=True):
            made.append(await self._new_pool(members, count))
        await call(self.supervisor, lambda _: self.cache.use_pools(made))
        self.slots, self.memory = sum(counts), sum(stack.memory.size for stack in self._stacks)

    async def preload(self, on_loaded: Callable[[int], None]) -> None:
        best, layers = await call(self.supervisor, lambda _: self.cache.best_experts()), self.cache.layers
        step = max(_PRELOADED_AT_ONCE // max(layer.expert_bytes for layer in layers), 1)
        for some in (best[start : start + step] for start in range(0, len(best), step)):
            await call(self.supervisor, lambda _, some=some: self.cache.preload(some))  # type: ignore[misc]
            on_loaded(sum(layers[layer].expert_bytes for layer, _ in some))

    async def free(self) -> None:
        with contextlib.suppress(HwrtError):  # A reset, a loss or the runtime's end has freed them already.
            await call(self.supervisor, lambda _: self.cache.use_pools(()))
        self._stacks, stacks, self._programs, programs = [], self._stacks, [], self._programs
        self.slots = self.memory = 0
        for discard in programs:
            discard()
        for stack in stacks:
            with contextlib.suppress(HwrtError):
                await self._tensors.free(stack)
        await self.supervisor.sweep()

    async def _new_pool(self, members: list[int], count: int) -> pools.SlotPool:
        supervisor, layer = self.supervisor, self.cache.layers[members[0]]
        for spec in layer.slot_specs:
            self._stacks.append(await self._tensors.zeros(spec.with_rows(count), supervisor.id, self._origin))
        stacks = self._stacks[-len(layer.stacks) :]
        handles = [stack.memory for stack in stacks]
        pool = await call(supervisor, lambda memory: pools.SlotPool(memory, members, layer.experts, handles))
        for routes in _capacities(self._routes):
            graph = pools.routes_graph(layer, stacks, routes, supervisor.supports)
            handle = await supervisor.link(graph, dict(zip(graph.constants, handles, strict=True)))
            self._programs.append(self._tensors.free_with(self, handle))
            pool.add_program(handle)
        return pool


class ExpertCache:
    """Keeps some experts of each layer on a device, and runs the others from a slower tier.

    `tensors` has each layer's stacks, for its `ExpertFeedForward` in a program. Keep the cache for as long as
    the program runs.
    """

    def __init__(self, owner: Tensors, source: "FileSource", tier: _Tier, host: _Tier | None) -> None:
        self._owner, self._source, self._tier, self._host = owner, source, tier, host
        self.tensors: list[tuple[Tensor, ...]] = []
        self.device_id = tier.supervisor.id
        self.host_id = host.supervisor.id if host else None
        """The device that holds the other experts and computes the misses. Without one they are on disk."""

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
        host, host_memory = await _host_for(owner, supervisor, layers, routes)
        reader = host or supervisor
        driver = await call(reader, lambda memory: memory.driver)
        pack = driver.pack_slot if isinstance(driver, SlotDriver) else None
        source = await context.pool.call(partial(FileSource, title, layers, sources, pack))
        host_holds_all = host is not None and host_memory >= needs_of(host, layers, routes).most
        if isinstance(driver, SlotDriver) and context.config.packed_cache_size and not host_holds_all:
            await source.open_entry(
                context, version, await call(reader, lambda _: driver.image_layout()), progress
            )

        on_disk = await call(reader, lambda memory: DeviceExpertCache(memory, layers, source))
        tier = _Tier(owner, reader, on_disk, title, routes)
        if host is None:
            cache = cls(owner, source, tier, None)
        else:
            on_host, on_device = (
                partial(each.driver_device.call_from_thread, may_preempt=each is host)  # type: ignore[union-attr]
                for each in (host, supervisor)
            )
            fast = await call(
                supervisor, lambda memory: OffloadingExpertCache(memory, on_disk, on_host, on_device)
            )
            cache = cls(owner, source, _Tier(owner, supervisor, fast, title, routes), tier)
        try:
            if host is not None:
                await tier.allocate(host_memory)
            if host_holds_all:
                await tier.preload(progress)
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
        if self._host is not None and self._host.slots < table.size:
            self._host.cache.next_worth.append(Worth(table, per_use))

    async def preload(self, progress: Callable[[int], None] = lambda count: None) -> None:
        """Fill the slots with the most worthy experts. `progress` counts bytes."""
        async with self._between_runs():
            await self._tier.preload(progress)

    async def resize(self, memory: int) -> None:
        """Replace the slots by empty ones that take so many bytes. After a failure, runs fail too."""
        tier = self._tier
        sizes = pools.pool_sizes(tier.cache.layers, tier.supervisor.footprint)
        _require_least(memory, sum(size.fewest * size.slot_bytes for size in sizes))
        async with self._between_runs():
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
                    await tier.free()
                    with contextlib.suppress(HwrtError):
                        await call(tier.supervisor, lambda _, tier=tier: tier.cache.close())  # type: ignore[misc]
                for tensor in self._all_tensors():
                    with contextlib.suppress(HwrtError):
                        await self._owner.free(tensor)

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
            for stacks in await call(self._tier.supervisor, add_all):
                self.tensors.append(tuple(self._owner.adopt(handle, spec, origin) for handle, spec in stacks))


async def call(supervisor: DeviceSupervisor, function: Callable[[DriverMemory], T]) -> T:
    assert supervisor.driver_device is not None
    return await supervisor.call(supervisor.driver_device.with_memory(function))


async def _host_for(
    owner: Tensors, supervisor: DeviceSupervisor, layers: Sequence[ExpertLayer], routes: int
) -> tuple[DeviceSupervisor | None, int]:
    """Return the device that is the slow tier of one with memory of its own, and its bytes for experts."""
    is_on_host = await call(supervisor, lambda memory: memory.driver.memory_type is MemoryType.HOST)
    if is_on_host or supervisor.has(Feature.EXPERT_SLOTS):
        return None, 0
    for host in owner.devices.values():
        if host.has(Feature.EXPERT_SLOTS) and host.is_online:
            with contextlib.suppress(UnsupportedError):
                needs, usage = needs_of(host, layers, routes), host.status().memory_usage
                free = usage.free if usage and usage.free is not None else needs.most + needs.working
                spare = free - needs.working
                if needs.least <= (
                    memory := needs.most if spare >= needs.most else int(_SHARE_OF_HOST * spare)
                ):
                    return host, memory
    return None, 0


def _capacities(routes: int) -> list[int]:
    return sorted({min(pools.FEW_ROUTES, routes), routes})


def _require_least(memory: int, least: int) -> None:
    require(
        isinstance(memory, int) and memory >= 0,
        f"an expert cache's memory is a count of bytes, not {memory!r}",
    )
    if memory < least:
        raise OutOfMemoryError(
            f"an expert cache of {memory:,} bytes is too small. The minimum is {least:,} bytes"
        )


def _require_valid(layers: Sequence[ExpertLayer], routes: int) -> None:
    require(isinstance(routes, int) and routes > 0, f"routes must be above 0, not {routes!r}")
    require(
        isinstance(layers, Sequence)
        and layers
        and all(isinstance(x, ExpertLayer) and isinstance(x.brick, ExpertFeedForward) for x in layers),
        "an expert cache takes a list of ExpertLayer, each with an ExpertFeedForward",
    )
    specs = [stack.spec for layer in layers for stack in layer.stacks]
    require(
        all(len(layer.stacks) >= 3 for layer in layers)
        and all(spec.ndim > 1 and spec.size and spec.shape[0] == specs[0].shape[0] for spec in specs),
        "each layer needs its gate, up and down stacks, and all stacks must have the same count of experts",
    )
