"""Place the calls of one program, and reuse a decision for as long as it holds."""

import logging
from collections.abc import Hashable
from functools import partial

from hwrt.checks.checker import Checker
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.function import CompiledFunction
from hwrt.compiler.plan import Plan
from hwrt.compiler.signature import Inputs
from hwrt.compiler.specialization import Specialization
from hwrt.devices.supervisor import QUICK_LINK_S
from hwrt.hardware.types import Placement, Survey
from hwrt.runs.options import Options
from hwrt.runs.run import PlacementDecision, Run
from hwrt.scheduling.placement import DeviceRequest
from hwrt.scheduling.scheduler import Trial
from hwrt.values.errors import HwrtError
from hwrt.values.lru import Lru
from hwrt.values.requirements import PerformanceRequirements
from hwrt.values.sizes import MOST_SIZE_CLASSES, rows_key

logger = logging.getLogger("hwrt")

_MOST_LOSSES = 8
_REUSES = 64
"""How many calls in a row may share a decision that had alternatives, while its devices are idle."""


class Placer:
    """Asks the scheduler where a call runs, and counts the call in that device's queue.

    A call that can run in only one place is pinned. A model's step is, because it writes its KV cache. Such
    a call goes to the scheduler again only when a device or its own estimate changes.
    """

    def __init__(
        self,
        context: CompilerContext,
        function: CompiledFunction,
        checker: Checker,
        defaults: Options,
        is_reused: bool,
    ) -> None:
        self.defaults = defaults
        self._context, self._function, self._checker, self._is_reused = context, function, checker, is_reused
        self._decisions = Lru[Hashable, PlacementDecision](MOST_SIZE_CLASSES)
        self._keys = Lru[Hashable, Hashable](MOST_SIZE_CLASSES)
        """For the latest layouts that a symbolic trace has served, the key of their decision."""
        function.derived_caches += self._decisions, self._keys

    def reuse(self, run: Run, symbolic: bool) -> PlacementDecision | None:
        """Return the decision that was made for an earlier call like this one, if it still holds."""
        scheduler, options = self._context.scheduler, run.options
        decision = self._decisions.get(exact := (run.inputs.layout, options.devices, options.fallback))
        if decision is None and symbolic:
            if (key := self._keys.get(exact)) is None and (
                found := self._function.find_symbolic(run.inputs, options.request(self.defaults))
            ):
                key = self._keys.put(exact, _key_of(run, found))
            decision = self._decisions.touch(key)
        if decision is None or decision.epoch != scheduler.epoch:
            return None
        if decision.history is not None and decision.history.version != decision.history_version:
            return None
        if not decision.is_pinned:
            decision.reuses_left -= 1
        for each in decision.supervisors:
            # A decision that had alternatives holds only while its devices are idle.
            may_reuse = decision.is_pinned or (
                decision.reuses_left >= 0 and not (each.jobs or each.watchdog.orphans)
            )
            if not (may_reuse and each.is_online) or decision.survey.kind in each.breaker.failing_kinds:
                return None
        # Its constants may be on a device outside the placement.
        for each in decision.plan.holders if decision.plan else ():
            if each not in decision.supervisors and each.is_lost:
                return None
        scheduler.placement_counts[decision.supervisors[0].id] += 1
        return decision

    def place(
        self,
        run: Run,
        specialization: Specialization,
        survey: Survey,
        request: DeviceRequest,
        is_new: bool = True,
    ) -> PlacementDecision:
        """Ask the scheduler where the call runs. Unless `is_new`, the statistics have it already."""
        context, scheduler = self._context, self._context.scheduler
        if run.dependency and any(context.devices[id].is_lost for id in survey.resident_bytes):
            context.tensors.require_present(run.dependency.uses)
        asked = self._avoiding_failing_devices(request, survey)
        prepare = partial(self._prepare_trial, specialization, run.inputs)
        placement, is_lasting = scheduler.schedule(
            survey, asked, run.options.priority, prepare, is_new, specialization.other_sizes
        )
        if specialization.losses:
            self._drop_lost_trials(specialization, placement)
        supervisors, history = [context.devices[id] for id in placement.devices], scheduler.history_of(survey)
        run_us = next((each.run_us for each in placement.candidates if each.run_us is not None), 0.0)
        decision = PlacementDecision(
            specialization,
            request,
            survey,
            placement,
            supervisors,
            history,
            history_key="+".join(placement.devices),
            expected_us=max(run_us / len(supervisors), 1.0),
            is_pinned=self._is_pinned(survey, request, placement),
            devices_version=context.devices.version,
            device_count=len(context.devices),
            epoch=scheduler.epoch,
            history_version=history.version if history else 0,
            reuses_left=_REUSES,
        )
        is_current = self._function.specializations.get(specialization.key) is specialization
        if (is_lasting or decision.is_pinned) and is_current and not (asked.failed or placement.is_trial):
            self._decisions.put(_key_of(run, specialization), decision)
        return decision

    async def place_again(self, run: Run, request: DeviceRequest | None = None) -> None:
        """Move a call that has been placed. With a new `request` it counts as another operation."""
        specialization, asked = run.decision.specialization, request or run.decision.request
        if specialization.template:  # Linking may have added guards, and another device may need numbers.
            specialization, survey = await self._function.specialize(run.inputs, asked, symbolic=True)
        else:
            survey = await specialization.survey(run.inputs, asked)
        self.release(run)
        self.reserve(run, self.place(run, specialization, survey, asked, is_new=request is not None))

    async def plan(self, decision: PlacementDecision, inputs: Inputs) -> Plan:
        decision.plan = await self._function.plan(
            decision.specialization, inputs, decision.placement, self._checker.prepare
        )
        return decision.plan

    def reserve(self, run: Run, decision: PlacementDecision) -> None:
        """Count the call in the queues of its devices, so that later placements allow for it."""
        run.decision, run.reserved, run.expected_us, run.is_alone = (
            decision,
            decision.supervisors,
            decision.expected_us,
            True,
        )
        run.rows = decision.specialization.rows_of(run.inputs)
        for supervisor in decision.supervisors:
            run.is_alone &= not supervisor.jobs
            supervisor.reserve(run.priority, 1, run.expected_us)

    def release(self, run: Run) -> None:
        for supervisor in run.reserved:
            supervisor.reserve(run.priority, -1, -run.expected_us)
        run.reserved = ()

    def _drop_lost_trials(self, specialization: Specialization, placement: Placement) -> None:
        """Free a subgraph that was compiled for a trial and keeps losing. It holds a copy of the weights."""
        losses = specialization.losses
        for ids in list(losses):
            losses[ids] = 0 if ids == placement.devices else losses[ids] + 1
            if losses[ids] > _MOST_LOSSES:
                del losses[ids]
                specialization.forget_plans_on(ids)

    def _is_pinned(self, survey: Survey, request: DeviceRequest, placement: Placement) -> bool:
        context, chosen = self._context, set(placement.devices)
        if survey.requirements.performance != PerformanceRequirements():
            return False  # Limits on latency and power are checked against the device's present state.
        allowed = context.named(request) if context.is_strict(request) else context.devices.values()
        able = {each.id for each in allowed if not survey.refusals.get(each.id)}
        if len(chosen) > 1:  # A split depends on free memory, unless the tensors that it writes fix it.
            return survey.written_on == chosen
        return able == chosen and not any("+" in key for key in survey.forecasts)

    def _avoiding_failing_devices(self, request: DeviceRequest, survey: Survey) -> DeviceRequest:
        """Rule out the devices whose circuit breaker is open for this kind of work, if another can run it."""
        devices = self._context.devices
        failing = [id for id, each in devices.items() if each.breaker.is_open_for(survey.kind)]
        if not failing or self._context.is_strict(request):
            return request
        failed = (*request.failed, *failing)
        others = (id for id, each in devices.items() if each.is_online and id not in failed)
        return request._replace(failed=failed) if any(not survey.refusals[id] for id in others) else request

    def _prepare_trial(self, specialization: Specialization, inputs: Inputs, placement: Placement) -> Trial:
        """Say whether a trial run would have to compile first, and if so link it in the background."""
        plan, ids = specialization.find_plan(inputs, placement), placement.devices
        if plan is not None and self._checker.is_linked(plan):
            return Trial.READY
        link_times = [self._context.devices[id].last_link_s for id in ids]
        if not self._is_reused and None not in link_times:  # Such a call is compiled wherever it runs.
            return (
                Trial.READY if max(filter(None, link_times), default=0) <= QUICK_LINK_S else Trial.IMPOSSIBLE
            )
        if ids not in specialization.trials:
            specialization.trials[ids] = Trial.PREPARING
            self._context.devices.tasks.spawn(partial(self._link_trial, specialization, inputs, placement))
        return specialization.trials[ids]

    async def _link_trial(self, specialization: Specialization, inputs: Inputs, placement: Placement) -> None:
        try:
            plan = await self._function.plan(specialization, inputs, placement, self._checker.prepare)
            await plan.link(self._checker.base_instrumentation(plan), may_evict=False)
            del specialization.trials[placement.devices]
            if plan.has_subgraphs:
                specialization.losses[placement.devices] = 0
        except HwrtError as error:
            specialization.trials[placement.devices] = Trial.IMPOSSIBLE
            logger.info("%s is not tried on %s: %s", self._function.name, placement.device_id, error)


def _key_of(run: Run, specialization: Specialization) -> Hashable:
    """Return what the calls that share a decision have in common."""
    layout, options = run.inputs.layout, run.options
    if specialization.template is None:
        return layout, options.devices, options.fallback
    sizes = rows_key(specialization.rows_of(run.inputs))
    return specialization, sizes, layout.homes, options.devices, options.fallback
