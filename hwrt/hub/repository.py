"""Ask the hub about a repository, and download its files from one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hwrt import Config, ModelError
from hwrt.hub.cache import Snapshot, own_cache, shared_cache


def download_ban(config: Config) -> str | None:
    """Return the setting that forbids downloads, if one does."""
    from huggingface_hub.constants import HF_HUB_OFFLINE

    return "`offline`" if config.offline else "HF_HUB_OFFLINE" if HF_HUB_OFFLINE else None


@contextmanager
def downloading(source: str, config: Config, partial: tuple[Snapshot, str] | None = None) -> Iterator[None]:
    """Surround the download of a model: refuse it if offline, and turn its failure into a `ModelError`.

    `partial` is a cached copy, with the first file that it lacks.
    """
    ours, absent = own_cache(config), _describe_absence(source, config, partial)
    if ban := download_ban(config):
        where = "" if partial else f" or in {ours}"
        raise ModelError(f"{absent}{where}, and {ban} forbids a download")
    try:
        ours.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(
            f"cannot download {source}, as {ours} cannot be made: {error.strerror}. Set cache_dir."
        ) from None
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"{absent}, and downloading it failed: {type(error).__name__}: {cause}") from error


def _describe_absence(source: str, config: Config, partial: tuple[Snapshot, str] | None) -> str:
    if partial:
        return f"the copy of {source} in {partial[0].cache} lacks {partial[1]}"
    if not config.models or any(source in (each.source, *each.adapter) for each in config.models.values()):
        return f"{source} is not on disk"
    return f"{source} is not a model of the config ({', '.join(config.models)}), is not on disk"


@contextmanager
def copying(theirs: Snapshot, ours: Path, revision: str | None) -> Iterator[Snapshot]:
    """Yield the snapshot in hwrt's cache that files of `theirs` are to be taken into."""
    target = replace(theirs, cache=ours)
    try:
        yield target
        target.add_reference(revision or "main")
    except OSError as error:
        raise ModelError(
            f"cannot copy {theirs.repository} from {theirs.cache} to {ours}: {error.strerror}"
        ) from None


def ask(repository: str, file: str, revision: str | None) -> Any:
    """Return the hub's metadata of a file, or None if the revision has no such file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        return get_hf_file_metadata(hf_hub_url(repository, file, revision=revision))
    except (RepositoryNotFoundError, RevisionNotFoundError):
        raise
    except HfHubHTTPError as error:  # A mirror's 404 may lack the hub's error code.
        if error.response.status_code == 404:
            return None
        raise


@dataclass(frozen=True)
class Repository:
    """Downloads from one repository into `cache`. A file that the shared cache has is taken from there."""

    repository: str
    revision: str | None
    cache: Path
    progress: bool

    def fetch(self, snapshot: Snapshot, file: str, progress: bool) -> None:
        from huggingface_hub import hf_hub_download

        if snapshot.holds(file):
            return
        if (other := replace(snapshot, cache=shared_cache())).holds(file):
            snapshot.take(file, other)
        else:
            hf_hub_download(
                self.repository,
                file,
                revision=snapshot.commit,
                cache_dir=self.cache,
                tqdm_class=_bar(progress),
            )
        if not snapshot.holds(file):
            raise ModelError(
                f"the hub answered with another commit than {snapshot.commit} for {self.repository}/{file}"
            )

    def list_files(self) -> tuple[Snapshot, list[str]]:
        """Return the revision's commit, and all of its files."""
        from huggingface_hub import model_info

        info = model_info(self.repository, revision=self.revision)
        return self.snapshot(info.sha), [each.rfilename for each in info.siblings or ()]

    def metadata(self, file: str, revision: str | None) -> Any:
        if (metadata := ask(self.repository, file, revision)) is None:
            raise FileNotFoundError(f"{self.repository} has no {file}")
        return metadata

    def snapshot(self, commit: str | None) -> Snapshot:
        if not (commit and commit.isalnum()):
            raise ValueError("the answer names no commit, so it is not from a hub. Check HF_ENDPOINT")
        return Snapshot(self.cache, self.repository, commit)


def _bar(shown: bool) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        """The progress bar of a download."""

        def __init__(self, *args: Any, name: object = None, **options: Any) -> None:
            options["disable"] = not shown
            super().__init__(*args, **options)

    return Bar
