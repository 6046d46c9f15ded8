"""Keep tensors on disk as their device lays them out, and map them from there."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from hwrt.hardware.mapping import Image, MappingDevice
from hwrt.memory import packed_file
from hwrt.memory.cache_entry import CacheEntry
from hwrt.memory.packing import CacheContext, Packing, reading_sources
from hwrt.memory.tensors import Tensors
from hwrt.values.digests import digest_of_files
from hwrt.values.errors import FileFormatError
from hwrt.values.memory import Tensor
from hwrt.values.packed_store import Key, key_of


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
    with reading_sources():
        stamps = await cache.pool.call(lambda: _stamps(sources))
        key = await cache.pool.call(lambda: _key_of(name, mappable, sources, version, layouts))
    packing = Packing(cache, name, key, partial(packed_file.read, key.identity))
    held = list(dict.fromkeys(mappable.values()))
    try:
        if found := await packing.open_or_begin():
            async with cache.tensors.dependencies.enqueue(set(held), set(held)):
                await adopt(cache.tensors, held, found[1])
            entry.path, entry.missing = found[0], entry.missing.difference(held)
            del found
        yield entry
        if entry.path is None and packing.draft is not None:
            with reading_sources():
                if stamps != await cache.pool.call(lambda: _stamps(sources)):
                    raise FileFormatError(f"the files of {name} changed while they were read. Try again")
            entry.path = await _publish(cache.tensors, held, packing, key)
    finally:
        packing.close()


async def _publish(
    owner: Tensors, tensors: Sequence[Tensor], packing: Packing[list[Image]], key: Key
) -> Path | None:
    """Write the tensors, and map them in place of this process's own copy."""
    async with owner.dependencies.enqueue(set(tensors), set(tensors)):
        images = [await expose(owner, tensor) for tensor in tensors]
        size, write = packed_file.size_of(images), partial(packed_file.write, key.identity, images)
        written = await packing.publish(size, write, "each process packs its own copy")
        del images, write  # They would keep this process's own copy alive.
        if written is None:
            return None
        await adopt(owner, tensors, written[1])
        return written[0]


async def expose(owner: Tensors, tensor: Tensor) -> Image:
    supervisor = owner.devices[tensor.device_id]
    assert isinstance(supervisor.device, MappingDevice)
    return await supervisor.call(supervisor.device.expose(tensor.memory))


async def adopt(owner: Tensors, tensors: Sequence[Tensor], images: Sequence[Image]) -> None:
    owner.mark_changed(tensors)
    for id in dict.fromkeys(tensor.device_id for tensor in tensors):
        supervisor = owner.devices[id]
        assert isinstance(supervisor.device, MappingDevice)
        pairs = zip(tensors, images, strict=True)
        await supervisor.call(
            supervisor.device.adopt({t.memory: image for t, image in pairs if t.device_id == id})
        )


async def layout_of(owner: Tensors, device_id: str) -> str | None:
    """Return the layout of a device's images, if it can map any."""
    supervisor = owner.devices[device_id]
    if not isinstance(supervisor.device, MappingDevice):
        return None
    return await supervisor.call(supervisor.device.image_layout())


async def _layouts(cache: CacheContext, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the layout of each device that holds one of the tensors and can map it."""
    ids = dict.fromkeys(tensor.device_id for tensor in tensors.values())
    return {id: layout for id in ids if (layout := await layout_of(cache.tensors, id))}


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
    layout = packed_file.FORMAT, [layouts[tensor.device_id] for tensor in numbers]
    return key_of(name, (version, digest_of_files(sources), values), layout)


def _stamps(sources: Sequence[Path]) -> list[tuple[int, ...]]:
    return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, sources)]
