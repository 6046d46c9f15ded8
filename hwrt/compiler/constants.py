"""The host arrays that a traced function closed over, as they were when the program first met them."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hwrt.compiler.context import CompilerContext
from hwrt.graph.tracing import array_identity
from hwrt.memory.scope import Origin
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import TensorLostError
from hwrt.values.memory import Tensor
from hwrt.values.spec import Spec

if TYPE_CHECKING:
    from hwrt.memory.packed_constants import PackedConstants


@dataclass(eq=False)
class Snapshot:
    """One captured array, and its copy on a device."""

    array: Array
    """Held so that no other array can take its address, and to copy it again if its device is lost."""
    checksum: int
    tensor: Tensor | None = None


class ConstantStore:
    """The device copies of the captured arrays of one function, or of all parts of a staged program.

    Its plans share them, and the last one frees each.
    """

    def __init__(self, context: CompilerContext, program: str) -> None:
        self._context, self._origin = context, Origin(f"a constant of the program {program}")
        self._known = weakref.WeakValueDictionary[Hashable, Snapshot]()
        self.taken = 0
        self.packed: PackedConstants | None = None
        """The copies on disk, which are mapped where they have the same values."""

    def home_of(self, constant: object, dtype: DType) -> str | None:
        """Return the device that holds a constant, if one does. A host array has a copy for each `dtype`."""
        if isinstance(constant, np.ndarray):
            snapshot = self._known.get((array_identity(constant), dtype))
            constant = snapshot and snapshot.tensor
            if constant and self._context.devices[constant.device_id].is_lost:
                return None
        return constant.device_id if isinstance(constant, Tensor) else None

    async def take(self, array: Array, dtype: DType, device_id: str) -> tuple[Snapshot, Tensor]:
        context, key = self._context, (array_identity(array), dtype)
        snapshot = self._known.get(key)
        if snapshot and snapshot.tensor and not context.devices[snapshot.tensor.device_id].is_lost:
            return snapshot, snapshot.tensor
        plain = await context.tensors.plain(array, dtype)
        checksum = await context.tensors.checksum(plain)
        if snapshot and snapshot.checksum != checksum:
            raise TensorLostError(
                f"{self._origin.made_at} was lost with its device, and the array has changed since it was "
                "captured. Capture the function again"
            )
        packed = self.packed
        mapped = await packed.take(Spec.of(plain), checksum, device_id, self._origin) if packed else None
        tensor = await context.tensors.put(plain, device_id, self._origin) if mapped is None else mapped
        snapshot = self._known.setdefault(key, Snapshot(array, checksum))
        snapshot.tensor = tensor
        self.taken += 1
        return snapshot, tensor

    def checksums(self) -> dict[Tensor, int]:
        return {each.tensor: each.checksum for each in self._known.values() if each.tensor is not None}

    def forget_tensors(self) -> None:
        """Forget the copies, after a device's reset."""
        for snapshot in self._known.values():
            snapshot.tensor = None
