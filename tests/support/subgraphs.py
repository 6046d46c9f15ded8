"""A device that compiles whole subgraphs, with faults to order. It computes with the bricks' references."""

import contextlib

import numpy as np

import hwrt
from hwrt import hardware
from hwrt.graph import run_references


class Sdk:
    """What the device does, and a list of the graphs that it has compiled."""

    def __init__(self, lacks=(), rejects=lambda graph: False, claim=None, distort=None, **capabilities):
        self.lacks, self.rejects, self.claim, self.distort = lacks, rejects, claim, distort
        self.capabilities, self.compiled, self.attempts = capabilities, [], 0

    @property
    def bricks(self):
        return [[node.brick.name for node in graph.nodes] for graph in self.compiled]

    @contextlib.asynccontextmanager
    async def runtime(self, hardware_type="npu", **settings):
        backend = hardware.DriverBackend("sdk", "1", _driver_for(self, hardware_type))
        async with hwrt.Runtime(hwrt.Config.load(**{"fusion": False} | settings), backends=[backend]) as rt:
            yield rt


class _Compiled(hardware.Executable):
    def __init__(self, sdk, graph, constants):
        self.sdk, self.graph = sdk, graph
        self.constants = {value: x.copy() if value.is_frozen else x for value, x in constants.items()}

    def run(self, inputs, rows, keep):
        arrays = self.constants | dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.nodes:
            alone = hwrt.graph.Graph((), (node,), node.outputs)
            results = run_references(alone, {value: arrays[value] for value in node.inputs})
            for value, result in zip(node.outputs, results, strict=True):
                result = self.sdk.distort(node, result) if self.sdk.distort else result
                arrays[value] = np.array(result, value.spec.dtype.storage)
        return [arrays[value] for value in self.graph.outputs]


def _driver_for(sdk, kind):
    class Driver(hardware.Driver):
        hardware_type = hardware.HardwareType(kind)
        capabilities = hardware.HardwareCapabilities(
            "An SDK", features=frozenset({"subgraphs", "concurrent-link"}), **sdk.capabilities
        )

        def supports(self, node):
            return "the SDK lacks it" if node.brick.name in sdk.lacks else None

        def allocate(self, spec):
            return hardware.host_zeros(spec)

        def write(self, buffer, array, at):
            np.atleast_1d(buffer)[at : at + len(np.atleast_1d(array))] = array

        def read(self, buffer):
            return buffer.copy()

        def link(self, graph, constants):
            sdk.attempts += 1
            if sdk.rejects(graph):
                raise hwrt.UnsupportedError("error 42 of the SDK")
            sdk.compiled.append(graph)
            return _Compiled(sdk, graph, constants)

    if sdk.claim:
        Driver.claim = lambda self, graph, runnable: sdk.claim(graph, runnable)
    return Driver
