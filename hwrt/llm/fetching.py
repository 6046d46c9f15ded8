"""Bring a model's files under `cache_dir`, so that a copy of that folder is all that a server needs."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from hwrt import Config, ModelError, Plugin
from hwrt.llm import hub
from hwrt.llm.formats import open_checkpoint

_SMALL_SUFFIXES = (".json", ".jinja")


def fetch(model: str, config: Config, progress: bool, plugins: Iterable[Plugin] = ()) -> Path:
    """Where `load` will find the model. One that is named by its path stays there. It blocks."""
    named = config.models.get(model.lower())
    source, revision = (named.source, named.revision) if named else (model, None)
    path, ours = hub.locate(source, revision, config, progress), config.cache_dir / "hub"
    checkpoint = open_checkpoint(path, plugins)
    checkpoint.list_tensors()  # A damaged file is better found now than by the server.
    if os.path.exists(os.path.expanduser(source)) or path.is_relative_to(ours):
        return path
    # It is in the user's Hugging Face cache, which an image does not have.
    snapshot = next(folder for folder in (path, *path.parents) if folder.parent.name == "snapshots")
    theirs = snapshot.parents[2]
    small = [file for file in snapshot.iterdir() if file.suffix in _SMALL_SUFFIXES]
    references = [file for file in (snapshot.parents[1] / "refs").rglob("*") if file.is_file()]
    references = [file for file in references if file.read_text().strip() == snapshot.name]
    absences = [
        file for file in (snapshot.parents[1] / ".no_exist" / snapshot.name).glob("*") if file.is_file()
    ]
    try:
        # The weights come last, so that a folder which has them is whole.
        for file in dict.fromkeys([*references, *absences, *small, *checkpoint.files()]):
            _copy(file, ours / file.relative_to(theirs))
    except OSError as error:
        raise ModelError(f"cannot copy {source} from {theirs} to {ours}: {error.strerror}") from None
    return ours / path.relative_to(theirs)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        shutil.copyfile(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
