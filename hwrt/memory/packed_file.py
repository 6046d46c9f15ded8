"""One entry of the cache of packed tensors.

header     the magic bytes, the format, and the length of the index
index      JSON: the size and the note of each image
images     each from the start of a page
checksum   XXH3-128 of the entry's key and all of the above, which is checked at every opening
"""

import contextlib
import json
import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from hwrt.hardware.mapping import Image
from hwrt.values.dtypes import Array
from hwrt.values.errors import FileFormatError

FORMAT = 1

_MAGIC = b"hwrtpack"
_HEADER = struct.Struct("<8sIQ")
_CHECKSUM_BYTES = 16
_PAGE = 4096
_HUGE_PAGE = 2 << 20


def size_of(images: Sequence[Image]) -> int:
    return sum(map(len, _pieces(images))) + _CHECKSUM_BYTES


def write(key: str, images: Sequence[Image], path: Path, check_wanted: Callable[[], None]) -> list[Image]:
    """Write an entry, and map it.

    It is not synced to the disk: what a power cut spoils fails its checksum, and is packed again.
    """
    checksum = xxh3_128(key.encode())
    with path.open("r+b") as file:
        for block in _in_huge_pages(_pieces(images)):
            check_wanted()
            checksum.update(block.data)
            file.write(block.data)
        file.write(checksum.digest())
        file.flush()
        # Reading it back to check it would hold the tensors twice, as the caller still has its own.
        return images_in(map_file(file.fileno()))


def read(key: str, path: Path) -> list[Image]:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < _HEADER.size + _CHECKSUM_BYTES:
            raise FileFormatError("is cut short")
        mapping = map_file(file.fileno())
    checksum = xxh3_128(key.encode())
    checksum.update(memoryview(mapping)[:-_CHECKSUM_BYTES])
    magic, format, _ = _HEADER.unpack_from(mapping)
    if (magic, format, checksum.digest()) != (_MAGIC, FORMAT, mapping[-_CHECKSUM_BYTES:]):
        raise FileFormatError("is damaged or cut short")
    return images_in(mapping)


def map_file(descriptor: int) -> mmap.mmap:
    """Map an entry into memory. All processes share its pages, except for those that one of them writes."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def images_in(mapping: mmap.mmap) -> list[Image]:
    content, images = np.frombuffer(mapping, np.uint8), []
    at = _HEADER.size + _HEADER.unpack_from(mapping)[-1]
    for size, note in json.loads(mapping[_HEADER.size : at]):
        at += -at % _PAGE
        images.append(Image(content[at : at + size], note))
        at += size
    return images


def _pieces(images: Sequence[Image]) -> Iterator[Array]:
    index = json.dumps([(len(image.data), image.note) for image in images]).encode()
    head = np.frombuffer(_HEADER.pack(_MAGIC, FORMAT, len(index)) + index, np.uint8)
    for piece in (head, *(image.data for image in images)):
        yield piece
        yield np.zeros(-len(piece) % _PAGE, np.uint8)


def _in_huge_pages(pieces: Iterable[Array]) -> Iterator[Array]:
    """Regroup the bytes into huge pages.

    A file that is written in those is cached and can be mapped in them.
    """
    block, filled = np.empty(_HUGE_PAGE, np.uint8), 0
    for piece in pieces:
        while len(piece):
            count = min(len(piece), _HUGE_PAGE - filled)
            block[filled : filled + count] = piece[:count]
            piece, filled = piece[count:], (filled + count) % _HUGE_PAGE
            if not filled:
                yield block
    yield block[:filled]
