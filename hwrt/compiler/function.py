"""A function with all that has been compiled for it: a trace for each set of shapes, and their plans."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import anyio

from hwrt.compiler.constants import ConstantStore
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.plan import Plan
from hwrt.compiler.signature import Inputs, Signature, share_inputs
from hwrt.compiler.specialization import Key, Specialization
from hwrt.devices.sources import source_of
from hwrt.graph.fusion import Folds, fuse
from hwrt.graph.tracing import name_of, trace
from hwrt.hardware.types import Placement, Survey
from hwrt.scheduling.placement import DeviceRequest, listed
from hwrt.values.dtypes import float64
from hwrt.values.errors import InvalidInputError, UnsupportedError, UseAfterFreeError
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements

MAX_SPECIALIZATIONS = 32


class CompiledFunction:
    """Compiles one function on demand, in three cached steps, each of which runs off the loop.

    `specialize` traces and fuses it for a set of input shapes. `plan` assigns that graph's nodes to the
    devices of a placement. `Plan.link` then has the devices link the segments.
    """

    def __init__(
        self,
        context: CompilerContext,
        work: Callable[..., Any],
        example: Sequence[Any] | None = None,
        requirements: OperationRequirements | None = None,
    ) -> None:
        if not callable(work) or isinstance(work, type):
            hint = f"; write {work.__name__}()" if isinstance(work, type) else ""
            raise InvalidInputError(f"work must be a brick, a program or a function, not {work!r}{hint}")
        self.name, self.work = name_of(work), work
        self.signature = Signature(work, example)
        self.requirements = requirements or OperationRequirements()
        self.specializations = Lru[Key, Specialization](MAX_SPECIALIZATIONS)
        self.derived_caches: list[dict[Any, Any]] = []
        """Callers' caches that refer to specializations or plans. They are cleared when those change."""
        self._context, self._constants = context, ConstantStore(context, self.name)
        self._folds, self._tracing = Folds(), anyio.Lock()
        self._is_closed = False

    @property
    def latest(self) -> Specialization | None:
        """The specialization that was used last."""
        return next(reversed(self.specializations.values()), None)

    def share_constants_with(self, other: "CompiledFunction") -> None:
        """Use the other's folded constants and device copies. Call it before the first trace."""
        self._constants, self._folds = other._constants, other._folds

    def clear(self) -> None:
        self.specializations.clear()
        self._clear_derived()

    def close(self) -> None:
        """Drop the function too, with all that it refers to. Later calls are errors."""
        self._is_closed, self.work = True, partial(_refuse_closed, self.name)
        self.signature = Signature(self.work, None)
        self.clear()

    async def forget_plans(self, specialization: Specialization) -> None:
        """Drop what a device's reset has invalidated."""
        specialization.forget_plans()
        self._constants.forget_tensors()
        self._clear_derived()
        await self._context.tensors.drop_dead_replicas()

    async def bind(self, given: Sequence[Any]) -> Inputs:
        """Check a call's inputs. Those that another library holds on a device become tensors."""
        return self.bind_now(await share_inputs(given, self._context.tensors))

    def bind_now(self, given: Sequence[Any]) -> Inputs:
        if self._is_closed:
            _refuse_closed(self.name)
        inputs = self.signature.bind(given)
        for at in inputs.layout.tensors:
            self._context.tensors.check(inputs.operands[at])
        return inputs

    def tensors_of(
        self, inputs: Inputs, specialization: Specialization | None
    ) -> tuple[frozenset[Tensor], frozenset[Tensor]]:
        """Return the tensors that a call uses, and those of them that it writes, as far as that is known."""
        uses, writes = (specialization.tensors, specialization.written) if specialization else _NONE
        if given := {at: x for at, x in enumerate(inputs.operands) if isinstance(x, Tensor)}:
            written = specialization.written_inputs if specialization else getattr(self.work, "writes", ())
            uses, writes = uses.union(given.values()), writes.union(given[i] for i in written if i in given)
        return uses, writes

    async def specialize(
        self, inputs: Inputs, request: DeviceRequest, exact: bool = False
    ) -> tuple[Specialization, Survey]:
        """Return the trace for a call, and what the devices say of it.

        Unless `exact`, ragged axes may have more room than the inputs need. The trace has no float64 if it
        is to run on a named device that has none.
        """
        context = self._context
        named = context.named(request) if request.devices and not request.fallback else []
        if named and not any(each.device.capabilities.computes_in(float64) for each in named):
            return await self._specialize(inputs.rounded(), request, exact)
        specialization, survey = await self._specialize(inputs, request, exact)
        graph = specialization.graph
        if float64 not in graph.dtypes or any(value.spec.dtype is float64 for value in graph.written):
            return specialization, survey
        if less_precise := context.scheduler.named_below(float64, survey, request):
            rounded, its_survey = await self._specialize(inputs.rounded(), request, exact)
            first = context.scheduler.place(its_survey, request).devices[0]
            if first in less_precise and rounded.has_work_for(first):
                return rounded, its_survey
        return specialization, survey

    def survey_now(self, inputs: Inputs) -> Survey:
        """Like `specialize`, for a caller that cannot await. New shapes are traced on its thread."""
        request = DeviceRequest()
        specialization = self._find(inputs, False) or self._keep(self._trace(inputs, False, request))
        return specialization.survey_now(inputs, request)

    async def plan(
        self,
        specialization: Specialization,
        inputs: Inputs,
        placement: Placement,
        prepare: Callable[[Plan], None],
    ) -> Plan:
        """Return the plan for a placement. A new one is first passed to `prepare`, on a thread."""

        def build() -> Plan:
            partition = specialization.partition(placement.devices, inputs, placement.favours_first)
            if partition.refused:
                raise UnsupportedError(
                    f"no device can run these nodes of {self.name}:{listed(partition.refused)}"
                )
            plan = Plan(
                self._context, specialization.graph, partition.placed, placement.device_id, self._constants
            )
            prepare(plan)
            return plan

        if plan := specialization.find_plan(inputs, placement):
            return plan
        async with specialization.building[placement.devices]:
            if (plan := specialization.find_plan(inputs, placement)) is None:
                plan = await self._context.user_code.call(build, specialization.source)
                await plan.upload_constants()
                specialization.keep_plan(inputs, placement, plan)
        return plan

    async def _specialize(
        self, inputs: Inputs, request: DeviceRequest, exact: bool
    ) -> tuple[Specialization, Survey]:
        context = self._context
        if (specialization := self._find(inputs, exact)) is None:
            async with self._tracing:
                tracing = partial(self._trace, inputs, exact, request)
                specialization = self._find(inputs, exact) or self._keep(
                    await context.user_code.call(tracing, source_of(self.work))
                )
        if not context.calibration.is_complete:
            await context.calibration.prepare(context.named(request) or context.devices.values())
        return specialization, await specialization.survey(inputs, request)

    def _find(self, inputs: Inputs, exact: bool) -> Specialization | None:
        key = inputs.layout.specs, inputs.layout.typing
        if inputs.layout.rows and not exact:
            roomy = (key for key, each in self.specializations.items() if each.fits(inputs.layout))
            key = min(roomy, key=lambda key: sum(spec.size for spec in key[0]), default=key)
        return self.specializations.touch(key)

    def _trace(self, inputs: Inputs, exact: bool, request: DeviceRequest) -> Specialization:
        """Unless `exact`, ragged axes are rounded up to a power of two, so that a few traces serve all."""
        context, typing = self._context, inputs.layout.typing
        specs = [
            spec if exact or spec.ragged is None else spec.with_rows(_round_up(spec.shape[0]), spec.ragged)
            for spec in inputs.layout.specs
        ]
        traced = trace(
            self.work, specs, self.signature.keywords, *typing[:3], {at: x.value for at, x in typing.statics}
        )
        if context.config.fusion:
            traced = traced._replace(graph=fuse(traced.graph, self._folds, context.keeps_unfused))
        key = tuple(specs), typing
        specialization = Specialization(self.name, key, traced, context, self._constants, self.requirements)
        for tensor in specialization.tensors:
            context.tensors.check(tensor)
        specialization.survey_now(inputs, request)
        return specialization

    def _keep(self, specialization: Specialization) -> Specialization:
        if self._is_closed:  # It was closed while this was traced.
            _refuse_closed(self.name)
        self._clear_derived()
        return self.specializations.put(specialization.key, specialization)

    def _clear_derived(self) -> None:
        for cache in self.derived_caches:
            cache.clear()


_NONE: tuple[frozenset[Tensor], frozenset[Tensor]] = frozenset(), frozenset()


def _refuse_closed(name: str, /, *inputs: object, **named: object) -> NoReturn:
    raise UseAfterFreeError(f"{name} has been closed. Load or capture it again to use it")


def _round_up(rows: int) -> int:
    return 1 << max(rows - 1, 0).bit_length()
