"""Some work that a device can run, for the checks that are about running and not about a brick."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwrt import Array, Brick, HardwareDevice, Spec, bricks, convert
from hwrt.graph import Graph
from hwrt.graph.tracing import trace
from hwrt.hardware import HardwareCapabilities
from hwrt.testing import capabilities
from hwrt.testing.results import expect
from hwrt.values.arrays import as_plain, widen

_ROWS, _WIDTH = 16, 256


@dataclass(frozen=True)
class Workload:
    """A brick with a first input that changes from run to run, and others that are constant."""

    brick: Brick
    first: Array
    rest: Sequence[Array]
    is_exact: bool = False
    """Whether it works row by row, can take its own output, and rounds nothing however often it does."""

    def input(self, number: int) -> Array:
        """Each number gives other values, which are as valid as the first."""
        return np.roll(self.first, number)

    def with_rows(self, rows: int) -> "Workload":
        return replace(self, first=np.resize(self.first, (rows, _WIDTH))) if self.is_exact else self

    def apply(self, x: Any) -> Any:
        return self.brick(x, *self.rest)

    def graph(self, nodes: int = 1, ragged: str | None = None) -> Graph:
        """The nodes form a chain if they can, and else stand side by side."""

        def repeated(x: Any) -> Any:
            if not self.is_exact:
                return [self.apply(x) for _ in range(nodes)]
            for _ in range(nodes):
                x = self.apply(x)
            return x

        spec = Spec.of(self.first)
        return trace(repeated, [Spec(spec.shape, spec.dtype, ragged)]).graph

    def reference(self, x: Array) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return self.brick.evaluate(*(widen(each, np.float64) for each in (x, *self.rest)))

    def judge(self, has: HardwareCapabilities, x: Array, output: Any, what: str) -> None:
        outputs = tuple(output) if isinstance(output, tuple | list) else (output,)
        expected = self.brick.output_specs(*map(Spec.of, (x, *self.rest)))
        found = tuple(Spec.of(each) if isinstance(each, np.ndarray) else each for each in outputs)
        expect(found == expected, f"{what} gave {found}, not {expected}")
        run = has.evidence(self.brick, (x, *self.rest), outputs)
        if wrong := bricks.equiv_scalar().find(run):
            expect(
                False,
                f"{what} gave {wrong.found} at {wrong.index}, and {self.brick.name} is {wrong.expected}",
            )


def runs(device: HardwareDevice, graph: Graph) -> bool:
    return all(capabilities.says_yes(device, node) for node in graph.nodes)


def workloads(device: HardwareDevice, kinds: Sequence[type[Brick]], draws: int) -> Iterator[Workload]:
    """Yield the workloads that the device runs: plain ones, then any among `draws` cases of each kind."""
    for each in itertools.chain(_plain(), _drawn(device, kinds, draws)):
        if runs(device, each.graph()):
            yield each


def _plain() -> Iterator[Workload]:
    random = np.random.default_rng(0)
    x = random.integers(-20, 20, (_ROWS, _WIDTH)).astype(np.float32)
    signs, shuffle = random.choice([-1.0, 1.0], _WIDTH), random.permutation(np.eye(_WIDTH))
    options: list[tuple[Brick, list[Array]]] = [
        (bricks.Add(), [signs]),
        (bricks.Multiply(), [signs]),
        (bricks.MatMul(), [shuffle]),
        (bricks.Linear(), [shuffle]),
        (bricks.Negative(), []),
    ]
    for dtype, (brick, rest) in itertools.product(("float32", "float16", "bfloat16"), options):
        first, *others = (convert(each, dtype) for each in (x, *rest))
        chains = brick.output_specs(*map(Spec.of, (first, *others))) == (Spec.of(first),)
        yield Workload(brick, first, others, chains)


def _drawn(device: HardwareDevice, kinds: Sequence[type[Brick]], draws: int) -> Iterator[Workload]:
    for kind in (kind for kind in kinds if not kind.writes):
        for _, drawn, _ in capabilities.cases_with_kernels(device, kind, range(draws), 0):
            first, *rest = map(as_plain, drawn.inputs)
            each = Workload(drawn.brick, first, rest)
            if 16 <= first.size <= 50_000 and _tells_inputs_apart(each):
                yield each
                break


def _tells_inputs_apart(workload: Workload) -> bool:
    one, other = (workload.reference(workload.input(number))[0] for number in (0, 1))
    return bool(np.isfinite(one).all()) and not np.allclose(one, other, rtol=0.2, atol=0)
