"""What a Hugging Face cache holds of a repository, and what it records of the files that it does not hold."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path


def shared_cache() -> Path:
    """Return the cache that other Hugging Face libraries fill. hwrt only reads it."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository in one cache. File names are relative to the repository's root."""

    cache: Path
    repository: str
    commit: str

    @staticmethod
    def at(cache: Path, repository: str, revision: str | None) -> "Snapshot | None":
        """Return the snapshot of a branch, tag or commit, if this cache has any of its files."""
        snapshot = Snapshot(cache, repository, revision or "main")
        try:
            if (reference := snapshot.root / "refs" / snapshot.commit).is_file():
                snapshot = replace(snapshot, commit=reference.read_text().strip())
            return snapshot if snapshot.commit.isalnum() and snapshot.folder.is_dir() else None
        except (OSError, ValueError):  # A cache that cannot be read has nothing to offer.
            return None

    @staticmethod
    def containing(path: Path) -> "Snapshot":
        """Return the snapshot that a folder or a file in a cache belongs to."""
        folder = next(each for each in (path, *path.parents) if each.parent.name == "snapshots")
        repository = folder.parents[1].name.removeprefix("models--").replace("--", "/")
        return Snapshot(folder.parents[2], repository, folder.name)

    @property
    def root(self) -> Path:
        return self.cache / f"models--{self.repository.replace('/', '--')}"

    @property
    def folder(self) -> Path:
        return self.root / "snapshots" / self.commit

    def holds(self, file: str) -> bool:
        return os.path.isfile(self.folder / file)

    def is_marked_absent(self, file: str) -> bool:
        """Whether a client asked for the file, and noted that the commit has none."""
        return os.path.isfile(self._absence_mark(file))

    def exists_on_hub(self, file: str) -> bool | None:
        """Whether the commit has the file, or None if this cache does not tell."""
        if self.holds(file) or os.path.islink(self.folder / file):
            return True
        if self.is_marked_absent(file):
            return False
        return None if self._listing is None else file in self._listing

    def references(self) -> list[str]:
        """Return the branches and tags that mean this commit."""
        refs = self.root / "refs"
        files = (file for file in refs.rglob("*") if file.is_file())
        return [
            file.relative_to(refs).as_posix()
            for file in files
            if file.read_bytes().strip() == self.commit.encode()
        ]

    def add_reference(self, revision: str) -> None:
        if revision != self.commit:
            with _written_atomically(self.root / "refs" / revision) as partial:
                partial.write_text(self.commit)

    def mark_absent(self, file: str) -> None:
        mark = self._absence_mark(file)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()

    def take(self, file: str, other: "Snapshot") -> None:
        """Bring a file from another cache, in a way that outlasts that cache."""
        source = (other.folder / file).resolve()
        with _written_atomically(self.folder / file) as partial:
            try:
                os.link(source, partial)
            except OSError:  # The caches are on different file systems, or belong to different users.
                shutil.copyfile(source, partial)

    def _absence_mark(self, file: str) -> Path:
        return self.root / ".no_exist" / self.commit / file

    @cached_property
    def _listing(self) -> frozenset[str] | None:
        """All of the commit's files, which `snapshot_download` keeps."""
        try:
            return frozenset(json.loads((self.root / "trees" / f"{self.commit}.json").read_bytes())["files"])
        except (OSError, ValueError, LookupError, TypeError):
            return None


@contextmanager
def _written_atomically(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
