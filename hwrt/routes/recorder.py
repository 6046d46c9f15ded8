"""Record routes inside an `async with` block."""

import contextlib
import logging
import math
import operator
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from numbers import Real
from typing import Any, Self

import anyio

from hwrt import DeviceError, HandleError, InvalidInputError, Program, Runtime, RuntimeStateError
from hwrt.bricks import require
from hwrt.routes.operation import Armed, RouteTelemetry, as_armed
from hwrt.routes.recording import row_labels
from hwrt.routes.window import RouteWindow

logger = logging.getLogger("hwrt.routes")


class RouteRecorder:
    """Records routes inside `async with`. A window that cannot be read fails closed, and raises nothing."""

    def __init__(self, telemetry: RouteTelemetry, inputs: Sequence[Any]) -> None:
        self.last: RouteWindow | None = None
        """The window that was open when the block ended."""
        self._telemetry, self._inputs = telemetry, inputs
        self._handle: Armed | None = None
        self._ended = anyio.Event()
        self._has_warned = False

    async def __aenter__(self) -> Self:
        self._handle = as_armed(await self._telemetry.start(None, self._inputs))
        self.last, self._ended = None, anyio.Event()
        return self

    async def __aexit__(self, *exception: object) -> None:
        armed, self._handle, ended = self._armed, None, self._ended

        def keep(window: RouteWindow) -> None:
            self.last = window
            ended.set()

        try:
            disarmed = armed.disarm(keep)
        except RuntimeStateError:  # The runtime has closed, and taken the records along.
            keep(armed.unreadable())
        else:
            with anyio.CancelScope(shield=True):  # A block that a timeout ends has its `last` too.
                await disarmed.wait()

    async def window(self) -> RouteWindow:
        """End the open window after the runs that were started before, and return it."""
        return await self._or_closed(Armed.read_and_reset)

    async def snapshot(self) -> RouteWindow:
        """Return the open window so far, which stays open."""
        return await self._or_closed(Armed.read)

    async def windows(self, every: float = 1.0) -> AsyncIterator[RouteWindow]:
        """Yield a window each `every` seconds. If the block ends meanwhile, `last` is the final one."""
        require(isinstance(every, Real) and 0 < every < math.inf, f"every must be seconds, not {every!r}")
        armed, ended = self._armed, self._ended
        while True:
            with anyio.move_on_after(every):
                await ended.wait()
            if self._handle is not armed:
                break
            yield await self.window()
        await ended.wait()
        if self.last is not None:
            yield self.last

    def __aiter__(self) -> AsyncIterator[RouteWindow]:
        return self.windows()

    @property
    def _armed(self) -> Armed:
        if self._handle is None:
            raise RuntimeStateError("routes are recorded only inside `async with`. Afterwards, read `last`")
        return self._handle

    async def _or_closed(self, read: Callable[[Armed], Awaitable[RouteWindow]]) -> RouteWindow:
        armed = self._armed
        try:
            return await read(armed)
        except (DeviceError, HandleError) as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("the %s cannot be read: %s", armed.operation_name, error)
            return armed.unreadable()


def record(
    rt: Runtime, work: Program | Callable[..., Any], *inputs: Any, counts: bool = True, trace: int = 0
) -> RouteRecorder:
    """Record the routes of a program, or of a brick or a function, for which `inputs` are examples.

    `counts` adds a count for each expert, and `trace` keeps that many tokens of each window, in order.
    """
    return RouteRecorder(RouteTelemetry(rt, work, counts=counts, trace=trace), inputs)


@contextlib.contextmanager
def labelled(requests: Sequence[str], positions: Sequence[int]) -> Iterator[None]:
    """Give the request and the position of each row, for the traces of the runs that start inside."""
    try:
        labels = list(map(str, requests)), list(map(operator.index, positions))
    except TypeError as error:
        raise InvalidInputError(f"labels are a request and an integer for each row: {error}") from None
    require(len(labels[0]) == len(labels[1]), "each row needs both a request and a position")
    require(max(map(abs, labels[1]), default=0) < 2**63, "a position must fit 64 bits")
    token = row_labels.set(labels)
    try:
        yield
    finally:
        row_labels.reset(token)
