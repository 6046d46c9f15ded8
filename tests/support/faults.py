"""A backend that is sound but for the fault that a test plants in it."""

from dataclasses import replace

from hwrt import hardware
from hwrt_simd.driver import SimdDriver


def faulty_backend(plant, name="faulty", **traits):
    """`plant(node, kernel, inputs, outputs)` runs each node. It gets the kernel as a function without
    arguments, and buffers whose `values` it may change."""

    class FaultyDriver(SimdDriver):
        def __init__(self, config):
            super().__init__(config)
            self.capabilities = replace(self.capabilities, features=frozenset({"ragged", "vector"}), **traits)

        def runs_inline(self, graph):
            return False

        def lower(self, node):
            kernel, count = super().lower(node), len(node.inputs)
            return lambda *buffers: plant(node, lambda: kernel(*buffers), buffers[:count], buffers[count:])

    return hardware.DriverBackend(name, "1", FaultyDriver)


def sound(node, kernel, inputs, outputs):
    kernel()


def only_at(step, plant):
    """`step` is a node's name, or a brick's."""
    return lambda node, *rest: (plant if step in (node.name, node.brick.name) else sound)(node, *rest)


def scaled(factor):
    def plant(node, kernel, inputs, outputs):
        kernel()
        outputs[0].values[...] *= factor

    return plant
