"""Programs: traced functions that replay in one await."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import anyio

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import TokenBudget
from hwrt.graph.tracing import name_of, trace
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.records import JobStatus, OperationHandle, Placement, Survey
from hwrt.runtime.checks import check_run
from hwrt.runtime.claims import NOTHING, Claim
from hwrt.runtime.job import Job, Run
from hwrt.runtime.plan import Plan, Snapshots
from hwrt.runtime.result import TokenResult
from hwrt.runtime.session import Session
from hwrt.runtime.signature import Inputs, Signature, share_inputs
from hwrt.runtime.variant import Homes, Variant
from hwrt.values.errors import BrickError, InvalidInputError, UseAfterResetError
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec

MAX_VARIANTS = 32


@dataclass(frozen=True)
class Options:
    """The keywords of a run."""

    device: str | None = None
    fallback: bool | None = None
    keep: bool = False
    budget: TokenBudget | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        if not (self.budget is None or isinstance(self.budget, TokenBudget)):
            raise InvalidInputError(f"budget must be a TokenBudget, not {self.budget!r}")
        if not (self.tokens is None or (isinstance(self.tokens, Integral) and self.tokens >= 0)):
            raise InvalidInputError(f"tokens must be a count, not {self.tokens!r}")


@dataclass(eq=False)
class _Entry:
    variant: Variant
    plans: dict[tuple[tuple[str, ...], Homes], Plan] = field(default_factory=dict)
    linking: anyio.Lock = field(default_factory=anyio.Lock)


@dataclass(frozen=True)
class _Call(Sequence[Any]):
    """Checked inputs with their variant. The scheduler sees them as the sequence that they are."""

    inputs: Inputs
    entry: _Entry

    def __len__(self) -> int:
        return len(self.inputs.operands)

    def __getitem__(self, index: Any) -> Any:
        return self.inputs.operands[index]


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
    ) -> None:
        if not callable(work) or isinstance(work, type):
            hint = f"; write {work.__name__}()" if isinstance(work, type) else ""
            raise InvalidInputError(f"work must be a brick, a program or a function, not {work!r}{hint}")
        self.name = name_of(work)
        self._session, self._work, self._defaults = session, work, defaults or Options()
        self._signature = Signature(work, example)
        self._entries = Lru[tuple[Spec, ...], _Entry](MAX_VARIANTS)
        self._fitting = Lru[tuple[Spec, ...], tuple[Spec, ...]](MAX_VARIANTS)
        self._snapshots = Snapshots()
        self._tracing = anyio.Lock()
        self._runs = 0

    def __repr__(self) -> str:
        return f"<program {self.name}>"

    async def warm(self, *inputs: Any, device: str | None = None, fallback: bool | None = None) -> Placement:
        """Build the plan for inputs like these, ahead of their first run. A `Spec` will do for each."""
        call, placement = await self._place(inputs, Options(device, fallback))
        uses, _ = self._tensors_of(call.inputs, call.entry.variant)
        async with self._session.claims.claim(uses):
            await self._plan(call, placement)
        return placement

    def validate_params(self) -> None:
        for node in self._latest().graph.nodes:
            if not node.brick.can_run():
                raise BrickError(f"{node} fails its verification:\n{node.brick.verify()}")

    def requirements(self) -> OperationRequirements:
        """What the shapes that it last ran with ask of a device that is to run all of it."""
        return self._latest().requirements()

    def estimate_cost(self, device: HardwareDevice, inputs: Sequence[Any]) -> float:
        call = self._prepare_now(inputs)
        return call.entry.variant.estimate_us(device, call.entry.variant.homes(call.inputs))

    def survey(self, inputs: Sequence[Any]) -> Survey:
        call = inputs if isinstance(inputs, _Call) else self._prepare_now(inputs)
        return call.entry.variant.survey(call.inputs)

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
        session, scheduler = self._session, self._session.scheduler
        inputs = self._bind(await share_inputs(given, session.tensors))
        # Tracing may take a while, so the place in line is taken first, for what is known of the work.
        claim = session.claims.claim(*self._tensors_of(inputs, self._latest() if self._entries else None))
        try:
            call = await self._prepare(inputs)
            placement = scheduler.schedule_operation(self, call, **self._wish(options))
        except BaseException:
            claim.release()
            raise
        needs = self._tensors_of(inputs, call.entry.variant)
        if needs != (claim.uses, claim.writes):
            claim = claim.amended(*needs)
        placed_at = time.perf_counter()

        async def run(on_start: Callable[[], None]) -> TokenResult:
            try:
                async with claim:
                    return await self._run(call, placement, options, claim, placed_at, on_start)
            except Exception:
                scheduler.record_failure(placement)
                raise

        return placement, run

    async def _run(
        self,
        call: _Call,
        placement: Placement,
        options: Options,
        claim: Claim,
        placed_at: float,
        on_start: Callable[[], None],
    ) -> TokenResult:
        inputs, writes = call.inputs, frozenset(claim.writes)
        try:
            plan = await self._plan(call, placement)
            replay = await plan.run(inputs, writes, options.keep, on_start)
        except UseAfterResetError:
            # What the program made for itself can be made again. A caller's stale tensor fails twice.
            call.entry.plans.clear()
            self._snapshots.clear()
            await self._session.tensors.drop_dead_replicas()
            if writes:
                raise
            plan = await self._plan(call, placement)
            replay = await plan.run(inputs, writes, options.keep, on_start)

        tokens = next(iter(inputs.rows.values()), 1) if options.tokens is None else options.tokens
        run_us = sum(replay.run_us.values())
        result = TokenResult(
            output=call.entry.variant.trace.arrange(replay.outputs),
            tokens_processed=tokens,
            run_us=run_us,
            queued_us=max(1e6 * (time.perf_counter() - placed_at) - run_us, 0.0),
            budget=options.budget or plan.budget(tokens),
            device_id=max(replay.run_us, key=replay.run_us.__getitem__, default=placement.device_id),
            devices=tuple(replay.run_us) or (placement.device_id,),
            placement=placement,
        )
        if isinstance(self._work, Brick):
            self._runs += 1
            await check_run(self._session, self._work, self._runs, call, replay.outputs, result)
        return result

    def _wish(self, options: Options) -> dict[str, Any]:
        """The device that a call asks for, or else the one that the program was captured for."""
        fallback = self._defaults.fallback if options.fallback is None else options.fallback
        device = self._defaults.device if options.device is None else options.device
        return {"device": device, "fallback": bool(fallback)}

    async def _place(self, given: Sequence[Any], options: Options) -> tuple[_Call, Placement]:
        """Trace at exactly these shapes, and choose a device, without counting an operation."""
        call = await self._prepare(self._bind(await share_inputs(given, self._session.tensors)), exact=True)
        return call, self._session.scheduler.place(self.survey(call), **self._wish(options))

    def _tensors_of(
        self, inputs: Inputs, variant: Variant | None
    ) -> tuple[frozenset[Tensor], frozenset[Tensor]]:
        """What a call uses, and what of that it writes."""
        uses, writes = (variant.tensors, variant.written) if variant else (NOTHING, NOTHING)
        if given := {index: x for index, x in enumerate(inputs.operands) if isinstance(x, Tensor)}:
            written = variant.written_inputs if variant else getattr(self._work, "writes", ())
            uses, writes = uses.union(given.values()), writes.union(given[i] for i in written if i in given)
        return uses, writes

    async def _plan(self, call: _Call, placement: Placement) -> Plan:
        entry = call.entry
        key = (placement.devices, entry.variant.homes(call.inputs))
        if key not in entry.plans:
            async with entry.linking:
                if key not in entry.plans:
                    entry.plans[key] = await Plan.link(self._session, entry.variant, *key, self._snapshots)
        return entry.plans[key]

    async def _prepare(self, inputs: Inputs, exact: bool = False) -> _Call:
        """Find the variant for a call. Tracing it, and asking the devices about it, happen off the loop."""
        host = self._session.host
        entry = self._find(inputs, exact)
        if entry is None:
            async with self._tracing:
                entry = self._find(inputs, exact) or self._keep(
                    await host.call(lambda: self._trace(inputs, exact))
                )
        homes = entry.variant.homes(inputs)
        if not entry.variant.is_surveyed(homes):
            await host.call(lambda: entry.variant.refusals(homes))
        self._session.require_usable()
        return _Call(inputs, entry)

    def _prepare_now(self, given: Sequence[Any]) -> _Call:
        """For the protocol's plain methods, which have to trace where they stand if the shapes are new."""
        inputs = self._bind(given)
        return _Call(inputs, self._find(inputs, False) or self._keep(self._trace(inputs, False)))

    def _bind(self, given: Sequence[Any]) -> Inputs:
        self._session.require_usable()
        inputs = self._signature.bind(given)
        for operand in inputs.operands:
            if isinstance(operand, Tensor):
                self._session.tensors.check(operand)
        return inputs

    def _find(self, inputs: Inputs, exact: bool) -> _Entry | None:
        specs = inputs.specs
        if inputs.rows and not exact:
            specs = self._fitting.use(specs) or self._fitting.keep(specs, self._smallest_that_fits(specs))
        return self._entries.use(specs)

    def _smallest_that_fits(self, specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        roomy = (key for key, entry in self._entries.items() if entry.variant.fits(specs))
        return min(roomy, key=lambda key: sum(spec.size for spec in key), default=specs)

    def _trace(self, inputs: Inputs, exact: bool) -> Variant:
        """Unless `exact`, ragged axes are rounded up to a power of two, so that a few variants serve all."""
        specs = [
            spec if exact or spec.ragged is None else spec.with_rows(_round_up(spec.shape[0]), spec.ragged)
            for spec in inputs.specs
        ]
        variant = Variant(
            self.name, trace(self._work, specs, self._signature.keywords), self._session.devices
        )
        for tensor in variant.tensors:
            self._session.tensors.check(tensor)
        variant.refusals(variant.homes(inputs))
        return variant

    def _keep(self, variant: Variant) -> _Entry:
        self._fitting.clear()
        return self._entries.keep(variant.specs, _Entry(variant))

    def _latest(self) -> Variant:
        return next(reversed(self._entries.values())).variant


def _round_up(rows: int) -> int:
    return 1 << max(rows - 1, 0).bit_length()


def _job(handle: OperationHandle) -> Job:
    if not isinstance(handle, Job):
        raise InvalidInputError(f"{handle!r} did not come from a program's `start`")
    return handle
