"""The run hook that decides what each run of a program is checked for."""

import logging
import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from hwrt.bricks.assertions import Assertion
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import TokenBudget
from hwrt.bricks.routing import TopKRouter
from hwrt.checks.boundary_check import BoundaryCheck, cost_of_checking
from hwrt.checks.budgets import Budgets, RunBudget
from hwrt.checks.inspection import Inspection, Sampling
from hwrt.checks.node_sampler import NodeSampler, bytes_of
from hwrt.checks.observer import Observer
from hwrt.checks.shadow import ShadowChecks
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.plan import Plan
from hwrt.compiler.segments import NO_INSTRUMENTATION, Instrumentation
from hwrt.graph.graph import Node
from hwrt.hardware.types import Feature
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run, RunHook
from hwrt.scheduling.partition import working_bytes
from hwrt.values.errors import BudgetExceededError, HwrtError, locate

logger = logging.getLogger("hwrt")

_WARN_EVERY_S = 60
_SHADOW_RUNS = 10
"""Shadow checks of subgraphs are thinned out, so that on average each costs no more than so many runs."""


class _Prepared(NamedTuple):
    """A sample that the next run can take."""

    sampling: Sampling
    base: Instrumentation
    """The standing instrumentation that it extends."""
    instrumentation: Instrumentation
    uses_spare: bool


class PlanChecks:
    """What the checker keeps for one plan."""

    def __init__(self, plan: Plan, max_bytes: int) -> None:
        nodes = plan.graph.nodes
        self.budgets = Budgets(nodes, [plan.supervisors[node] for node in nodes])
        compiled = {node for node, each in plan.supervisors.items() if each.has(Feature.SUBGRAPHS)}
        if len(plan.assignments) == 1 and not nodes[0].brick.is_foreign:  # A single node exposes everything.
            compiled = set()
        self.in_subgraphs = [node for _, node in plan.assignments if node in compiled]
        """The nodes that are checked only at the boundaries of their segments."""
        self.kernels = NodeSampler([node for _, node in plan.assignments if node not in compiled], max_bytes)
        """Chooses nodes for shadow checks."""
        # A fused node that runs in parts is checked through those.
        checked = [node for node in plan.supervisors if node not in plan.expanded_fusions]
        sampled = [(node, each) for node in checked for each in node.brick.assertions if each.sampled]
        sampled = [
            (node, each) for node, each in sampled if node not in compiled or each not in Brick.assertions
        ]
        self.assertions = NodeSampler(list(dict.fromkeys(node for node, _ in sampled)), max_bytes)
        """Chooses nodes for sampled assertions."""
        self.has_own_samples = any(each not in Brick.assertions for _, each in sampled)
        self.exposed_in_subgraphs = [node for node, _ in sampled if node in compiled]
        """Every sample exposes all of these, so that one more compile serves them all."""
        self.is_turn_of_boundaries = bool(self.in_subgraphs)
        """If so, the next check is of its subgraphs. They take turns with samples of its other nodes."""
        self.boundary_us: float | None = None
        self.boundary_runs = 0.0
        """How many runs take as long as the last check of the boundaries did."""
        self.run_us = 0.0
        """The time of its last run."""
        self.working_bytes = working_bytes(plan.graph)
        self.base: dict[tuple[str, ...], Instrumentation] = {}
        self.prepared: _Prepared | None = None
        self.is_preparing = False
        self.output_tolerance = 1.0
        """A factor that grows with each alarm of a `BoundaryCheck`, so that false ones die out."""
        self.runs = 0
        self.last_budget: tuple[object, RunBudget] | None = None

    def next_cost_us(self, rows: dict[str, int]) -> float:
        """Estimate the time of the next check. That of the boundaries is kept until they are checked."""
        if not self.is_turn_of_boundaries:
            return self.assertions.cost_us
        if self.boundary_us is None:
            self.boundary_us = cost_of_checking(self.in_subgraphs, rows)
        return self.boundary_us


