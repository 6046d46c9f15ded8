"""The names of models on the hub."""

import re
from typing import NamedTuple

WORD = r"\w[\w.-]*"


class ModelName(NamedTuple):
    """`owner/model`, and for one of its files `owner/model:TAG` or `owner/model/FILE`."""

    repository: str
    tag: str | None = None
    file: str | None = None

    @staticmethod
    def parse(text: str, suffix: str) -> "ModelName | None":
        """`suffix` is the one that a file must have, such as "gguf"."""
        pattern = rf"({WORD}/{WORD}|{WORD}$)(?::({WORD})|/((?:{WORD}/)*\w[^/\\]*\.(?i:{suffix})))?"
        return ModelName(*found.groups()) if (found := re.fullmatch(pattern, text)) else None

    @property
    def is_bare(self) -> bool:
        return not (self.tag or self.file)
