"""Keep a program's constants on disk as their device lays them out, and map them from there.

Which constants a program has is known only once it is traced, and may depend on its inputs. So an entry holds
each under the checksum of its values, and one that it lacks is copied to the device as usual.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio

from hwrt.hardware.mapping import Image
from hwrt.memory import packed_file
from hwrt.memory.packed_cache import adopt, expose, layout_of
from hwrt.memory.packing import CacheContext, Packing, reading_sources
from hwrt.memory.scope import Origin
from hwrt.values import packed_store
from hwrt.values.digests import digest_of_samples
from hwrt.values.errors import FileFormatError
from hwrt.values.memory import Tensor
from hwrt.values.packed_store import Key, key_of
from hwrt.values.spec import Spec

_SMALLEST = 1 << 14
"""A smaller constant is quicker to copy, and would waste much of its last page."""


class PackedConstants:
    """The entries of one program, one for each kind of device. The contents of `sources` find them."""

    def __init__(self, cache: CacheContext, title: str, sources: Sequence[Path]) -> None:
        self._cache, self._title, self._sources = cache, title, sources
        self._unused: dict[str, dict[str, Image]] = {}
        """By device. An image is given out once, since its device may rearrange it in place."""
        self._opening = anyio.Lock()
        self.path: Path | None = None
        """The entry that was opened or written last."""

    async def take(self, spec: Spec, checksum: int, device_id: str, origin: Origin) -> Tensor | None:
        """Return a tensor that is mapped from the entry, if that has these values."""
        if spec.nbytes < _SMALLEST:
            return None
        async with self._opening:
            if (images := self._unused.get(device_id)) is None:
                images = self._unused[device_id] = await self._open(device_id)
        if (image := images.pop(_label(spec, checksum), None)) is None:
            return None
        tensor = await self._cache.tensors.zeros(spec, device_id, origin)
        await adopt(self._cache.tensors, [tensor], [image])
        return tensor

    def close(self) -> None:
        """Let go of the images that were not taken. The next `take` opens the entry again."""
        self._unused.clear()

    async def keep(self, checksums: Mapping[Tensor, int], device_id: str) -> Path | None:
        """Add a device's constants to its entry, and return the entry if it could be written."""
        owner = self._cache.tensors
        with reading_sources():
            if (key := await self._key(device_id)) is None:
                return None
        tensors = {
            _label(tensor.spec, checksum): tensor
            for tensor, checksum in checksums.items()
            if tensor.device_id == device_id and tensor.spec.nbytes >= _SMALLEST
        }
        images: dict[str, Image] = {}

        def read_if_complete(path: Path) -> object:
            images.update(_read(key, path))
            if tensors.keys() - images.keys():
                raise FileFormatError("lacks some of the weights")
            return None

        packing = Packing(self._cache, self._title, key, read_if_complete)
        try:
            if not (found := await packing.open_or_begin()) and packing.draft is not None:
                async with owner.dependencies.enqueue(set(tensors.values()), set(tensors.values())):
                    images |= {label: await expose(owner, tensor) for label, tensor in tensors.items()}
                    labelled = [Image(x.data, json.dumps([label, x.note])) for label, x in images.items()]
                    write = partial(packed_file.write, key.identity, labelled)
                    size = packed_file.size_of(labelled)
                    found = await packing.publish(size, write, "each process packs its own copy")
        finally:
            packing.close()
        self.path = found[0] if found else self.path
        return found[0] if found else None

    async def _open(self, device_id: str) -> dict[str, Image]:
        folder = self._cache.config.cache_dir / packed_store.FOLDER
        with suppress(OSError):  # The sources may be gone by now.
            has_entries = await self._cache.pool.call(lambda: any(folder.glob("*.packed")))
            if has_entries and (key := await self._key(device_id)):
                packing = Packing(self._cache, self._title, key, partial(_read, key))
                if found := await packing.open():
                    self.path, images = found
                    return images
        return {}

    async def _key(self, device_id: str) -> Key | None:
        cache = self._cache
        if not (cache.config.packed_cache_size and (layout := await layout_of(cache.tensors, device_id))):
            return None
        files = await cache.pool.call(partial(digest_of_samples, self._sources))
        return await cache.pool.call(
            lambda: key_of(files, ("constants", files), (packed_file.FORMAT, layout))
        )


def _label(spec: Spec, checksum: int) -> str:
    return f"{spec} {checksum:032x}"


def _read(key: Key, path: Path) -> dict[str, Image]:
    images = {}
    for data, text in packed_file.read(key.identity, path):
        label, note = json.loads(text)
        images[label] = Image(data, note)
    return images
