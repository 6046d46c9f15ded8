"""Bring a model's files under `cache_dir`, so that a copy of that folder is all that a server needs."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from hwrt import Config, ModelError, Plugin
from hwrt.llm import hub
from hwrt.llm.checkpoints.checkpoint import INDEX, SINGLE_FILE
from hwrt.llm.checkpoints.formats import check_small_files, open_checkpoint
from hwrt.llm.checkpoints.weights import expected_tensors
from hwrt.llm.hub.cache import Snapshot
from hwrt.llm.hub.cached_copy import CachedCopy
from hwrt.llm.load_plan import require_context


def fetch(model: str, config: Config, progress: bool, plugins: Iterable[Plugin] = ()) -> Path:
    """Download a model, and return where `load` will find it.

    One that is named by its path stays there. This blocks.
    """
    named = config.models.get(model.lower())
    source, revision = (named.source, named.revision) if named else (model, None)
    check = partial(require_context, model, named.context if named else None)
    path, ours = hub.locate(source, revision, config, progress, plugins, check), config.cache_dir / "hub"
    # A fault is better found now than by the server.
    checkpoint = open_checkpoint(path, plugins)
    check(checkpoint.architecture)
    check_small_files(checkpoint)
    expected_tensors(checkpoint)
    if os.path.exists(os.path.expanduser(source)) or path.is_relative_to(ours):
        return path

    # It is in the user's Hugging Face cache, which an image does not have.
    theirs = Snapshot.containing(path)
    if path.is_dir():
        copy = CachedCopy(theirs, ours)
        files, absent = list(copy.files), copy.absent
    else:
        files = [file.relative_to(theirs.folder).as_posix() for file in checkpoint.files()]
        has_none = theirs.exists_on_hub(SINGLE_FILE) is False and not theirs.exists_on_hub(INDEX)
        absent = {SINGLE_FILE, INDEX} if has_none else set()
    target = replace(theirs, cache=ours)
    try:
        for file in absent:
            target.mark_absent(file)
        for file in files:
            target.take(file, theirs)
        target.add_reference(revision or "main")
    except OSError as error:
        raise ModelError(f"cannot copy {source} from {theirs.cache} to {ours}: {error.strerror}") from None
    return target.folder / path.relative_to(theirs.folder)
