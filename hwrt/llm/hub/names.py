"""The names of models and adapters on the hub."""

import re
from typing import NamedTuple

_WORD = r"\w[\w.-]*"
_MODEL = re.compile(rf"({_WORD}/{_WORD}|{_WORD}$)(?::({_WORD})|/((?:{_WORD}/)*\w[^/\\]*\.(?i:gguf)))?")
_ADAPTER = re.compile(rf"({_WORD}/{_WORD})((?:/{_WORD})*)(?:@({_WORD}(?:/{_WORD})*))?")


class ModelName(NamedTuple):
    """`owner/model`, and for a GGUF file `owner/model:TAG` or `owner/model/FILE.gguf`."""

    repository: str
    tag: str | None = None
    file: str | None = None

    @staticmethod
    def parse(text: str) -> "ModelName | None":
        return ModelName(*found.groups()) if (found := _MODEL.fullmatch(text)) else None

    @property
    def is_bare(self) -> bool:
        return not (self.tag or self.file)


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
    return ModelName.parse(text) is not None


def is_other_repository(text: str, repository: str) -> bool:
    return is_hub_name(text) and text.casefold() != repository.casefold()
