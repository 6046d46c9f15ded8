"""Compare two traces, and find the first step at which they diverge."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hwrt.observe.events import TraceEvent, relative_distance
from hwrt.observe.flips import RouteFlip, find_flips
from hwrt.values.errors import printable

LEAST_COSINE = 0.99
_SHOWN = 8

_Key = tuple[str, int, int]


@dataclass(frozen=True)
class TraceDiff:
    """A step at which two traces do not match. A figure that one side lacks is NaN."""

    name: str
    position: int
    reason: str
    verdict: Literal["wrong", "drift", "flip", "unknown"] = "unknown"
    """Whether the step is wrong by itself, right on both sides for inputs that differ already, or a
    routing step that settled a near tie the other way."""
    wrong_on: tuple[str, ...] = ()
    norm_a: float = math.nan
    norm_b: float = math.nan
    distance: float = math.nan
    """Between the two arrays, over the larger norm."""
    cosine: float = math.nan
    head_a: tuple[float, ...] = ()
    head_b: tuple[float, ...] = ()
    margin: float = math.nan
    """The logit margin of a flipped route."""

    @property
    def relative_difference(self) -> float:
        """The relative difference of the two norms."""
        return abs(self.norm_a - self.norm_b) / (max(self.norm_a, self.norm_b) or 1.0)

    def __str__(self) -> str:
        verdict = {
            "wrong": f"is wrong by itself on {' and '.join(self.wrong_on)}",
            "drift": "only inherits drift, as each side is right for its own inputs",
            "flip": "flips a route on a near tie",
            "unknown": "differs",
        }[self.verdict]
        return f"{printable(self.name)} at position {self.position} {verdict}: {self.reason}"


@dataclass(frozen=True)
class TraceComparison:
    """The differences between two traces. `first_divergence()` names the step to look at."""

    diffs: tuple[TraceDiff, ...]
    """In the order of execution."""
    steps: int
    tolerance: float
    largest_distance: float = 0.0
    min_cosine: float = 1.0
    flips: tuple[RouteFlip, ...] = ()
    """Each row that is routed differently. One on a near tie is a diff only if the next steps then part."""

    def first_divergence(self) -> TraceDiff | None:
        return self.diffs[0] if self.diffs else None

    def is_equivalent(self) -> bool:
        return not self.diffs

    def summary(self) -> str:
        if not self.diffs:
            return f"All {self.steps:,} steps match. The least cosine is {self.min_cosine:.6f}."
        return f"{len(self.diffs):,} of {self.steps:,} steps do not match. The first: {self.diffs[0]}"

    def __str__(self) -> str:
        lines, first = [self.summary()], self.first_divergence()
        if first is not None:
            for side, norm, head in (("a", first.norm_a, first.head_a), ("b", first.norm_b, first.head_b)):
                lines += [f"  {side}: norm {norm:.6g}, starting {' '.join(f'{x:.5g}' for x in head)}"] * bool(
                    head
                )
            later = sorted(self.diffs[1:], key=lambda diff: diff.verdict != "wrong")[:_SHOWN]
            if all(diff.verdict in ("drift", "flip") for diff in self.diffs):
                lines += ["No step is wrong by itself."]
            lines += ["Later:"] * bool(later) + [f"  {diff}" for diff in later]
        if near := [flip for flip in self.flips if flip.is_near_tie]:
            lines += [f"Routes flip on a near tie in {len(near):,} of the rows:"]
            lines += [f"  {flip.name} at position {flip.position}: {flip}" for flip in near[:_SHOWN]]
        return "\n".join(lines)


def compare(a: Sequence[TraceEvent], b: Sequence[TraceEvent], tolerance: float) -> TraceComparison:
    first, second = _keyed(a), _keyed(b)
    if not (first or second):
        return TraceComparison((TraceDiff("(no step)", 0, "both traces are empty"),), 0, tolerance)
    diffs, largest, least, keys = list[TraceDiff](), 0.0, 1.0, _merged(list(first), list(second))
    flips, latest, regrouped = list[RouteFlip](), None, set[int]()
    for key in keys:
        one, other = first.get(key), second.get(key)
        diff = _compare(one, other, key, tolerance)
        if one and other and one.contest and other.contest and not math.isnan(diff.distance):
            # A row whose groups flipped on a near tie had other experts to choose from.
            found = [
                replace(flip, of_groups=one.chooses_groups)
                for flip in find_flips(*key[:2], one.contest, other.contest, tolerance)
                if flip.row not in regrouped
            ]
            flips += found
            diff, flipped = _judge_routes(diff, found)
            latest = flipped or (latest if regrouped else None)
            regrouped = {flip.row for flip in found if flip.of_groups and flip.is_near_tie}
        if diff.reason:
            is_explained = diff.verdict != "wrong" and not math.isnan(diff.distance)
            if latest and is_explained and not diffs and latest.position == diff.position:
                diffs.append(latest)
            diffs.append(diff)
        largest, least = max(largest, diff.distance), min(least, diff.cosine)
    return TraceComparison(tuple(diffs), len(keys), tolerance, largest, least, tuple(flips))


def _judge_routes(diff: TraceDiff, flips: Sequence[RouteFlip]) -> tuple[TraceDiff, TraceDiff | None]:
    """Return a routing step's own diff, and the one to blame if the steps that follow its routes part."""
    if diff.reason or not flips:
        return diff, None
    widest = max(flips, key=lambda flip: (not flip.is_near_tie, flip.margin))
    flipped = replace(diff, reason=str(widest), margin=widest.margin)
    return (diff, replace(flipped, verdict="flip")) if widest.is_near_tie else (flipped, None)


