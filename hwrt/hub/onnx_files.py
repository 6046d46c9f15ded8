"""Tell from their names whether a source holds an ONNX model, and which of its files is meant."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from hwrt import Config, ModelError
from hwrt.hub.cache import Snapshot, own_cache, shared_cache
from hwrt.hub.names import ModelName
from hwrt.hub.repository import Repository, download_ban

logger = logging.getLogger("hwrt")

_MOST_LISTED = 40
_OTHER_WEIGHTS = (".safetensors", ".gguf")


def is_onnx_file(name: str) -> bool:
    return name.lower().endswith(".onnx")


def files_in(folder: Path) -> list[str]:
    """Return the files of a folder, and of the `onnx` folder in it."""
    files = (*folder.glob("*"), *folder.glob("onnx/*"))
    return [file.relative_to(folder).as_posix() for file in files if os.path.isfile(file)]


def usual_names(tag: str | None) -> list[str]:
    """Return what Optimum and Transformers.js call a model. Such a file is chosen whatever else there is."""
    return [f"{folder}model{f'_{tag}' if tag else ''}.onnx" for folder in ("", "onnx/")]


def candidates(files: Iterable[str], tag: str | None = None) -> list[str]:
    """Return the models that a tag may mean: the one of the usual name, of that name, or with that word."""
    # macOS writes a file of attributes, "._NAME", beside each file on some disks.
    models = sorted(each for each in files if is_onnx_file(each) and not re.search(r"(^|/)\._", each))
    usual = [each for name in usual_names(tag) for each in models if each.lower() == name.lower()]
    if usual or tag is None:
        return usual[:1] or models
    stems = {each: PurePosixPath(each).stem.lower() for each in models}
    word = re.compile(rf"(^|[-._]){re.escape(tag.lower())}($|[-._])")
    named = [each for each, stem in stems.items() if stem == tag.lower()]
    return named or [each for each, stem in stems.items() if word.search(stem)]


def choose(source: str, files: Iterable[str], tag: str | None = None, file: str | None = None) -> str:
    """Return the one model that is meant. Otherwise the error lists those that `source` has."""
    models = sorted(filter(is_onnx_file, files))
    matching = [each for each in models if each == file] if file else candidates(models, tag)
    if len(matching) == 1:
        return matching[0]
    choices = matching or models
    listed = ", ".join(ascii(each)[1:-1] for each in choices[:_MOST_LISTED])
    more = f" and {len(choices) - _MOST_LISTED:,} more" * (len(choices) > _MOST_LISTED)
    fault = file or "ONNX files" + (f" tagged {tag}" if tag else "")
    subject = f"{source} has {len(matching) or 'no'} {fault}"
    raise ModelError(f"{subject}. Name one as {source}/FILE, of: {listed}{more}" if models else subject)


def names_onnx(model: str, config: Config) -> bool:
    """Whether a path, a hub name or a model of the config is for `hwrt.onnx.load` alone.

    A folder or a repository is, if its only weights are in ONNX. The hub is asked where no cache tells.
    """
    named = config.models.get(model.lower())
    if named and named.onnx_keys:
        return True
    source, revision = (named.source, named.revision) if named else (model, None)
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return _has_only_onnx(files_in(path))
    if is_onnx_file(source):
        return True
    name = ModelName.parse(source, "onnx")
    if os.path.exists(path) or name is None or "/" not in name.repository:
        return False
    try:
        return _has_only_onnx(_known_files(name.repository, revision, config))
    except Exception as error:  # The load that follows reports it.
        logger.info("cannot list the files of %s: %r", name.repository, error)
        return False


def _has_only_onnx(files: Iterable[str]) -> bool:
    suffixes = {PurePosixPath(file).suffix.lower() for file in files}
    return ".onnx" in suffixes and suffixes.isdisjoint(_OTHER_WEIGHTS)


def _known_files(repository: str, revision: str | None, config: Config) -> Iterable[str]:
    caches = own_cache(config), shared_cache()
    snapshots = [each for cache in caches for each in Snapshot.all_at(cache, repository, revision)]
    held = [file for each in snapshots for file in each.files()]
    listed = [file for each in snapshots for file in each.listing or ()]
    if listed or download_ban(config) or any(file.lower().endswith(_OTHER_WEIGHTS) for file in held):
        return [*held, *listed]
    return Repository(repository, revision, caches[0], False).list_files()[1]
