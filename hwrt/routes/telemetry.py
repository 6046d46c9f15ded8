"""The lifecycle of route records, as an `AsyncHardwareOperation`."""

import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import anyio

from hwrt import (
    Brick,
    HardwareDevice,
    HwrtError,
    InvalidInputError,
    JobCancelledError,
    JobStatus,
    Program,
    Runtime,
)
from hwrt.bricks import require
from hwrt.hardware import OperationHandle
from hwrt.routes import arming, errors
from hwrt.routes.reading import read_records, read_trace
from hwrt.routes.snapshot import device_number
from hwrt.routes.window import RouteWindow
from hwrt.runtime.claims import Claim
from hwrt.runtime.marking import Marking, Tally
from hwrt.runtime.session import Session
from hwrt.values.errors import DeviceError, HandleError
from hwrt.values.route_record import MOST, RecordLayout

_ids = itertools.count(1)


class Armed(OperationHandle):
    """Each call takes its turn after the runs that were started before it, and before all later ones."""

    def __init__(self, session: Session, marking: Marking, name: str, id: int, request: int) -> None:
        super().__init__(id, next(iter(marking.records)), f"routes of {name}", time.time(), JobStatus.RUNNING)
        self.request, self.epoch = request, 1
        self._session, self._marking, self._name = session, marking, name

    @property
    def is_capturing(self) -> bool:
        return any(map(self._marking.covers, self._session.markings.capturing))

    def current_status(self) -> JobStatus:
        if self.status is JobStatus.RUNNING:
            with contextlib.suppress(HwrtError), self._failing():
                self._session.tensors.require_present(self._marking.records.values())
        return self.status

    async def read(self) -> RouteWindow:
        async with self._turn():
            return await self._read()

    async def read_and_reset(self) -> RouteWindow:
        """Nothing is awaited after the reset is decided, so a cancelled call has ended no window."""
        claim = self._turn()
        try:
            await claim.wait()
            window = await self._read()
            self._reset(claim)
        except BaseException:
            claim.release()
            raise
        return window

    async def reset(self) -> None:
        claim = self._turn()
        try:
            await claim.wait()
            cleared = self._reset(claim)
        except BaseException:
            claim.release()
            raise
        await cleared.wait()

    def disarm(self, last: Callable[[RouteWindow], None] | None = None) -> anyio.Event:
        """Later runs mark nothing. Once the earlier ones are done, `last` gets their window."""
        markings, claim = self._session.markings, self._marking.claim(alone=True)

        async def wind_down() -> None:
            window = self.unreadable()
            try:
                await claim.wait()
                with contextlib.suppress(HwrtError):
                    window = await self._read() if last else window
            finally:  # Also if the runtime closes meanwhile.
                if last:
                    last(window)
            for tensor in self._marking.records.values():
                with contextlib.suppress(DeviceError, HandleError):  # It went with its device, or in a reset.
                    await self._session.tensors.free(tensor)

        ended = self._in_background(wind_down, claim)
        markings.armed.remove(self._marking)
        self.status = JobStatus.CANCELLED
        return ended

    def unreadable(self) -> RouteWindow:
        routers = self._marking.layout.routers
        return RouteWindow(self._name, self.request, self.epoch, routers, {layer: {} for layer in routers})

    def _turn(self) -> Claim:
        self._session.require_usable()
        if self.status is JobStatus.CANCELLED:
            raise JobCancelledError(f"the {self.operation_name} are no longer recorded")
        return self._marking.claim(alone=True)

    async def _read(self) -> RouteWindow:
        marking, layout = self._marking, self._marking.layout
        with self._failing():
            words = {id: await self._session.tensors.read(tensor) for id, tensor in marking.records.items()}

        def assemble() -> RouteWindow:
            records = read_records(layout, words, tally)
            trace = read_trace(layout, words, tally) if layout.capacity else None
            return RouteWindow(self._name, self.request, self.epoch, layout.routers, records, trace)

        tally = marking.tally
        return await self._session.host.call(assemble)

    def _reset(self, claim: Claim) -> anyio.Event:
        """If a record is not cleared, it keeps its epoch, and the next window fails closed."""
        if self.epoch >= MOST:
            raise errors.EpochExhaustedError(f"window {self.epoch:,} is the last. Disarm, and arm again")
        marking, epoch = self._marking, self.epoch + 1

        async def clear() -> None:
            with contextlib.suppress(HwrtError), self._failing():
                for id, tensor in marking.records.items():
                    blank = marking.layout.blank(epoch, self.request, device_number(id))
                    await self._session.tensors.write(tensor, blank)
            # Only now has a cancelled run, which gave up its claim early, surely left the device.
            marking.tally = Tally()

        cleared = self._in_background(clear, claim)
        self.epoch = epoch
        return cleared

    def _in_background(self, work: Callable[[], Awaitable[None]], claim: Claim) -> anyio.Event:
        ended = anyio.Event()

        async def run() -> None:
            try:
                await work()
            finally:
                claim.release()
                ended.set()

        self._session.spawn(run)
        return ended

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (DeviceError, HandleError) as error:
            if self.status is JobStatus.RUNNING:
                self.status, self.error = JobStatus.FAILED, error
            raise


