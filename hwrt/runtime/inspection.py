"""All that looks at one run: assertions, budgets, shadow checks and observers."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from hwrt.bricks.assertions import Assertion, Evidence
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import TokenBudget
from hwrt.bricks.experts import TopKRouter
from hwrt.graph.graph import Node, Value
from hwrt.runtime.budgets import Allowance
from hwrt.runtime.confirmation import disagreement
from hwrt.runtime.observer import Observer, Step, Timing
from hwrt.runtime.plan import Linked, Plan
from hwrt.runtime.result import TokenResult
from hwrt.runtime.route import Sight
from hwrt.runtime.session import Session
from hwrt.runtime.shadow import Sample
from hwrt.stations.sources import source_of
from hwrt.values.dtypes import Array
from hwrt.values.errors import AssertionFailedError, BrickError, BudgetExceededError, OutOfMemoryError, locate

logger = logging.getLogger("hwrt")

_WARN_EVERY_S = 60


@dataclass(eq=False)
class Inspector:
    """What one program keeps from run to run."""

    session: Session
    name: str
    observers: tuple[Observer, ...] = ()
    credit_us: float = 0.0
    """Time that sampled assertions may take. Runs earn it before they spend it."""
    linking_us: float = 0.0
    """What it last took to link the legs for a sample."""
    skipped: int = 0
    """Runs that took a shortcut since a shadow check was last considered."""
    _warned_at: float = -math.inf

    def earn(self, run_us: float) -> None:
        self.credit_us += self.session.config.checks.sample_share * run_us

    def due(self, node: Node, is_sampled: bool = False) -> list[Assertion]:
        mode = self.session.config.checks.assertions
        everything = is_sampled or mode == "always"
        return [each for each in node.brick.assertions if mode != "off" and (everything or not each.sampled)]

    def standing_sight(self, plan: Plan) -> Sight:
        """What every run of the plan has to show."""
        seen = tuple(sorted({observer.sees for observer in self.observers}))
        if (sight := plan.sights.use(seen)) is not None:
            return sight
        shown = plan.graph.nodes if set(seen) - {"times"} else ()
        subjects = {node: "inputs" in seen or isinstance(node.brick, TopKRouter) for node in shown}
        is_timed = "times" in seen or (bool(plan.budgets.declared) and len(plan.graph.nodes) > 1)
        for node in plan.stations:
            for assertion in self.due(node):
                is_timed |= assertion.needs_time
                if not assertion.needs_time:
                    subjects[node] = subjects.get(node, False) or assertion.needs_inputs
        return plan.sights.keep(seen, Sight(subjects, is_timed))

    def note_miss(self, where: str, device_id: str, budget: TokenBudget, us_per_token: float) -> None:
        session, now = self.session, self.session.loop.now()
        session.stations[device_id].budget_misses += 1
        error = BudgetExceededError(budget.us_per_token, us_per_token)
        locate(error, f"{where} on {device_id}")
        if session.config.checks.on_budget_miss == "raise":
            raise error
        if session.config.checks.on_budget_miss == "warn" and now > self._warned_at + _WARN_EVERY_S:
            self._warned_at = now
            logger.warning("%s", error)


@dataclass(eq=False, slots=True)
class Inspection:
    inspector: Inspector
    plan: Plan
    sight: Sight
    positions: list[tuple[Observer, int]]
    sampled: Sequence[Node] = ()
    shadowed: Sequence[Node] = ()
    _samples: list[Sample] = field(default_factory=list)

    @staticmethod
    def begin(inspector: Inspector, plan: Plan) -> "Inspection":
        session, sight = inspector.session, inspector.standing_sight(plan)
        positions = [(observer, observer.begin_run()) for observer in inspector.observers]
        inspection = Inspection(inspector, plan, sight, positions)
        runs, inspector.skipped = inspector.skipped + 1, 0
        is_paid_for = inspector.credit_us >= plan.samples.cost_us + inspector.linking_us
        if is_paid_for and session.config.checks.assertions == "sampled":
            inspection.sampled, inspector.credit_us = plan.samples.take(), 0.0
        if session.shadows.is_due(runs):
            inspection.shadowed = plan.kernels.take()
        if extra := dict.fromkeys((*inspection.sampled, *inspection.shadowed), True):
            inspection.sight = Sight({**sight.subjects, **extra}, sight.is_timed)
        return inspection

    async def route(self) -> list[Linked]:
        now = self.plan.session.loop.now
        if self.sampled or self.shadowed:
            try:
                start = now()
                route = await self.plan.route(self.sight, lasting=False)
                self.inspector.linking_us = 1e6 * (now() - start)
                return route
            except OutOfMemoryError:  # A sample is not worth a failed run.
                self.sight, self.sampled, self.shadowed = self.inspector.standing_sight(self.plan), (), ()
        return await self.plan.route(self.sight)

    @contextmanager
    def on_the_clock(self) -> Iterator[None]:
        """Charge a sample for what it takes beyond its estimate."""
        now = self.plan.session.loop.now
        start = now()
        yield
        if self.sampled:
            self.inspector.credit_us -= max(1e6 * (now() - start) - self.plan.samples.paid_us, 0)

    def needs_private(self, value: Value) -> bool:
        """Whether a kernel is judged by this input, so that the run must not see its caller change it."""
        return any(value in node.inputs for node in (*self.sampled, *self.shadowed))

    async def see(self, node: Node, evidence: Evidence) -> None:
        session, station = self.plan.session, self.plan.stations[node]
        due = [each for each in self.inspector.due(node, node in self.sampled) if not each.needs_time]
        onlookers = [pair for pair in self.positions if pair[0].sees != "times" and node is node.origin]
        shown = evidence.read_only()
        is_judged = node in self.sampled and any(each in Brick.assertions for each in due)
        if is_judged:  # Nobody asked for the default assertion, so it fails a run only for a faulty kernel.
            due = [each for each in due if each not in Brick.assertions]

        def look() -> AssertionFailedError | None:
            for observer, position in onlookers:
                observer.on_step(Step(node, position, station.id, shown))
            for assertion in due:
                if not assertion.sampled:
                    assertion.check(shown)
                elif failure := disagreement(assertion, shown):
                    return failure
            return None

        try:
            failure = None
            if due or onlookers:
                code = [*(observer for observer, _ in onlookers), *(each.find for each in due)]
                source = source_of(*code, node.brick) if due else source_of(*code)
                failure = await session.user_code.call(look, source)
            if node in self.shadowed and not station.references_in([node]):
                self._samples.append(await self._sample(node, evidence))
            if is_judged or (node in self.sampled and failure and failure.assertion == "equiv_scalar"):
                failure = await session.shadows.convict(await self._sample(node, evidence)) or failure
            if failure is not None:
                raise failure
        except BrickError as error:
            locate(error, f"{node.name} on {station.id}")
            raise

    async def conclude(
        self, result: TokenResult, allowance: Allowance, node_us: Array | None, is_given: bool
    ) -> None:
        """`is_given` says that the caller gave the run's budget, which then replaces those of its bricks."""
        plan, inspector = self.plan, self.inspector
        inspector.earn(result.run_us)
        plan.runs += 1
        if self._samples:
            plan.session.shadows.check_later(self._samples)
        is_alone = len(plan.graph.nodes) == 1
        if node_us is not None:
            timing = Timing(
                plan.graph.nodes,
                plan.devices,
                node_us,
                *plan.budgets.for_each_node(allowance),
                result.tokens_processed,
            )
            for observer, _ in self.positions:
                if observer.sees == "times" and not (
                    self.sampled or self.shadowed
                ):  # A sample cuts a run up.
                    observer.on_timing(timing)
            await self._judge_nodes(timing, result if is_alone or is_given else None)
        # A first run fills caches and a run that is looked at is cut up. No derived budget allows for that.
        is_fair = is_given or len(plan.budgets.declared) == len(plan.graph.nodes)
        if not result.budget_met and (is_fair or (plan.runs > 1 and not self.sight.subjects)):
            inspector.note_miss(inspector.name, result.device_id, result.budget, result.us_per_token)

    async def _judge_nodes(self, timing: Timing, whole: TokenResult | None) -> None:
        """Each by its own budget, or all by that of the `whole` run."""
        tokens, inspector = max(timing.tokens, 1), self.inspector
        late = (timing.measured > timing.budget).nonzero()[0].tolist()
        for at in (range(len(timing.nodes)) if not whole.budget_met else ()) if whole else late:
            node = timing.nodes[at]
            us_per_token = whole.us_per_token if whole else float(timing.measured[at]) / tokens
            budget = whole.budget if whole else TokenBudget(float(timing.budget[at]) / tokens)
            try:
                for assertion in inspector.due(node):
                    if assertion.needs_time:
                        run = Evidence(node.brick, (), (), us_per_token=us_per_token, budget=budget)
                        check = partial(assertion.check, run)
                        await inspector.session.user_code.call(check, source_of(assertion.find))
            except BrickError as error:
                self.plan.stations[node].budget_misses += 1
                locate(error, f"{node.name} on {timing.devices[at]}")
                raise
            if node.brick.budget is not None and not whole:
                inspector.note_miss(node.name, timing.devices[at], budget, us_per_token)

    async def _sample(self, node: Node, evidence: Evidence) -> Sample:
        """Outputs that the caller is about to get are copied. Its inputs were, before the run."""
        graph, copy = self.plan.graph, self.plan.session.tensors.host_copy
        arrays = [
            await copy(array) if value in graph.outputs else array
            for value, array in zip(
                node.inputs + node.outputs, evidence.inputs + evidence.outputs, strict=True
            )
        ]
        inputs, outputs = tuple(arrays[: len(node.inputs)]), tuple(arrays[len(node.inputs) :])
        return Sample(self.plan.stations[node], node, replace(evidence, inputs=inputs, outputs=outputs))
