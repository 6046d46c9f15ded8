"""Compare a segment's outputs with its references, on a device where exposing inner nodes is costly.

Sampling a node needs another link. A device that compiles whole subgraphs takes long for that, and a driver
that links slowly and not beside its runs would hold up its callers. So their segments are checked from
outside, which needs no link.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple

import anyio
import numpy as np

from hwrt.bricks.accuracy import accuracy_of
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.plan import Plan
from hwrt.compiler.segments import Segment
from hwrt.devices.sources import source_of
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.reference import run_references
from hwrt.hardware.types import Feature, HardwareCapabilities
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run, RunListener
from hwrt.scheduling.costs import load_of
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, float64
from hwrt.values.errors import HwrtError
from hwrt.values.memory import Tensor

_NODE_US, _US_PER_BYTE, _US_PER_OPERATION = 200, 0.001, 0.0001
"""About what it takes to fetch a node's constants and recompute it in float32."""
_LARGEST_INPUT = 1e6
"""Beyond this a sound kernel may overflow where its reference does not."""
_FROZEN_FACTOR = 8
"""A frozen constant is read only when its node is reached, so it may be this many times `max_bytes`."""
_READS_AT_ONCE = 32
_SEEDS, _MARGIN = 2, 4
"""How many patterns of rounding errors are tried with each sign, and how far a device may exceed them."""


class Boundary(NamedTuple):
    """What went into one segment in one run, and what came out."""

    segment: Segment
    nodes: Sequence[Node]
    """With the run's own sizes in their bricks."""
    arrays: Mapping[Value, Array]
    outputs: Sequence[Array]


def cost_of_checking(nodes: Sequence[Node], rows: dict[str, int]) -> float:
    """Estimate the microseconds that recomputing these nodes takes."""
    costs = (load_of(node, rows).cost for node in nodes)
    return sum(_NODE_US + _US_PER_BYTE * each.bytes + _US_PER_OPERATION * each.operations for each in costs)


