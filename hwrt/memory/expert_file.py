"""An entry of the cache that holds packed experts. It is read an expert at a time, past the page cache.

header     the magic bytes, the format, and the length of the index
index      JSON: its own inode, a digest of the paths that it was packed from, and the stamps of those files
checksums  XXH3-64 of each expert, which is checked whenever that is read
checksum   XXH3-128 of the entry's key and all of the above, which is checked at every opening
experts    layer by layer. An expert's part of each stack starts on a page.
"""

import json
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, product
from pathlib import Path

import numpy as np
from xxhash import xxh3_64, xxh3_128

from hwrt.hardware.experts.types import ExpertLayer
from hwrt.values.direct_io import ALIGNMENT, DirectFile, Stamp, aligned_bytes
from hwrt.values.dtypes import Array
from hwrt.values.errors import FileFormatError

FORMAT = 1

_MAGIC = b"hwrtexps"
_HEADER = struct.Struct("<8sIQ")
_CHECKSUM_BYTES = 16
_STAMP_BYTES = 100
_PACKING_THREADS = 4

Fill = Callable[[int, int, Sequence[Array]], object]
"""Packs an expert of a layer into the bytes of one slot of each stack."""


class ExpertLayout:
    """Where each expert is in the file."""

    def __init__(self, layers: Sequence[ExpertLayer], sources: int) -> None:
        self.shape = len(layers), layers[0].experts
        self.sizes = [[spec.nbytes for spec in layer.slot_specs] for layer in layers]
        self.starts = [list(accumulate(map(_in_pages, sizes), initial=0)) for sizes in self.sizes]
        """Of each layer, where each part starts within an expert, and last the size of the whole."""
        index = _STAMP_BYTES * (sources + 1)
        self.head = _in_pages(_HEADER.size + index + 8 * self.shape[0] * self.shape[1] + _CHECKSUM_BYTES)
        *self._layers, self.size = accumulate((x[-1] * self.shape[1] for x in self.starts), initial=self.head)

    def offset(self, layer: int, expert: int) -> int:
        return self._layers[layer] + expert * self.starts[layer][-1]


class ExpertFile:
    """An open entry. It goes on working if the file is removed. Threads may share it, and all calls block."""

    def __init__(self, key: str, layout: ExpertLayout, path: Path) -> None:
        self._layout, self._file = layout, DirectFile(path)
        self.close = weakref.finalize(self, self._file.close)
        self.inode, size, *_ = Stamp.of(self._file.descriptor)
        if size != layout.size:
            raise FileFormatError("is cut short")
        self._file.read_into(head := aligned_bytes(layout.head), 0)
        magic, format, length = _HEADER.unpack_from(head.data)
        if (magic, format, bytes(head[-_CHECKSUM_BYTES:])) != (_MAGIC, FORMAT, _head_checksum(key, head)):
            raise FileFormatError("is damaged")
        first_inode, self.paths, stamps = json.loads(bytes(head[_HEADER.size :][:length]))
        self.stamps, self.is_copy = [Stamp(*each) for each in stamps], first_inode != self.inode
        self._checksums = _checksums_in(head, layout)

    def fill(self, layer: int, expert: int, slots: Sequence[Array]) -> None:
        """Read an expert. Raise `FileFormatError` if it is not what was written."""
        try:
            self._file.read_parts(slots, self._layout.offset(layer, expert))
        except EOFError:
            raise FileFormatError("is cut short") from None
        if _checksum(slots) != self._checksums[layer, expert]:
            raise FileFormatError("is damaged, or has been overwritten")


def write(
    key: str,
    layout: ExpertLayout,
    paths: str,
    stamps: Sequence[Stamp],
    fill: Fill,
    on_written: Callable[[int], None],
    path: Path,
    check_wanted: Callable[[], None],
) -> ExpertFile:
    """Pack every expert, a few at a time, and open the file. `on_written` gets each one's bytes."""
    head = aligned_bytes(layout.head)
    checksums, waiting = _checksums_in(head, layout), list(product(*map(range, layout.shape)))[::-1]

    def pack_experts() -> None:
        memory = aligned_bytes(max(starts[-1] for starts in layout.starts))
        try:
            while True:
                try:
                    layer, expert = waiting.pop()
                except IndexError:
                    return
                check_wanted()
                starts, sizes = layout.starts[layer], layout.sizes[layer]
                slots = [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]
                fill(layer, expert, slots)
                checksums[layer, expert] = _checksum(slots)
                file.write(memory[: starts[-1]], layout.offset(layer, expert))
                on_written(sum(sizes))
        finally:
            waiting.clear()  # After an error the other threads stop too.

    with DirectFile(path, writable=True) as file:
        count = min(_PACKING_THREADS, max((128 << 20) // max(starts[-1] for starts in layout.starts), 1))
        with ThreadPoolExecutor(count, "hwrt packing") as threads:
            for each in [threads.submit(pack_experts) for _ in range(count)]:
                each.result()
        index = json.dumps([Stamp.of(file.descriptor).inode, paths, stamps]).encode()
        start = _HEADER.pack(_MAGIC, FORMAT, len(index)) + index
        head[: len(start)] = np.frombuffer(start, np.uint8)
        head[-_CHECKSUM_BYTES:] = np.frombuffer(_head_checksum(key, head), np.uint8)
        file.write(head, 0)
        os.fsync(file.descriptor)  # An opening does not check the experts, so a power cut must not spoil any.
    return ExpertFile(key, layout, path)


def _in_pages(size: int) -> int:
    return size + -size % ALIGNMENT


def _checksums_in(head: Array, layout: ExpertLayout) -> Array:
    size = 8 * layout.shape[0] * layout.shape[1]
    return head[-_CHECKSUM_BYTES - size : -_CHECKSUM_BYTES].view("<u8").reshape(layout.shape)


def _head_checksum(key: str, head: Array) -> bytes:
    checksum = xxh3_128(key.encode())
    checksum.update(head[:-_CHECKSUM_BYTES].data)
    return checksum.digest()


def _checksum(slots: Sequence[Array]) -> int:
    checksum = xxh3_64()
    for slot in slots:
        checksum.update(slot.data)
    return checksum.intdigest()
