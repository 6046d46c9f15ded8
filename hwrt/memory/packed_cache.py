"""Keep tensors on disk as their device lays them out, and map them from there."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
import filelock

from hwrt.config.model import Config
from hwrt.hardware.mapping import Image, MappingDevice
from hwrt.hardware.worker import Worker
from hwrt.memory import packed_file, packed_store
from hwrt.memory.cache_entry import CacheEntry
from hwrt.memory.packed_store import Draft, Key
from hwrt.memory.tensors import Tensors
from hwrt.values.cache import warn_unwritable
from hwrt.values.digests import digest_of_files
from hwrt.values.errors import FileFormatError, InvalidInputError
from hwrt.values.memory import Tensor

logger = logging.getLogger("hwrt")

PATIENCE_S = 600.0
"""How long a process waits for another that is packing the same tensors."""
_POLL_S = 0.02


class CacheContext(NamedTuple):
    """What the cache needs from a runtime."""

    config: Config
    tensors: Tensors
    pool: Worker
    """Threads for reading and writing files."""


@contextlib.asynccontextmanager
async def cached(
    cache: CacheContext, tensors: Mapping[str, Tensor], name: str, sources: Sequence[Path], version: str
) -> AsyncIterator[CacheEntry]:
    entry = CacheEntry(frozenset(tensors.values()))
    layouts = await _layouts(cache, tensors) if cache.config.packed_cache_size else {}
    mappable = {label: tensor for label, tensor in tensors.items() if tensor.device_id in layouts}
    if not mappable:
        yield entry
        return
    with _reading():
        stamps = await cache.pool.call(lambda: _stamps(sources))
        key = await cache.pool.call(lambda: _key_of(name, mappable, sources, version, layouts))
    packing = _Packing(cache, name, key, list(dict.fromkeys(mappable.values())))
    try:
        if path := await packing.map_or_begin():
            entry.path, entry.missing = path, entry.missing.difference(mappable.values())
        yield entry
        if entry.path is None and packing.draft is not None:
            with _reading():
                if stamps != await cache.pool.call(lambda: _stamps(sources)):
                    raise FileFormatError(f"the files of {name} changed while they were read. Try again")
            entry.path = await packing.publish(packing.draft)
    finally:
        packing.close()


class _Packing:
    """Maps one entry, or else writes it once its tensors have been filled and packed."""

    def __init__(self, cache: CacheContext, name: str, key: Key, tensors: Sequence[Tensor]) -> None:
        self._cache, self._name, self._key, self._tensors = cache, name, key, tensors
        self._folder = cache.config.cache_dir / packed_store.FOLDER
        self._fault: str | None = None
        self.draft: Draft | None = None

    async def map_or_begin(self) -> Path | None:
        """Map the entry. Without one, wait for the process that is writing it, or become that process."""
        if path := await self._map():
            return path
        obstacle = None
        try:
            with anyio.fail_after(PATIENCE_S):
                await self._take_draft()
        except TimeoutError:
            logger.warning(
                "another process has been packing %s for %g s, and is not waited for", self._name, PATIENCE_S
            )
        except OSError as error:
            obstacle = error.strerror or str(error)
        if self.draft is not None and (path := await self._map()):
            self.close()  # The others that waited need not wait for this one's programs too.
            return path
        if self._fault is not None:
            logger.warning("%s is packed again, as its entry in %s %s", self._name, self._folder, self._fault)
        if obstacle is not None:
            warn_unwritable(self._cache.config.cache_dir, obstacle)
        return None

    async def publish(self, draft: Draft) -> Path | None:
        """Write the tensors, and map them in place of this process's own copy."""
        cache, tensors = self._cache, self._tensors
        try:
            async with cache.tensors.dependencies.enqueue(set(tensors), set(tensors)):
                images = [await self._expose(tensor) for tensor in tensors]
                limit = cache.config.packed_cache_size
                path, images = await cache.pool.call(partial(draft.publish, images, limit))
                await self._adopt(images)
                return path
        except OSError as error:
            logger.warning(
                "%s cannot be kept in %s (%s), so each process packs its own copy",
                self._name,
                self._folder,
                error.strerror,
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

    async def _map(self) -> Path | None:
        found = await self._cache.pool.call(self._open)
        if found is None:
            return None
        async with self._cache.tensors.dependencies.enqueue(set(self._tensors), set(self._tensors)):
            await self._adopt(found[1])
        return found[0]

    def _open(self) -> tuple[Path, list[Image]] | None:
        try:
            if path := packed_store.find(self._folder, self._key):
                return path, packed_store.open_entry(path, self._key)
            self._fault = packed_store.why_outdated(self._folder, self._key)
        except FileFormatError as error:
            self._fault = str(error)
        except OSError as error:
            self._fault = f"cannot be read ({error.strerror})"
        return None

    async def _expose(self, tensor: Tensor) -> Image:
        supervisor = self._cache.tensors.devices[tensor.device_id]
        assert isinstance(supervisor.device, MappingDevice)
        return await supervisor.call(supervisor.device.expose(tensor.memory))

    async def _adopt(self, images: Sequence[Image]) -> None:
        self._cache.tensors.mark_changed(self._tensors)
        for id in dict.fromkeys(tensor.device_id for tensor in self._tensors):
            supervisor = self._cache.tensors.devices[id]
            assert isinstance(supervisor.device, MappingDevice)
            pairs = zip(self._tensors, images, strict=True)
            await supervisor.call(
                supervisor.device.adopt({t.memory: image for t, image in pairs if t.device_id == id})
            )


async def _layouts(cache: CacheContext, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the layout of each device that holds one of the tensors and can map it."""
    layouts = {}
    for id in dict.fromkeys(tensor.device_id for tensor in tensors.values()):
        supervisor = cache.tensors.devices[id]
        if isinstance(supervisor.device, MappingDevice) and (
            layout := await supervisor.call(supervisor.device.image_layout())
        ):
            layouts[id] = layout
    return layouts


def _key_of(
    name: str,
    tensors: Mapping[str, Tensor],
    sources: Sequence[Path],
    version: str,
    layouts: Mapping[str, str],
) -> Key:
    # Labels that share a tensor share its number.
    numbers = {tensor: number for number, tensor in enumerate(dict.fromkeys(tensors.values()))}
    values = [(label, numbers[tensor], tensor.shape, tensor.dtype.name) for label, tensor in tensors.items()]
    return Key(
        _digest(name)[:12],
        _digest(_our_code(), version, digest_of_files(sources), values),
        _digest(packed_file.FORMAT, [layouts[tensor.device_id] for tensor in numbers]),
    )


@functools.cache
def _our_code() -> str:
    """Two checkouts with one version number may read or round a weight differently."""
    return digest_of_files(sorted(Path(__file__).parents[1].rglob("*.py")))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _stamps(sources: Sequence[Path]) -> list[tuple[int, ...]]:
    return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, sources)]


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"cannot read {error.filename}: {error.strerror}") from None
