"""What a traced function handles in place of arrays."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from hwrt.values.dtypes import DType
from hwrt.values.errors import TraceError
from hwrt.values.spec import Spec

if TYPE_CHECKING:
    from hwrt.bricks.base import Brick


class Recorder(Protocol):
    def record(self, brick: "Brick", inputs: Sequence[Any], name: str | None) -> Any:
        """Add a node to the graph that is being traced, and return its symbol or symbols."""


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@dataclass(frozen=True, eq=False)
class Symbol:
    """An array whose spec is known, and whose values come only when the program runs."""

    spec: Spec

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(
            f"a traced {self.spec} has no values yet, so NumPy, operators and `if` cannot use it. "
            "Build the function from bricks, or put the NumPy code in a brick's `reference`"
        )

    __array__ = __bool__ = __float__ = __int__ = _refuse
