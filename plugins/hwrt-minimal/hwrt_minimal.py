"""The backend `minimal`: memory of its own, and kernels for `Add` and `Multiply` in float32."""

from dataclasses import dataclass

import numpy as np

from hwrt import Array, DType, Spec, bricks
from hwrt.graph import Node
from hwrt.hardware import Driver, DriverBackend, HardwareCapabilities, Kernel, MemoryType, hookimpl

HWRT_API_VERSION = 1

KERNELS: dict[type[bricks.Brick], np.ufunc] = {bricks.Add: np.add, bricks.Multiply: np.multiply}


@dataclass
class Buffer:
    """What a real device would hold at an address. The core never looks inside."""

    memory: bytearray
    spec: Spec

    def view(self) -> Array:
        return np.frombuffer(self.memory, self.spec.dtype.storage).reshape(self.spec.shape)


class MinimalDriver(Driver[Buffer]):
    memory_type = MemoryType.LOCAL
    operations = tuple(brick.__name__ for brick in KERNELS)
    capabilities = HardwareCapabilities("A small device", dtypes=frozenset({DType.of("float32")}))

    def supports(self, node: Node) -> str | None:
        return None if type(node.brick) in KERNELS else "it has no kernel for this brick"

    def allocate(self, spec: Spec) -> Buffer:
        return Buffer(bytearray(spec.nbytes), spec)

    def write(self, buffer: Buffer, array: Array, at: int) -> None:
        start = at * array[:1].nbytes if at else 0
        buffer.memory[start : start + array.nbytes] = array.tobytes()

    def read(self, buffer: Buffer) -> Array:
        return buffer.view().copy()

    def lower(self, node: Node) -> Kernel:
        function = np.errstate(all="ignore")(KERNELS[type(node.brick)])
        return lambda *buffers: function(*(each.view() for each in buffers))  # the inputs, then the output


@hookimpl
def hwrt_backends() -> list[DriverBackend]:
    return [DriverBackend("minimal", "0.1.0", MinimalDriver)]
