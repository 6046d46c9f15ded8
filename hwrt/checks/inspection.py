"""Evaluate assertions and call observers on the values and times that one run exposes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from hwrt.bricks.assertions import Assertion, Evidence
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import TokenBudget
from hwrt.checks.budgets import Budgets, RunBudget
from hwrt.checks.confirmation import disagreement
from hwrt.checks.observer import Observer, Step, Timing
from hwrt.checks.shadow import Sample, ShadowChecks
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.plan import Plan
from hwrt.devices.sources import source_of
from hwrt.graph.graph import Node, Value
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run, RunListener
from hwrt.values.dtypes import Array
from hwrt.values.errors import AssertionFailedError, BrickError, locate
from hwrt.values.memory import Tensor


@dataclass(frozen=True)
class Sampling:
    """The nodes that one run checks beyond those that every run does."""

    sampled: Sequence[Node] = ()
    """Their sampled assertions are evaluated before the run returns."""
    shadowed: Sequence[Node] = ()
    """They are recomputed from their references in the background."""
    paid_us: float = 0.0
    """The estimate that the program's credit was charged for the sampled ones."""

    def __bool__(self) -> bool:
        return bool(self.sampled or self.shadowed)


class ProgramChecks(Protocol):
    """The program's `Checker`, as an inspection uses it."""

    context: CompilerContext
    shadows: ShadowChecks
    observers: tuple[Observer, ...]
    credit_us: float

    def due(self, node: Node, is_sampled: bool = False) -> list[Assertion]: ...

    def note_miss(self, where: str, device_id: str, budget: TokenBudget, us_per_token: float) -> None: ...


class Inspection(RunListener):
    """The checks of one instrumented run."""

    def __init__(
        self, checker: ProgramChecks, sampling: Sampling, budgets: Budgets, budget: RunBudget
    ) -> None:
        self._checker, self._sampling, self._budgets, self._budget = checker, sampling, budgets, budget
        self._positions = [(observer, observer.begin_run()) for observer in checker.observers]
        self._samples: list[Sample] = []
        self._spent_us = 0.0

    def needs_copy(self, value: Value) -> bool:
        """A kernel is judged by its inputs, so they must not change between the run and the check."""
        return any(value in node.inputs for node in (*self._sampling.sampled, *self._sampling.shadowed))

    async def on_node(self, run: Run, node: Node, evidence: Evidence) -> None:
        checker, supervisor, start = self._checker, run.plan.supervisors[node], run.devices.loop.now()
        is_sampled = node in self._sampling.sampled
        due = [each for each in checker.due(node, is_sampled) if not each.needs_time]
        observers = [pair for pair in self._positions if pair[0].sees != "times" and node is node.origin]
        shown = evidence.read_only()
        has_default = is_sampled and any(each in Brick.assertions for each in due)
        if has_default:  # Nobody asked for the default assertion, so it fails a run only for a faulty kernel.
            due = [each for each in due if each not in Brick.assertions]

        def evaluate() -> AssertionFailedError | None:
            for observer, position in observers:
                observer.on_step(Step(node, position, supervisor.id, shown))
            for assertion in due:
                if not assertion.sampled:
                    assertion.check(shown)
                elif failure := disagreement(assertion, shown):
                    return failure
            return None

        try:
            failure = None
            if due or observers:
                code = [*(observer for observer, _ in observers), *(each.find for each in due)]
                source = source_of(*code, node.brick) if due else source_of(*code)
                failure = await checker.context.user_code.call(evaluate, source)
            if node in self._sampling.shadowed and not supervisor.references_in([node]):
                self._samples.append(await self._sample(run.plan, node, evidence))
            if has_default or (is_sampled and failure and failure.assertion == "equiv_scalar"):
                sample = await self._sample(run.plan, node, evidence)
                failure = await checker.shadows.quarantine_if_wrong(sample) or failure
            if failure is not None:
                raise failure
        except BrickError as error:
            locate(error, f"{node.name} on {supervisor.id}")
            raise
        self._spent_us += 1e6 * (run.devices.loop.now() - start)

    async def on_result(self, run: Run, result: TokenResult, outputs: Sequence[Array | Tensor]) -> None:
        plan, checker = run.plan, self._checker
        if self._sampling.sampled:
            checker.credit_us -= max(self._spent_us - self._sampling.paid_us, 0)
        if self._samples:
            checker.shadows.check_later(self._samples)
        if run.node_us is None:
            return
        devices = [plan.supervisors[node].id for node in plan.graph.nodes]
        limits = self._budgets.for_each_node(self._budget)
        timing = Timing(plan.graph.nodes, devices, run.node_us, *limits, result.tokens_processed)
        for observer, _ in self._positions:
            if observer.sees == "times" and not self._sampling:  # A sample splits the run, which slows it.
                observer.on_timing(timing)
        is_whole = len(plan.graph.nodes) == 1 or run.options.budget is not None
        await self._check_times(plan, timing, result if is_whole else None)

    async def _check_times(self, plan: Plan, timing: Timing, whole: TokenResult | None) -> None:
        """Hold each node to its own budget, or all of them to that of the `whole` run."""
        tokens, checker = max(timing.tokens, 1), self._checker
        late = (timing.measured > timing.budget).nonzero()[0].tolist()
        for at in (range(len(timing.nodes)) if not whole.budget_met else ()) if whole else late:
            node = timing.nodes[at]
            us_per_token = whole.us_per_token if whole else float(timing.measured[at]) / tokens
            budget = whole.budget if whole else TokenBudget(float(timing.budget[at]) / tokens)
            try:
                for assertion in checker.due(node):
                    if assertion.needs_time:
                        evidence = Evidence(node.brick, (), (), us_per_token=us_per_token, budget=budget)
                        check = partial(assertion.check, evidence)
                        await checker.context.user_code.call(check, source_of(assertion.find))
            except BrickError as error:
                plan.supervisors[node].budget_misses += 1
                locate(error, f"{node.name} on {timing.devices[at]}")
                raise
            if node.brick.budget is not None and not whole:
                checker.note_miss(node.name, timing.devices[at], budget, us_per_token)

    async def _sample(self, plan: Plan, node: Node, evidence: Evidence) -> Sample:
        """Copy the outputs that the caller is about to get.

        The caller's inputs were copied before the run.
        """
        copy = self._checker.context.tensors.host_copy
        pairs = zip(node.inputs + node.outputs, evidence.inputs + evidence.outputs, strict=True)
        arrays = [await copy(array) if value in plan.graph.outputs else array for value, array in pairs]
        inputs, outputs = tuple(arrays[: len(node.inputs)]), tuple(arrays[len(node.inputs) :])
        return Sample(plan.supervisors[node], node, replace(evidence, inputs=inputs, outputs=outputs))
