"""Open one entry of the cache of packed tensors, or else become the process that writes it."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import anyio
import filelock

from hwrt.config.model import Config
from hwrt.hardware.worker import Worker
from hwrt.memory.tensors import Tensors
from hwrt.values import packed_store
from hwrt.values.cache import warn_unwritable
from hwrt.values.errors import FileFormatError, InvalidInputError
from hwrt.values.packed_store import Draft, Key

logger = logging.getLogger("hwrt")

T = TypeVar("T")

_POLL_S = 0.02


class CacheContext(NamedTuple):
    """What the cache needs from a runtime."""

    config: Config
    tensors: Tensors
    pool: Worker
    """Threads for reading and writing files."""


class Packing(Generic[T]):
    """One entry. `read` opens its file, and raises `FileFormatError` with what is wrong with it."""

    def __init__(self, cache: CacheContext, name: str, key: Key, read: Callable[[Path], T]) -> None:
        self._cache, self._name, self._key, self._read = cache, name, key, read
        self._folder = cache.config.cache_dir / packed_store.FOLDER
        self._fault: str | None = None
        self.draft: Draft | None = None

    async def open(self) -> tuple[Path, T] | None:
        """Open the entry, for a process that will not write it. One that is of no use costs a warning."""
        found = await self._cache.pool.call(self._open)
        if found is None and self._fault is not None:
            logger.warning(
                "%s is packed in memory until it is prepared again, as its entry in %s %s",
                self._name,
                self._folder,
                self._fault,
            )
        return found

    async def open_or_begin(self) -> tuple[Path, T] | None:
        """Open the entry. Without one, wait for the process that is writing it, or become that process."""
        if found := await self._cache.pool.call(self._open):
            return found
        obstacle = None
        try:
            with anyio.fail_after(packed_store.PATIENCE_S):
                await self._take_draft()
        except TimeoutError:
            logger.warning(
                "another process has been packing %s for %g s, and is not waited for",
                self._name,
                packed_store.PATIENCE_S,
            )
        except OSError as error:
            obstacle = error.strerror or str(error)
        if self.draft is not None and (found := await self._cache.pool.call(self._open)):
            self.close()  # The others that waited need not wait for this one's programs too.
            return found
        if self._fault is not None:
            logger.warning("%s is packed again, as its entry in %s %s", self._name, self._folder, self._fault)
        if obstacle is not None:
            warn_unwritable(self._cache.config.cache_dir, obstacle)
        return None

    async def publish(
        self, size: int, write: Callable[[Path, Callable[[], None]], T], otherwise: str
    ) -> tuple[Path, T] | None:
        """Write the entry, as `Draft.publish` does. If that fails, warn of what happens `otherwise`."""
        assert self.draft is not None
        limit = self._cache.config.packed_cache_size
        try:
            return await self._cache.pool.call(partial(self.draft.publish, size, limit, write))
        except OSError as error:
            logger.warning(
                "%s cannot be kept in %s (%s), so %s", self._name, self._folder, error.strerror, otherwise
            )
            return None

    def close(self) -> None:
        draft, self.draft = self.draft, None
        if draft is not None:
            draft.close()

    async def _take_draft(self) -> None:
        while self.draft is None:
            try:
                # On the loop, where no cancellation can come between taking the lock and knowing of it.
                self.draft = Draft(self._folder, self._key)
            except filelock.Timeout:
                await anyio.sleep(_POLL_S)

    def _open(self) -> tuple[Path, T] | None:
        try:
            if path := packed_store.find(self._folder, self._key):
                opened = self._read(path)
                packed_store.note_use(path)
                return path, opened
            self._fault = packed_store.why_outdated(self._folder, self._key)
        except FileFormatError as error:
            self._fault = str(error)
        except OSError as error:
            self._fault = f"cannot be read ({error.strerror})"
        return None


@contextlib.contextmanager
def reading_sources() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"cannot read {error.filename}: {error.strerror}") from None
