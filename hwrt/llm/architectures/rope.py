"""The frequencies of rotary embedding, from a model's config."""

import math
from typing import Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hwrt import Array

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")

_NEEDED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}
_WITHOUT_EFFECT = ("type", "finetuned", "attn_factor", "mrope_section", "mrope_interleaved")
"""transformers reads none of these for a text. Its three positions in multimodal rope are all the same."""
_FROM_GGUF = ("rotary_size", "divisors", "magnitude")


def yarn_magnitude(factor: float, mscale: float = 1) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


class RopeSettings(BaseModel):
    """The base and the scaling of rotary embedding.

    Dynamic scaling starts only past max_position_embeddings, which no sequence reaches, so it is the default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_type: str = "default"
    rope_theta: PositiveFloat = 10_000
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)
    factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveFloat = 1
    attention_factor: PositiveFloat | None = None
    # For llama3.
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    # For yarn, where 0 stands for the default.
    beta_fast: NonNegativeFloat = 0
    beta_slow: NonNegativeFloat = 0
    mscale: NonNegativeFloat = 0
    mscale_all_dim: NonNegativeFloat = 0
    truncate: bool = True
    # For longrope.
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    # As GGUF files give them.
    rotary_size: PositiveInt | None = None
    divisors: tuple[PositiveFloat, ...] = (1,)
    """Of the frequencies, one for all or one for each."""
    magnitude: PositiveFloat | None = None

    @staticmethod
    def gather(config: dict[str, Any], context: object, theta: float, types: tuple[str, ...]) -> Any:
        """Return the settings, from each of the places where versions of transformers have kept them.

        `context` is the model's max_position_embeddings, `theta` its default base, and `types` those that it
        implements.
        """
        # As in transformers, rope_scaling takes the place of rope_parameters, and is not merged into it.
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        table = config.get(key) or {}
        if not isinstance(table, dict | RopeSettings):
            raise ValueError(f"{key} must be an object, not {table!r}")
        kind = table.get("rope_type") or table.get("type") if isinstance(table, dict) else table.rope_type
        kind = "default" if kind == "mrope" else kind
        if kind is not None and kind not in types:
            raise ValueError(f"{key} has the rope_type {kind!r}, and hwrt implements only {', '.join(types)}")
        if isinstance(table, RopeSettings):
            return table
        if kind is None and "factor" in table:
            raise ValueError(f"{key} has a factor but no rope_type")
        if unknown := [name for name in _FROM_GGUF if name in table]:
            raise ValueError(f"{key} has {unknown[0]}, which transformers does not know")

        layers = [{name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}, table]
        settings: dict[str, Any] = {"rope_theta": theta}
        for layer in (*layers, {"rope_type": kind}):
            settings |= {k: v for k, v in layer.items() if v is not None and k not in _WITHOUT_EFFECT}
        if kind in ("llama3", "yarn", "longrope"):
            # Here the top level wins over the table, unlike for rope_theta.
            name = "original_max_position_embeddings"
            original = settings[name] = config.get(name) or settings.get(name, context)
            if (
                kind != "llama3"
                and isinstance(context, int)
                and isinstance(original, int | float)
                and original
            ):
                settings.setdefault("factor", context / original)
        return settings

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if missing := [key for key in _NEEDED.get(self.rope_type, ()) if key not in self.model_fields_set]:
            raise ValueError(f"{self.rope_type} scaling needs {', '.join(missing)}")
        if self.rope_type == "llama3" and self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor is below low_freq_factor")
        if self.rope_type == "yarn" and self.rope_theta <= 1:
            raise ValueError("yarn scaling needs a rope_theta above 1")
        if self.rope_type == "longrope" and self.original_max_position_embeddings < 2:
            raise ValueError("longrope scaling needs an original_max_position_embeddings of at least 2")
        return self

    def rotated(self, head_size: int) -> int:
        """Return how many of a head's values are rotated."""
        return self.rotary_size or int(head_size * self.partial_rotary_factor)

    def require_fit(self, head_size: int) -> None:
        if (size := self.rotated(head_size)) % 2 or not size:
            cause = "head_dim is" if size == head_size else "partial_rotary_factor leaves"
            raise ValueError(f"{cause} {size}, but rotary embedding needs pairs of values")
        if self.rope_type == "longrope" and not len(self.short_factor) == len(self.long_factor) == size // 2:
            raise ValueError(f"short_factor and long_factor must each have {size // 2} values")

    @property
    def short_context(self) -> int | None:
        """The longest sequence that has LongRoPE's short factors, if longer ones have others."""
        differs = self.rope_type == "longrope" and self.short_factor != self.long_factor
        return int(self.original_max_position_embeddings) if differs else None

    @property
    def scale(self) -> float:
        """What the cosines and the sines are multiplied by."""
        if self.magnitude or self.rope_type not in ("yarn", "longrope"):
            return self.magnitude or 1
        if self.attention_factor:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return yarn_magnitude(self.factor, self.mscale) / yarn_magnitude(self.factor, self.mscale_all_dim)
        return yarn_magnitude(self.factor)

    def frequencies(self, head_size: int, is_long: bool = False) -> Array:
        """Return the radians per position for each pair of a head, in a short sequence or a long one."""
        size = self.rotated(head_size)
        frequencies = self.rope_theta ** -(np.arange(0, size, 2) / size)
        # Pairs that turn often within the trained context are kept, slow ones are stretched, the rest blend.
        kept: Any = 1
        if self.rope_type == "linear":
            kept = 0
        elif self.rope_type == "llama3":
            turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
            kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        elif self.rope_type == "yarn":
            kept = self._kept_by_yarn(size)
        elif self.rope_type == "longrope":
            frequencies = frequencies / np.array(self.long_factor if is_long else self.short_factor)
        return np.asarray(frequencies * (kept + (1 - kept) / self.factor) / self.divisors, np.float32)

    def _kept_by_yarn(self, size: int) -> Array:
        """YaRN blends along the pairs, between those that turn `beta_fast` and `beta_slow` times."""
        turns = np.array([self.beta_fast or 32, self.beta_slow or 1])
        first, last = np.log(self.original_max_position_embeddings / (2 * np.pi * turns)) * (
            size / 2 / math.log(self.rope_theta)
        )
        if self.truncate:
            first, last = np.floor(first), np.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        kept: Array = 1 - np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
        return kept