class BoundaryCheck(RunListener):
    """Copies the inputs and outputs of a run's segments, and recomputes the outputs in the background.

    A subgraph whose difference no rounding explains is quarantined. For any other segment, a difference
    blames nothing yet: `on_done` is told of it, so that its nodes can be sampled. That also gets the
    microseconds that the check took.
    """

    def __init__(
        self,
        context: CompilerContext,
        only_subgraphs: bool,
        slack: float,
        on_done: Callable[[bool, float], None],
    ) -> None:
        self._context, self._only_subgraphs = context, only_subgraphs
        self._slack, self._on_done = slack, on_done
        self._boundaries: list[Boundary] = []

    def needs_copy(self, value: Value) -> bool:
        return value.spec.nbytes <= self._context.config.checks.max_bytes

    async def after_launch(self, run: Run, segment: Segment, values: Mapping[Value, Array | Tensor]) -> None:
        graph, copy = segment.graph, self._context.tensors.host_copy
        is_wanted = segment.supervisor.has(Feature.SUBGRAPHS) or not self._only_subgraphs
        if not is_wanted or segment.supervisor.has(Feature.REFERENCE) or not self._fits(run, graph):
            return
        # The run still has its place among the calls on these tensors, so none has changed since.
        given: dict[Value, Array | Tensor] = {
            value: run.plan.constants[value] for value in graph.constants if not value.is_frozen
        }
        given |= {value: values[value] for value in graph.inputs}
        with contextlib.suppress(HwrtError):  # A check that nobody asked for is not worth a failed run.
            arrays = {value: await copy(each) for value, each in given.items()}
            outputs = [await copy(values[value]) for value in graph.outputs]
            nodes = [replace(node, brick=node.live(run.rows).brick) for node in graph.nodes]
            self._boundaries.append(Boundary(segment, nodes, arrays, outputs))

    def on_failure(self) -> None:
        self._on_done(False, 0.0)

    async def on_result(self, run: Run, result: TokenResult, outputs: Sequence[Array | Tensor]) -> None:
        try:
            run.devices.tasks.spawn(partial(self._check, run.name, run.plan))
        except HwrtError:
            self.on_failure()

    def _fits(self, run: Run, graph: Graph) -> bool:
        most = self._context.config.checks.max_bytes
        copied = (x for x in (*graph.inputs, *graph.constants, *graph.outputs) if not x.is_frozen)
        made = (value for node in graph.nodes for value in node.outputs)
        return (
            not run.plan.graph.written
            and sum(value.spec.live(run.rows).nbytes for value in copied) <= most
            and all(value.spec.live(run.rows).nbytes <= most for value in made)
            and all(x.spec.nbytes <= _FROZEN_FACTOR * most and not x.tiered_on for x in graph.constants)
        )

    async def _check(self, program: str, plan: Plan) -> None:
        now, differs = self._context.devices.loop.now, False
        start = now()
        for boundary in self._boundaries:
            with contextlib.suppress(Exception):  # A reference that fails says nothing about the device.
                differs |= await self._judge(program, plan, boundary)
        self._on_done(differs, 1e6 * (now() - start))

    async def _judge(self, program: str, plan: Plan, boundary: Boundary) -> bool:
        """Quarantine a subgraph that is wrong. Of another segment, return whether it differs."""
        call, supervisor = self._context.user_code.call, boundary.segment.supervisor
        has, expected = supervisor.device.capabilities, await self._recompute(plan, boundary)
        errors = await call(partial(_errors, boundary.outputs, expected), None)
        allowed = await call(partial(_allowances, boundary.nodes, has, expected), None)
        if all(error <= self._slack * most for error, most in zip(errors, allowed, strict=True)):
            return False
        if not supervisor.has(Feature.SUBGRAPHS):
            return True
        if not await call(partial(_is_ordinary, boundary), None):
            return False
        for seed, sign in ((seed, sign) for seed in range(_SEEDS) for sign in (1, -1)):
            disturbed = await self._recompute(plan, boundary, _Rounding(has, seed, sign))
            spreads = await call(partial(_errors, disturbed, expected), None)
            allowed = [max(most, _MARGIN * spread) for most, spread in zip(allowed, spreads, strict=True)]
        for value, error, most in zip(boundary.segment.graph.outputs, errors, allowed, strict=True):
            if error > most:
                last = next(node for node in boundary.nodes if value in node.outputs)
                reason = (
                    f"the output of {last.name} is off by {error:.3g}, where rounding explains {most:.3g}"
                )
                supervisor.quarantine_subgraph(program, plan.graph, boundary.segment.graph.nodes, reason)
                break
        return False

    async def _recompute(
        self, plan: Plan, boundary: Boundary, rounding: "_Rounding | None" = None
    ) -> list[Array]:
        """Go in batches of nodes, so that only some of the frozen constants are on the host at a time.

        Each read waits for the run that the device has in hand, so those of a batch are queued together.
        """
        context, graph, arrays = self._context, boundary.segment.graph, dict(boundary.arrays)
        steps = list(zip(boundary.nodes, graph.expiring(), strict=True))
        sizes = accumulate(sum(x.spec.nbytes for x in node.inputs if x.is_frozen) for node, _ in steps)
        numbers = [size // max(context.config.checks.max_bytes, 1) for size in sizes]

        async def read(value: Value) -> None:
            arrays[value] = await context.tensors.read_as(plan.constants[value], value.spec.dtype)

        for _, members in groupby(zip(numbers, steps, strict=True), itemgetter(0)):
            batch = [step for _, step in members]
            frozen = list(dict.fromkeys(x for node, _ in batch for x in node.inputs if x.is_frozen))
            for first in range(0, len(frozen), _READS_AT_ONCE):
                async with anyio.create_task_group() as group:
                    for value in frozen[first : first + _READS_AT_ONCE]:
                        group.start_soon(read, value)
            source = source_of(*(node.brick for node, _ in batch))
            await context.user_code.call(partial(_run_steps, batch, arrays, rounding), source)
            for value in frozen:
                del arrays[value]
        return [arrays[value] for value in graph.outputs]


class _Rounding:
    """Disturbs floats by as much as a sound kernel may err. The other sign gives the opposite errors."""

    def __init__(self, has: HardwareCapabilities, seed: int, sign: int) -> None:
        self.has, self._random, self._sign = has, np.random.default_rng(seed), sign

    def disturbed(self, array: Array, relative: float, absolute: float = 0.0) -> Array:
        if array.dtype.kind != "f":
            return array
        signs = self._sign * (2 * self._random.integers(0, 2, array.shape, np.int8) - 1)
        return np.asarray(array + signs * (relative * np.abs(array) + absolute), array.dtype)


def _run_steps(
    steps: Sequence[tuple[Node, Sequence[Value]]], arrays: dict[Value, Array], rounding: _Rounding | None
) -> None:
    """Run each node, and drop the values that it is the last to need."""
    for node, expired in steps:
        outputs = _step(node, {x: arrays[x] for x in node.inputs}, rounding)
        arrays.update(zip(node.outputs, outputs, strict=True))
        for value in expired:
            del arrays[value]


@np.errstate(all="ignore")
def _step(node: Node, given: dict[Value, Array], rounding: _Rounding | None) -> list[Array]:
    alone = Graph((), (node,), node.outputs)
    if rounding is None:
        return run_references(alone, given)
    # Its inputs are disturbed too, since that shows where its own terms cancel.
    relative, absolute = _tolerance(node, rounding.has)
    step = min(relative, 8 * rounding.has.precision.epsilon)
    given = {value: rounding.disturbed(widen(array, np.float32), step) for value, array in given.items()}
    return [rounding.disturbed(each, relative, absolute) for each in run_references(alone, given)]


def _tolerance(node: Node, has: HardwareCapabilities) -> tuple[float, float]:
    declared = accuracy_of(node.brick, has.accuracy)
    precision = has.best_precision if float64 in node.dtypes else has.precision
    return node.brick.tolerance(*node.input_specs, precision=precision) + declared.relative, declared.absolute


def _allowances(nodes: Sequence[Node], has: HardwareCapabilities, expected: Sequence[Array]) -> list[float]:
    relative, absolute = map(sum, zip(*(_tolerance(node, has) for node in nodes), strict=True))
    sizes = (np.abs(each[np.isfinite(each)]).max(initial=0) for each in map(_doubles, expected))
    return [relative * size + absolute for size in sizes]


@np.errstate(all="ignore")
def _errors(found: Sequence[Array], expected: Sequence[Array]) -> list[float]:
    """Return each output's largest error where its reference is finite. NaN there counts as infinite."""
    pairs = zip(map(_doubles, found), map(_doubles, expected), strict=True)
    errors = (np.abs(ours - right)[np.isfinite(right)].max(initial=0) for ours, right in pairs)
    return [np.inf if np.isnan(error) else float(error) for error in errors]


def _is_ordinary(boundary: Boundary) -> bool:
    floats = (x for value, x in boundary.arrays.items() if value.spec.dtype.is_float)
    return all((np.abs(_doubles(each)) <= _LARGEST_INPUT).all() for each in floats)


def _doubles(array: Array) -> Array:
    return widen(array, np.float64).astype(np.float64, copy=False)
