"""A function with all that has been compiled for it: a trace for each set of shapes, and their plans."""

import copy
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import anyio

from hwrt.bricks.base import Brick
from hwrt.compiler.constants import ConstantStore
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.plan import Plan
from hwrt.compiler.signature import DynamicAxes, InputLayout, Inputs, Signature, Typing, share_inputs
from hwrt.compiler.specialization import Key, Specialization
from hwrt.compiler.templates import SizeHistory, Template
from hwrt.devices.sources import source_of
from hwrt.graph.fusion import Folds, fuse
from hwrt.graph.sizing import graph_at
from hwrt.graph.tracing import Trace, name_of, trace
from hwrt.hardware.types import Feature, Placement, Survey
from hwrt.scheduling.placement import DeviceRequest, listed
from hwrt.values.dtypes import float64
from hwrt.values.errors import HwrtError, InvalidInputError, UnsupportedError, UseAfterFreeError
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec

logger = logging.getLogger("hwrt")

MAX_SPECIALIZATIONS = 32


class CompiledFunction:
    """Compiles one function on demand, in three cached steps, each of which runs off the loop.

    `specialize` traces and fuses it for a set of input shapes. `plan` assigns that graph's nodes to the
    devices of a placement. `Plan.link` then has the devices link the segments.

    Once calls have differed in their sizes, it is traced with symbolic ones. That trace serves all later
    sizes. A device that takes no symbolic sizes gets a copy of it with the call's own numbers.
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
        self._histories = Lru[Hashable, SizeHistory](MAX_SPECIALIZATIONS)
        self._symbolic: list[Specialization] = []
        """Those of the specializations that have a template, from the newest."""
        self._general_patterns = Lru[Hashable, bool](MAX_SPECIALIZATIONS)
        """Those of the templates for declared axes that have been traced, or have failed to be."""
        self._is_closed = False

    @property
    def latest(self) -> Specialization | None:
        """The specialization that was used last."""
        return next(reversed(self.specializations.values()), None)

    @property
    def constants(self) -> ConstantStore:
        return self._constants

    def share_constants_with(self, other: "CompiledFunction") -> None:
        """Use the other's folded constants and device copies. Call it before the first trace."""
        self._constants, self._folds = other._constants, other._folds  # noqa: SLF001

    def clear(self) -> None:
        self.specializations.clear()
        self._histories.clear()
        self._general_patterns.clear()
        self._symbolic = []
        if self._constants.packed:
            self._constants.packed.close()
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
        self, inputs: Inputs, request: DeviceRequest, exact: bool = False, symbolic: bool = False
    ) -> tuple[Specialization, Survey]:
        """Return the trace for a call, and what the devices say of it.

        Unless `exact`, ragged axes may have more room than the inputs need. The trace has no float64 if it
        is to run on a named device that has none. Its sizes are all numbers, unless it may be `symbolic`.
        """
        context = self._context
        if self._lacks_float64(request):
            return await self._specialize(inputs.rounded(), request, exact, symbolic)
        specialization, survey = await self._specialize(inputs, request, exact, symbolic)
        graph = specialization.graph
        if float64 not in graph.dtypes or any(value.spec.dtype is float64 for value in graph.written):
            return specialization, survey
        if less_precise := context.scheduler.named_below(float64, survey, request):
            rounded, its_survey = await self._specialize(inputs.rounded(), request, exact, symbolic)
            first = context.scheduler.place(its_survey, request).devices[0]
            if first in less_precise and rounded.has_work_for(first):
                return rounded, its_survey
        return specialization, survey

    def find_symbolic(self, inputs: Inputs, request: DeviceRequest) -> Specialization | None:
        """Return the symbolic trace that `specialize` would use for a call, if there is one."""
        if not self._symbolic:
            return None
        found = self._find(inputs.rounded() if self._lacks_float64(request) else inputs, False)
        return found if found and found.template else None

    def _lacks_float64(self, request: DeviceRequest) -> bool:
        """Whether the call is bound to devices of which none has float64."""
        named = self._context.named(request) if request.devices and not request.fallback else []
        return bool(named) and not any(each.device.capabilities.computes_in(float64) for each in named)

    def survey_now(self, inputs: Inputs) -> Survey:
        """Like `specialize`, for a caller that cannot await. New shapes are traced on its thread."""
        request = DeviceRequest()
        specialization = self._find(inputs, False) or self._keep(self._trace(inputs, False, request))
        if specialization.template:
            specialization = self._keep(self._at_sizes(specialization, inputs, request))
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
                self._context,
                specialization.graph,
                partition.placed,
                placement.device_id,
                self._constants,
                specialization.claims,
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
        self, inputs: Inputs, request: DeviceRequest, exact: bool, symbolic: bool
    ) -> tuple[Specialization, Survey]:
        context = self._context
        is_general = symbolic and bool(self.signature.dynamic_axes)
        is_general = is_general and (self.signature.starts_symbolic or self._compiles_subgraphs(request))
        found = await self._general(inputs) if is_general else None
        if (found := found or self._find(inputs, exact)) is None:
            async with self._tracing:
                tracing = partial(self._trace, inputs, exact, request)
                found = self._find(inputs, exact) or self._keep(
                    await context.user_code.call(tracing, source_of(self.work))
                )
        if not context.calibration.is_complete:
            await context.calibration.prepare(context.named(request) or context.devices.values())
        if found.template:
            if symbolic and (survey := await self._symbolic_survey(found, inputs, request)):
                return found, survey
            plain = await context.user_code.call(
                partial(self._at_sizes, found, inputs, request), found.source
            )
            found = self.specializations.touch(plain.key) or self._keep(plain)
        return found, await found.survey(inputs, request)

    def _compiles_subgraphs(self, request: DeviceRequest) -> bool:
        """Whether a named device compiles whole subgraphs, and can do so once for all sizes."""
        named = self._context.named(request)
        return any(each.has(Feature.SUBGRAPHS) and each.has(Feature.SYMBOLIC_SIZES) for each in named)

    async def _general(self, inputs: Inputs) -> Specialization | None:
        """Return a trace in which each axis that is declared dynamic is symbolic, if one serves this call."""
        layout = inputs.layout
        if found := self._matching(layout):
            return found
        template = Template.for_axes(layout, self.signature.dynamic_axes)
        async with self._tracing:
            if template is not None and template.pattern not in self._general_patterns:
                tracing = partial(self._trace_symbolically, template, inputs)
                found = await self._context.user_code.call(tracing, source_of(self.work))
                self._general_patterns.put(template.pattern, True)
                if found is not None:
                    self._keep(found)
        return self._matching(layout)

    async def traced_with(self, inputs: Inputs, axes: DynamicAxes) -> Specialization:
        """Return a new trace, with these axes symbolic. It is not kept, and no device is asked."""

        def build() -> Specialization:
            layout = inputs.layout
            if (template := Template.for_axes(layout, axes)) is not None:
                return self._trace_for_example(template, layout, axes)
            statics = {at: x.value for at, x in layout.typing.statics}
            traced = self._fused(layout.specs, layout.typing, statics)
            return self._specialization((layout.specs, layout.typing, None), traced)

        return await self._context.user_code.call(build, source_of(self.work))

    def _trace_for_example(
        self, template: Template, layout: InputLayout, axes: DynamicAxes
    ) -> Specialization:
        small = [x for at in axes for axis, x in axes[at].items() if layout.specs[at].shape[axis] < 2]
        advice = f"The axis {next(iter(small), '')!r} is dynamic, so it was traced at a size of 2"
        try:
            traced = self._symbolic_trace(template, layout)
        except HwrtError as error:
            error.args = (f"{error}. {advice}",) if small else error.args
            raise
        if not template.matches(layout):
            raise InvalidInputError(
                f"{advice}, but {self.name} treats the given size otherwise. Give 2 or more"
            )
        return traced

    async def _symbolic_survey(
        self, specialization: Specialization, inputs: Inputs, request: DeviceRequest
    ) -> Survey | None:
        """Return the survey of the devices that take symbolic sizes, unless the call belongs on another."""
        context = self._context
        fixed = {id for id, each in context.devices.items() if specialization.needs_fixed_shapes(each)}
        if fixed and any(each.id in fixed for each in context.named(request)):
            return None
        survey = await specialization.survey(inputs, request)
        try:
            placement = context.scheduler.place(survey, request, specialization.other_sizes)
            # A named device that compiles subgraphs shares its work only with those that take any size.
            keeps_sizes = placement.favours_first and self._compiles_subgraphs(request)
            if not (keeps_sizes or fixed.isdisjoint(placement.devices)):
                return None
        except HwrtError:  # The survey is for sizes near these. Their own may fit, or gives the right error.
            return None
        if not fixed:
            return survey
        forecasts = {
            ids: x for ids, x in survey.forecasts.items() if ids in fixed or fixed.isdisjoint(ids.split("+"))
        }
        refusals = {**survey.refusals, **dict.fromkeys(fixed, ("these sizes without a new link",))}
        return replace(survey, refusals=refusals, forecasts=forecasts)

    def _find(self, inputs: Inputs, exact: bool) -> Specialization | None:
        layout, known = inputs.layout, self.specializations
        key: Key = layout.specs, layout.typing, None
        if layout.rows and not exact:
            roomy = (key for key, each in known.items() if each.fits(layout))
            key = min(roomy, key=lambda key: sum(spec.size for spec in key[0]), default=key)
        return known.touch(key) or (None if layout.rows else self._matching(layout))

    def _matching(self, layout: InputLayout) -> Specialization | None:
        """Return a symbolic trace that serves these inputs."""
        for each in self._symbolic:
            if each.template and each.template.matches(layout):
                return self.specializations.touch(each.key)
        return None

    def _trace(self, inputs: Inputs, exact: bool, request: DeviceRequest) -> Specialization:
        """Unless `exact`, ragged axes are rounded up to a power of two, so that a few traces serve all."""
        layout = inputs.layout
        # It is kept only if the call is valid, so that bad inputs change nothing.
        history = copy.copy(self._histories.get(layout.family)) or SizeHistory(layout)
        template = None if layout.rows or isinstance(self.work, Brick) else history.template_for(layout)
        specialization = None if template is None else self._trace_symbolically(template, inputs)
        if specialization is None:
            specs = tuple(
                spec
                if exact or spec.ragged is None
                else spec.with_rows(_round_up(spec.shape[0]), spec.ragged)
                for spec in layout.specs
            )
            traced = self._fused(specs, layout.typing, {at: x.value for at, x in layout.typing.statics})
            specialization = self._specialization((specs, layout.typing, None), traced)
            specialization.survey_now(inputs, request)
        self._histories.put(layout.family, history)
        return specialization

    def _trace_symbolically(self, template: Template, inputs: Inputs) -> Specialization | None:
        try:
            return self._symbolic_trace(template, inputs.layout)
        except Exception as error:  # A trace with numbers either works, or reports the caller's mistake.
            logger.debug("%s is not traced with symbolic sizes: %s", self.name, error, exc_info=True)
            return None

    def _symbolic_trace(self, template: Template, layout: InputLayout) -> Specialization:
        with template.environment.active():
            specs, statics = template.inputs()
            traced = self._fused(specs, layout.typing, statics)
        return self._specialization(((), Typing(), template), traced)

    def _fused(self, specs: Sequence[Spec], typing: Typing, statics: dict[int, Any]) -> Trace:
        traced = trace(self.work, specs, self.signature.keywords, *typing[:3], statics)
        if not self._context.config.fusion:
            return traced
        return traced._replace(graph=fuse(traced.graph, self._folds, self._context.keeps_unfused))

    def _at_sizes(self, symbolic: Specialization, inputs: Inputs, request: DeviceRequest) -> Specialization:
        """Return a copy of a symbolic trace, with the call's numbers in it."""
        assert symbolic.template is not None
        graph = graph_at(symbolic.graph, symbolic.template.sizes_of(inputs.layout))
        key = inputs.layout.specs, inputs.layout.typing, None
        specialization = self._specialization(key, symbolic.trace._replace(graph=graph))
        specialization.survey_now(inputs, request)
        return specialization

    def _specialization(self, key: Key, traced: Trace) -> Specialization:
        context = self._context
        specialization = Specialization(self.name, key, traced, context, self._constants, self.requirements)
        for tensor in specialization.tensors:
            context.tensors.check(tensor)
        return specialization

    def _keep(self, specialization: Specialization) -> Specialization:
        if self._is_closed:  # It was closed while this was traced.
            _refuse_closed(self.name)
        self._clear_derived()
        self.specializations.put(specialization.key, specialization)
        self._symbolic = [each for each in reversed(self.specializations.values()) if each.template]
        return specialization

    def _clear_derived(self) -> None:
        for cache in self.derived_caches:
            cache.clear()


_NONE: tuple[frozenset[Tensor], frozenset[Tensor]] = frozenset(), frozenset()


def _refuse_closed(name: str, /, *inputs: object, **named: object) -> NoReturn:
    raise UseAfterFreeError(f"{name} has been closed. Load or capture it again to use it")


def _round_up(rows: int) -> int:
    return 1 << max(rows - 1, 0).bit_length()
