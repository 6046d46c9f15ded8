"""The names of adapters on the hub, and of the models that they are for."""

import re
from typing import NamedTuple

from hwrt.hub.names import WORD, ModelName

_ADAPTER = re.compile(rf"({WORD}/{WORD})((?:/{WORD})*)(?:@({WORD}(?:/{WORD})*))?")


class AdapterName(NamedTuple):
    """`owner/adapter`, which `/FOLDER` and `@REVISION` may follow."""

    repository: str
    prefix: str
    """Its folder in the repository with a slash after it, or nothing."""
    revision: str | None

    @staticmethod
    def parse(text: str) -> "AdapterName | None":
        found = _ADAPTER.fullmatch(text)
        return AdapterName(found[1], f"{found[2]}/"[1:], found[3]) if found else None


def is_hub_name(text: str) -> bool:
    return ModelName.parse(text, "gguf") is not None


def is_other_repository(text: str, repository: str) -> bool:
    return is_hub_name(text) and text.casefold() != repository.casefold()
