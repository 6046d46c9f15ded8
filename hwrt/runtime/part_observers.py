"""Show the parts of a staged program to an observer as one run."""

from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np

from hwrt.checks.observer import Observer, Step, Timing
from hwrt.graph.graph import Node
from hwrt.values.dtypes import Array

_current = ContextVar["ObservedCall | None"]("hwrt observed call", default=None)
_UNSEEN = -1
"""The position of a part whose call the observer does not see, as when it was attached in the middle."""


class ObservedCall:
    """A `with` block around one call. It adds up the times of the parts, and reports them at its end."""

    def __init__(self, observers: Sequence[Observer], tokens: int) -> None:
        self.positions = {id(each): each.begin_run() for each in observers}
        self._timed, self._tokens = [each for each in observers if each.sees == "times"], tokens
        self._sums: dict[tuple[str, str, str], tuple[Node, Array]] = {}
        self._latest: Timing | None = None

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, failure: object, *details: object) -> None:
        _current.reset(self._token)
        if failure is None and self._sums:
            nodes, figures = zip(*self._sums.values(), strict=True)
            measured, budget, least = np.array(figures).T
            timing = Timing(nodes, [key[2] for key in self._sums], measured, budget, least, self._tokens)
            for observer in self._timed:
                observer.on_timing(timing)

    def add(self, timing: Timing) -> None:
        """Count a part's times once, however many observers report them. A loop's rounds add up."""
        if timing is self._latest:
            return
        self._latest = timing
        table = np.stack([timing.measured, timing.budget, timing.least], 1)
        for node, device_id, figures in zip(timing.nodes, timing.devices, table, strict=True):
            key = node.name, node.brick.name, device_id
            self._sums[key] = node, figures + self._sums[key][1] if key in self._sums else figures


class PartObserver(Observer):
    """Stands for a program's observer on one of its parts."""

    def __init__(self, observer: Observer) -> None:
        self.sees, self._observer = observer.sees, observer

    def begin_run(self) -> int:
        call = _current.get()
        return _UNSEEN if call is None else call.positions.get(id(self._observer), _UNSEEN)

    def on_step(self, step: Step) -> None:
        if step.position != _UNSEEN:
            self._observer.on_step(step)

    def on_timing(self, timing: Timing) -> None:
        if (call := _current.get()) is not None:
            call.add(timing)
