"""The tensors of one runtime: their lifetimes, and their copies on other devices."""

import contextlib
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_128

from hwrt.bricks.casts import Cast
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.tracing import trace
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.quota import refused_by_system
from hwrt.hardware.sharing import SharingDevice
from hwrt.hardware.worker import Worker
from hwrt.memory.dependencies import Dependencies
from hwrt.memory.scope import LiveTensor, Origin
from hwrt.values import dlpack
from hwrt.values.arrays import as_array, convert, is_plain
from hwrt.values.dtypes import Array, DType, float32, float64
from hwrt.values.errors import (
    DeviceLostError,
    DeviceUnavailableError,
    InvalidInputError,
    TensorLostError,
    UseAfterResetError,
    WrongDeviceError,
)
from hwrt.values.memory import DeviceMemory, Tensor
from hwrt.values.spec import Spec

T = TypeVar("T")

# Converting this many values takes about as long as a hop to a thread and back.
_INLINE_VALUES = 1 << 16


@dataclass(eq=False)
class Replica:
    """A copy of a tensor on another device."""

    tensor: Tensor
    stale: bool = True


class _Record(NamedTuple):
    finalizer: Any
    made_at: str


class Tensors:
    """Makes tensors, moves their values, and frees those that nothing refers to."""

    def __init__(self, devices: Mapping[str, DeviceSupervisor], pool: Worker) -> None:
        self.devices, self._pool = devices, pool
        self.dependencies = Dependencies()
        self._records = weakref.WeakKeyDictionary[Tensor, _Record]()
        self._replicas = weakref.WeakKeyDictionary[Tensor, weakref.WeakValueDictionary[Hashable, Replica]]()

    def adopt(self, memory: DeviceMemory, spec: Spec, origin: Origin) -> Tensor:
        device = self.devices[memory.device_id].device
        tensor = Tensor(memory, spec, device if getattr(device, "dlpack_device", None) else None)
        self._records[tensor] = _Record(self.free_with(tensor, memory), origin.made_at)
        origin.enlist(tensor)
        return tensor

    def free_with(self, owner: object, memory: DeviceMemory) -> "weakref.finalize[..., object]":
        """Free `memory` once `owner` has been collected."""
        finalizer = weakref.finalize(owner, self.devices[memory.device_id].discard, memory)
        finalizer.atexit = False
        return finalizer

    def check(self, tensor: object) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise InvalidInputError(f"expected a Tensor, as `rt.put` returns, not a {type(tensor).__name__}")
        if tensor not in self._records:
            raise WrongDeviceError(f"{tensor} belongs to another runtime")
        return tensor

    def is_freed(self, tensor: Tensor) -> bool:
        return not self._records[tensor].finalizer.alive

    def require_present(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            supervisor = self.devices[tensor.device_id]
            if supervisor.is_lost:
                raise supervisor.tag_error(
                    TensorLostError(f"{tensor} was lost with its device: {supervisor.offline_reason()}")
                )

    def live(self) -> list[LiveTensor]:
        return [
            LiveTensor(tensor.spec, tensor.device_id, tensor.memory.size, record.made_at)
            for tensor, record in list(self._records.items())
            if record.finalizer.alive and not self.devices[tensor.device_id].is_lost
        ]

    async def shared(self, value: Any, copy: bool = False) -> Any:
        """Return a tensor for a DLPack producer in a device's memory, and any other value as it is."""
        where = None if isinstance(value, Tensor) else dlpack.device_of(value)
        if where is None:
            return value
        for supervisor in self.devices.values():
            device = supervisor.device
            if isinstance(device, SharingDevice) and not supervisor.is_lost and device.dlpack_device == where:
                origin = Origin.of_caller(self)
                return self.adopt(*await supervisor.call(device.import_dlpack(value, copy)), origin)
        raise DeviceUnavailableError(
            f"a {type(value).__name__} is on DLPack's device {where}, which is not here. Move it to the host."
        )

    async def on_host(self, values: Any) -> Array:
        values = await self.shared(values)
        return await self.read(values) if isinstance(values, Tensor) else as_array(values)

    async def plain(self, array: Array, dtype: DType | DTypeLike | None = None) -> Array:
        """Return the array as a device takes it. A large one is converted off the loop."""
        target = DType.of(array.dtype if dtype is None else dtype)
        if array.dtype == target.storage and is_plain(array):
            return array
        if array.size * DType.of(array.dtype).block <= _INLINE_VALUES:
            return convert(array, target)
        try:
            return await self._pool.call(lambda: convert(array, target))
        except MemoryError as error:
            raise refused_by_system(f"a contiguous copy of {Spec.of(array)}", str(error)) from None

    async def host_copy(self, operand: Array | Tensor) -> Array:
        """Return an array that no later change to the operand reaches."""
        if isinstance(operand, Tensor):
            return await self.read(operand)
        return operand.copy() if operand.size <= _INLINE_VALUES else await self._pool.call(operand.copy)

    async def checksum(self, plain: Array) -> int:
        def compute() -> int:
            digest = xxh3_128()
            digest.update(plain.reshape(-1).view(np.uint8).data)  # This form of the call frees the GIL.
            return digest.intdigest()

        return compute() if plain.size <= _INLINE_VALUES else await self._pool.call(compute)

    async def zeros(self, spec: Spec, device_id: str, origin: Origin) -> Tensor:
        return self.adopt(await self.devices[device_id].allocate(spec), spec, origin)

    async def put(self, array: Array, device_id: str, origin: Origin) -> Tensor:
        array = await self.plain(array)
        tensor = await self.zeros(Spec.of(array), device_id, origin)
        await self.write(tensor, array)
        return tensor

    async def read(self, tensor: Tensor) -> Array:
        return await self._call_device(tensor, lambda device: device.read(tensor.memory))

    async def read_as(self, tensor: Tensor, dtype: DType) -> Array:
        return await self.plain(await self.read(tensor), dtype)

    async def converted(self, tensor: Tensor, dtype: DType) -> Array | Tensor:
        """Return the tensor's values as `dtype`. Only shared float64 is rounded on its own device."""
        self.require_present([tensor])
        supervisor = self.devices[tensor.device_id]
        device, graph = supervisor.device, trace(Cast(dtype), [tensor.spec]).graph
        if (
            (tensor.dtype, dtype) != (float64, float32)
            or not isinstance(device, SharingDevice)
            or not device.dlpack_device
            or supervisor.supports(graph.nodes[0])
        ):
            return await self.read_as(tensor, dtype)
        linked = await supervisor.link(graph, {})
        try:
            launch = await supervisor.call(
                supervisor.device.launch(linked, [tensor.memory], rows={}, keep=True, on_start=lambda: None)
            )
        finally:
            supervisor.discard(linked)
        (memory,) = launch.outputs
        assert isinstance(memory, DeviceMemory)
        return self.adopt(memory, graph.outputs[0].spec, Origin(f"a {dtype} copy of {tensor}"))

    async def write(self, tensor: Tensor, array: Array, at: int = 0) -> None:
        require_writable([tensor])
        self.mark_changed([tensor])
        await self._call_device(tensor, lambda device: device.write(tensor.memory, array, at))

    def freeze(self, tensor: Tensor) -> None:
        object.__setattr__(tensor, "is_frozen", True)

    async def free(self, tensor: Tensor) -> None:
        self.mark_changed([tensor])  # so that a replica's next refresh meets the error
        self._records[tensor].finalizer.detach()
        supervisor = self.devices[tensor.device_id]
        if supervisor.state.hung:  # It is freed if the device comes back.
            supervisor.discard(tensor.memory)
            return
        with contextlib.suppress(TensorLostError):
            await self._call_device(tensor, lambda device: device.free_memory(tensor.memory))

    def mark_changed(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._replicas else ():
            for replica in self._replicas[tensor].values() if tensor in self._replicas else ():
                replica.stale = True

    async def replica(self, tensor: Tensor, device_id: str, dtype: DType) -> Replica:
        """Return the tensor's one copy on another device, which `refresh` fills.

        It lasts while it is held.
        """
        replicas = self._replicas.setdefault(tensor, weakref.WeakValueDictionary())
        replica = replicas.get((device_id, dtype))
        if replica is None:
            origin = Origin(f"a copy of the tensor from {self._records[tensor].made_at}")
            replica = replicas.setdefault(
                (device_id, dtype), Replica(await self.zeros(Spec(tensor.shape, dtype), device_id, origin))
            )
        return replica

    async def refresh(self, tensor: Tensor, replica: Replica) -> None:
        """Bring a stale replica up to date.

        The caller holds a dependency on `tensor`, so it cannot change.
        """
        if replica.stale:
            await self.write(replica.tensor, await self.read_as(tensor, replica.tensor.dtype))
            replica.stale = False

    async def drop_dead_replicas(self) -> None:
        """Forget the replicas that a device's reset has freed."""
        for replicas in list(self._replicas.values()):
            for key, replica in list(replicas.items()):
                try:
                    await self.read(replica.tensor)
                except (UseAfterResetError, TensorLostError):
                    replicas.pop(key, None)

    async def _call_device(self, tensor: Tensor, call: Callable[[HardwareDevice], Awaitable[T]]) -> T:
        self.require_present([tensor])
        supervisor = self.devices[tensor.device_id]
        try:
            return await supervisor.call(call(supervisor.device))
        except (DeviceLostError, DeviceUnavailableError) as error:
            if not (isinstance(error, DeviceLostError) or supervisor.state.hung):
                raise
            raise supervisor.tag_error(
                TensorLostError(f"{tensor} was lost with its device: {error}")
            ) from error


def require_writable(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_frozen:
            raise InvalidInputError(f"{tensor} is frozen, so it cannot be written. Put a new tensor instead")
