"""Find a model's folder or GGUF file: on disk, in a cache, or on the Hugging Face hub."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hwrt import Config, ModelError, Plugin
from hwrt.hub.cache import Snapshot, own_cache, shared_cache
from hwrt.hub.names import ModelName
from hwrt.hub.repository import ask, download_ban, downloading
from hwrt.llm.adapters.adapter import Adapter
from hwrt.llm.adapters.config import ADAPTER_CONFIG
from hwrt.llm.adapters.files import ADAPTER_WEIGHTS, has_adapter
from hwrt.llm.checkpoints.checkpoint import INDEX, ONNX_ADVICE, SINGLE_FILE, has_safetensors
from hwrt.llm.gguf.shards import choose, is_gguf, models_among, part_names
from hwrt.llm.hub.cached_copy import CachedCopy
from hwrt.llm.hub.download import Check, Downloader, is_served
from hwrt.llm.hub.model_files import collect, collect_adapter
from hwrt.llm.hub.names import AdapterName
from hwrt.llm.hub.own_copy import copy_to_own_cache

logger = logging.getLogger("hwrt.llm")


def locate(
    source: str,
    revision: str | None,
    config: Config,
    progress: bool,
    plugins: Iterable[Plugin] = (),
    check: Check = lambda architecture: None,
    adapters: Sequence[Adapter] = (),
    copies: bool = False,
) -> Path:
    """Find a model's files, and download them if necessary.

    A copy that is on disk stays at its commit, so a model never changes unasked.

    Before any weights are downloaded, `check` is called so that the caller can refuse the model too, and
    `adapters` must fit. With `copies`, a model in the user's Hugging Face cache is copied into hwrt's.
    """
    path = Path(os.path.expanduser(source))
    if source.lower().endswith(".onnx") and not os.path.isdir(path):
        raise ModelError(f"{source} is an ONNX file, which has no tokenizer. {ONNX_ADVICE}")
    if source and (os.path.isdir(path) or os.path.isfile(path)):
        if revision is not None:
            raise ModelError(f"{source} is on disk, so it has no revision {revision!r}")
        if path.is_dir() and not (has_safetensors(path) or has_adapter(path)):
            return path / choose(source, files) if models_among(files := _files_in(path)) else path
        return path

    name = ModelName.parse(source, "gguf")
    if is_gguf(source) and not (name and name.file and not os.path.isdir(os.path.dirname(source))):
        raise ModelError(f"there is no file {source}. One on the hub is named as 'owner/model/file.gguf'")
    if not name:
        raise ModelError(f"{source!r} is neither a folder nor a hub name such as 'owner/model'")
    ours = own_cache(config)
    downloader = Downloader(name.repository, revision, ours, progress, list(plugins), check, adapters)
    path = _from_hub(source, name, config, downloader)
    return copy_to_own_cache(path, downloader) if copies else path


def locate_adapter(source: str, config: Config, progress: bool, copies: bool = False) -> Path:
    """Find an adapter's folder as `locate` finds a model's. One of its files may stand for the folder."""
    path = Path(os.path.expanduser(source))
    if is_gguf(source) and not os.path.isdir(path):
        raise ModelError(f"{source} is a GGUF file, and hwrt reads adapters only in the format of PEFT")
    if source and os.path.isdir(path):
        return path
    if os.path.isfile(path) and path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        return path.parent
    if os.path.exists(path) or not (name := AdapterName.parse(source)):
        raise ModelError(f"the adapter {source!r} is neither a folder nor a hub name such as 'owner/adapter'")
    downloader = Downloader(
        *(name.repository, name.revision, own_cache(config), progress),
        collect=functools.partial(collect_adapter, prefix=name.prefix),
        landmarks=[name.prefix + ADAPTER_CONFIG],
    )
    path = _from_hub(source, ModelName(name.repository), config, downloader)
    return copy_to_own_cache(path, downloader) if copies else path


def _from_hub(source: str, name: ModelName, config: Config, downloader: Downloader) -> Path:
    ours, revision = downloader.cache, downloader.revision
    ban = download_ban(config)
    partial: list[CachedCopy] = []
    for cache in (ours, shared_cache()):
        snapshot = Snapshot.at(cache, name.repository, revision)
        # Small files alone are not worth staying at their commit for.
        if snapshot and name.is_bare and (ban or any(snapshot.folder.rglob("*.safetensors"))):
            copy = CachedCopy(snapshot, ours, downloader.collect)
            if copy.folder and (ban or _is_confirmed(copy, ours)):
                return copy.folder
            if copy.folder or copy.missing:
                partial.append(copy)
        with suppress(OSError):
            if downloader.collect is collect and (file := _cached_gguf(name, revision, cache)):
                return file

    fullest = max(partial, key=lambda each: len(each.files), default=None)
    with downloading(source, config, (fullest.snapshot, str(fullest.missing)) if fullest else None):
        # A partial copy is completed at its own commit, which spares the download of its weights.
        commit = next((copy.snapshot.commit for copy in partial if is_served(copy.snapshot)), None)
        folder = downloader.folder(commit) if name.is_bare else None
        if folder is None and downloader.collect is not collect:
            raise ModelError(f"{source} is not on disk, and has no {ADAPTER_CONFIG} on the hub")
        return folder or downloader.gguf(name.tag, name.file)


def _is_confirmed(copy: CachedCopy, ours: Path) -> bool:
    """Ask the hub about the files that a copy was assumed not to need. False if the commit has one of them.

    The answers are noted, so that the hub is asked once. If it gives none, the copy is used as if offline.
    """
    snapshot = copy.snapshot
    if not copy.assumed_absent or (copy.is_vouched_for and not os.access(snapshot.folder, os.W_OK)):
        return True
    try:
        if not is_served(snapshot):
            return True
        for file in sorted(copy.assumed_absent):
            if ask(snapshot.repository, file, snapshot.commit):
                copy.missing = file
                return False
        for file in copy.absent | copy.assumed_absent:
            replace(snapshot, cache=ours).mark_absent(file)
    except Exception as error:
        logger.info("using the cached copy of %s as it is: %r", snapshot.repository, error)
    return True


def _files_in(folder: Path) -> list[str]:
    return [file.name for file in folder.glob("*") if os.path.isfile(file)]


def _cached_gguf(name: ModelName, revision: str | None, cache: Path) -> Path | None:
    for snapshot in Snapshot.all_at(cache, name.repository, revision):
        # A bare name means the safetensors files, unless the hub is known to have none.
        if name.is_bare and (
            snapshot.exists_on_hub(SINGLE_FILE) is not False or snapshot.exists_on_hub(INDEX)
        ):
            continue
        models = [name.file] if name.file else models_among(snapshot.files(), name.tag)
        if len(models) == 1 and all(map(snapshot.holds, part_names(models[0]))):
            return snapshot.folder / models[0]
    return None
