"""Find a model's folder or GGUF file: on disk, in a cache, or on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hwrt import Config, ModelError, Plugin
from hwrt.llm.checkpoint import INDEX, ONNX_ADVICE, SINGLE_FILE, no_weights, shard_names
from hwrt.llm.encoders import modules
from hwrt.llm.encoders.checkpoint import is_encoder, transformer_folder
from hwrt.llm.gguf.parts import choose, is_gguf, models_among, part_names

_WORD = r"\w[\w.-]*"
_HUB_NAME = re.compile(rf"({_WORD}/{_WORD}|{_WORD}$)(?::({_WORD})|/((?:{_WORD}/)*\w[^/\\]*\.(?i:gguf)))?")
_VOCABULARIES = ("tokenizer.json", "vocab.txt")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
    *modules.TRANSFORMER_SETTINGS,
]


class _Name(NamedTuple):
    """`owner/model`, and for a GGUF file `owner/model:TAG` or `owner/model/FILE.gguf`."""

    repository: str
    tag: str | None
    file: str | None


def locate(
    source: str, revision: str | None, config: Config, progress: bool, plugins: Iterable[Plugin] = ()
) -> Path:
    """A copy that is on disk is used without asking the hub, so a model never changes unasked."""
    path = Path(os.path.expanduser(source))
    if source.lower().endswith(".onnx") and not os.path.isdir(path):
        raise ModelError(f"{source} is an ONNX file, which has no tokenizer. {ONNX_ADVICE}")
    if source and (os.path.isdir(path) or os.path.isfile(path)):
        if revision is not None:
            raise ModelError(f"{source} is on disk, so it has no revision {revision!r}")
        if path.is_dir() and models_among(files := _files_in(path, "*")) and not _has_safetensors(files):
            return path / choose(source, files)
        return path

    found = _HUB_NAME.fullmatch(source)
    if is_gguf(source) and not (found and found[3] and not os.path.isdir(os.path.dirname(source))):
        raise ModelError(f"there is no file {source}. One on the hub is named as 'owner/model/file.gguf'")
    if not found:
        raise ModelError(f"{source!r} is neither a folder nor a hub name such as 'owner/model'")
    name, ours = _Name(*found.groups()), config.cache_dir / "hub"
    for cache in (ours, None):  # None is the cache that other Hugging Face libraries fill. It is only read.
        try:
            if copy := _cached_folder(name, revision, cache) or _cached_gguf(name, revision, cache):
                return copy
        except (OSError, ValueError):
            continue
    is_named = not config.models or any(each.source == source for each in config.models.values())
    absent = (
        f"{source} is not on disk"
        if is_named
        else f"{source} is not a model of the config ({', '.join(config.models)}), is not on disk"
    )
    if config.offline:
        raise ModelError(f"{absent} or in {ours}, and `offline` forbids a download")

    try:
        ours.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(
            f"cannot download {source}, as {ours} cannot be made: {error.strerror}. Set cache_dir."
        ) from None
    try:
        folder = None if name.tag or name.file else _download_folder(name, revision, ours, progress)
        return folder or _download_gguf(name, revision, ours, progress)
    except ModelError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"{absent}, and downloading it failed: {type(error).__name__}: {cause}") from error


def _files_in(folder: Path, pattern: str) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.glob(pattern) if os.path.isfile(file)]


def _has_safetensors(files: list[str]) -> bool:
    return SINGLE_FILE in files or INDEX in files


def _cached_folder(name: _Name, revision: str | None, cache: Path | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    def look_up(file: str) -> Any:
        """A path, or None if nothing is known of the file, or else a mark that the hub has no such file."""
        return try_to_load_from_cache(name.repository, file, cache, revision)

    config, listing = look_up("config.json"), look_up(modules.MODULES)
    found = config if isinstance(config, str) else listing
    if name.tag or name.file or not isinstance(found, str):
        return None
    folder = weights = Path(found).parent
    needed = []
    if is_encoder(folder):
        weights, needed = transformer_folder(folder), _module_files(folder)
        # Another library may have fetched the transformer alone, which would pool in the wrong way.
        if cache is None and not (listing and any((weights / file).exists() for file in _VOCABULARIES)):
            return None
    elif cache is None and look_up("tokenizer.json") is None:
        return None
    files = [*(folder / file for file in needed), *(weights / shard for shard in shard_names(weights))]
    return folder if all(file.exists() for file in files) else None


def _module_files(folder: Path) -> list[str]:
    """Those that the modules after an encoder's transformer cannot do without."""
    listed = modules.read_modules(folder)
    return [
        *(f"{each.folder}/config.json" for each in listed if each.kind in ("Pooling", "Dense")),
        *(f"{each.folder}/{SINGLE_FILE}" for each in listed if each.has_weights),
    ]