class Checker(RunHook):
    """Applies one program's assertions, budgets, shadow checks and observers to its runs.

    What every run must expose is its base instrumentation, which is usually none. Now and then a few
    more nodes are sampled. The segments that expose them are linked in the background, and the first run
    after that takes the sample, so no request waits for the link.
    """

    def __init__(self, name: str, context: CompilerContext, shadows: ShadowChecks) -> None:
        self.name, self.context, self.shadows = name, context, shadows
        self.settings = context.config.checks
        self.observers: tuple[Observer, ...] = ()
        self.credit_us = 0.0
        """The time that sampled assertions may take. Runs earn it before it is spent."""
        self.skipped = 0
        """The runs that took the fast path since a shadow check was last considered."""
        self._wanted: tuple[str, ...] = ()
        self._plans = weakref.WeakKeyDictionary[Plan, PlanChecks]()
        self._warned_at = -math.inf

    def set_observers(self, observers: Sequence[Observer]) -> None:
        self.observers, self._wanted = tuple(observers), tuple(sorted({each.sees for each in observers}))

    def prepare(self, plan: Plan) -> None:
        """Work out a new plan's budgets and samplers. This takes long for a large graph."""
        self._plans[plan] = PlanChecks(plan, self.settings.max_bytes)

    def due(self, node: Node, is_sampled: bool = False) -> list[Assertion]:
        """Return the node's assertions that are to be evaluated in this run."""
        mode = self.settings.assertions
        everything = is_sampled or mode == "always"
        return [each for each in node.brick.assertions if mode != "off" and (everything or not each.sampled)]

    def base_instrumentation(self, plan: Plan) -> Instrumentation:
        """Return what every run of the plan has to expose."""
        checks, wanted = self._plans[plan], self._wanted
        if (known := checks.base.get(wanted)) is not None:
            return known
        observed = plan.graph.nodes if set(wanted) - {"times"} else ()
        nodes = {node: "inputs" in wanted or isinstance(node.brick, TopKRouter) for node in observed}
        is_timed = "times" in wanted or (bool(checks.budgets.declared) and len(plan.graph.nodes) > 1)
        for node in plan.supervisors:
            for assertion in self.due(node):
                is_timed |= assertion.needs_time
                if not assertion.needs_time:
                    nodes[node] = nodes.get(node, False) or assertion.needs_inputs
        return checks.base.setdefault(
            wanted, Instrumentation(nodes, is_timed) if nodes or is_timed else NO_INSTRUMENTATION
        )

    def is_linked(self, plan: Plan) -> bool:
        """Whether a run of the plan could start without linking."""
        base = self.base_instrumentation(plan)
        return (base if plan.needs_own_segments(base) else NO_INSTRUMENTATION) in plan.segment_cache

    def note_skipped(self, runs: int, run_us: float) -> None:
        """Count runs that took the fast path, so that the next one is sampled for them all."""
        self.skipped += runs
        self.credit_us += self.settings.sample_share * run_us

    def allows_fast_path(self, plan: Plan) -> bool:
        """Whether a repeat of a run needs no check but the comparison of its time with the same budget."""
        checks = self._plans[plan]
        is_sample_ready = checks.is_preparing or checks.prepared is not None
        return self.base_instrumentation(plan) is NO_INSTRUMENTATION and not (
            checks.budgets.depend_on_values or is_sample_ready
        )

    def before_run(self, run: Run) -> None:
        plan, settings = run.plan, self.settings
        checks = self._plans[plan]
        base = run.instrumentation = checks.base.get(self._wanted) or self.base_instrumentation(plan)

        key = run.inputs.layout, run.tokens, run.devices.version
        if checks.last_budget is None or checks.last_budget[0] != key or checks.budgets.depend_on_values:
            inputs = dict(zip(plan.graph.inputs, run.inputs.operands, strict=True))
            checks.last_budget = key, checks.budgets.of_run(run.rows, inputs, *key[1:])
        budget = checks.last_budget[1]
        run.budget = run.options.budget or budget.per_token

        runs, self.skipped, run.is_disturbed = self.skipped + 1, 0, checks.is_preparing
        is_shadowed = self.shadows.random() < settings.shadow_rate * runs
        is_sampled = settings.assertions == "sampled" and self.credit_us >= checks.next_cost_us(run.rows)
        if (is_shadowed or is_sampled) and not (checks.is_preparing or checks.prepared):
            self._choose_sample(run, checks, is_sampled, is_shadowed and not self.shadows.is_behind)
        sampling = None if checks.prepared is None else self._take_sample(run, checks)
        if sampling or base is not NO_INSTRUMENTATION or self.observers:
            inspection = Inspection(self, sampling or Sampling(), checks.budgets, budget)
            run.listeners = (*run.listeners, inspection)

    def after_run(self, run: Run, result: TokenResult) -> None:
        checks = self._plans[run.plan]
        checks.runs, checks.run_us = checks.runs + 1, result.run_us
        self.credit_us += self.settings.sample_share * result.run_us
        if result.run_us / max(run.tokens, 1) <= run.budget.us_per_token:
            return
        # A first run fills caches, and an instrumented one is split. No derived budget allows for either.
        is_own = run.options.budget is not None or len(checks.budgets.declared) == len(run.plan.graph.nodes)
        if is_own or (checks.runs > 1 and not run.instrumentation.nodes):
            self.note_miss(self.name, result.device_id, result.budget, result.us_per_token)

    def note_miss(self, where: str, device_id: str, budget: TokenBudget, us_per_token: float) -> None:
        """Count a missed budget, and warn or raise if the config says so."""
        devices = self.context.devices
        devices[device_id].budget_misses += 1
        if self.settings.on_budget_miss == "record":
            return
        error, now = BudgetExceededError(budget.us_per_token, us_per_token), devices.loop.now()
        locate(error, f"{where} on {device_id}")
        if self.settings.on_budget_miss == "raise":
            raise error
        if now > self._warned_at + _WARN_EVERY_S:
            self._warned_at = now
            logger.warning("%s", error)

    def _choose_sample(self, run: Run, checks: PlanChecks, is_sampled: bool, is_shadowed: bool) -> None:
        if checks.is_turn_of_boundaries:
            if is_sampled or (is_shadowed and self.shadows.random() * checks.boundary_runs < _SHADOW_RUNS):
                checks.is_turn_of_boundaries = not (checks.kernels.upcoming or checks.assertions.upcoming)
                self._check_boundaries(run, checks, is_sampled, only_subgraphs=True)
            return
        checks.is_turn_of_boundaries = bool(checks.in_subgraphs)
        sampling = Sampling(
            checks.assertions.take() if is_sampled else (),
            checks.kernels.take() if is_shadowed else (),
            checks.assertions.paid_us,
        )
        if is_sampled:
            self.credit_us = 0.0
        if not sampling:
            return
        is_symbolic = run.decision.specialization.template is not None
        if (
            run.plan.relinks_beside_runs
            or is_symbolic
            or checks.has_own_samples
            or len(run.plan.assignments) == 1
        ):
            self._prepare_sample(run.plan, checks, sampling)
        else:
            self._check_boundaries(run, checks, is_paid=True, only_subgraphs=False)

    def _check_boundaries(self, run: Run, checks: PlanChecks, is_paid: bool, only_subgraphs: bool) -> None:
        checks.is_preparing, checks.boundary_us = True, None
        self.credit_us = min(self.credit_us, 0.0) if is_paid else self.credit_us
        done = partial(self._conclude_boundary_check, run.plan, checks)
        check = BoundaryCheck(self.context, only_subgraphs, checks.output_tolerance, done)
        run.listeners = (*run.listeners, check)

    def _conclude_boundary_check(
        self, plan: Plan, checks: PlanChecks, differs: bool, spent_us: float
    ) -> None:
        """Outputs that look wrong are worth holding up the device for the link that finds the kernel."""
        checks.is_preparing = False
        self.credit_us -= spent_us
        checks.boundary_runs = spent_us / max(checks.run_us, 1)
        if differs:
            checks.output_tolerance *= 4
            self._prepare_sample(plan, checks, Sampling(shadowed=checks.kernels.one_of_each_kind()))

    def _prepare_sample(self, plan: Plan, checks: PlanChecks, sampling: Sampling) -> None:
        base = self.base_instrumentation(plan)
        nodes = dict.fromkeys((*sampling.sampled, *sampling.shadowed, *checks.exposed_in_subgraphs), True)
        wanted = Instrumentation({**base.nodes, **nodes}, base.is_timed)
        if nodes.items() <= base.nodes.items():
            checks.prepared = _Prepared(sampling, base, base, uses_spare=False)
        elif not plan.needs_own_segments(wanted):
            checks.prepared = _Prepared(sampling, base, wanted, uses_spare=False)
        elif self._has_room(plan, checks) and not self.context.devices.tasks.is_closed:
            checks.is_preparing = True
            prepared = _Prepared(sampling, base, wanted, uses_spare=True)
            self.context.devices.tasks.spawn(partial(self._link_sample, plan, checks, prepared))

    def _has_room(self, plan: Plan, checks: PlanChecks) -> bool:
        """A sample must not take the memory that a run is about to need."""
        size, supervisors = 3 * checks.working_bytes, set(plan.supervisors.values())
        usages = (each.status().memory_usage for each in supervisors if not each.recently_had_room(size))
        return all(x is None or x.free is None or x.free >= size for x in usages)

    async def _link_sample(self, plan: Plan, checks: PlanChecks, prepared: _Prepared) -> None:
        now = self.context.devices.loop.now
        start = now()
        try:
            await plan.link_spare(prepared.instrumentation)
            checks.prepared = prepared
        except HwrtError as error:
            logger.debug("a sample of %s is left out: %s", self.name, error)
        finally:
            checks.is_preparing = False
            self.credit_us -= 1e6 * (now() - start) * bool(prepared.sampling.sampled)

    def _take_sample(self, run: Run, checks: PlanChecks) -> Sampling | None:
        prepared, checks.prepared = checks.prepared, None
        segments, run.plan.spare = run.plan.spare, None
        if (
            prepared is None
            or prepared.base is not run.instrumentation
            or (prepared.uses_spare and not segments)
        ):
            return None  # An observer has come or gone, or the segments were evicted.
        nodes = (*prepared.sampling.sampled, *prepared.sampling.shadowed)
        if any(bytes_of(node.live(run.rows)) > self.settings.max_bytes for node in nodes):
            return None  # Its symbolic sizes are far larger in this run.
        run.instrumentation, run.segments = prepared.instrumentation, segments
        return prepared.sampling
