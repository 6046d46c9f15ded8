"""The choice of each row's experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.normalization import Softmax
from hwrt.bricks.operands import require_floats
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec

NO_EXPERT = -1

_LEAST_SUM = 1e-20
"""Added to the sum of the chosen scores, so that scores of zero give weights of zero."""


@dataclass(frozen=True)
class TopKRouter(Brick):
    """Each row's `k` experts of the highest logits, best first, and their gate weights.

    A tie goes to the lower id. The weights are a softmax over the chosen logits, or over all of them
    unless `normalize`. A row with a NaN among its logits has no expert, and weights of NaN.

    With `scores`, the logits only choose. The weights are then the chosen experts' scores, which `normalize`
    divides by their sum plus 1e-20.
    """

    k: int
    normalize: bool = True

    def infer(self, logits: Spec, scores: Spec | None = None) -> tuple[Spec, Spec]:
        require_floats(logits=logits, scores=scores)
        require(logits.ndim == 2, f"logits must be (rows, experts), but are {logits}")
        require(scores is None or scores.shape == logits.shape, "scores must have the shape of the logits")
        rows, count = logits.shape
        require(
            isinstance(self.k, Integral) and 1 <= self.k <= count,
            f"k must be from 1 to the {count} experts, not {self.k!r}",
        )
        return Spec((rows, self.k), "int32"), Spec((rows, self.k))

    def reference(self, logits: Array, scores: Array | None = None) -> tuple[Array, Array]:
        experts = np.argsort(-logits, axis=-1, kind="stable")[:, : self.k]
        if scores is not None:
            gates = np.take_along_axis(scores, experts, -1)
            gates = gates / (gates.sum(-1, keepdims=True) + _LEAST_SUM) if self.normalize else gates
        elif self.normalize:
            gates = Softmax().reference(np.take_along_axis(logits, experts, -1))
        else:
            gates = np.take_along_axis(Softmax().reference(logits), experts, -1)
        is_void = np.isnan(logits).any(-1, keepdims=True)
        return np.where(is_void, NO_EXPERT, experts).astype(np.int32), np.where(is_void, np.nan, gates)

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return ("scores",) if inputs[1:] else ()

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[1]

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(16 * (self.k + 4) * inputs[0].size, super().cost(*inputs).bytes)


@dataclass(frozen=True)
class TopGroups(Brick):
    """Keep each row's logits in its `keep` best groups of experts, and set the others to -inf.

    The experts are `groups` equal runs of neighbours. A group ranks by the sum of its two highest logits,
    taken in float64, and a tie goes to the lower group. A row with a NaN, or with such a sum that is NaN,
    becomes all NaN.
    """

    groups: int
    keep: int

    def infer(self, logits: Spec) -> Spec:
        require_floats(logits=logits)
        require(logits.ndim == 2, f"logits must be (rows, experts), but are {logits}")
        groups, keep, count = self.groups, self.keep, logits.shape[1]
        require(
            isinstance(groups, Integral) and 0 < 2 * groups <= count and count % groups == 0,
            f"{count} experts do not make {groups!r} equal groups of at least two",
        )
        require(
            isinstance(keep, Integral) and 1 <= keep <= groups,
            f"keep must be from 1 to the {groups} groups, not {keep!r}",
        )
        return Spec(logits.shape)

    def reference(self, logits: Array) -> Array:
        grouped = logits.reshape(len(logits), self.groups, logits.shape[1] // self.groups)
        sums = np.sort(grouped, -1)[..., -2:].sum(-1, dtype=np.float64)  # NumPy sorts a NaN last.
        ranks = np.argsort(np.argsort(-sums, -1, kind="stable"), -1)
        kept = np.where(ranks[..., None] < self.keep, grouped, -np.inf).reshape(logits.shape)
        return np.where(np.isnan(sums).any(-1, keepdims=True), np.nan, kept)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(16 * inputs[0].size, super().cost(*inputs).bytes)
