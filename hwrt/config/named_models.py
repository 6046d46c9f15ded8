"""The tables of the config that name models."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from hwrt.values.settings import AnyCase, Name, Section, Size

_LANGUAGE_KEYS = (
    *("adapter", "weights", "context", "cache_tokens"),
    *("expert_memory", "expert_policy", "expert_routes"),
)
_ONNX_KEYS = ("outputs", "initializers", "as_inputs", "seed")


def _one_or_many(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names) or "" in names:
        raise ValueError("a name is empty, or is there twice")
    return names


def _numbers(given: Any) -> Any:
    """Check an initializer's value. Text, as a variable gives, stands for one number or boolean."""
    if isinstance(given, dict):
        raise ValueError('a name with a dot needs quotes, as in "head.bias" = 0')
    try:
        if isinstance(given, str):
            text = given.strip().lower()
            if text in ("true", "false"):
                return text == "true"
            return int(text) if text.lstrip("+-").isdigit() else float(text)
        if (array := np.asarray(given)).dtype.kind in "biuf":
            return array.tolist()
    except ValueError:
        pass
    raise ValueError("it is a number, a boolean, or a list of those whose rows have one length")


Names = Annotated[tuple[str, ...], BeforeValidator(_one_or_many), AfterValidator(_distinct)]


class ModelSettings(Section):
    """A `[models.NAME]` table: what `hwrt.llm.load` or `hwrt.onnx.load` loads for that name, and how."""

    source: str = Field(min_length=1)
    revision: str | None = None
    adapter: Annotated[tuple[str, ...], BeforeValidator(_one_or_many)] = ()
    weights: Annotated[Literal["float32", "float16", "bfloat16", "q8_0", "q4_0"], AnyCase] | None = None
    context: PositiveInt | None = None
    cache_tokens: PositiveInt | None = None
    device: Name | None = None
    expert_memory: Size | None = None
    expert_policy: str | None = Field(None, min_length=1)
    expert_routes: str | None = Field(None, min_length=1)
    outputs: Names | None = None
    initializers: dict[str, Annotated[Any, BeforeValidator(_numbers)]] = Field(default_factory=dict)
    as_inputs: Names = ()
    seed: int | None = Field(None, ge=0, lt=2**64)

    @property
    def language_keys(self) -> list[str]:
        """The keys that are set, of those that only a language model or an encoder takes."""
        return [key for key in _LANGUAGE_KEYS if getattr(self, key) not in (None, ())]

    @property
    def onnx_keys(self) -> list[str]:
        """The keys that are set, of those that only an ONNX model takes."""
        return [key for key in _ONNX_KEYS if getattr(self, key) not in (None, (), {})]

    @model_validator(mode="before")
    @classmethod
    def _is_one_table(cls, given: Any) -> Any:
        if isinstance(given, str):
            raise ValueError('a model is a table, with source = "..." under [models.NAME]')
        # A table that is a misspelling of `initializers` gets the error for an unknown key.
        if isinstance(given, dict) and any(
            isinstance(value, dict) and key not in cls.model_fields and not key.startswith("initial")
            for key, value in given.items()
        ):
            raise ValueError('a name with a dot needs quotes, as in [models."bge-v1.5"]')
        return given

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.onnx_keys and self.language_keys:
            raise ValueError(f"{self.onnx_keys[0]} is for an ONNX model, and {self.language_keys[0]} is not")
        if self.outputs == ():
            raise ValueError("outputs is empty. Name at least one, or leave it out for the file's own")
        if both := sorted(self.initializers.keys() & self.as_inputs):
            raise ValueError(f"{both[0]!r} is in both initializers and as_inputs. Choose one")
        return self
