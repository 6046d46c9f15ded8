"""Bring a model's files under `cache_dir`, so that a copy of that folder is all that a server needs."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from hwrt import Config, Plugin
from hwrt.llm.checkpoints.finding import find_checkpoint
from hwrt.llm.checkpoints.formats import check_small_files
from hwrt.llm.checkpoints.weights import expected_tensors
from hwrt.llm.load_plan import require_context


def fetch(
    model: str,
    config: Config,
    progress: bool,
    plugins: Iterable[Plugin] = (),
    adapters: Sequence[str] | None = None,
) -> Path:
    """Download a model and its adapters, and return where `load` will find the model.

    What is named by its path stays there. This blocks.
    """
    named = config.models.get(model.lower())
    source, revision = (named.source, named.revision) if named else (model, None)
    if adapters is None:
        adapters = named.adapter if named else ()
    check = partial(require_context, model, named.context if named else None)
    checkpoint = find_checkpoint(source, revision, adapters, config, progress, plugins, check, copies=True)
    # A fault is better found now than by the server.
    check(checkpoint.architecture)
    check_small_files(checkpoint)
    expected_tensors(checkpoint)
    return checkpoint.path
