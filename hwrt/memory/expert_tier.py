"""The slots that one device has for an expert cache: their size, their memory and their programs."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from hwrt.bricks.experts import ExpertFeedForward
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.memory_plan import plan_memory
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts import pool as pools
from hwrt.hardware.experts.cache import DeviceExpertCache
from hwrt.hardware.experts.types import ExpertLayer, ExpertStack
from hwrt.memory.scope import Origin
from hwrt.memory.tensors import Tensors
from hwrt.values.errors import HwrtError, UnsupportedError, require
from hwrt.values.memory import Tensor
from hwrt.values.spec import Spec

T = TypeVar("T")

_PRELOADED_AT_ONCE = 64 << 20
"""The device takes other calls between so many bytes."""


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


class ExpertTier:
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
        self._programs: list[Callable[[], object]] = []
        self.slots = self.memory = 0

    async def allocate(self, memory: int) -> None:
        """Replace the slots by as many empty ones as fit `memory`."""
        await self.free()
        layers, made = self.cache.layers, []
        counts = pools.slot_counts(pools.pool_sizes(layers, self.supervisor.footprint), memory)
        for members, count in zip(pools.layers_by_kind(layers), counts, strict=True):
            made.append(await self._new_pool(members, count))
        await self._call(partial(self.cache.use_pools, made))
        self.slots, self.memory = sum(counts), sum(stack.memory.size for stack in self._stacks)

    async def preload(self, on_loaded: Callable[[int], None]) -> None:
        best, layers = await self._call(self.cache.best_experts), self.cache.layers
        step = max(_PRELOADED_AT_ONCE // max(layer.expert_bytes for layer in layers), 1)
        for some in (best[start : start + step] for start in range(0, len(best), step)):
            await self._call(partial(self.cache.preload, some))
            on_loaded(sum(layers[layer].expert_bytes for layer, _ in some))

    async def free(self) -> None:
        with contextlib.suppress(HwrtError):  # A reset, a loss or the runtime's end has freed them already.
            await self._call(partial(self.cache.use_pools, ()))
        self._stacks, stacks, self._programs, programs = [], self._stacks, [], self._programs
        self.slots = self.memory = 0
        for discard in programs:
            discard()
        for stack in stacks:
            with contextlib.suppress(HwrtError):
                await self._tensors.free(stack)
        await self.supervisor.sweep()

    async def close(self) -> None:
        await self.free()
        with contextlib.suppress(HwrtError):
            await self._call(self.cache.close)

    async def _call(self, function: Callable[[], T]) -> T:
        return await call_on(self.supervisor, lambda _: function())

    async def _new_pool(self, members: list[int], count: int) -> pools.SlotPool:
        supervisor, layer = self.supervisor, self.cache.layers[members[0]]
        for spec in layer.slot_specs:
            self._stacks.append(await self._tensors.zeros(spec.with_rows(count), supervisor.id, self._origin))
        stacks = self._stacks[-len(layer.stacks) :]
        handles = [stack.memory for stack in stacks]
        pool = await call_on(
            supervisor, lambda memory: pools.SlotPool(memory, members, layer.experts, handles)
        )
        for routes in _capacities(self._routes):
            graph = pools.routes_graph(layer, stacks, routes, supervisor.supports)
            # With biases, an expansion uses the stacks in another order.
            constants = {value: x.memory for value in graph.constants for x in stacks if value.constant is x}
            handle = await supervisor.link(graph, constants)
            self._programs.append(self._tensors.free_with(self, handle))
            pool.add_program(handle)
        return pool


async def call_on(supervisor: DeviceSupervisor, function: Callable[[DriverMemory], T]) -> T:
    """Call `function` on a device's thread, after the runs that have started."""
    assert supervisor.driver_device is not None
    return await supervisor.call(supervisor.driver_device.with_memory(function))


def _capacities(routes: int) -> list[int]:
    return sorted({min(pools.FEW_ROUTES, routes), routes})


def _require_valid(layers: Sequence[ExpertLayer], routes: int) -> None:
    require(isinstance(routes, int) and routes > 0, f"routes must be above 0, not {routes!r}")
    require(
        isinstance(layers, Sequence)
        and layers
        and all(isinstance(x, ExpertLayer) and isinstance(x.brick, ExpertFeedForward) for x in layers),
        "an expert cache takes a list of ExpertLayer, each with an ExpertFeedForward",
    )
    require(
        all(isinstance(stack, ExpertStack) for layer in layers for stack in layer.stacks),
        "each stack of an ExpertLayer must be an ExpertStack, with its spec and a function to read it",
    )
    specs = [stack.spec for layer in layers for stack in layer.stacks]
    require(
        all(len(layer.stacks) >= 3 for layer in layers)
        and all(spec.ndim > 1 and spec.size and spec.shape[0] == specs[0].shape[0] for spec in specs),
        "each layer needs its gate, up and down stacks, and all stacks must have the same count of experts",
    )
