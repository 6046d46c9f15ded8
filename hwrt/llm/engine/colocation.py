"""Which models share a device, so that a long prompt can leave room for the others."""

import weakref
from collections.abc import Iterable
from typing import Protocol

from hwrt import Runtime, Tensor


class Resident(Protocol):
    """A model's engine, as other models on its devices see it."""

    @property
    def has_short_work(self) -> bool:
        """Whether it has brief work for its devices, or may have some at any moment."""


_homes = weakref.WeakKeyDictionary[Runtime, weakref.WeakKeyDictionary[Resident, set[str]]]()


class Colocation:
    """Tells one engine whether another model on its devices has work waiting."""

    def __init__(self, rt: Runtime, resident: Resident, tensors: Iterable[Tensor]) -> None:
        self._residents = _homes.setdefault(rt, weakref.WeakKeyDictionary())
        self._own = self._residents[resident] = {tensor.device_id for tensor in tensors}

    def others_have_work(self) -> bool:
        return len(self._residents) > 1 and any(
            devices is not self._own and devices & self._own and resident.has_short_work
            for resident, devices in list(self._residents.items())
        )
