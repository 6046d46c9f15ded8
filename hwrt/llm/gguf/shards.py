"""Tell from their names which GGUF files make up a model, and which model is meant."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from hwrt import ModelError

_PART = re.compile(r"(.+)-(\d{5})(-of-(?!00000)(\d{5})\.gguf)", re.IGNORECASE)
_MOST_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """Return all the parts of a model in order, from the name of any of them.

    A whole file is its only part.
    """
    if not (part := _PART.fullmatch(name)):
        return [name]
    stem, _, suffix, count = part.groups()
    return [f"{stem}-{number:05}{suffix}" for number in range(1, int(count) + 1)]


def models_among(files: Iterable[str], tag: str | None = None) -> list[str]:
    """Return the first part of each model whose name has `tag`, such as Q4_K_M, as a word of its own."""
    firsts = {_PART.sub(r"\1-00001\3", file) for file in files if is_gguf(file)}
    # A projector for images and an importance matrix are in GGUF too, and lie beside the models.
    # So does a file of attributes for each, "._NAME", on a disk that macOS has written to.
    names = {file: PurePosixPath(file).name.lower() for file in sorted(firsts)}
    word = re.compile(rf"(^|[-._]){re.escape(tag.lower())}[-.]" if tag else "")
    return [
        file
        for file, name in names.items()
        if word.search(name) and not re.search(r"mmproj|imatrix\.gguf$|^\._", name)
    ]


def choose(source: str, files: Iterable[str], tag: str | None = None) -> str:
    """Return the one model that is meant. Otherwise the error lists those that `source` has."""
    models = models_among(files)
    matching = models_among(models, tag)
    if len(matching) == 1:
        return matching[0]
    listed = ", ".join(ascii(file)[1:-1] for file in (matching or models)[:_MOST_LISTED])
    subject = f"{source} has {len(matching) or 'no'} GGUF models" + (f" tagged {tag}" if tag else "")
    raise ModelError(f"{subject}. Name one as {source}/FILE, of: {listed}" if models else subject)
