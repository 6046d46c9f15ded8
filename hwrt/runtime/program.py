"""Programs: traced functions that run in one await."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self

from numpy.typing import DTypeLike

from hwrt.checks.observer import Observer
from hwrt.compiler.function import CompiledFunction
from hwrt.graph.graph import Graph
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.types import JobStatus, OperationHandle, Placement, Survey
from hwrt.runs.attachments import ProgramKey
from hwrt.runs.options import Devices, Options
from hwrt.runs.result import TokenResult
from hwrt.runtime.dispatch import Dispatcher, new_run
from hwrt.runtime.job import Job
from hwrt.runtime.session import Session
from hwrt.values.dtypes import DType
from hwrt.values.errors import BrickError, InvalidInputError
from hwrt.values.requirements import OperationRequirements


class OpenRuntime(Protocol):
    """A `Runtime`, which cannot be imported here because it imports this module."""

    @property
    def _session(self) -> Session: ...


class Program:
    """A function of bricks, made by `rt.capture`. It is a `HardwareOperation` and an async one.

    It is traced once for each set of shapes, into a bounded cache of plans that share their weights.
    Concurrent runs are safe.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.name = dispatcher.function.name
        self._dispatcher, self._function, self._session = dispatcher, dispatcher.function, dispatcher.session

    @classmethod
    def untraced(
        cls,
        rt: OpenRuntime,
        function: Callable[..., Any],
        names: Sequence[str],
        *,
        device: Devices = None,
        fallback: bool = False,
        dtypes: Mapping[str, DType | DTypeLike] | None = None,
    ) -> Self:
        """Like `rt.capture` with inputs of these `names`, where no shapes are known until the first call.

        Python numbers, lists and wider arrays of its kind are converted to an input's entry in `dtypes`.
        """
        session, declared = rt._session, dtypes or {}
        compiled = CompiledFunction(session.compiler, function, [dict.fromkeys(names)])
        compiled.signature.convert_to(
            {at: DType.of(declared[x]) for at, x in enumerate(names) if x in declared}
        )
        return cls(Dispatcher(session, compiled, Options(device, fallback), is_reused=True))

    def __repr__(self) -> str:
        return f"<program {self.name}>"

    @property
    def graphs(self) -> list[Graph]:
        """The graph for each set of shapes that it keeps. The one that was used last comes last."""
        return [each.graph for each in self._function.specializations.values()]

    @property
    def default_devices(self) -> tuple[str, ...]:
        """The backends or devices that it was captured for, if it was captured for any."""
        return self._dispatcher.placer.defaults.devices or ()

    @property
    def writes_in_place(self) -> bool:
        return any(graph.written for graph in self.graphs[-1:])

    async def warm(self, *inputs: Any, device: Devices = None, fallback: bool | None = None) -> Placement:
        """Build the plan for inputs like these, ahead of their first run. A `Spec` will do for each."""
        session, function, dispatcher = self._session, self._function, self._dispatcher
        session.require_usable()
        session.attachments.compiling.append(key := dispatcher.key)
        try:
            bound, request = (
                await function.bind(inputs),
                Options(device, fallback).request(dispatcher.placer.defaults),
            )
            specialization, survey = await function.specialize(bound, request, exact=True)
            session.require_usable()
            placement = session.scheduler.place(survey, request)
            plan = await function.plan(specialization, bound, placement, dispatcher.checker.prepare)
            replicas = [
                pair
                for each in await plan.link(dispatcher.checker.base_instrumentation(plan))
                for pair in each.replicas
            ]
            async with session.tensors.dependencies.enqueue({tensor for tensor, _ in replicas}):
                for tensor, replica in replicas:
                    await session.tensors.refresh(tensor, replica)
        finally:
            session.attachments.compiling.remove(key)
        return placement

    async def clear(self) -> None:
        """Drop every trace and plan, and return their memory to the system. The next run traces again.

        Runs that have started finish, and free their part as they end. The caller's tensors stay.
        """
        self._function.clear()
        for supervisor in [each for each in self._session.devices.values() if each.holds_idle_memory]:
            await supervisor.trim()

    async def close(self) -> None:
        """Like `clear`, and let go of the function with all that it refers to. Later calls are errors."""
        self._function.close()
        self._dispatcher.key = ProgramKey(self._function.work)
        await self.clear()

    def attach(self, observer: Observer) -> contextlib.ExitStack:
        """Show each run from now on to a tracer, a profile or another observer.

        To end that, leave a `with` block on the result, or call its `close()`.
        """
        if not isinstance(observer, Observer):
            raise InvalidInputError(f"expected an observer, such as a BrickTracer, not {observer!r}")
        checker, attachment = self._dispatcher.checker, contextlib.ExitStack()

        def others() -> list[Observer]:
            return [each for each in checker.observers if each is not observer]

        checker.set_observers([*others(), observer])
        self._dispatcher.fast_path.calls.clear()
        attachment.callback(lambda: checker.set_observers(others()))
        return attachment

    def validate_params(self) -> None:
        for node in (node for graph in self.graphs[-1:] for node in graph.nodes):
            if not node.brick.can_run():
                raise BrickError(f"{node} fails its verification:\n{node.brick.verify()}")

    def requirements(self) -> OperationRequirements:
        """Return what a device needs in order to run all of it, at the shapes that it last ran with."""
        latest = self._function.latest
        return latest.requirements() if latest else self._function.requirements

    def estimate_cost(self, device: HardwareDevice, inputs: Sequence[Any]) -> float:
        survey = self.survey(inputs)
        return math.inf if survey.refusals[device.device_id] else survey.forecasts[device.device_id].run_us

    def survey(self, inputs: Sequence[Any]) -> Survey:
        """Say which devices can run the call. New shapes are traced on the calling thread."""
        self._session.require_usable()
        return self._function.survey_now(self._function.bind_now(inputs))

    async def execute(self, device: HardwareDevice, inputs: Sequence[Any]) -> TokenResult:
        self._session.require_usable()
        return await self._dispatcher.dispatch(
            new_run(self._session, self.name, inputs, Options(device.device_id, False))
        )

    async def start(self, device: HardwareDevice, inputs: Sequence[Any]) -> Job:
        self._session.require_usable()
        return await start_job(self._dispatcher, inputs, Options(device.device_id, False))

    async def status(self, handle: OperationHandle) -> JobStatus:
        return handle.status

    async def results(self, handle: OperationHandle) -> TokenResult:
        return await _job(handle)

    async def cancel(self, handle: OperationHandle) -> None:
        _job(handle).cancel()


async def start_job(dispatcher: Dispatcher, inputs: Sequence[Any], options: Options) -> Job:
    """Admit and place a call now, and dispatch it in the background."""
    run = new_run(dispatcher.session, dispatcher.function.name, inputs, options)
    await dispatcher.admit(run)
    return Job(dispatcher.session, run, run.decision.placement.device_id, partial(dispatcher.dispatch, run))


def _job(handle: OperationHandle) -> Job:
    if not isinstance(handle, Job):
        raise InvalidInputError(f"{handle!r} did not come from a program's `start`")
    return handle