def _cached_gguf(name: _Name, revision: str | None, cache: Path | None) -> Path | None:
    """Each download moves a branch to its newest commit, so the copy may lie under an earlier one."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(cache or HF_HUB_CACHE, f"models--{name.repository.replace('/', '--')}")
    reference = root / "refs" / (revision or "main")
    snapshots = [
        root / "snapshots" / (reference.read_text().strip() if reference.exists() else reference.name)
    ]
    if revision is None:
        snapshots += sorted(root.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
    for snapshot in snapshots:
        # A bare name means the safetensors files, unless the hub is known to have none.
        if name.tag or name.file or _absence_mark(snapshot).exists():
            models = [name.file] if name.file else models_among(_files_in(snapshot, "**/*"), name.tag)
            if len(models) == 1 and all((snapshot / part).exists() for part in part_names(models[0])):
                return snapshot / models[0]
    return None


def _download_folder(name: _Name, revision: str | None, cache: Path, progress: bool) -> Path | None:
    """None if the repository has no safetensors files."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError

    def download(files: list[str], revision: str | None) -> Path:
        patterns = list(map(glob.escape, files))
        return Path(
            snapshot_download(
                name.repository,
                revision=revision,
                cache_dir=cache,
                allow_patterns=patterns,
                tqdm_class=_bar(False),
            )
        )

    # The weights come last, so that a folder which has them is whole.
    folder = weights = download([*_SMALL_FILES, modules.MODULES, modules.MODEL_SETTINGS], revision)
    if is_encoder(folder):
        weights = transformer_folder(folder)
        own = [(weights / file).relative_to(folder).as_posix() for file in (*_SMALL_FILES, "vocab.txt")]
        settings = [f"{module.folder}/config.json" for module in modules.read_modules(folder)[1:]]
        download([*own[:-1], *settings, *_module_files(folder)], folder.name)
        if not (weights / "tokenizer.json").exists():
            download(own[-1:], folder.name)
    for shard in shard_names(weights):
        file = (weights / shard).relative_to(folder).as_posix()
        try:
            hf_hub_download(
                name.repository, file, revision=folder.name, cache_dir=cache, tqdm_class=_bar(progress)
            )
        except EntryNotFoundError as error:
            if shard != SINGLE_FILE or not _is_absence(error):
                raise
            mark = _absence_mark(folder)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
            return None
    return folder


def _is_absence(error: Exception) -> bool:
    """A mirror's 404 may lack the hub's error code. The client then reports it as a failure to connect."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)


def _absence_mark(snapshot: Path) -> Path:
    """Where a Hugging Face cache notes that a commit has no safetensors file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / SINGLE_FILE


def _download_gguf(name: _Name, revision: str | None, cache: Path, progress: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    if (file := name.file) is None:
        files = list_repo_files(name.repository, revision=revision)
        if not (name.tag or models_among(files)):
            raise no_weights(name.repository, files)
        file = choose(name.repository, files, name.tag)
    for part in part_names(file):
        path = hf_hub_download(
            name.repository, part, revision=revision, cache_dir=cache, tqdm_class=_bar(progress)
        )
        snapshot = Path(path).parents[part.count("/")]
        revision = snapshot.name  # All parts come from one commit.
    return snapshot / file


def _bar(shown: bool) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, name: object = None, **options: Any) -> None:
            options["disable"] = not shown
            super().__init__(*args, **options)

    return Bar
