"""One record as the host has it, and what may be concluded from it."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from hwrt import Array
from hwrt.values import route_record as record


@dataclass(frozen=True, eq=False)
class RouteSnapshot:
    """A copy of one routing node's record on one device."""

    header: Array
    bitmap: Array
    experts: int
    k: int
    counts: Array | None = None
    is_complete: bool = True
    """False if the runtime knows of rows that ran unrecorded, or of a run that failed part-way."""

    @property
    def epoch(self) -> int:
        return int(self.header[record.EPOCH])

    @property
    def count(self) -> int:
        return int(self.header[record.COUNT])

    @property
    def poison(self) -> bool:
        return bool(self.header[record.POISON])

    @property
    def overflow(self) -> bool:
        return bool(self.header[record.OVERFLOW])

    def routed_experts(self) -> list[int]:
        """Return the ids whose bits are set, in rising order."""
        bits = np.unpackbits(np.asarray(self.bitmap, "<u4").view(np.uint8), bitorder="little")
        return np.flatnonzero(bits).tolist()


class Reason(StrEnum):
    """Why a record cannot be trusted, in the order in which that is checked."""

    HEADER_LENGTH = "the header is not six words long"
    BITMAP_LENGTH = "the bitmap's length does not fit the number of experts"
    K_OUT_OF_RANGE = "k is not between 1 and the number of experts"
    POISON = "a row had no valid expert"
    OVERFLOW = "the count overflowed"
    DEVICE = "the record is another device's"
    REQUEST = "the record was armed by another request"
    EPOCH = "the record is of another window"
    STRAY_BITS = "bits are set past the last expert"
    PARTIAL_ROW = "the count is no multiple of k"
    COUNT_TOO_LOW = "the count is below the number of experts seen"
    NO_EXPERT = "routes were counted, but no expert was seen"
    TOO_FEW_EXPERTS = "rows were counted, but fewer than k experts were seen"
    COUNTS_DISAGREE = "the counts for each expert disagree with the bitmap or the total"
    INCOMPLETE = "rows ran unrecorded, or a run failed part-way"
    EMPTY = "no row was routed"
    UNREADABLE = "the record could not be read"


@dataclass(frozen=True)
class HotSet:
    """The window used these experts and no others."""

    experts: frozenset[int]


@dataclass(frozen=True)
class WholeBank:
    """Any expert may have been needed."""

    reason: Reason


def device_number(device_id: str) -> int:
    """Return what stands for a device in a header."""
    return zlib.crc32(device_id.encode())


def consume_and_validate(
    snapshot: RouteSnapshot, *, request: int, device: str, epoch: int
) -> HotSet | WholeBank:
    """Return the experts that were used, if the record is sound and is the one expected.

    Else it fails closed.
    """
    for reason, is_so in _doubts(snapshot, request, device, epoch):
        if is_so:
            return WholeBank(reason)
    return HotSet(frozenset(snapshot.routed_experts()))


def _doubts(found: RouteSnapshot, request: int, device: str, epoch: int) -> Iterator[tuple[Reason, object]]:
    """Yield the reasons not to trust a record. Each check may rely on those before it."""
    yield Reason.HEADER_LENGTH, len(found.header) != record.HEADER_WORDS
    yield Reason.BITMAP_LENGTH, len(found.bitmap) != record.bitmap_words(found.experts)
    yield Reason.K_OUT_OF_RANGE, not 1 <= found.k <= found.experts
    yield Reason.POISON, found.poison
    yield Reason.OVERFLOW, found.overflow
    yield Reason.DEVICE, int(found.header[record.DEVICE]) != device_number(device)
    yield Reason.REQUEST, int(found.header[record.REQUEST]) != request
    yield Reason.EPOCH, found.epoch != epoch
    seen = found.routed_experts()
    yield Reason.STRAY_BITS, seen and seen[-1] >= found.experts
    yield Reason.PARTIAL_ROW, found.count % found.k
    yield Reason.COUNT_TOO_LOW, found.count < len(seen)
    yield Reason.NO_EXPERT, found.count and not seen
    yield Reason.TOO_FEW_EXPERTS, found.count and len(seen) < found.k
    if found.counts is not None:
        counted = np.flatnonzero(found.counts).tolist(), int(np.sum(found.counts))
        yield Reason.COUNTS_DISAGREE, counted != (seen, found.count)
    yield Reason.INCOMPLETE, not found.is_complete
    yield Reason.EMPTY, not found.count
