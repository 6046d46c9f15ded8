"""The tensors of one runtime: their lifetimes, and their copies on other devices."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.sharing import SharingDevice
from hwrt.hardware.worker import Worker
from hwrt.values import dlpack
from hwrt.values.arrays import as_array, convert, is_plain
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import (
    DeviceUnavailableError,
    HwrtError,
    InvalidInputError,
    OutOfMemoryError,
    UseAfterResetError,
    WrongDeviceError,
)
from hwrt.values.memory import DeviceMemory, Tensor
from hwrt.values.spec import Spec

# Converting this many values takes about as long as a hop to a thread and back.
_INLINE_VALUES = 1 << 16


@dataclass(eq=False)
class Replica:
    """A copy of a tensor on another device."""

    tensor: Tensor
    stale: bool = True


class Tensors:
    """Makes tensors, moves their values, and frees those that nothing refers to."""

    def __init__(self, devices: Mapping[str, HardwareDevice], loop: Loop, host: Worker) -> None:
        self._devices, self._loop, self._host = devices, loop, host
        self._finalizers = weakref.WeakKeyDictionary[Tensor, Any]()
        self._replicas = weakref.WeakKeyDictionary[Tensor, weakref.WeakValueDictionary[str, Replica]]()

    def adopt(self, memory: DeviceMemory, spec: Spec) -> Tensor:
        device = self._devices[memory.device_id]
        tensor = Tensor(memory, spec, device if getattr(device, "dlpack_device", None) else None)
        self._finalizers[tensor] = self.free_with(tensor, memory)
        return tensor

    def free_with(self, owner: object, memory: DeviceMemory) -> "weakref.finalize[..., object]":
        """Free `memory` once `owner` has been collected."""
        finalizer = weakref.finalize(owner, self._loop.call_soon, self._collect, memory)
        finalizer.atexit = False
        return finalizer

    def check(self, tensor: object) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise InvalidInputError(f"expected a Tensor, as `rt.put` returns, not a {type(tensor).__name__}")
        if tensor not in self._finalizers:
            raise WrongDeviceError(f"{tensor} belongs to another runtime")
        return tensor

    async def shared(self, value: Any, copy: bool = False) -> Any:
        """A tensor for a DLPack producer in a device's memory. Any other value is returned as it is."""
        where = None if isinstance(value, Tensor) else dlpack.device_of(value)
        if where is None:
            return value
        for device in self._devices.values():
            if isinstance(device, SharingDevice) and device.is_available() and device.dlpack_device == where:
                return self.adopt(*await device.import_dlpack(value, copy))
        raise DeviceUnavailableError(
            f"a {type(value).__name__} is on DLPack's device {where}, which is not here. Move it to the host."
        )

    async def on_host(self, values: Any) -> Array:
        values = await self.shared(values)
        return await self.read(values) if isinstance(values, Tensor) else as_array(values)

    async def plain(self, array: Array, dtype: DType | DTypeLike | None = None) -> Array:
        """The array as a device takes it, converted off the loop if it is large."""
        if dtype is None and is_plain(array):
            return array
        target = DType.of(array.dtype if dtype is None else dtype)
        if array.size * DType.of(array.dtype).block <= _INLINE_VALUES:
            return convert(array, target)
        try:
            return await self._host.call(lambda: convert(array, target))
        except MemoryError as error:
            raise OutOfMemoryError(
                f"the host cannot hold a contiguous copy of {Spec.of(array)}: {error}"
            ) from None

    async def zeros(self, spec: Spec, device_id: str) -> Tensor:
        return self.adopt(await self._devices[device_id].allocate_tensor(spec), spec)

    async def put(self, array: Array, device_id: str) -> Tensor:
        array = await self.plain(array)
        tensor = await self.zeros(Spec.of(array), device_id)
        await self.write(tensor, array)
        return tensor

    async def read(self, tensor: Tensor) -> Array:
        return await self._devices[tensor.device_id].read(tensor.memory)

    async def write(self, tensor: Tensor, array: Array, at: int = 0) -> None:
        self.mark_changed([tensor])
        await self._devices[tensor.device_id].write(tensor.memory, array, at)

    async def free(self, tensor: Tensor) -> None:
        self.mark_changed([tensor])  # so that a replica's next refresh meets the error
        self._finalizers[tensor].detach()
        await self._devices[tensor.device_id].free_memory(tensor.memory)

    def mark_changed(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._replicas else ():
            for replica in self._replicas[tensor].values() if tensor in self._replicas else ():
                replica.stale = True

    async def replica(self, tensor: Tensor, device_id: str) -> Replica:
        """The tensor's one copy on another device. It lasts while someone holds it."""
        replicas = self._replicas.setdefault(tensor, weakref.WeakValueDictionary())
        replica = replicas.get(device_id)
        if replica is None:
            replica = replicas.setdefault(device_id, Replica(await self.zeros(tensor.spec, device_id)))
        await self.refresh(tensor, replica)
        return replica

    async def refresh(self, tensor: Tensor, replica: Replica) -> None:
        """The caller has a claim on `tensor`, so nothing changes it meanwhile."""
        if replica.stale:
            await self.write(replica.tensor, await self.read(tensor))
            replica.stale = False

    async def drop_dead_replicas(self) -> None:
        """After a device's reset, which took its replicas with it."""
        for replicas in list(self._replicas.values()):
            for device_id, replica in list(replicas.items()):
                try:
                    await self.read(replica.tensor)
                except UseAfterResetError:
                    replicas.pop(device_id, None)

    def _collect(self, memory: DeviceMemory) -> None:
        device = self._devices[memory.device_id]

        async def free() -> None:
            with contextlib.suppress(HwrtError):  # A reset or a shutdown has freed it already.
                await device.free_memory(memory)

        if device.is_available():  # Once the runtime has closed, the loop may take no more tasks.
            self._loop.spawn(free)
