"""A record of each step's values, which can be stored and compared."""

import math
import os
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from hwrt.bricks.assertions import Evidence, equiv_scalar
from hwrt.bricks.routing import TopGroups, TopKRouter
from hwrt.checks.confirmation import disagreement
from hwrt.checks.observer import Observer, Step
from hwrt.observe.comparison import TraceComparison, compare
from hwrt.observe.events import BUCKETS, PROJECTIONS, TraceEvent, numbers_of, summarize
from hwrt.observe.flips import Contest, group_contest, with_ties_settled
from hwrt.values.archive import read_archive, write_archive
from hwrt.values.dtypes import Array, opaque
from hwrt.values.errors import BrickError, InvalidInputError, require

FORMAT = 1
MAX_EVENTS = 500_000


class BrickTracer(Observer):
    """Records each step's values.

    Call `log` by hand, or pass it to `program.attach`, where each run takes the next position.

    A `verbose` tracer keeps all values. With `check`, each step of a program is also recomputed from its
    own inputs, which is what tells a wrong step from one that inherits drift.
    """

    def __init__(self, verbose: bool = False, *, check: bool = False) -> None:
        self.verbose, self.sees = verbose, "inputs" if check else "outputs"
        self.events: list[TraceEvent] = []
        self.position = 0
        self.subject: str | None = None
        """What was traced, if that is known. Traces of different subjects are not compared."""

    def __repr__(self) -> str:
        return f"<tracer with {len(self.events):,} events>"

    def log(self, name: str, tensor: Any) -> TraceEvent:
        """Add an event at the present `position`."""
        require(isinstance(name, str), f"a step's name is text, not {name!r}")
        require(hasattr(self.position, "__index__"), f"position must be an integer, not {self.position!r}")
        return self._add(summarize(name, int(self.position), numbers_of(tensor), self.verbose))

    def clear(self) -> None:
        self.events, self.position = [], 0

    @staticmethod
    def compare(a: "BrickTracer", b: "BrickTracer", tolerance: float = 0.01) -> TraceComparison:
        """Compare two traces.

        Steps match if their relative distance is within `tolerance`, and their cosine at least 0.99.
        """
        require(
            isinstance(a, BrickTracer) and isinstance(b, BrickTracer),
            f"compare takes two tracers, not {a!r} and {b!r}",
        )
        require(
            isinstance(tolerance, Real) and 0 <= tolerance < math.inf,
            f"tolerance {tolerance!r} must be finite and ≥ 0",
        )
        require(
            a.subject == b.subject or None in (a.subject, b.subject),
            f"the traces are of different work: one of {a.subject}, and one of {b.subject}",
        )
        return compare(a.events, b.events, tolerance)

    def save(self, path: str | os.PathLike[str]) -> None:
        events, arrays = [], list[Array]()
        for event in self.events:
            events.append(vars(event) | {"values": None, "contest": None})
            if event.values is not None:
                events[-1]["values"] = len(arrays)
                arrays.append(event.values.astype("<f8").view(np.uint8))
            if event.contest is not None:
                events[-1]["contest"] = list(range(len(arrays), len(arrays) + len(event.contest)))
                arrays += event.contest
        write_archive(
            _path(path),
            "trace",
            FORMAT,
            {"events": events, "position": int(self.position), "subject": self.subject},
            arrays,
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "BrickTracer":
        """Read a saved trace.

        Raises `FileFormatError` if the file is cut short, damaged, or of a newer format.
        """

        def build(header: dict[str, Any], arrays: list[Array]) -> BrickTracer:
            tracer = cls()
            tracer.position, tracer.subject = TypeAdapter(tuple[int, str | None]).validate_python(
                (header["position"], header.get("subject"))
            )
            for event in TypeAdapter(list[TraceEvent]).validate_python(header["events"]):
                require(
                    len(event.sketch) == PROJECTIONS * BUCKETS, f"the sketch of {event.name} is incomplete"
                )
                values = (
                    None if event.values is None else arrays[event.values].view("<f8").reshape(event.length)
                )
                contest = event.contest and Contest(*(arrays[at] for at in event.contest))
                require(
                    contest is None or (contest.fits() and contest.chosen.shape == event.shape),
                    f"the routes of {event.name} do not fit its shape",
                )
                tracer.events.append(replace(event, values=values, contest=contest))
                tracer.verbose |= values is not None
            return tracer

        return read_archive(_path(path), "trace", FORMAT, build)

    def begin_run(self) -> int:
        self.position += 1
        return self.position - 1

    def on_step(self, step: Step) -> None:
        """A step with several results is logged as all their values in a row."""
        run, contest = step.evidence, None
        if any(each.dtype == opaque.storage for each in run.results):  # It has no reference, and may be text.
            return
        parts = [numbers_of(each) for each in run.results]
        if isinstance(run.brick, TopKRouter):
            contest, parts = Contest.of(run.inputs[0], run.outputs[0]), parts[1:]
            run = with_ties_settled(run)
        if chooses_groups := isinstance(run.brick, TopGroups):
            contest, *parts = group_contest(run)
        values = (
            parts[0]
            if len(parts) == 1
            else np.concatenate([np.empty(0), *(each.reshape(-1) for each in parts)])
        )
        is_checked, fault = _judge(run) if self.sees == "inputs" else (False, None)
        event = replace(
            summarize(step.name, step.position, values, self.verbose), chooses_groups=chooses_groups
        )
        self._add(
            replace(event, device_id=step.device_id, is_checked=is_checked, fault=fault, contest=contest)
        )

    def _add(self, event: TraceEvent) -> TraceEvent:
        require(
            len(self.events) < MAX_EVENTS,
            f"a trace holds at most {MAX_EVENTS:,} events. Save it, and clear it",
        )
        self.events.append(event)
        return event


def _judge(run: Evidence) -> tuple[bool, str | None]:
    """Whether recomputing it settles if the step is right, and what is wrong with it."""
    try:
        equiv_scalar().check(run)
    except BrickError:
        if failure := disagreement(equiv_scalar(), run):
            return True, f"at index {failure.index} it gives {failure.found}, not {failure.expected}"
        return False, None
    return True, None


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"a path is needed, not {path!r}")
    return Path(path)
