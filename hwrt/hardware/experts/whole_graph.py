"""The core's side of a `SlotExecutable`, which runs a whole graph and calls back only at a miss."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hwrt.bricks.experts import ExpertFeedForward, ExpertGatedLinear, ExpertLinear
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.segments import split
from hwrt.hardware.driver import Driver
from hwrt.hardware.experts.cache import DeviceExpertCache
from hwrt.hardware.experts.stack import TieredStack
from hwrt.hardware.experts.types import SlotDriver, SlotExecutable
from hwrt.values.dtypes import Array


@dataclass
class _Progress:
    """The layers that a run has not reported to their caches yet, in their order."""

    waiting: "deque[_Layer]" = field(default_factory=deque)
    rows: dict[str, int] = field(default_factory=dict)

    def report_hits(self, until: "_Layer | None") -> None:
        """Report the layers before one that misses, which the driver has computed, and pass over that one."""
        while self.waiting and (layer := self.waiting.popleft()) is not until:
            experts = layer.node.input_specs[1].live(self.rows)
            layer.cache.look_up(layer.number, layer.routes[: experts.shape[0]])


class _Layer:
    """A `SlotLayer`."""

    def __init__(self, node: Node, stack: TieredStack, progress: _Progress) -> None:
        self.node, self.number, self._progress = node, stack.layer, progress
        self.cache: DeviceExpertCache = stack.buffer
        self.routes: Array = np.zeros(node.input_specs[1].shape, np.int32)

    def run_in_waves(
        self, experts: Array, compute: Callable[[Array], None], interrupt: ctypes.c_int
    ) -> Iterator[None]:
        def compute_wave(slot_of: Array) -> Iterator[None]:
            compute(slot_of)
            yield

        self._progress.report_hits(until=self)
        hits, missing = self.cache.look_up(self.number, experts)
        yield from self.cache.run_in_waves(self.number, hits, missing, compute_wave, interrupt)


class WholeGraph:
    """Keeps a `SlotExecutable` pointed at its caches' slots, and tells them of the layers that hit."""

    def __init__(self, executable: SlotExecutable[Any], layers: list[_Layer], progress: _Progress) -> None:
        self.executable, self._layers, self._progress = executable, layers, progress
        self._versions = dict.fromkeys((layer.cache for layer in layers), -1)

    @classmethod
    def link(
        cls,
        driver: Driver[Any],
        graph: Graph,
        constants: Mapping[Value, Any],
        stacks: Mapping[Node, TieredStack],
    ) -> Self | None:
        """Link a graph as the one stage of a `SplicedExecutable`, if its driver can."""
        replaced = {kernel.brick for kernel in driver.config.kernels}
        if not isinstance(driver, SlotDriver) or replaced & {
            ExpertFeedForward,
            ExpertGatedLinear,
            ExpertLinear,
        }:
            return None
        progress, [(_, stage)] = _Progress(), split(graph, [("", node) for node in graph.nodes])
        layers = {node: _Layer(node, stack, progress) for node, stack in stacks.items()}
        buffers = {
            value: constants[value]
            for value in stage.constants
            if not isinstance(constants[value], TieredStack)
        }
        executable = driver.link_slots(stage, buffers, layers)
        return None if executable is None else cls(executable, list(layers.values()), progress)

    @contextmanager
    def running(self, rows: dict[str, int]) -> Iterator[None]:
        if any(cache.pools_version != version for cache, version in self._versions.items()):
            self.executable.use_slots({x.node: x.cache.slots_of(x.number) for x in self._layers})
            self._versions = {cache: cache.pools_version for cache in self._versions}
        self._progress.waiting, self._progress.rows = deque(self._layers), rows
        try:
            yield
            self._progress.report_hits(until=None)
        finally:
            self._progress.waiting.clear()
