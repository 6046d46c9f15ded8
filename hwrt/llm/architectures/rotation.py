"""The angles of rotary embedding for a pass, from the settings of each kind of layer."""

from collections.abc import Iterable, Mapping
from typing import Any

from hwrt import Array
from hwrt.bricks import RopeAngles, Where, scope
from hwrt.bricks.layers import Rotation
from hwrt.llm.architectures.base import FREQUENCIES
from hwrt.llm.architectures.inputs import Batch
from hwrt.llm.architectures.rope import RopeSettings


class Rotations:
    """A model's distinct rope settings. The layers that have the same share their angles."""

    def __init__(self, settings: Iterable[RopeSettings | None], head_size: int) -> None:
        distinct = dict.fromkeys(filter(None, settings))
        self._suffixes = {each: f"_{number}" if number else "" for number, each in enumerate(distinct)}
        self._head_size = head_size

    def frequencies(self) -> dict[str, Array]:
        """Return the constants that `angles` reads."""
        arrays = {}
        for rope, suffix in self._suffixes.items():
            arrays[FREQUENCIES + suffix] = rope.frequencies(self._head_size)
            if rope.short_context:
                arrays[f"{FREQUENCIES}{suffix}_long"] = rope.frequencies(self._head_size, is_long=True)
        return arrays

    def angles(self, weights: Mapping[str, Any], batch: Batch) -> dict[RopeSettings | None, Rotation]:
        return {rope: self._angles(rope, suffix, weights, batch) for rope, suffix in self._suffixes.items()}

    def _angles(self, rope: RopeSettings, suffix: str, weights: Mapping[str, Any], batch: Batch) -> Rotation:
        def tables(suffix: str) -> Any:
            return RopeAngles()(batch.positions, weights[FREQUENCIES + suffix], name=f"rope_angles{suffix}")

        cos, sin = tables(suffix)
        if rope.short_context and batch.lengths is not None:
            long_cos, long_sin = tables(f"{suffix}_long")
            with scope("rope_choice"):
                is_long = (batch.lengths > rope.short_context).reshape(-1, 1)
                cos, sin = Where()(is_long, long_cos, cos), Where()(is_long, long_sin, sin)
        if rope.scale != 1:
            with scope("rope_scale"):
                cos, sin = cos * rope.scale, sin * rope.scale
        is_partial = rope.rotated(self._head_size) < self._head_size
        return Rotation(cos, sin, head_dim=self._head_size if is_partial else None)
