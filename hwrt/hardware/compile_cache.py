"""Keep the compiled forms of subgraphs in `cache_dir`, beside the packed weights and under their limit."""

import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hwrt.values import packed_store
from hwrt.values.cache import warn_unwritable
from hwrt.values.digests import digest_of_files
from hwrt.values.errors import describe
from hwrt.values.packed_store import Draft, Key, digest, key_of

logger = logging.getLogger("hwrt")
T = TypeVar("T")


class CompileCache:
    """One device's entries. Its calls block, and any number of processes may share the folder.

    An entry is the very file that the backend wrote, so that its SDK can open it by its path. The file's
    checksum is in its name, and is checked at every opening.
    """

    def __init__(self, cache_dir: Path | None = None, limit: int = 0, least_seconds: float = 0.0) -> None:
        """`limit` is for the whole folder, in bytes. What compiles within `least_seconds` is not kept."""
        self._cache_dir, self._limit, self._least_seconds = cache_dir, limit, least_seconds
        self.entries: dict[Path, None] = {}
        """The files that it has opened or written."""

    def get(
        self,
        fingerprint: str,
        version: str,
        compile: Callable[[Path | None], T],
        restore: Callable[[Path], T],
    ) -> T:
        """Return `restore(file)` if the cache has a sound entry, and otherwise `compile(file)`.

        `version` names all else that the compiled form depends on, such as the SDK, its options and the
        hardware. `compile` should write the file that it is given, unless that is `None`.
        """
        if self._cache_dir is None or not self._limit:
            return compile(None)
        folder, key = self._cache_dir / packed_store.FOLDER, key_of("", fingerprint, version)
        refused = packed_store.find(folder, key)
        if found := self._open(folder, key, restore):
            return found[0]
        try:
            # Keys share 256 locks, since the files of those are never removed.
            draft = Draft(folder, key, f"compiled-{digest(key.identity)[:2]}", packed_store.PATIENCE_S)
        except OSError as error:
            start, compiled = time.perf_counter(), compile(None)
            if time.perf_counter() - start >= self._least_seconds and not isinstance(error, TimeoutError):
                warn_unwritable(self._cache_dir, error.strerror or str(error))
            return compiled
        with contextlib.closing(draft):
            is_new = packed_store.find(folder, key) not in (None, refused)  # Another process has made it.
            if is_new and (found := self._open(folder, key, restore)):
                return found[0]
            return self._compile(draft, key, compile)

    def _open(self, folder: Path, key: Key, restore: Callable[[Path], T]) -> tuple[T] | None:
        path = None
        try:
            if (path := packed_store.find(folder, key)) is None:
                return None
            if path.name.startswith(f"{_checksum(path, key)}-"):
                restored = restore(path)
                packed_store.note_use(path)
                self.entries[path] = None
                return (restored,)
            fault = "is damaged or cut short"
        except Exception as error:  # Whatever an SDK makes of a file that it cannot use.
            fault = f"cannot be used ({describe(error)})"
        logger.warning("a subgraph is compiled again, as its entry %s %s", path or folder, fault)
        return None

    def _compile(self, draft: Draft, key: Key, compile: Callable[[Path | None], T]) -> T:
        with contextlib.suppress(OSError):
            draft.path.unlink()  # A writer that died has left it.
        start = time.perf_counter()
        try:
            compiled = compile(draft.path)
        except Exception:
            if not draft.has_filled_the_disk:
                raise
            logger.warning("a compiled subgraph cannot be kept in %s, as the disk is full", draft.path.parent)
            draft.close()
            return compile(None)
        if time.perf_counter() - start >= self._least_seconds and draft.path.is_file():
            try:
                named = key._replace(name=_checksum(draft.path, key))
                self.entries[draft.publish_written(named, self._limit)] = None
            except OSError as error:
                logger.warning(
                    "a compiled subgraph cannot be kept in %s (%s)", draft.path.parent, error.strerror
                )
        return compiled


def _checksum(path: Path, key: Key) -> str:
    return digest(key.identity, digest_of_files([path]))
