"""A device under test, with the steps that many checks take."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import anyio
import numpy as np

from hwrt import Array, Runtime, Spec
from hwrt.graph import Graph, Value
from hwrt.hardware import DeviceMemory, Launch
from hwrt.testing import capabilities
from hwrt.testing.results import ConformanceError, expect, needs
from hwrt.testing.target import Target
from hwrt.testing.workloads import Workload, workloads
from hwrt.values.arrays import as_plain

LONG_S = 0.1
"""A run that lasts so long shows whether others could go on meanwhile."""
TRIES = 6
"""How often a check that reads the clock is tried."""
_LOADS = ((16, 1), (256, 2), (1024, 4), (1024, 32), (2048, 96), (4096, 256))
"""Rows and nodes."""


class DeviceUnderTest:
    """The device that a contract check gets, with a workload that it can run."""

    def __init__(self, target: Target, rt: Runtime) -> None:
        self.target, self.rt, self.device = target, rt, rt.device(target.device)
        self.id, self.has = self.device.device_id, self.device.capabilities

    def workloads(self) -> Iterator[Workload]:
        names = capabilities.claimed_names(self.rt, self.device)
        kinds = [*capabilities.catalogue(), *capabilities.other_bricks(self.rt, self.device)]
        named = [kind for kind in kinds if kind.__name__ in names]
        return workloads(self.device, named or kinds, 200 if named else 2)

    @cached_property
    def workload(self) -> Workload:
        for workload in self.workloads():
            return workload
        raise ConformanceError("the kit found no case that it runs. Name its bricks in `operations`")

    def judge(self, number: int, output: Any, what: str) -> None:
        """Fail the check unless `output` is the workload's result for that input."""
        self.workload.judge(self.has, self.workload.input(number), output, what)

    async def store(self, array: Array) -> DeviceMemory:
        memory = await self.device.allocate_tensor(Spec.of(array))
        await self.device.write(memory, as_plain(array))
        return memory

    async def store_bytes(self, fill: int, size: int = 64) -> DeviceMemory:
        memory = await self.device.allocate_memory(size)
        await self.device.write(memory, np.full(size, fill, np.uint8))
        return memory

    async def constants_of(self, graph: Graph) -> Mapping[Value, DeviceMemory]:
        return {value: await self.store(np.asarray(value.constant)) for value in graph.constants}

    async def link(self, graph: Graph | None = None) -> DeviceMemory:
        """Link a graph, which is by default the workload's."""
        graph = graph or self.workload.graph()
        return await self.device.link(graph, await self.constants_of(graph))

    async def launch(self, linked: DeviceMemory, *inputs: Any, **options: Any) -> Launch:
        usual: dict[str, Any] = {"rows": {}, "keep": False, "on_start": lambda: None}
        return await self.device.launch(linked, inputs, **usual | options)

    async def expect_working(self, when: str) -> None:
        kept = await self.device.read(await self.store_bytes(7))
        expect((kept == 7).all(), f"{when}, its memory does not keep what is written")
        launch = await self.launch(await self.link(), self.workload.input(3))
        self.judge(3, launch.outputs, f"{when}, a run")

    async def used(self) -> int:
        await self.device.synchronize()
        usage = self.device.status().memory_usage
        needs(usage, "its status has no memory usage")
        assert usage is not None
        return usage.used

    async def expect_used(self, before: int, what: str) -> None:
        """Wait until the device uses this much memory.

        A device elsewhere may take a while to hear that memory is free.
        """
        deadline = time.monotonic() + self.target.timeout / 60
        while (now := await self.used()) != before and time.monotonic() < deadline:
            await anyio.sleep(0.01)
        expect(now == before, f"{what}, it reports {now:,} bytes in use, and {before:,} before")

    async def long_run(self) -> tuple[Callable[[], Awaitable[Launch]], float]:
        """Return a launch that lasts `LONG_S` if any of a sensible size does, and its seconds."""
        for rows, nodes in _LOADS:
            large = self.workload.with_rows(rows)
            linked = await self.link(large.graph(nodes))
            await self.launch(linked, large.first)  # The first may compile.
            start = time.perf_counter()
            await self.launch(linked, large.first)
            if (seconds := time.perf_counter() - start) >= LONG_S:
                break
        return lambda: self.launch(linked, large.first), seconds


async def in_order(*calls: Awaitable[Any]) -> list[Any]:
    """Make the calls one after another, without waiting for any. asyncio starts its tasks in order."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
