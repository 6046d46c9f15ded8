"""What a Hugging Face cache holds of a repository, and what it records of the files that it does not hold."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hwrt import Config


def own_cache(config: Config) -> Path:
    """Return the cache that hwrt downloads into."""
    return config.cache_dir / "hub"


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
    def all_at(cache: Path, repository: str, revision: str | None) -> "list[Snapshot]":
        """Return the snapshots in which a single file of a revision may lie, the newest first.

        Each download moves a branch to its newest commit, so a file may lie under an earlier one.
        """
        snapshots = list(filter(None, [Snapshot.at(cache, repository, revision)]))
        if revision is None:
            folders = Snapshot(cache, repository, "main").folder.parent.glob("*")
            newest_first = sorted(folders, key=os.path.getmtime, reverse=True)
            others = (Snapshot(cache, repository, folder.name) for folder in newest_first)
            snapshots += [
                each for each in others if not each.references()
            ]  # Not another branch's or a tag's.
        return snapshots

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

    def files(self) -> list[str]:
        """Return the files that it holds."""
        found = (file for file in self.folder.rglob("*") if os.path.isfile(file))
        return [file.relative_to(self.folder).as_posix() for file in found]

    def is_marked_absent(self, file: str) -> bool:
        """Whether a client asked for the file, and noted that the commit has none."""
        return os.path.isfile(self._absence_mark(file))

    def exists_on_hub(self, file: str) -> bool | None:
        """Whether the commit has the file, or None if this cache does not tell."""
        if self.holds(file) or os.path.islink(self.folder / file):
            return True
        if self.is_marked_absent(file):
            return False
        return None if self.listing is None else file in self.listing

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

    def note_listing(self, files: Iterable[str]) -> None:
        with _written_atomically(self.root / "listings" / f"{self.commit}.json") as partial:
            partial.write_text(json.dumps({"files": sorted(files)}))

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
    def listing(self) -> frozenset[str] | None:
        """All of the commit's files, if `snapshot_download` or `note_listing` has kept them."""
        for folder in ("trees", "listings"):
            with suppress(OSError, ValueError, LookupError, TypeError):
                return frozenset(
                    json.loads((self.root / folder / f"{self.commit}.json").read_bytes())["files"]
                )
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
