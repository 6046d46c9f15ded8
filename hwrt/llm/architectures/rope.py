"""The frequencies of rotary embedding, from a model's config."""

from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, model_validator

from hwrt import Array

_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class RopeSettings(BaseModel):
    """The base and the scaling of rotary embedding."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_type: str = "default"
    rope_theta: PositiveFloat = 10_000
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveFloat = 1
    divisors: tuple[PositiveFloat, ...] = (1,)
    """Of the frequencies, one for all or one for each. GGUF files give their scaling so."""

    @staticmethod
    def gather(config: dict[str, Any], context: object) -> dict[str, Any]:
        """Return the settings, from each of the places where versions of transformers have kept them.

        `context` is the model's max_position_embeddings.
        """
        # As in transformers, rope_scaling takes the place of rope_parameters, and is not merged into it.
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        table = config.get(key) or {}
        if not isinstance(table, dict):
            raise ValueError(f"{key} must be an object, not {table!r}")
        kind = table.get("rope_type") or table.get("type")
        if kind not in (None, "default", "llama3"):
            raise ValueError(f"{key} has the rope_type {kind!r}, and hwrt implements only default and llama3")
        if kind is None and "factor" in table:
            raise ValueError(f"{key} has a factor but no rope_type")
        settings = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        settings |= {
            name: value for name, value in (table | {"rope_type": kind}).items() if value is not None
        }
        settings.pop("type", None)
        if "divisors" in settings:
            raise ValueError("rope_parameters has divisors, which transformers does not know")
        if (share := settings.pop("partial_rotary_factor")) not in (None, 1):
            raise ValueError(f"partial_rotary_factor is {share!r}, which hwrt does not implement")
        if kind == "llama3":
            # Here the top level wins over the table, unlike for rope_theta.
            name = "original_max_position_embeddings"
            settings[name] = config.get(name) or settings.get(name, context)
        return {key: value for key, value in settings.items() if value is not None}

    @model_validator(mode="after")
    def _check_llama3(self) -> Self:
        if self.rope_type == "llama3":
            if missing := [key for key in _LLAMA3_KEYS if key not in self.model_fields_set]:
                raise ValueError(f"llama3 scaling needs {', '.join(missing)}")
            if self.high_freq_factor < self.low_freq_factor:
                raise ValueError("high_freq_factor is below low_freq_factor")
        return self

    def frequencies(self, head_size: int) -> Array:
        """Return the radians per position for each pair of a head."""
        frequencies = self.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
        if self.rope_type == "llama3":
            # Pairs that turn often within the trained context stay, slow ones are stretched, the rest blend.
            turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
            kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
            frequencies = frequencies * (kept + (1 - kept) / self.factor)
        return np.divide(frequencies, self.divisors).astype(np.float32)