def _keyed(events: Sequence[TraceEvent]) -> dict[_Key, TraceEvent]:
    """Key events by name and position. A name that is logged twice at one position pairs first with first."""
    keyed, seen = {}, Counter[tuple[str, int]]()
    for event in events:
        seen[event.name, event.position] += 1
        keyed[event.name, event.position, seen[event.name, event.position]] = event
    return keyed


def _merged(first: list[_Key], second: list[_Key]) -> list[_Key]:
    """Merge the steps in the first trace's order.

    A step that only the second has follows the one before it there.
    """
    places, last = {key: (at, 0) for at, key in enumerate(first)}, -1
    for at, key in enumerate(second, 1):
        last = places.setdefault(key, (last, at))[0]
    return sorted(places, key=places.__getitem__)


def _compare(a: TraceEvent | None, b: TraceEvent | None, key: _Key, tolerance: float) -> TraceDiff:
    """Compare one step. The result has no reason if the two match."""
    distance = cosine = math.nan
    if a is None or b is None:
        reason = f"the {'first' if a is None else 'second'} trace lacks it"
    elif a.shape != b.shape:
        reason = f"the shapes are {a.shape} and {b.shape}"
    elif a.nans and a.nans == b.nans:
        reason = f"each holds {a.nans:,} NaN{'s' * (a.nans > 1)}, and a NaN matches nothing"
    elif a.nans or b.nans:
        reason = f"they hold {a.nans:,} and {b.nans:,} NaNs"
    elif a.infinities != b.infinities:
        reason = "their infinities differ"
    else:
        distance = relative_distance(a, b)
        ratio = min(a.l2_norm, b.l2_norm) / (max(a.l2_norm, b.l2_norm) or 1.0)
        cosine = max(min((1 + ratio**2 - distance**2) / (2 * ratio), 1), -1) if ratio else float(not distance)
        is_close = distance <= tolerance and cosine >= LEAST_COSINE
        reason = "" if is_close else f"the relative distance is {distance:.2g}, and the cosine {cosine:.4f}"

    faults = {
        each.device_id or side: each.fault for side, each in (("a", a), ("b", b)) if each and each.fault
    }
    is_checked = bool(a and b and a.is_checked and b.is_checked)
    return TraceDiff(
        *key[:2],
        reason=next(iter(faults.values()), reason),
        verdict="wrong" if faults else "drift" if is_checked and not math.isnan(distance) else "unknown",
        wrong_on=tuple(faults),
        norm_a=a.l2_norm if a else math.nan,
        norm_b=b.l2_norm if b else math.nan,
        distance=distance,
        cosine=cosine,
        head_a=a.head if a else (),
        head_b=b.head if b else (),
    )
