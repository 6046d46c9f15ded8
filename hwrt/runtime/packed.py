"""Keep tensors on disk as their device lays them out, and map them from there."""

import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import anyio

from hwrt.hardware.mapping import Image, MappingDevice
from hwrt.runtime import packed_file, packed_store
from hwrt.runtime.cache_entry import CacheEntry
from hwrt.runtime.packed_store import Draft, Key
from hwrt.runtime.session import Session
from hwrt.values.cache import warn_unwritable
from hwrt.values.digests import digest_of_files
from hwrt.values.errors import FileFormatError, InvalidInputError
from hwrt.values.memory import Tensor

logger = logging.getLogger("hwrt")

PATIENCE_S = 600.0
"""How long a process waits for another that is packing the same tensors."""
_POLL_S = 0.02


@contextlib.asynccontextmanager
async def cached(
    session: Session, tensors: Mapping[str, Tensor], name: str, sources: Sequence[Path], version: str
) -> AsyncIterator[CacheEntry]:
    entry = CacheEntry(frozenset(tensors.values()))
    layouts = await _layouts(session, tensors) if session.config.packed_cache_size else {}
    mappable = {label: tensor for label, tensor in tensors.items() if tensor.device_id in layouts}
    if not mappable:
        yield entry
        return
    with _reading():
        stamps = await session.guests.call(lambda: _stamps(sources))
        key = await session.guests.call(lambda: _key_of(name, mappable, sources, version, layouts))
    packing = _Packing(session, name, key, list(dict.fromkeys(mappable.values())))
    try:
        if path := await packing.map_or_begin():
            entry.path, entry.missing = path, entry.missing.difference(mappable.values())
        yield entry
        if entry.path is None and packing.draft is not None:
            with _reading():
                if stamps != await session.guests.call(lambda: _stamps(sources)):
                    raise FileFormatError(f"the files of {name} changed while they were read. Try again")
            entry.path = await packing.publish(packing.draft)
    finally:
        packing.close()


class _Packing:
    def __init__(self, session: Session, name: str, key: Key, tensors: Sequence[Tensor]) -> None:
        self._session, self._name, self._key, self._tensors = session, name, key, tensors
        self._folder = session.config.cache_dir / packed_store.FOLDER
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
            warn_unwritable(self._session.config.cache_dir, obstacle)
        return None

    async def publish(self, draft: Draft) -> Path | None:
        """Write the tensors, and map them in place of this process's own copy."""
        session, tensors = self._session, self._tensors
        try:
            async with session.claims.claim(set(tensors), set(tensors)):
                images = [await self._expose(tensor) for tensor in tensors]
                limit = session.config.packed_cache_size
                path, images = await session.guests.call(partial(draft.publish, images, limit))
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
            except BlockingIOError:
                await anyio.sleep(_POLL_S)

    async def _map(self) -> Path | None:
        found = await self._session.guests.call(self._open)
        if found is None:
            return None
        async with self._session.claims.claim(set(self._tensors), set(self._tensors)):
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
        station = self._session.stations[tensor.device_id]
        assert isinstance(station.device, MappingDevice)
        return await station.call(station.device.expose(tensor.memory))

    async def _adopt(self, images: Sequence[Image]) -> None:
        self._session.tensors.mark_changed(self._tensors)
        for id in dict.fromkeys(tensor.device_id for tensor in self._tensors):
            station = self._session.stations[id]
            assert isinstance(station.device, MappingDevice)
            pairs = zip(self._tensors, images, strict=True)
            await station.call(
                station.device.adopt({t.memory: image for t, image in pairs if t.device_id == id})
            )


async def _layouts(session: Session, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Of each device that holds one of the tensors and can map it."""
    layouts = {}
    for id in dict.fromkeys(tensor.device_id for tensor in tensors.values()):
        station = session.stations[id]
        if isinstance(station.device, MappingDevice) and (
            layout := await station.call(station.device.image_layout())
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


@cache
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
