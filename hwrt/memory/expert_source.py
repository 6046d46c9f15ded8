"""Read experts from their packed entry, or else from the model's own files."""

import contextlib
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from hwrt.hardware.experts.types import ExpertLayer, ExpertStack
from hwrt.memory import expert_file
from hwrt.memory.expert_file import ExpertFile, ExpertLayout
from hwrt.memory.packing import CacheContext, Packing, reading_sources
from hwrt.values.digests import digest_of_samples
from hwrt.values.direct_io import Stamp
from hwrt.values.dtypes import Array
from hwrt.values.errors import ExpertReadError, FileFormatError, describe
from hwrt.values.packed_store import digest, key_of
from hwrt.values.spec import Spec

logger = logging.getLogger("hwrt")

_CONVERTING_BYTES = 64 << 20
"""Bounds the matrices that are read from the model's files at once, as each may pass through float32."""
_SECOND_NS = 10**9


class FileSource:
    """The slow tier on disk. No expert leaves it that differs from the one that the model was loaded with.

    A packed expert has a checksum. One from the model's files counts only if they are unchanged after it
    was read.
    """

    def __init__(
        self,
        title: str,
        layers: Sequence[ExpertLayer],
        files: Sequence[Path],
        pack: Callable[[Array, Array], None] | None,
    ) -> None:
        """`pack` is a `SlotDriver`'s `pack_slot`. This blocks."""
        self._title, self._layers, self._files, self._pack = title, layers, files, pack
        with reading_sources():
            self._stamps = list(map(Stamp.of, files))
        self.identity = digest(self._stamps)
        """It differs if the files do. A copy of them has that of the original, if it has their entry."""
        self.path: Path | None = None
        self.packed_bytes = 0
        self._entry: ExpertFile | None = None
        largest = max(spec.size for layer in layers for spec in layer.slot_specs)
        self._converting = threading.Semaphore(max(_CONVERTING_BYTES // (4 * largest), 1))

    async def open_entry(
        self, cache: CacheContext, version: str, layout: str, on_packed: Callable[[int], None]
    ) -> None:
        """Open the packed entry, and write it first if there is none. It goes without one if it has to."""
        places = ExpertLayout(self._layers, len(self._files))
        with reading_sources():
            samples = await cache.pool.call(partial(digest_of_samples, self._files))
        times = [stamp.modified_ns // _SECOND_NS for stamp in self._stamps]
        specs = [[stack.spec for stack in layer.stacks] for layer in self._layers]
        name, paths = f"the set of experts of {self._title}", digest(list(map(str, self._files)))
        key = key_of(name, (version, samples, times, specs), (expert_file.FORMAT, layout))

        def read(path: Path) -> ExpertFile:
            entry = ExpertFile(key.identity, places, path)
            # Where neither the entry nor the paths have moved, another file is a replacement, and no copy.
            may_be_copy = entry.is_copy or entry.paths != paths
            if not all(map(_is_same_or_copy if may_be_copy else operator.eq, entry.stamps, self._stamps)):
                raise FileFormatError("was packed from files that have changed since")
            return entry

        packing = Packing(cache, name, key, read)
        try:
            found = await packing.open_or_begin()
            if found is None and packing.draft is not None:
                write = partial(
                    expert_file.write, key.identity, places, paths, self._stamps, self._convert, on_packed
                )
                found = await packing.publish(
                    places.size, write, "misses are read from the model's own files"
                )
        finally:
            packing.close()
        if found is not None:
            self.path, self._entry = found
            self.identity, self.packed_bytes = digest(self._entry.stamps), places.size

    def read(self, layer: int, expert: int) -> list[Array]:
        with self._from_files():
            return [_read_checked(stack, expert) for stack in self._layers[layer].stacks]

    def fill(self, layer: int, expert: int, slots: Sequence[Array]) -> bool:
        if (entry := self._entry) is None:
            return self._convert(layer, expert, slots)
        try:
            entry.fill(layer, expert, slots)
        except OSError as error:
            raise ExpertReadError(f"cannot read an expert from {self.path}: {error.strerror}") from None
        except FileFormatError as error:
            self._discard(entry, error)
            raise ExpertReadError(
                f"{self.path} {error}. Later requests read the experts from the files of {self._title}"
            ) from None
        return True

    def require_unchanged(self) -> None:
        for path, stamp in zip(self._files, self._stamps, strict=True):
            try:
                if Stamp.of(path) != stamp:
                    raise ExpertReadError(f"{path} has changed since {self._title} was loaded. Load it again")
            except OSError as error:
                raise ExpertReadError(f"cannot read {path}: {error.strerror}") from None

    def close(self) -> None:
        if (entry := self._entry) is not None:
            entry.close()

    def _convert(self, layer: int, expert: int, slots: Sequence[Array]) -> bool:
        assert self._pack is not None
        with self._from_files():
            for stack, slot in zip(self._layers[layer].stacks, slots, strict=True):
                self._pack(_read_checked(stack, expert), slot)
        return True

    @contextlib.contextmanager
    def _from_files(self) -> Iterator[None]:
        """Type the errors of a read from the model's files, so that none passes for a device's fault."""
        try:
            with self._converting:
                yield
        except MemoryError:
            raise
        except Exception as error:
            self.require_unchanged()
            raise ExpertReadError(f"cannot read an expert of {self._title}: {describe(error)}") from error
        self.require_unchanged()

    def _discard(self, entry: ExpertFile, fault: FileFormatError) -> None:
        """Stop reading a damaged entry, and remove it so that the next load packs again."""
        before, self._entry = self._entry, None
        if before is not None:  # A read ahead fails no request, so only this tells of it.
            logger.warning("%s %s, so %s goes on from its own files", self.path, fault, self._title)
        with contextlib.suppress(OSError):
            if self.path is not None and self.path.stat().st_ino == entry.inode:
                self.path.unlink()


def _read_checked(stack: ExpertStack, expert: int) -> Array:
    array = stack.read(expert)
    if (found := Spec.of(array)) != (expected := stack.spec.with_rows(1)):
        raise ValueError(f"its `read` gave {found}, not {expected}")
    return array


def _is_same_or_copy(packed_from: Stamp, now: Stamp) -> bool:
    """Tell whether a file can be the one that was packed, given that the key's samples and seconds match.

    The same file must not have been written since. A copy, as in a container's image, has another inode,
    and may have lost the fraction of its time.
    """
    if now.inode == packed_from.inode:
        return now == packed_from
    return now.modified_ns == packed_from.modified_ns or not now.modified_ns % _SECOND_NS
