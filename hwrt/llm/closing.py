"""Free a model's tensors, and refuse to use it afterwards."""

import contextlib
from collections.abc import Iterable
from typing import Self

from hwrt import HwrtError, ModelError, Runtime, Tensor, UseAfterFreeError


class ModelClosedError(ModelError, UseAfterFreeError):
    """A model was used after `close`."""

    @classmethod
    def of(cls, name: str) -> Self:
        return cls(f"{name} has been closed")


async def free_all(rt: Runtime, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        with contextlib.suppress(HwrtError):  # A scope, a reset or the runtime's end has freed it already.
            await rt.free(tensor)
