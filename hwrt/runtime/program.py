"""Programs: traced functions that run in one await."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from numpy.typing import DTypeLike

from hwrt.checks.observer import Observer
from hwrt.compiler.function import CompiledFunction
from hwrt.compiler.plan import CompileError
from hwrt.graph.graph import Graph
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.types import JobStatus, OperationHandle, Placement, Survey
from hwrt.runs.attachments import ProgramKey
from hwrt.runs.options import Devices, Options
from hwrt.runs.result import TokenResult
from hwrt.runtime.dispatch import Dispatcher, new_run
from hwrt.runtime.job import Job
from hwrt.runtime.session import Session
from hwrt.runtime.staged import Conductor, StagedDispatcher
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
        dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
        starts_symbolic: bool = False,
    ) -> Self:
        """Like `rt.capture` with inputs of these `names`, where no shapes are known until the first call.

        Python numbers, lists and wider arrays of its kind are converted to an input's entry in `dtypes`.
        `dynamic_axes` names the sizes that change, by input and axis. They are symbolic from the first call
        if it `starts_symbolic`, or if a device that compiles whole subgraphs is named.
        """
        compiled = _with_named_inputs(rt._session, function, names, dtypes or {})
        compiled.signature.dynamic_axes = {names.index(x): axes for x, axes in (dynamic_axes or {}).items()}
        compiled.signature.starts_symbolic = starts_symbolic
        return cls(Dispatcher(rt._session, compiled, Options(device, fallback), is_reused=True))

    @classmethod
    def staged(
        cls,
        rt: OpenRuntime,
        conductor: Conductor,
        names: Sequence[str],
        *,
        name: str | None = None,
        device: Devices = None,
        fallback: bool = False,
        dtypes: Mapping[str, DType | DTypeLike] | None = None,
        check: Callable[..., None] | None = None,
    ) -> Self:
        """Like `untraced`, for work whose sizes, branches or rounds depend on values.

        Each call awaits `conductor(run, *inputs)`, where `run` is a `StagedRun`. The conductor runs compiled
        parts with `run.part`, looks at their outputs, and returns the program's. The parts share one copy of
        each constant, and the call's options, job slot and result. `check` gets a `Spec` for each input
        before a call is admitted, and refuses it by raising an error.
        """
        if name is not None:
            conductor = partial(conductor)
            vars(conductor)["__name__"] = name
        compiled = _with_named_inputs(rt._session, conductor, names, dtypes or {})
        return cls(StagedDispatcher(rt._session, compiled, Options(device, fallback), check))

    def __repr__(self) -> str:
        return f"<program {self.name}>"

    @property
    def graphs(self) -> list[Graph]:
        """The graph of each trace that it keeps, at its latest sizes, part by part. The newest comes last."""
        return [
            each.as_last_used for function in self._functions for each in function.specializations.values()
        ]

    @property
    def is_staged(self) -> bool:
        """Whether it runs in parts. See `staged`."""
        return isinstance(self._dispatcher, StagedDispatcher)

    @property
    def default_devices(self) -> tuple[str, ...]:
        """The backends or devices that it was captured for, if it was captured for any."""
        return self._dispatcher.placer.defaults.devices or ()

    @property
    def writes_in_place(self) -> bool:
        return any(graph.written for graph in self.graphs[-1:])

    async def warm(self, *inputs: Any, device: Devices = None, fallback: bool | None = None) -> Placement:
        """Build the plan for inputs like these, ahead of their first run. A `Spec` will do for each.

        A staged program runs all parts but the last, so `Spec`s warm only its first.
        """
        session, dispatcher, options = self._session, self._dispatcher, Options(device, fallback)
        session.require_usable()
        session.attachments.compiling.append(key := dispatcher.key)
        try:
            if not isinstance(dispatcher, StagedDispatcher):
                return await _warm(dispatcher, inputs, options)
            parts = await dispatcher.rehearse(inputs, options)
            placements = [await _warm(part, given, options) for part, given in parts]
            return placements[-1] if placements else dispatcher.first_placement(options)
        finally:
            session.attachments.compiling.remove(key)

    def use_packed(self, sources: Iterable[str | os.PathLike[str]], title: str | None = None) -> None:
        """Map the arrays that it closes over from the cache on disk, where `pack` has kept the same values.

        Call it before the first run. The contents of the files `sources` only find the entry, so one that is
        out of date is never wrong. The `title` stands in warnings.
        """
        from hwrt.memory.packed_constants import PackedConstants
        from hwrt.memory.packing import CacheContext

        session = self._session
        if isinstance(sources, str | os.PathLike):
            raise InvalidInputError("`use_packed` takes a list of files")
        cache = CacheContext(session.config, session.tensors, session.user_pool)
        files = [Path(source).absolute() for source in sources]
        self._function.constants.packed = PackedConstants(cache, title or self.name, files)

    async def pack(self, device: str = "cpu") -> Path | None:
        """Keep the arrays that its runs have put on `device` in the cache on disk, in that device's layout.

        Return the entry, or `None` if the device has no such layout or the entry could not be written.
        """
        self._session.require_usable()
        constants, named = self._function.constants, self._session.devices.named([device.lower()])
        if constants.packed is None:
            raise InvalidInputError(f"{self.name} has no files to be found by. Call `use_packed` first")
        return await constants.packed.keep(constants.checksums(), named[0].id) if named else None

    @property
    def packed_file(self) -> Path | None:
        """The entry of the cache on disk that a run has opened, or that `pack` has written."""
        packed = self._function.constants.packed
        return packed.path if packed else None

    async def clear(self) -> None:
        """Drop every trace and plan, and return their memory to the system. The next run traces again.

        Runs that have started finish, and free their part as they end. The caller's tensors stay.
        """
        for function in self._functions:
            function.clear()
        for supervisor in [each for each in self._session.devices.values() if each.holds_idle_memory]:
            await supervisor.trim()

    async def close(self) -> None:
        """Like `clear`, and let go of the function with all that it refers to. Later calls are errors."""
        if isinstance(self._dispatcher, StagedDispatcher):
            self._dispatcher.close_parts()
        self._function.close()
        self._dispatcher.key = ProgramKey(self._function.work)
        await self.clear()

    def attach(self, observer: Observer) -> contextlib.ExitStack:
        """Show each run from now on to a tracer, a profile or another observer.

        To end that, leave a `with` block on the result, or call its `close()`.
        """
        if not isinstance(observer, Observer):
            raise InvalidInputError(f"expected an observer, such as a BrickTracer, not {observer!r}")
        dispatcher, attachment = self._dispatcher, contextlib.ExitStack()

        def others() -> list[Observer]:
            return [each for each in dispatcher.checker.observers if each is not observer]

        def show(observers: Sequence[Observer]) -> None:
            dispatcher.checker.set_observers(observers)
            dispatcher.fast_path.calls.clear()
            if isinstance(dispatcher, StagedDispatcher):
                dispatcher.update_observers()

        show([*others(), observer])
        attachment.callback(lambda: show(others()))
        return attachment

    def validate_params(self) -> None:
        for node in (node for graph in self.graphs[-1:] for node in graph.nodes):
            if not node.brick.can_run():
                raise BrickError(f"{node} fails its verification:\n{node.brick.verify()}")

    def requirements(self) -> OperationRequirements:
        """Return what a device needs in order to run all of it, at the shapes that it last ran with."""
        needs = [function.latest.requirements() for function in self._functions if function.latest]
        return replace(
            self._function.requirements,
            min_memory=max(each.min_memory for each in (self._function.requirements, *needs)),
            dtypes=self._function.requirements.dtypes.union(*(each.dtypes for each in needs)),
            capabilities=self._function.requirements.capabilities.union(*(x.capabilities for x in needs)),
        )

    def estimate_cost(self, device: HardwareDevice, inputs: Sequence[Any]) -> float:
        survey = self.survey(inputs)
        return math.inf if survey.refusals[device.device_id] else survey.forecasts[device.device_id].run_us

    def survey(self, inputs: Sequence[Any]) -> Survey:
        """Say which devices can run the call. New shapes are traced on the calling thread.

        A staged program answers for the parts that it has run so far.
        """
        self._session.require_usable()
        bound = self._function.bind_now(inputs)
        if isinstance(self._dispatcher, StagedDispatcher):
            return self._dispatcher.survey()
        return self._function.survey_now(bound)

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

    @property
    def _functions(self) -> list[CompiledFunction]:
        if isinstance(self._dispatcher, StagedDispatcher):
            return [part.function for part in self._dispatcher.parts.values()]
        return [self._function]


async def start_job(dispatcher: Dispatcher, inputs: Sequence[Any], options: Options) -> Job:
    """Admit and place a call now, and dispatch it in the background."""
    run = new_run(dispatcher.session, dispatcher.function.name, inputs, options)
    expected = dispatcher.first_placement(options) if isinstance(dispatcher, StagedDispatcher) else None
    await dispatcher.admit(run)
    placement = expected or run.decision.placement
    return Job(dispatcher.session, run, placement.device_id, partial(dispatcher.dispatch, run))


def _with_named_inputs(
    session: Session,
    function: Callable[..., Any],
    names: Sequence[str],
    dtypes: Mapping[str, DType | DTypeLike],
) -> CompiledFunction:
    compiled = CompiledFunction(session.compiler, function, [dict.fromkeys(names)])
    compiled.signature.convert_to({at: DType.of(dtypes[x]) for at, x in enumerate(names) if x in dtypes})
    return compiled


async def _warm(dispatcher: Dispatcher, inputs: Sequence[Any], options: Options) -> Placement:
    session, function = dispatcher.session, dispatcher.function
    bound, request = await function.bind(inputs), options.request(dispatcher.placer.defaults)
    while True:
        specialization, survey = await function.specialize(
            bound, request, exact=True, symbolic=dispatcher.allows_symbolic_sizes
        )
        session.require_usable()
        placement = session.scheduler.place(survey, request)
        plan = await function.plan(specialization, bound, placement, dispatcher.checker.prepare)
        with contextlib.suppress(CompileError):  # Each one declines a node or splits a subgraph.
            linked = await plan.link(dispatcher.checker.base_instrumentation(plan))
            break
    replicas = [pair for each in linked for pair in each.replicas]
    async with session.tensors.dependencies.enqueue({tensor for tensor, _ in replicas}):
        for tensor, replica in replicas:
            await session.tensors.refresh(tensor, replica)
    return placement


def _job(handle: OperationHandle) -> Job:
    if not isinstance(handle, Job):
        raise InvalidInputError(f"{handle!r} did not come from a program's `start`")
    return handle
