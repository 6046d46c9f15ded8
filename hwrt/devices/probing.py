"""Run single bricks straight on a device, without the scheduler, to test it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from hwrt.bricks import Add, Brick, Linear, MatMul, Relu, equiv_scalar
from hwrt.bricks.assertions import Evidence
from hwrt.devices.watchdog import Watchdog
from hwrt.graph.tracing import trace
from hwrt.hardware.protocols import HardwareDevice
from hwrt.values.arrays import convert
from hwrt.values.dtypes import Array, uint8
from hwrt.values.errors import ComputeError
from hwrt.values.spec import Spec


async def run_alone(
    device: HardwareDevice, watchdog: Watchdog | None, brick: Brick, inputs: Sequence[Array]
) -> Evidence | None:
    """Run one brick. Return `None` if the device has no kernel for it, or if it writes in place."""
    graph = trace(brick, list(map(Spec.of, inputs))).graph
    if brick.writes or any(map(device.supports, graph.nodes)):
        return None
    wait_for = _waiter(watchdog)
    linked = await wait_for(device.link(graph, {}), is_link=True)
    try:
        launch = await wait_for(device.launch(linked, inputs, rows={}, keep=False, on_start=lambda: None))
    finally:
        await wait_for(device.free_memory(linked))
    return device.capabilities.evidence(brick, inputs, list(map(np.asarray, launch.outputs)))


async def probe(device: HardwareDevice, watchdog: Watchdog | None) -> None:
    """Raise unless the device's memory keeps what is written, and a few common bricks are right."""
    await _waiter(watchdog)(_probe_memory(device))
    square = convert(np.sin(np.arange(1024.0)).reshape(32, 32), device.capabilities.precision)
    for brick, count in ((Add(), 2), (Relu(), 1), (MatMul(), 2), (Linear(), 2)):
        if evidence := await run_alone(device, watchdog, brick, [square] * count):
            equiv_scalar().check(evidence)


def _waiter(watchdog: Watchdog | None) -> Callable[..., Awaitable[Any]]:
    """Without a watchdog there is no time limit. That is for a device that counts as hung already."""
    return watchdog.wait_for if watchdog else lambda call, is_link=False: call


async def _probe_memory(device: HardwareDevice) -> None:
    pattern = np.arange(256, dtype=uint8.storage)
    memory = await device.allocate_memory(pattern.size)
    try:
        await device.write(memory, pattern)
        if not np.array_equal(await device.read(memory), pattern):
            raise ComputeError("its memory did not keep what was written")
    finally:
        await device.free_memory(memory)
