"""The keys of `rank_pattern` and `alpha_pattern`, which are regular expressions from an untrusted file."""

import re
from collections.abc import Mapping
from typing import Generic, TypeVar

from pydantic_core import SchemaError, SchemaValidator, core_schema

MAX_EXPRESSIONS = 256
MAX_LENGTH = 1024

_PLAIN = re.compile(r"[\w.]+")
T = TypeVar("T")


class Patterns(Generic[T]):
    """Values by module. As in PEFT, the first key that matches the end of a module's name counts.

    Python's `re` can take exponential time, so expressions go to pydantic's engine, which cannot.
    """

    def __init__(self, values: Mapping[str, T]) -> None:
        self._values = list(values.values())
        self._plain: dict[str, int] = {}
        self._expressions: dict[int, SchemaValidator] = {}
        for place, key in enumerate(values):
            if _PLAIN.fullmatch(plain := key.removeprefix("^").replace(r"\.", ".")):
                self._plain.setdefault("^" * key.startswith("^") + plain, place)
            elif len(self._expressions) == MAX_EXPRESSIONS:
                raise ValueError(f"it has more than {MAX_EXPRESSIONS} regular expressions")
            else:
                self._expressions[place] = _compiled(key)

    def get(self, module: str, default: T) -> T:
        parts = module.split(".")
        endings = [f"^{module}", *(".".join(parts[start:]) for start in range(len(parts)))]
        places = [self._plain[ending] for ending in endings if ending in self._plain]
        places += [place for place, each in self._expressions.items() if each.isinstance_python(module)]
        return self._values[min(places)] if places else default


def _compiled(key: str) -> SchemaValidator:
    if len(key) > MAX_LENGTH:
        raise ValueError(f"a key is longer than {MAX_LENGTH:,} characters")
    try:
        return SchemaValidator(
            core_schema.str_schema(pattern=rf"^(.*\.)?({key})$", regex_engine="rust-regex")
        )
    except SchemaError:
        raise ValueError(
            f"{key!r:.80} is not a regular expression, or has a look-around or a back reference"
        ) from None
