"""The host arrays that a traced function closed over, as they were when the program first met them."""

import weakref
import zlib
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from hwrt.graph.tracing import array_identity
from hwrt.runtime.scope import Origin
from hwrt.runtime.session import Session
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import TensorLostError
from hwrt.values.memory import Tensor


@dataclass(eq=False)
class Snapshot:
    array: Array
    """Held so that no other array can take its address, and to copy it again if its device is lost."""
    checksum: int
    tensor: Tensor | None = None


class Snapshots:
    """A program's plans share them, and the last plan that uses one frees it."""

    def __init__(self, session: Session, program: str) -> None:
        self._session, self._origin = session, Origin(f"a constant of the program {program}")
        self._known = weakref.WeakValueDictionary[Hashable, Snapshot]()
        self.taken = 0

    def home_of(self, constant: object, dtype: DType) -> str | None:
        """The device that holds a constant, if one does. A host array has a copy for each `dtype`."""
        if isinstance(constant, np.ndarray):
            snapshot = self._known.get((array_identity(constant), dtype))
            constant = snapshot and snapshot.tensor
            if constant and self._session.stations[constant.device_id].is_lost:
                return None
        return constant.device_id if isinstance(constant, Tensor) else None

    async def take(self, array: Array, dtype: DType, device_id: str) -> tuple[Snapshot, Tensor]:
        session, key = self._session, (array_identity(array), dtype)
        snapshot = self._known.get(key)
        if snapshot and snapshot.tensor and not session.stations[snapshot.tensor.device_id].is_lost:
            return snapshot, snapshot.tensor
        plain = await session.tensors.plain(array, dtype)
        checksum = await session.host.call(lambda: zlib.crc32(plain.reshape(-1).view(np.uint8).data))
        if snapshot and snapshot.checksum != checksum:
            raise TensorLostError(
                f"{self._origin.made_at} was lost with its device, and the array has changed since it was "
                "captured. Capture the function again"
            )
        tensor = await session.tensors.put(plain, device_id, self._origin)
        snapshot = self._known.setdefault(key, Snapshot(array, checksum))
        snapshot.tensor = tensor
        self.taken += 1
        return snapshot, tensor

    def forget_tensors(self) -> None:
        """After a device's reset."""
        for snapshot in self._known.values():
            snapshot.tensor = None
