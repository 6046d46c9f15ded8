"""Find a model's folder: on disk, in a cache, or on the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Any

from hwrt import Config, ModelError
from hwrt.llm.checkpoint import INDEX, shard_names

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
]


def locate(source: str, revision: str | None, config: Config, progress: bool) -> Path:
    """A copy that is on disk is used without asking the hub, so a model never changes unasked."""
    path = Path(os.path.expanduser(source))
    if source and (os.path.isdir(path) or os.path.isfile(path)):
        if revision is not None:
            raise ModelError(f"{source} is on disk, so it has no revision {revision!r}")
        return path
    if not _HUB_NAME.fullmatch(source):
        raise ModelError(f"{source!r} is neither a folder nor a hub name such as 'owner/model'")

    ours = config.cache_dir / "hub"
    for cache in (ours, None):  # None is the cache that other Hugging Face libraries fill. It is only read.
        if folder := _cached(source, revision, cache):
            return folder
    if config.offline:
        raise ModelError(f"{source} is not a folder and is not in {ours}, and `offline` forbids a download")
    return _download(source, revision, ours, progress)


def _cached(name: str, revision: str | None, cache: Path | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", cache, revision)
        tokenizer = try_to_load_from_cache(name, "tokenizer.json", cache, revision)
        if not isinstance(config, str) or (tokenizer is None and cache is None):
            return None
        folder = Path(config).parent
        return folder if all((folder / shard).exists() for shard in shard_names(folder)) else None
    except (OSError, ValueError):
        return None


def _download(name: str, revision: str | None, cache: Path, progress: bool) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from tqdm import tqdm

    def bar(shown: bool) -> Any:
        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, name: object = None, **options: Any) -> None:
                options["disable"] = not shown
                super().__init__(*args, **options)

        return Bar

    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(
            f"cannot download {name}, as {cache} cannot be made: {error.strerror}. Set cache_dir."
        ) from None
    try:
        # The weights come last, so that a folder which has them is whole.
        folder = Path(
            snapshot_download(
                name, revision=revision, cache_dir=cache, allow_patterns=_SMALL_FILES, tqdm_class=bar(False)
            )
        )
        for shard in shard_names(folder):
            hf_hub_download(name, shard, revision=folder.name, cache_dir=cache, tqdm_class=bar(progress))
    except ModelError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ModelError(
            f"{name} is not a folder, and downloading it failed: {type(error).__name__}: {cause}"
        ) from error
    return folder
