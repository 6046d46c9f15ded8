"""Programs: traced functions that replay in one await."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import anyio
from numpy.typing import DTypeLike

from hwrt.graph.fusion import Folds, fuse
from hwrt.graph.graph import Graph
from hwrt.graph.tracing import name_of, trace
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.records import JobStatus, OperationHandle, Placement, Survey
from hwrt.runtime.claims import NOTHING
from hwrt.runtime.constants import Snapshots
from hwrt.runtime.execution import Call, Execution
from hwrt.runtime.inspection import Inspector
from hwrt.runtime.job import Job
from hwrt.runtime.marking import Subject
from hwrt.runtime.memory_needs import MemoryNeeds, memory_needs
from hwrt.runtime.observer import Observer
from hwrt.runtime.options import USUAL, Devices, Options
from hwrt.runtime.plans import Plans
from hwrt.runtime.result import Run, TokenResult
from hwrt.runtime.session import Session
from hwrt.runtime.shortcut import Shortcuts
from hwrt.runtime.signature import Inputs, Signature, share_inputs
from hwrt.runtime.variant import Key, Variant
from hwrt.scheduling.placement import Wish, listed
from hwrt.stations.sources import source_of
from hwrt.stations.station import Station
from hwrt.values.dtypes import DType, float64
from hwrt.values.errors import BrickError, InvalidInputError, UnsupportedError, UseAfterFreeError
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec

if TYPE_CHECKING:
    from hwrt.runtime.runtime import Runtime

MAX_VARIANTS = 32


class Program:
    """A function of bricks, made by `rt.capture`. It is a `HardwareOperation` and an async one.

    It is traced once for each set of shapes, into a bounded cache of plans that share their weights.
    Concurrent runs are safe.
    """

    def __init__(
        self,
        session: Session,
        work: Callable[..., Any],
        example: Sequence[Any] | None = None,
        defaults: Options | None = None,
        requirements: OperationRequirements | None = None,
    ) -> None:
        if not callable(work) or isinstance(work, type):
            hint = f"; write {work.__name__}()" if isinstance(work, type) else ""
            raise InvalidInputError(f"work must be a brick, a program or a function, not {work!r}{hint}")
        self.name = name_of(work)
        self._session, self._work, self._defaults = session, work, defaults or Options()
        self._usual_wish = USUAL.wish(self._defaults)
        self._signature = Signature(work, example)
        self._requirements = requirements or OperationRequirements()
        self._variants = Lru[Key, Plans](MAX_VARIANTS)
        self._fitting = Lru[Key, Key](MAX_VARIANTS)
        self._snapshots = Snapshots(session, self.name)
        self._folds = Folds()
        self._tracing = anyio.Lock()
        self._inspector = Inspector(session, self.name)
        self._subject = Subject(work)
        self._shortcuts = Shortcuts(self._inspector, self._subject)
        self._is_closed = False

    @classmethod
    def untraced(
        cls,
        rt: "Runtime",
        function: Callable[..., Any],
        names: Sequence[str],
        *,
        device: Devices = None,
        fallback: bool = False,
        dtypes: Mapping[str, DType | DTypeLike] | None = None,
    ) -> Self:
        """As `rt.capture` with inputs of these `names`, where no shapes are known until the first call.

        Python numbers, lists and wider arrays of its kind are converted to an input's entry in `dtypes`.
        """
        program = cls(rt._session, function, [dict.fromkeys(names)], Options(device, fallback))
        declared = dtypes or {}
        program._signature.dtypes = {
            at: DType.of(declared[name]) for at, name in enumerate(names) if name in declared
        }
        return program

    async def _capture(self, example: Sequence[Any]) -> None:
        """Build the first plan, and hold later calls to the precision of these inputs."""
        example = await share_inputs(example, self._session.tensors)
        self._signature.keep_precisions(self._bind(example))
        await self.warm(*example)

    def __repr__(self) -> str:
        return f"<program {self.name}>"

    async def warm(self, *inputs: Any, device: Devices = None, fallback: bool | None = None) -> Placement:
        """Build the plan for inputs like these, ahead of their first run. A `Spec` will do for each."""
        capturing, subject = self._session.markings.capturing, self._subject
        capturing.append(subject)
        try:
            plans, bound, placement = await self._place(inputs, Options(device, fallback))
            async with self._session.claims.claim(self._tensors_of(bound, plans.variant)[0]):
                plan = await plans.get(bound, placement)
                await plan.route(self._inspector.standing_sight(plan))
        finally:
            capturing.remove(subject)
        return placement

    async def clear(self) -> None:
        """Drop every trace and plan, and return their memory to the system. The next run traces again.

        Runs that have started finish, and free their part as they end. The caller's tensors stay.
        """
        self._variants.clear()
        self._fitting.clear()
        self._shortcuts.clear()
        for station in [each for each in self._session.stations.values() if each.holds_idle_memory]:
            await station.trim()

    async def close(self) -> None:
        """Like `clear`, and let go of the function with all that it refers to. Later calls are errors."""
        self._is_closed, self._work = True, partial(_refuse_closed, self.name)
        self._signature, self._subject = Signature(self._work, None), Subject(self._work)
        self._shortcuts = Shortcuts(self._inspector, self._subject)
        await self.clear()

    @property
    def writes_in_place(self) -> bool:
        return bool(self._variants and self._latest().graph.written)

    def attach(self, observer: Observer) -> contextlib.ExitStack:
        """Show each run from now on to a tracer, a profile or another observer.

        To end that, leave a `with` block on the result, or call its `close()`.
        """
        if not isinstance(observer, Observer):
            raise InvalidInputError(f"expected an observer, such as a BrickTracer, not {observer!r}")
        inspector, attachment = self._inspector, contextlib.ExitStack()

        def detach() -> None:
            inspector.observers = tuple(each for each in inspector.observers if each is not observer)

        detach()
        inspector.observers += (observer,)
        self._shortcuts.clear()
        attachment.callback(detach)
        return attachment

    def validate_params(self) -> None:
        for node in self._latest().graph.nodes if self._variants else ():
            if not node.brick.can_run():
                raise BrickError(f"{node} fails its verification:\n{node.brick.verify()}")

    def requirements(self) -> OperationRequirements:
        """What the shapes that it last ran with ask of a device that is to run all of it."""
        return self._latest().requirements() if self._variants else self._requirements

    def estimate_cost(self, device: HardwareDevice, inputs: Sequence[Any]) -> float:
        survey = self.survey(inputs)
        return math.inf if survey.refusals[device.device_id] else survey.forecasts[device.device_id].run_us

    def survey(self, inputs: Sequence[Any]) -> Survey:
        """As a plain method, it has to trace where it stands if the shapes are new."""
        bound, wish = self._bind(inputs), Wish()
        plans = self._find(bound, False) or self._keep(self._trace(bound, False, wish))
        return plans.variant.survey_now(bound, wish)

    async def execute(self, device: HardwareDevice, inputs: Sequence[Any]) -> TokenResult:
        _, run = await self._admit(inputs, Options(device.device_id, False))
        return await run(lambda: None)

    async def start(self, device: HardwareDevice, inputs: Sequence[Any]) -> Job:
        placement, run = await self._admit(inputs, Options(device.device_id, False))
        return Job(self._session, self.name, placement.device_id, run)

    async def status(self, handle: OperationHandle) -> JobStatus:
        return handle.status

    async def results(self, handle: OperationHandle) -> TokenResult:
        return await _job(handle)

    async def cancel(self, handle: OperationHandle) -> None:
        _job(handle).cancel()

    async def _admit(self, given: Sequence[Any], options: Options) -> tuple[Placement, Run]:
        """Check the inputs, place the work and take its place in line. The `Run` must then be awaited."""
        called_at = self._session.loop.now()
        admission = self._session.admission
        return await admission.admit(lambda: self._line_up(given, options, called_at), self.name)

    async def _line_up(
        self, given: Sequence[Any], options: Options, called_at: float
    ) -> tuple[Placement, Run]:
        session = self._session
        inputs = self._bind(await share_inputs(given, session.tensors))
        # Tracing may take a while, so the place in line is taken first, for what is known of the work.
        claim = session.claims.claim(*self._tensors_of(inputs, self._latest() if self._variants else None))
        marked = session.markings.join(self._subject)
        try:
            plans, survey = await self._prepare(inputs, options)
            needs = self._tensors_of(inputs, plans.variant)
            if needs != (claim.uses, claim.writes):
                first, claim = claim, claim.amended(*needs)
                if claim is not first:  # Calls must stand in the same order in both lines, or they deadlock.
                    if marked:
                        marked.claim.release()
                    marked = session.markings.join(self._subject)
            if any(session.stations[id].is_lost for id in survey.resident_bytes):
                session.tensors.require_present(claim.uses)
            wish = self._usual_wish if options is USUAL else options.wish(self._defaults)
            call = Call(inputs, options, wish, plans, survey, claim, marked, called_at)
            execution = Execution(call, self._inspector, self._shortcuts)
        except BaseException:
            claim.release()
            if marked:
                marked.claim.release()
            raise
        return execution.placement, execution.run

    async def _place(self, given: Sequence[Any], options: Options) -> tuple[Plans, Inputs, Placement]:
        """Trace at exactly these shapes, and choose a device, without counting an operation."""
        inputs = self._bind(await share_inputs(given, self._session.tensors))
        plans, survey = await self._prepare(inputs, options, exact=True)
        return plans, inputs, self._session.scheduler.place(survey, options.wish(self._defaults))

    async def _graph(self, given: Sequence[Any]) -> Graph:
        """As it was last traced, or as it is for these inputs."""
        if self._variants and not given:
            return self._latest().graph
        inputs = self._bind(await share_inputs(given, self._session.tensors))
        return (await self._prepare(inputs, USUAL))[0].variant.graph

    async def _foresee(self, given: Sequence[Any], options: Options) -> Placement:
        """The placement, with a home for each tensor that does not exist yet."""
        plans, inputs, placement = await self._place(given, options)
        if len(placement.devices) == 1:
            return placement
        cut = await self._session.user_code.call(
            lambda: plans.variant.cut(placement.devices, inputs, placement.favours_first),
            plans.variant.source,
        )
        if cut.refused:
            raise UnsupportedError(f"no device can run these nodes of {self.name}:{listed(cut.refused)}")
        homes = tuple((v.constant, id) for v, id in cut.homes.items() if isinstance(v.constant, Spec))
        return replace(placement, homes=homes)

    async def _memory_needs(self, given: Sequence[Any], options: Options) -> MemoryNeeds:
        inputs = self._bind(await share_inputs(given, self._session.tensors))
        plans, survey = await self._prepare(inputs, options, exact=True)
        return await memory_needs(self._session, plans.variant, survey, options.wish(self._defaults))

    def _tensors_of(
        self, inputs: Inputs, variant: Variant | None
    ) -> tuple[frozenset[Tensor], frozenset[Tensor]]:
        """What a call uses, and what of that it writes."""
        uses, writes = (variant.tensors, variant.written) if variant else (NOTHING, NOTHING)
        if given := {index: x for index, x in enumerate(inputs.operands) if isinstance(x, Tensor)}:
            written = variant.written_inputs if variant else getattr(self._work, "writes", ())
            uses, writes = uses.union(given.values()), writes.union(given[i] for i in written if i in given)
        return uses, writes

    async def _prepare(self, inputs: Inputs, options: Options, exact: bool = False) -> tuple[Plans, Survey]:
        """Find the variant for a call. It has no float64 if a named device without that is to run it."""
        session = self._session
        wish = self._usual_wish if options is USUAL else options.wish(self._defaults)
        if wish.devices and not wish.fallback and _all_lack_float64(session.named(wish)):
            return await self._variant_for(inputs.rounded(), wish, exact)
        plans, survey = await self._variant_for(inputs, wish, exact)
        graph = plans.variant.graph
        if float64 not in graph.dtypes or any(value.spec.dtype is float64 for value in graph.written):
            return plans, survey
        if named := session.scheduler.named_below(float64, survey, wish):
            rounded, its_survey = await self._variant_for(inputs.rounded(), wish, exact)
            first = session.scheduler.place(its_survey, wish).devices[0]
            if first in named and rounded.variant.has_work_for(first):
                return rounded, its_survey
        return plans, survey

    async def _variant_for(self, inputs: Inputs, wish: Wish, exact: bool) -> tuple[Plans, Survey]:
        """Tracing it, and asking the devices about it, happen off the loop."""
        session = self._session
        plans = self._find(inputs, exact)
        if plans is None:
            async with self._tracing:
                plans = self._find(inputs, exact) or self._keep(
                    await session.user_code.call(
                        lambda: self._trace(inputs, exact, wish), source_of(self._work)
                    )
                )
        if not session.calibration.is_complete:
            await session.calibration.prepare(session.contenders(wish))
        survey = await plans.variant.survey(inputs, wish)
        session.require_usable()
        return plans, survey

    def _bind(self, given: Sequence[Any]) -> Inputs:
        self._session.require_usable()
        if self._is_closed:
            _refuse_closed(self.name)
        inputs = self._signature.bind(given)
        for operand in inputs.operands:
            if isinstance(operand, Tensor):
                self._session.tensors.check(operand)
        return inputs

    def _find(self, inputs: Inputs, exact: bool) -> Plans | None:
        key = inputs.specs, inputs.typing
        if inputs.rows and not exact:
            key = self._fitting.use(key) or self._fitting.keep(key, self._smallest_that_fits(key))
        return self._variants.use(key)

    def _smallest_that_fits(self, given: Key) -> Key:
        roomy = (key for key, plans in self._variants.items() if plans.variant.fits(given))
        return min(roomy, key=lambda key: sum(spec.size for spec in key[0]), default=given)

    def _trace(self, inputs: Inputs, exact: bool, wish: Wish) -> Variant:
        """Unless `exact`, ragged axes are rounded up to a power of two, so that a few variants serve all."""
        specs = [
            spec if exact or spec.ragged is None else spec.with_rows(_round_up(spec.shape[0]), spec.ragged)
            for spec in inputs.specs
        ]
        traced = trace(self._work, specs, self._signature.keywords, *inputs.typing)
        if self._session.config.fusion:
            traced = traced._replace(graph=fuse(traced.graph, self._folds, self._session.singles_out))
        key = tuple(specs), inputs.typing
        variant = Variant(self.name, key, traced, self._session, self._snapshots, self._requirements)
        for tensor in variant.tensors:
            self._session.tensors.check(tensor)
        variant.survey_now(inputs, wish)
        return variant

    def _keep(self, variant: Variant) -> Plans:
        if self._is_closed:  # It was closed while this was traced.
            _refuse_closed(self.name)
        self._fitting.clear()
        return self._variants.keep(variant.key, Plans(self._session, variant, self._snapshots))

    def _latest(self) -> Variant:
        return next(reversed(self._variants.values())).variant


def _all_lack_float64(stations: Sequence[Station]) -> bool:
    return bool(stations) and not any(each.device.capabilities.computes_in(float64) for each in stations)


def _refuse_closed(name: str, /, *inputs: object, **named: object) -> NoReturn:
    raise UseAfterFreeError(f"{name} has been closed. Load or capture it again to use it")


def _round_up(rows: int) -> int:
    return 1 << max(rows - 1, 0).bit_length()


def _job(handle: OperationHandle) -> Job:
    if not isinstance(handle, Job):
        raise InvalidInputError(f"{handle!r} did not come from a program's `start`")
    return handle
