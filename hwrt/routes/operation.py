"""The lifecycle of route records, as an `AsyncHardwareOperation`."""

import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

import anyio

from hwrt import (
    Attachment,
    Brick,
    DeviceError,
    HandleError,
    HardwareDevice,
    HwrtError,
    InvalidInputError,
    JobCancelledError,
    JobStatus,
    Program,
    Runtime,
    TensorLock,
    TensorLostError,
)
from hwrt.bricks import require
from hwrt.graph import name_of
from hwrt.hardware import OperationHandle, Worker
from hwrt.routes import arming, errors
from hwrt.routes.reading import read_records, read_trace
from hwrt.routes.recording import RecordingHook, Tally
from hwrt.routes.snapshot import RouteSnapshot, device_number
from hwrt.routes.window import RouteTrace, RouteWindow
from hwrt.values.route_record import MOST, RecordLayout

_ids = itertools.count(1)


class Armed(OperationHandle):
    """A recording that is under way.

    Each call falls after the runs started before it, and before later ones.
    """

    def __init__(
        self,
        rt: Runtime,
        attachment: Attachment,
        hook: RecordingHook,
        name: str,
        id: int,
        request: int,
        dense_bytes: int,
    ) -> None:
        super().__init__(id, next(iter(hook.records)), f"routes of {name}", time.time(), JobStatus.RUNNING)
        self.request, self.epoch = request, 1
        self._dense_bytes = dense_bytes
        self._rt, self._attachment, self._hook, self._name = rt, attachment, hook, name

    @property
    def is_capturing(self) -> bool:
        return self._attachment.is_compiling

    def current_status(self) -> JobStatus:
        with contextlib.suppress(HwrtError), self._failing():
            for id in self._hook.records if self.status is JobStatus.RUNNING else ():
                if (health := self._rt.health()[id]).state in ("lost", "hung"):
                    raise TensorLostError(f"the route records were lost with {id}: {health.reason}")
        return self.status

    async def read(self) -> RouteWindow:
        async with self._lock() as lock:
            return await self._read(lock)

    async def read_and_reset(self) -> RouteWindow:
        """Read the window and open the next.

        Nothing is awaited after the reset is decided, so a cancelled call has ended no window.
        """
        lock = self._lock()
        try:
            await lock.acquire()
            window = await self._read(lock)
            self._reset(lock)
        except BaseException:
            lock.release()
            raise
        return window

    async def reset(self) -> None:
        lock = self._lock()
        try:
            await lock.acquire()
            cleared = self._reset(lock)
        except BaseException:
            lock.release()
            raise
        await cleared.wait()

    def disarm(self, last: Callable[[RouteWindow], None] | None = None) -> anyio.Event:
        """Stop marking in later runs. Once the earlier ones are done, `last` gets their window."""
        lock = self._rt.lock(*self._hook.tensors)

        async def finish_recording() -> None:
            window = self.unreadable()
            try:
                await lock.acquire()
                with contextlib.suppress(HwrtError):
                    window = await self._read(lock) if last else window
            finally:  # This also runs if the runtime closes meanwhile.
                if last:
                    last(window)
            for tensor in self._hook.tensors:
                with contextlib.suppress(DeviceError, HandleError):  # It went with its device, or in a reset.
                    await lock.free(tensor)

        ended = self._in_background(finish_recording, lock)
        self._attachment.close()
        self.status = JobStatus.CANCELLED
        return ended

    def unreadable(self) -> RouteWindow:
        return self._window({layer: {} for layer in self._hook.layout.routers}, None)

    def _window(self, records: dict[str, dict[str, RouteSnapshot]], trace: RouteTrace | None) -> RouteWindow:
        routers = self._hook.layout.routers
        return RouteWindow(
            self._name, self.request, self.epoch, routers, records, trace, dense_bytes=self._dense_bytes
        )

    def _lock(self) -> TensorLock:
        if self.status is JobStatus.CANCELLED:
            raise JobCancelledError(f"the {self.operation_name} are no longer recorded")
        return self._rt.lock(*self._hook.tensors)

    async def _read(self, lock: TensorLock) -> RouteWindow:
        hook, layout = self._hook, self._hook.layout
        with self._failing():
            words = {id: await lock.read(tensor) for id, tensor in hook.records.items()}

        def assemble() -> RouteWindow:
            records = read_records(layout, words, tally)
            trace = read_trace(layout, words, tally) if layout.capacity else None
            return self._window(records, trace)

        tally = hook.tally
        # Runs wait for the lock, so this must not queue behind the application's work in `rt.to_thread`.
        return await Worker.once("routes", assemble)

    def _reset(self, lock: TensorLock) -> anyio.Event:
        """Clear the records in the background. One that stays as it was makes the next window fail closed."""
        if self.epoch >= MOST:
            raise errors.EpochExhaustedError(f"window {self.epoch:,} is the last. Disarm, and arm again")
        hook, epoch = self._hook, self.epoch + 1

        async def clear() -> None:
            with contextlib.suppress(HwrtError), self._failing():
                for id, tensor in hook.records.items():
                    await lock.write(tensor, hook.layout.blank(epoch, self.request, device_number(id)))
            # A cancelled run releases its tensors early, so only now has it surely left the device.
            hook.tally = Tally()

        cleared = self._in_background(clear, lock)
        self.epoch = epoch
        return cleared

    def _in_background(self, work: Callable[[], Awaitable[None]], lock: TensorLock) -> anyio.Event:
        ended = anyio.Event()

        async def update_route_records() -> None:
            try:
                await work()
            finally:
                lock.release()
                ended.set()

        self._rt.start_soon(update_route_records)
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
        """Arm the records, and open window 1.

        With no `device`, arm each that may run the routing and can record it.

        `inputs` are examples, which a brick or a function needs in order to be traced.
        """
        rt, work = self._rt, self._work
        named = [device] if isinstance(device, HardwareDevice) else device
        require(
            named is None
            or (isinstance(named, Sequence) and named and all(isinstance(d, HardwareDevice) for d in named)),
            f"expected a device, as `rt.device(name)` gives, not {device!r}",
        )
        graph, program = await rt.trace(work, *inputs), work if isinstance(work, Program) else None
        name = self._name or (program.name if program else name_of(work))  # type: ignore[arg-type]
        routers = arming.find_routers(name, graph, *self._expected)
        layout, id = RecordLayout(routers, self._counts, self._trace), next(_ids)
        request = id % MOST if self._request is None else int(self._request)
        bound, graphs = (program.default_devices, program.graphs) if program else ((), [graph])
        devices = arming.choose_devices(rt, name, bound, graph, named)
        self._require_unarmed(name)
        hook = RecordingHook(
            layout, {x: await arming.allocate(rt, name, graphs, layout, x, request) for x in devices}
        )
        self._require_unarmed(name)  # Another task may have armed it meanwhile.
        return Armed(rt, rt.attach(hook, work), hook, name, id, request, arming.dense_bytes(graph))

    async def status(self, handle: OperationHandle) -> JobStatus:
        """Return running while armed, cancelled once disarmed, and failed if a record has been lost."""
        return as_armed(handle).current_status()

    async def results(self, handle: OperationHandle) -> RouteWindow:
        """Return a snapshot of the open window, with every run that was started before."""
        return await as_armed(handle).read()

    async def reset_boundary(self, handle: OperationHandle) -> None:
        """End the window after the runs that were started before, and open the next."""
        await _outside_capture(handle).reset()

    async def read_and_reset(self, handle: OperationHandle) -> RouteWindow:
        """Read the window and open the next, with no run in between.

        A cancelled call leaves the window open.
        """
        return await _outside_capture(handle).read_and_reset()

    async def cancel(self, handle: OperationHandle) -> None:
        """Disarm, and free the records. A second call does nothing."""
        if as_armed(handle).status is not JobStatus.CANCELLED:
            await as_armed(handle).disarm().wait()

    def _require_unarmed(self, name: str) -> None:
        if any(isinstance(hook, RecordingHook) for hook in self._rt.hooks(self._work)):
            raise errors.AlreadyArmedError(f"the routes of {name} are being recorded already")


def as_armed(handle: OperationHandle) -> Armed:
    if not isinstance(handle, Armed):
        raise InvalidInputError(f"{handle!r} did not come from a RouteTelemetry's `start`")
    return handle


def _outside_capture(handle: OperationHandle) -> Armed:
    if as_armed(handle).is_capturing:
        raise errors.CaptureInProgressError(f"the {handle.operation_name} cannot be reset during a capture")
    return as_armed(handle)
