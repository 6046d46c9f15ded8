"""Backends that prove the plugin boundary from its two ends."""

import time
from typing import ClassVar

import anyio
import numpy as np

import hwrt
from hwrt import bricks, hardware


class HalfDriver(hardware.Driver):
    """A matrix unit: it multiplies float16 matrices whose sizes are multiples of 8, and nothing else."""

    hardware_type = hardware.HardwareType("npu")
    memory_type = hardware.MemoryType.LOCAL
    operations = ("MatMul",)
    capabilities = hardware.HardwareCapabilities(
        "A float16 matrix unit",
        dtypes=frozenset(map(hwrt.DType.of, ("float16", "float32"))),
        precision=hwrt.DType.of("float16"),
    )

    def __init__(self, config):
        super().__init__(config)
        self.banks, self.issued = {}, 0

    def supports(self, node):
        if type(node.brick) is not bricks.MatMul:
            return "it only multiplies matrices"
        if any(spec.dtype != "float16" or spec.ndim != 2 for spec in node.input_specs):
            return "it takes float16 matrices only"
        if any(size % 8 for spec in node.input_specs for size in spec.shape):
            return "sizes must be multiples of 8"
        return None

    def allocate(self, spec):
        self.issued += 1
        self.banks[self.issued] = np.zeros(spec.shape, spec.dtype.storage)
        return self.issued

    def free(self, buffer):
        del self.banks[buffer]

    def write(self, buffer, array, at):
        self.banks[buffer][at : at + len(array)] = array

    def read(self, buffer):
        return self.banks[buffer].copy()

    def lower(self, node):
        return lambda a, b, out: np.copyto(self.banks[out], self.banks[a] @ self.banks[b])


def half_backend():
    return hardware.DriverBackend("half", "1", HalfDriver)


class RemoteDevice:
    """A `HardwareDevice` with no driver and no thread: async by nature, as a cluster's would be."""

    hardware_type = hardware.HardwareType("remote")
    capabilities = hardware.HardwareCapabilities("A device at the end of a wire")

    def __init__(self, device_id):
        self.device_id, self.online, self.launches = device_id, False, 0
        self.memory = hardware.Allocations(device_id)

    def is_available(self):
        return self.online

    def status(self):
        return hardware.DeviceStatus(
            self.online, memory_usage=hardware.MemoryUsage(None, self.memory.used, None)
        )

    def supports(self, node):
        return "it cannot run ragged rows" if node.is_ragged else None

    async def initialize(self, config):
        self.online = True

    async def shutdown(self):
        self.online = False

    async def reset(self):
        self.memory.clear()

    async def metrics(self):
        return hardware.HardwareMetrics(operations_done=self.launches)

    async def synchronize(self):
        await anyio.sleep(0)

    async def allocate_memory(self, size):
        return await self.allocate_tensor(hwrt.Spec((size,), "uint8"))

    async def allocate_tensor(self, spec):
        return self._store(np.zeros(spec.storage_shape, spec.dtype.storage))

    async def free_memory(self, memory):
        self.memory.remove(memory)

    async def write(self, memory, array, at=0):
        self.memory.get(memory)[at : at + len(array)] = array

    async def read(self, memory):
        return self.memory.get(memory).copy()

    async def link(self, graph, constants):
        return self.memory.add((graph, dict(constants)), 0, hardware.MemoryType.CACHE)

    async def launch(self, linked, inputs, *, rows, keep, on_start):
        await anyio.sleep(0)
        on_start()
        start = time.perf_counter()
        graph, constants = self.memory.get(linked)
        given = constants | dict(zip(graph.inputs, inputs, strict=True))
        values = {
            v: self.memory.get(x) if isinstance(x, hardware.DeviceMemory) else x for v, x in given.items()
        }
        for node in graph.nodes:
            results = node.brick.evaluate(*(values[value] for value in node.inputs))
            values |= {v: x.astype(v.spec.dtype.storage) for v, x in zip(node.outputs, results, strict=True)}
        self.launches += 1
        outputs = tuple(self._store(values[value]) if keep else values[value] for value in graph.outputs)
        return hardware.Launch(outputs, 1e6 * (time.perf_counter() - start))

    def _store(self, array):
        return self.memory.add(array, array.nbytes, hardware.MemoryType.LOCAL)


class RemoteOptions(hardware.Section):
    workers: int = 1


class RemoteBackend:
    name, version = "remote", "1"
    supported_operations: ClassVar = {"*"}

    def is_compatible(self, hardware_type):
        return hardware_type == "remote"

    def validate_config(self, config):
        self.options = RemoteOptions.parse(config)
        return self.options

    async def discover_devices(self):
        return [f"remote:{index}" for index in range(self.options.workers)]

    async def create_device(self, config):
        return RemoteDevice(config.device_id)
