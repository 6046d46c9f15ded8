"""A projection that takes in the norm before it and the residual after it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from hwrt.bricks.arithmetic import Add
from hwrt.bricks.base import Brick, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.experts import ExpertGatedLinear, ExpertLinear
from hwrt.bricks.gated import GatedLinear
from hwrt.bricks.normalization import RmsNorm
from hwrt.bricks.operands import require_floats
from hwrt.bricks.projections import Linear, QkvProjection
from hwrt.bricks.symbol import Symbol
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, DType, float32
from hwrt.values.errors import require
from hwrt.values.spec import Spec

T = TypeVar("T")

PROJECTIONS = (Linear, QkvProjection, GatedLinear, ExpertGatedLinear, ExpertLinear)
"""What a `FusedProjection` may hold, by exact type."""


@dataclass(frozen=True)
class FusedProjection(Brick):
    """`projection(RmsNorm(eps)(x, norm_weight), ...) + residual`, where the norm and the sum are optional.

    Its inputs are the projection's, then the norm's weight if it has an `eps`, and then the residual if it
    `adds_residual`. The residual has the shape of the projection's output, which must be its only one.
    """

    projection: Brick
    eps: float | None = None
    adds_residual: bool = False

    may_round_activations = True

    def split(self, inputs: Sequence[T]) -> tuple[tuple[T, ...], T | None, T | None]:
        """Return the projection's inputs, the norm's weight and the residual."""
        own = list(inputs)
        residual = own.pop() if self.adds_residual else None
        norm_weight = None if self.eps is None else own.pop()
        return tuple(own), norm_weight, residual

    def infer(self, *inputs: Spec) -> Any:
        names = ", ".join(each.__name__ for each in PROJECTIONS)
        require(
            type(self.projection) in PROJECTIONS, f"projection is {self.projection!r}, not one of {names}"
        )
        require(len(inputs) >= 2 + (self.eps is not None) + self.adds_residual, "it has too few inputs")
        outputs, residual = self.projection.output_specs(*self._specs(inputs)), self.split(inputs)[2]
        if residual is not None:
            require_floats(residual=residual)
            require(len(outputs) == 1, f"{self.projection.name} has several outputs, so it takes no residual")
            require(residual.shape == outputs[0].shape, f"residual must be {outputs[0].shape}")
        return outputs if len(outputs) > 1 else outputs[0]

    def reference(self, *inputs: Array) -> Any:
        projected, residual = self.projection.reference(*self._arrays(inputs)), self.split(inputs)[2]
        return projected if residual is None else projected + residual

    def expand(self, *inputs: Symbol) -> Any:
        (x, *rest), norm_weight, residual = self.split(inputs)
        projected = self.projection(x if self.eps is None else RmsNorm(self.eps)(x, norm_weight), *rest)
        return projected if residual is None else Add()(projected, residual)

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return self.projection.later_features(*self.split(inputs)[0])

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        norm = (
            0.0 if self.eps is None else RmsNorm().tolerance(*self._norm_inputs(inputs), precision=precision)
        )
        return norm + self.projection.tolerance(*self._specs(inputs), precision=precision)

    def term_size(self, *inputs: Array) -> Any:
        size: Any = self.projection.term_size(*self._arrays(inputs))
        return size + np.abs(inputs[-1]) if self.adds_residual else size

    def cost(self, *inputs: Spec) -> Cost:
        own, given = self.split(inputs)[0], self._specs(inputs)
        norm = 0 if self.eps is None else RmsNorm().cost(*self._norm_inputs(inputs)).operations
        cost = self.projection.cost(*given)
        operations = cost.operations + norm + self.adds_residual * inputs[-1].size
        return Cost(
            operations,
            cost.bytes + sum(spec.nbytes for spec in (own[0], *inputs[len(own) :])) - given[0].nbytes,
        )

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        own, norm_weight, residual = self.split(inputs)
        norm = [] if norm_weight is None else [norm_weight]
        added = [] if residual is None else [widen(residual, np.float64)]
        for given, index in self.projection.portions(own):
            yield Portion((*given, *norm, *(each[index] for each in added)), index)

    def _norm_inputs(self, inputs: Sequence[T]) -> tuple[T, T]:
        return inputs[0], inputs[-1 - self.adds_residual]

    def _specs(self, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
        """Return the specs that the projection gets."""
        x, *rest = self.split(inputs)[0]
        return x if self.eps is None else RmsNorm(self.eps).output_specs(*self._norm_inputs(inputs))[0], *rest

    def _arrays(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        """Return the arrays that the projection gets."""
        x, *rest = self.split(inputs)[0]
        return x if self.eps is None else RmsNorm(self.eps).reference(*self._norm_inputs(inputs)), *rest
