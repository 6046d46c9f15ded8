"""Download a model file by file from one commit, and refuse it before its weights if it cannot run."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from hwrt import Plugin
from hwrt.hub.cache import Snapshot, shared_cache
from hwrt.hub.repository import Repository, ask
from hwrt.llm.adapters.adapter import Adapter
from hwrt.llm.adapters.config import ADAPTER_CONFIG
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.checkpoints.checkpoint import CONFIG, INDEX, SINGLE_FILE, no_weights
from hwrt.llm.checkpoints.formats import check_headers, check_small_files, open_checkpoint
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint
from hwrt.llm.encoders.modules import MODULES
from hwrt.llm.gguf.header import parse_header
from hwrt.llm.gguf.shards import choose, models_among, part_names
from hwrt.llm.hub.model_files import Collect, Source, collect

Check: TypeAlias = Callable[[Architecture | EncoderArchitecture], None]

_FIRST_RANGE = 64 << 10
_LARGEST_RANGE = 4 << 20


def is_served(snapshot: Snapshot) -> bool:
    """Whether the hub still has a cached commit. If not, a mirror would call each of its files absent."""
    from huggingface_hub.errors import RevisionNotFoundError

    held = next(
        (file for file in (CONFIG, MODULES, SINGLE_FILE, ADAPTER_CONFIG) if snapshot.holds(file)), CONFIG
    )
    try:
        return ask(snapshot.repository, held, snapshot.commit) is not None
    except RevisionNotFoundError:
        return False


@dataclass(frozen=True)
class Downloader(Repository):
    """Downloads a model in safetensors or GGUF, or an adapter."""

    plugins: Sequence[Plugin] = ()
    check: Check = lambda architecture: None
    adapters: Sequence[Adapter] = ()
    """Those that the model is to get. It is refused before its weights if one does not fit."""
    collect: Collect = collect
    landmarks: Sequence[str] = (CONFIG, MODULES, ADAPTER_CONFIG)
    """Files of which the repository must have one. The hub's answer about it names the commit."""

    def folder(self, commit: str | None = None) -> Path | None:
        """Return the safetensors model of `commit`, or else of the revision. None if there is none."""
        if commit is None:
            answers = (ask(self.repository, file, self.revision) for file in self.landmarks)
            if (metadata := next(filter(None, answers), None)) is None:
                return None
            commit = metadata.commit_hash
        return self.collect(_Commit(self, self.snapshot(commit)))

    def gguf(self, tag: str | None, file: str | None) -> Path:
        """Return the GGUF model that a tag or a file name picks, or else the repository's only one."""
        if file is None:
            snapshot, file = self._choose(tag)
        else:
            snapshot = self.snapshot(self.metadata(part_names(file)[0], self.revision).commit_hash)
        parts = part_names(file)
        sizes = [self.metadata(part, snapshot.commit).size or 0 for part in parts]
        if sum(sizes) > _FIRST_RANGE and all(sizes):
            headers = (
                parse_header(Path(self.repository, part), _open_remote(snapshot, part, size), size)
                for part, size in zip(parts, sizes, strict=True)
            )
            self.check(check_headers(headers, self.plugins, self.adapters))
        for part in parts:
            self.fetch(snapshot, part, self.progress)
        snapshot.add_reference(self.revision or "main")
        return snapshot.folder / file

    def _choose(self, tag: str | None) -> tuple[Snapshot, str]:
        snapshot, files = self.list_files()
        if tag is None and not models_among(files):
            raise no_weights(self.repository, files)
        file = choose(self.repository, files, tag)
        if tag is None:  # These marks let the bare name find the file offline.
            snapshot.mark_absent(SINGLE_FILE)
            snapshot.mark_absent(INDEX)
        return snapshot, file


class _Commit(Source):
    """A commit on the hub. Each answer is noted in the cache, so that the copy is known to be complete."""

    def __init__(self, downloader: Downloader, snapshot: Snapshot) -> None:
        self.snapshot, self._downloader = snapshot, downloader
        self._other = replace(snapshot, cache=shared_cache())
        self._found: set[str] = set()

    def exists(self, file: str, expected: bool = False) -> bool:
        snapshot = self.snapshot
        if file in self._found or snapshot.holds(file) or self._other.holds(file):
            return True
        if not snapshot.is_marked_absent(file) and ask(snapshot.repository, file, snapshot.commit):
            self._found.add(file)
            return True
        snapshot.mark_absent(file)
        return False

    def fetch(self, file: str) -> None:
        self._downloader.fetch(
            self.snapshot, file, self._downloader.progress and file.endswith(".safetensors")
        )

    def check_settings(self) -> None:
        self._downloader.check(self._open().architecture)

    def check_small_files(self) -> None:
        checkpoint = self._open()
        checkpoint.check_index()
        check_small_files(checkpoint)

    def accept(self) -> None:
        # A model that was refused leaves no reference, so the next attempt sees a corrected commit.
        self.snapshot.add_reference(self._downloader.revision or "main")

    def _open(self) -> Checkpoint | EncoderCheckpoint:
        return open_checkpoint(self.snapshot.folder, self._downloader.plugins, self._downloader.adapters)


class _RemoteFile(io.RawIOBase):
    """Reads a file on the hub from its start, in ranges that grow."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._at = url, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub import constants
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_stream_backoff,
        )

        count = min(len(buffer), max(_FIRST_RANGE, self._at), self._size - self._at)
        if not count:
            return 0
        headers = build_hf_headers() | {
            "Range": f"bytes={self._at}-{self._at + count - 1}",
            "Accept-Encoding": "identity",
        }
        data = bytearray()
        with http_stream_backoff(
            "GET", self._url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf_raise_for_status(response)
            start = 0 if response.status_code == 206 else self._at  # A server may ignore the range.
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= start + count:
                    break
        wanted = data[start : start + count]
        buffer[: len(wanted)] = wanted
        self._at += len(wanted)
        return len(wanted)


def _open_remote(snapshot: Snapshot, file: str, size: int) -> io.BufferedReader:
    from huggingface_hub import hf_hub_url

    url = hf_hub_url(snapshot.repository, file, revision=snapshot.commit)
    return io.BufferedReader(_RemoteFile(url, size), _LARGEST_RANGE)
