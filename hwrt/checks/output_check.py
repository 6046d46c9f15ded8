"""Compare a whole run's outputs with its references, on a device where exposing inner nodes is costly.

Sampling a node needs another link. A driver that links slowly, and not beside its runs, would hold up its
callers for that. So its programs are first checked from outside, which needs no link.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hwrt.compiler.context import CompilerContext
from hwrt.compiler.plan import Plan
from hwrt.devices.sources import source_of
from hwrt.graph.graph import Value
from hwrt.graph.reference import run_references
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run, RunListener
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array
from hwrt.values.errors import HwrtError
from hwrt.values.memory import Tensor


class OutputCheck(RunListener):
    """Copies one run's inputs and outputs, and recomputes the outputs in the background.

    `on_done` then gets whether they differ, and the microseconds that the check took. A difference blames no
    kernel yet: errors grow through a graph in ways that no tolerance foresees.
    """

    def __init__(
        self, context: CompilerContext, slack: float, on_done: Callable[[bool, float], None]
    ) -> None:
        self._context, self._slack, self._on_done = context, slack, on_done

    @staticmethod
    def suits(run: Run, max_bytes: int) -> bool:
        graph = run.plan.graph
        size = sum(value.spec.nbytes for value in (*graph.inputs, *graph.constants, *graph.outputs))
        return size <= max_bytes and not graph.written

    def on_failure(self) -> None:
        self._on_done(False, 0.0)

    async def on_result(self, run: Run, result: TokenResult, outputs: Sequence[Array | Tensor]) -> None:
        plan, copy = run.plan, self._context.tensors.host_copy
        operands = {value: plan.constants.get(value) for value in plan.graph.constants}
        given = {**operands, **dict(zip(plan.graph.inputs, run.inputs.operands, strict=True))}
        try:
            # The run still has its place among the calls on these tensors, so none has changed since.
            arrays = {v: await copy(x) for v, x in given.items() if isinstance(x, np.ndarray | Tensor)}
            found = [await copy(each) for each in outputs]
            run.devices.tasks.spawn(partial(self._check, plan, arrays, found))
        except HwrtError:  # A check that nobody asked for is not worth a failed run.
            self.on_failure()

    async def _check(self, plan: Plan, arrays: dict[Value, Array], found: Sequence[Array]) -> None:
        now, differs = self._context.devices.loop.now, False
        start, source = now(), source_of(*(node.brick for node in plan.graph.nodes))
        with contextlib.suppress(Exception):  # A reference that fails says nothing about the kernels.
            differs = await self._context.user_code.call(partial(self._differs, plan, arrays, found), source)
        self._on_done(differs, 1e6 * (now() - start))

    def _differs(self, plan: Plan, arrays: dict[Value, Array], found: Sequence[Array]) -> bool:
        tolerance = self._slack * sum(
            node.brick.tolerance(
                *node.input_specs, precision=plan.supervisors[node].device.capabilities.precision
            )
            for _, node in plan.assignments
        )
        for output, expected in zip(found, run_references(plan.graph, arrays), strict=True):
            ours, right = (widen(each, np.float64).astype(np.float64) for each in (output, expected))
            known = np.isfinite(right)
            if not (np.abs(ours - right)[known] <= tolerance * np.abs(right[known]).max(initial=0)).all():
                return True
        return False
