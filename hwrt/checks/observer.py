"""Observers, which see the values or the times of a program's runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hwrt.bricks.assertions import Evidence
from hwrt.graph.graph import Node
from hwrt.values.dtypes import Array


@dataclass(frozen=True)
class Step:
    """One brick of one run. The arrays are on loan until the observer returns."""

    node: Node
    position: int
    device_id: str
    evidence: Evidence

    @property
    def name(self) -> str:
        return self.node.name


@dataclass(frozen=True)
class Timing:
    """One run, with a figure in microseconds for each of its traced nodes."""

    nodes: Sequence[Node]
    devices: Sequence[str]
    measured: Array
    budget: Array
    least: Array
    """What the device's arithmetic or memory allows."""
    tokens: int


class Observer:
    """Sees the steps of a program's runs.

    Subclass it, and pass it to `program.attach`. It gets what `sees` asks for.
    """

    sees: Literal["times", "outputs", "inputs"] = "outputs"
    """With "inputs", each step has its inputs too, weights included. A router always has its logits."""

    def begin_run(self) -> int:
        """Called on the loop. What it returns is the position of this run's steps."""
        return 0

    def on_step(self, step: Step) -> None:
        """Called in the order of execution, on one of the runtime's threads."""

    def on_timing(self, timing: Timing) -> None:
        """Called on the loop, after a run."""
