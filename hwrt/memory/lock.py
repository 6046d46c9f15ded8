"""Exclusive access to several tensors, for reads and writes that no run may come between."""

from collections.abc import Set
from typing import Any, Self

from hwrt.memory.tensors import Tensors
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.memory import Tensor


class TensorLock:
    """What `rt.lock` returns. It has its position among the calls on its tensors from the moment it is made.

    Use it with `async with`, or await `acquire` and call `release`. Meanwhile, use its own `read`, `write`
    and `free`: those of the runtime would wait for the lock.
    """

    def __init__(self, owner: Tensors, tensors: Set[Tensor]) -> None:
        self._owner, self._is_held = owner, False
        self._dependency = owner.dependencies.enqueue(tensors, tensors)

    async def __aenter__(self) -> Self:
        await self.acquire()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.release()

    async def acquire(self) -> None:
        """Wait for the earlier calls that use the tensors. A cancelled wait releases the lock."""
        await self._dependency.wait()
        self._is_held = True

    def release(self) -> None:
        """Let later calls go on. A second call does nothing."""
        self._dependency.release()

    async def read(self, tensor: Tensor) -> Array:
        return await self._owner.read(self._locked(tensor))

    async def write(self, tensor: Tensor, rows: Any, *, at: int = 0) -> None:
        owner = self._owner
        await owner.write(
            self._locked(tensor), await owner.plain(await owner.on_host(rows), tensor.dtype), at
        )

    async def free(self, tensor: Tensor) -> None:
        await self._owner.free(self._locked(tensor))

    def _locked(self, tensor: Tensor) -> Tensor:
        require(self._is_held and tensor in self._dependency.writes, f"this lock is not held on {tensor}")
        return tensor