class RouteTelemetry:
    """Records which experts the `TopKRouter` steps of some work choose. `record` is the plain form of it.

    For a program that means its runs. For a brick or a function it means every run, eager or captured.
    `counts` adds a count for each expert, and `trace` keeps that many tokens of each window, in order.
    `request` names who armed. `experts` and `k` are what the caller expects of each routing step.
    """

    def __init__(
        self,
        rt: Runtime,
        work: Program | Brick | Callable[..., Any],
        *,
        counts: bool = True,
        trace: int = 0,
        request: int | None = None,
        experts: int | None = None,
        k: int | None = None,
        name: str | None = None,
    ) -> None:
        require(isinstance(rt, Runtime), f"the first argument is the runtime, not {rt!r}")
        require(
            isinstance(trace, Integral) and not isinstance(trace, bool) and trace >= 0,
            f"trace is the number of tokens to keep, not {trace!r}",
        )
        require(
            request is None or (isinstance(request, Integral) and 0 <= request <= MOST),
            f"request must be a number from 0 to {MOST:,}, not {request!r}",
        )
        for option, value in (("experts", experts), ("k", k)):
            require(value is None or isinstance(value, Integral), f"{option} must be a count, not {value!r}")
        self._rt, self._work, self._name, self._request = rt, work, name, request
        self._expected, self._counts, self._trace = (experts, k), bool(counts), int(trace)

    async def start(
        self, device: HardwareDevice | Sequence[HardwareDevice] | None, inputs: Sequence[Any] = ()
    ) -> OperationHandle:
        """Arm, and open window 1. With no `device`, on each that may run the routing and can record it.

        `inputs` are examples, which a brick or a function needs in order to be traced.
        """
        session, work = self._rt._session, self._work
        named = [device] if isinstance(device, HardwareDevice) else device
        require(
            named is None
            or (isinstance(named, Sequence) and named and all(isinstance(d, HardwareDevice) for d in named)),
            f"expected a device, as `rt.device(name)` gives, not {device!r}",
        )
        program = self._rt._own(work) if isinstance(work, Program) else Program(session, work, inputs)
        graph, name = await program._graph(inputs), self._name or program.name
        routers = arming.find_routers(name, graph, *self._expected)
        layout, id = RecordLayout(routers, self._counts, self._trace), next(_ids)
        request = id % MOST if self._request is None else int(self._request)
        devices = arming.choose_devices(program, graph, named)
        marking_with = partial(Marking, program._subject, program is not work, layout)
        _require_unarmed(session, marking_with({}), name)
        marking = marking_with(
            {each: await arming.allocate(program, layout, each, request) for each in devices}
        )
        _require_unarmed(session, marking, name)  # Another task may have armed it meanwhile.
        session.markings.armed.append(marking)
        return Armed(session, marking, name, id, request)

    async def status(self, handle: OperationHandle) -> JobStatus:
        """Running while armed, cancelled once disarmed, and failed if a record has been lost."""
        return as_armed(handle).current_status()

    async def results(self, handle: OperationHandle) -> RouteWindow:
        """A snapshot of the open window, with every run that was started before."""
        return await as_armed(handle).read()

    async def reset_boundary(self, handle: OperationHandle) -> None:
        """End the window after the runs that were started before, and open the next."""
        await _outside_capture(handle).reset()

    async def read_and_reset(self, handle: OperationHandle) -> RouteWindow:
        """Both as one step, with no run between them. A cancelled call leaves the window open."""
        return await _outside_capture(handle).read_and_reset()

    async def cancel(self, handle: OperationHandle) -> None:
        """Disarm, and free the records. A second call does nothing."""
        if as_armed(handle).status is not JobStatus.CANCELLED:
            await as_armed(handle).disarm().wait()


def as_armed(handle: OperationHandle) -> Armed:
    if not isinstance(handle, Armed):
        raise InvalidInputError(f"{handle!r} did not come from a RouteTelemetry's `start`")
    return handle


def _require_unarmed(session: Session, marking: Marking, name: str) -> None:
    if any(each.covers(marking.subject) or marking.covers(each.subject) for each in session.markings.armed):
        raise errors.AlreadyArmedError(f"the routes of {name} are being recorded already")


def _outside_capture(handle: OperationHandle) -> Armed:
    if as_armed(handle).is_capturing:
        raise errors.CaptureInProgressError(f"the {handle.operation_name} cannot be reset during a capture")
    return as_armed(handle)
