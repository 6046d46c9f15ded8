"""Rows that two runs send to different experts, and how close the choice was."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hwrt.bricks.assertions import Evidence
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array
from hwrt.values.spec import Spec


class Contest(NamedTuple):
    """What a trace keeps of a routing step, with a line for each row."""

    chosen: Array
    """(rows, k) ids."""
    leaders: Array
    """The ids of the 2k highest logits, best first."""
    logits: Array
    """Those of the leaders."""
    spreads: Array
    """The standard deviation of all the row's logits."""

    @staticmethod
    def of(logits: Array, chosen: Array) -> "Contest":
        logits = widen(logits, np.float32)
        leaders = np.argsort(-logits, axis=-1, kind="stable")[:, : 2 * chosen.shape[1]]
        spreads = np.ma.masked_invalid(logits).std(-1).filled(0) if logits.size else np.zeros(0)
        best = np.take_along_axis(logits, leaders, -1)
        return Contest(chosen.astype(np.int32), leaders.astype(np.int32), best, spreads.astype(np.float32))

    def fits(self) -> bool:
        tables = self.chosen, self.leaders, self.logits
        return (
            all(each.ndim == 2 and each.shape[:1] == self.spreads.shape for each in tables)
            and self.leaders.shape == self.logits.shape
            and self.leaders.shape[1] >= self.chosen.shape[1]
        )

    def margin(self, row: int, experts: set[int]) -> float:
        """Return the gap between these experts' logits, or infinity if one is not among the leaders."""
        logits = dict(zip(self.leaders[row].tolist(), self.logits[row].tolist(), strict=True))
        if len(experts) < 2 or not experts <= logits.keys():
            return np.inf
        contested = [logits[expert] for expert in experts]
        return max(contested) - min(contested) if max(contested) != min(contested) else 0.0


@dataclass(frozen=True)
class RouteFlip:
    """A row that two runs sent to different experts."""

    name: str
    position: int
    row: int
    only_a: tuple[int, ...]
    """The experts that the first run chose and the second did not."""
    only_b: tuple[int, ...]
    margin: float
    """Between the logits of those experts, on the side where it is wider."""
    is_near_tie: bool
    """Whether the margin is within the tolerance, as a share of the spread of the row's logits."""
    of_groups: bool = False
    """Whether the ids are those of groups of experts, which `TopGroups` chose."""

    def __str__(self) -> str:
        a, b = (" and ".join(map(str, experts)) for experts in (self.only_a, self.only_b))
        margin = f"a margin of {self.margin:.2g}" if np.isfinite(self.margin) else "a wide margin"
        kind = "group" if self.of_groups else "expert"
        return f"row {self.row} takes {kind} {a} in a, and {b} in b, by {margin}"


def find_flips(name: str, position: int, a: Contest, b: Contest, tolerance: float) -> list[RouteFlip]:
    """Find the rows that are routed differently. The order of a row's experts does not count."""
    flips = []
    for row in np.flatnonzero((np.sort(a.chosen) != np.sort(b.chosen)).any(-1)).tolist():
        first, second = set(a.chosen[row].tolist()), set(b.chosen[row].tolist())
        only_a, only_b = first - second, second - first
        margin = max(side.margin(row, first ^ second) for side in (a, b))
        is_near = bool(margin <= tolerance * max(a.spreads[row], b.spreads[row]))
        flips.append(RouteFlip(name, position, row, (*sorted(only_a),), (*sorted(only_b),), margin, is_near))
    return flips


def group_contest(run: Evidence) -> tuple[Contest, Array]:
    """Return the contest of a `TopGroups` step, and the sums by which it ranks the groups that it kept."""
    groups, keep = vars(run.brick)["groups"], vars(run.brick)["keep"]
    shape = len(run.inputs[0]), groups, Spec.of(run.inputs[0]).shape[1] // groups
    with np.errstate(all="ignore"):
        given, kept = (
            np.sort(widen(each, np.float64).reshape(shape))[..., -2:].sum(-1)
            for each in (run.inputs[0], run.outputs[0])
        )
        chosen = np.argsort(-kept, axis=-1, kind="stable")[:, :keep]
        # The spread stays that of the logits, since a few groups' sums may all be close.
        spreads = Contest.of(run.inputs[0], chosen).spreads
        contest = Contest.of(given.astype(np.float32), chosen)._replace(spreads=spreads)
    return contest, np.take_along_axis(kept, chosen, -1)


def with_ties_settled(run: Evidence) -> Evidence:
    """Return a routing step's run, with the reference's ids where only rounding made the device's differ."""
    logits, (chosen, gates) = widen(run.inputs[0], np.float64), run.outputs
    with np.errstate(all="ignore"):
        right, _ = run.brick.evaluate(logits, *(widen(each, np.float64) for each in run.inputs[1:]))
        found, best = (np.take_along_axis(logits, ids % logits.shape[1], -1) for ids in (chosen, right))
        is_close = np.isclose(found, best, rtol=4 * run.precision.epsilon, atol=0)
    is_valid = (chosen >= 0) & (chosen < logits.shape[1]) & (np.diff(np.sort(chosen), prepend=-1) != 0)
    settled = np.where((is_close & is_valid).all(-1, keepdims=True), right, chosen)
    return replace(run, outputs=(settled, gates))
