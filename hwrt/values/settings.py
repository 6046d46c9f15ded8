"""Validation of settings, with errors that name the key, the value and the nearest valid key."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    SecretStr,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import PydanticCustomError

from hwrt.values.errors import ConfigError

Key = tuple[str, ...]

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Name = Annotated[str, AnyCase]
Names = Annotated[
    tuple[Name, ...],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]


def _whole_size(value: Any) -> Any:
    """Refuse a size that is not a plain number with a unit.

    pydantic would read "4,096 MiB" as 4, and "50%" as 50. It lacks Kubernetes' units, as in "600Mi".
    """
    if isinstance(value, bool) or (
        isinstance(value, str) and not re.fullmatch(r"\s*(\d+(\.\d+)?|\.\d+)\s*[A-Za-z]*\s*", value)
    ):
        raise ValueError('a size is a number of bytes, or text such as "1.5 GiB"')
    return re.sub(r"(?i)([kmgt]i)\s*$", r"\1B", value) if isinstance(value, str) else value


Size = Annotated[ByteSize, BeforeValidator(_whole_size)]


def parse_size(given: object) -> int:
    """Return the bytes of a size as the config takes it, such as "4 GiB". Raise `ValueError` for all else."""
    return int(TypeAdapter(Size).validate_python(given))


_UNEXPANDED = re.compile(
    r"""
      \$\{[A-Za-z_][^}]*\} | \$\([A-Za-z_]\w*\)       # ${KEY} or $(KEY), anywhere
    | (?:^|\s)\$[A-Za-z_]\w*$                         # $KEY as the whole value or its last word
    | [-_:=]\$[A-Z_][A-Z0-9_]{2,}$                    # sk-$KEY
    | (?:^|\s)(?:%[A-Za-z_]\w*%|\$?\{\{.*\}\})$        # %KEY% or {{ key }}
    """,
    re.VERBOSE | re.ASCII,
)


def require_real_secret(text: str) -> None:
    """Refuse what is left when the variable that was to hold a secret is missing or was not expanded."""
    if text.strip().lower() in ("", '""', "''", "bearer", "basic"):
        raise PydanticCustomError("secret", "the secret is empty. Give one, or leave the setting out")
    if _UNEXPANDED.search(text.strip().strip("\"'")):
        raise PydanticCustomError(
            "secret",
            "it looks like a variable that was not expanded. Give the secret itself, "
            "here or in the setting's own HWRT_ variable",
        )


class SettingError(ConfigError):
    """A fault in one setting. `source` is the file or variable that it came from, once that is known."""

    def __init__(self, key: Key, problem: str, source: str | None = None) -> None:
        super().__init__(f"{f'{source}: ' if source else ''}{'.'.join(key)} {problem}")
        self.key, self.problem = key, problem


class Section(BaseModel):
    """A table of settings that refuses unknown keys. A backend's options derive from it."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_stray_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and {bool, Any}.isdisjoint((kind, *get_args(kind))):
            raise ValueError("it is not a switch")
        return value

    @field_validator("*")
    @classmethod
    def _holds_real_secrets(cls, value: Any) -> Any:
        if isinstance(value, SecretStr):
            require_real_secret(value.get_secret_value())
        return value

    @classmethod
    def parse(cls, table: Mapping[str, Any]) -> Self:
        """Validate `table`, and raise a `ConfigError` for its first fault."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise explain(error, cls) from None


def explain(error: ValidationError, model: type[BaseModel]) -> SettingError:
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    # A table in a list of tables is named by its number, from 1. An item in a list of values is shown itself.
    places = (
        fault["loc"][:-1]
        if fault["loc"] and not isinstance(fault["input"], dict) and isinstance(fault["loc"][-1], int)
        else fault["loc"]
    )
    key = tuple(part if isinstance(part, str) else str(part + 1) for part in places)
    if fault["type"] == "extra_forbidden":
        return SettingError(key, f"is not a known key. {suggest(key[-1], _keys_at(model, key[:-1]))}")
    if fault["type"] == "missing":
        return SettingError(key, "is missing")
    is_secret = fault["type"] == "secret" or {"headers", "api_key"} & set(key)
    value = "that" if is_secret else repr(fault["input"])
    return SettingError(key, f"cannot be {value}: {fault['msg'].removeprefix('Value error, ')}")


def suggest(word: str, valid: Iterable[str]) -> str:
    choices = sorted(valid)
    if not choices:
        return "There are none here."
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0)[0]
    return f"The nearest is {nearest!r}, of: {', '.join(choices)}."


def _keys_at(annotation: Any, path: Key) -> Iterable[str]:
    for part in path:
        fields = getattr(annotation, "model_fields", None)
        if part.isdigit() and get_origin(annotation) is tuple:
            annotation = get_args(annotation)[0]
        else:
            annotation = fields[part].annotation if fields else get_args(annotation)[-1]  # a dict's values
    return getattr(annotation, "model_fields", ())
