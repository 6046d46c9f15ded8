"""What was recorded between two boundaries, for all layers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from hwrt import Array
from hwrt.bricks import require
from hwrt.routes.snapshot import HotSet, Reason, RouteSnapshot, WholeBank, consume_and_validate
from hwrt.values.archive import read_archive, write_archive
from hwrt.values.route_record import HEADER_WORDS, MOST_EXPERTS, Router

FORMAT = 1
_KIND = "route recording"


@dataclass(frozen=True, eq=False)
class RouteTrace:
    """A row for each token in each layer, ordered by step, then token, then layer."""

    step: Array
    """Which run, counted from arming."""
    request: Array
    """An index into `request_ids`, or -1 if the run's rows had no labels."""
    position: Array
    """In the request's sequence, or else in the run."""
    layer: Array
    """An index into the window's `layers`."""
    experts: Array
    """(rows, k), best first. A layer with a smaller k is padded with -1."""
    weights: Array
    request_ids: tuple[str, ...] = ()
    dropped: int = 0
    """How many later rows found no room."""

    def __len__(self) -> int:
        return len(self.step)

    @property
    def columns(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}


class Balance(NamedTuple):
    """How evenly one layer spread its routes."""

    used: int
    """Experts with at least one route."""
    effective: float
    """The number of equally used experts that would have the same entropy."""
    peak: float
    """The busiest expert's load over the mean."""


@dataclass(frozen=True, eq=False)
class RouteWindow:
    """The routes of all layers between two resets."""

    name: str
    request: int
    epoch: int
    routers: Mapping[str, Router] = field(repr=False)
    """Each layer's `experts`, `k` and `expert_bytes`, by the name of its routing node."""
    records: Mapping[str, Mapping[str, RouteSnapshot]] = field(repr=False)
    """By layer, then by device. A layer has none if they could not be read."""
    trace: RouteTrace | None = field(default=None, repr=False)
    tokens: tuple[int, ...] | None = field(default=None, repr=False)
    """The text's ids, in a recording of one text."""
    dense_bytes: int | None = field(default=None, repr=False)
    """The weights that every token reads, beside its experts. Older recordings lack it."""

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.routers)

    @cached_property
    def decisions(self) -> dict[str, HotSet | WholeBank]:
        return {layer: self._decide(self.records[layer]) for layer in self.routers}

    @property
    def decision(self) -> Literal["hot_set", "whole_bank"]:
        """`hot_set` only if that holds for every layer."""
        return "whole_bank" if self.doubts else "hot_set"

    @property
    def doubts(self) -> dict[str, Reason]:
        """Each layer that fails closed, and why."""
        return {layer: each.reason for layer, each in self.decisions.items() if isinstance(each, WholeBank)}

    @property
    def rows(self) -> int:
        """How many were routed, in the layer that routed most."""
        return max(
            sum(snapshot.count for snapshot in self.records[layer].values()) // router.k
            for layer, router in self.routers.items()
        )

    @cached_property
    def counts(self) -> Array | None:
        """Layers × experts, if they were counted."""
        counts = np.zeros((len(self.routers), max(each.experts for each in self.routers.values())), np.int64)
        for row, layer in zip(counts, self.routers, strict=True):
            for snapshot in self.records[layer].values():
                if snapshot.counts is None:
                    return None
                row[: snapshot.experts] += snapshot.counts
        return counts

    def balance(self) -> list[Balance]:
        require(self.counts is not None, "load balance needs counts, which this window was armed without")
        balances = []
        for row, router in zip(np.asarray(self.counts), self.routers.values(), strict=True):
            shares = row[row > 0] / max(row.sum(), 1)
            effective = float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0
            balances.append(Balance(len(shares), effective, float(shares.max(initial=0)) * router.experts))
        return balances

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays = list(self.trace.columns.values()) if self.trace is not None else []
        stored = _Stored(
            name=self.name,
            request=self.request,
            epoch=self.epoch,
            routers={layer: tuple(router) for layer, router in self.routers.items()},
            records={
                layer: {id: _StoredRecord.of(each) for id, each in by_device.items()}
                for layer, by_device in self.records.items()
            },
            trace=None if self.trace is None else (self.trace.request_ids, self.trace.dropped),
            tokens=self.tokens,
            dense_bytes=self.dense_bytes,
        )
        write_archive(Path(path), _KIND, FORMAT, stored.model_dump(), arrays)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "RouteWindow":
        """Read a saved window.

        Raises `FileFormatError` if the file is cut short, damaged, or of a newer format.
        """
        return read_archive(Path(path), _KIND, FORMAT, _build)

    def _decide(self, by_device: Mapping[str, RouteSnapshot]) -> HotSet | WholeBank:
        """Decide whether a layer's records can be trusted.

        A device that the layer never ran on says nothing against the others.
        """
        experts = set[int]()
        for id, snapshot in by_device.items():
            found = consume_and_validate(snapshot, request=self.request, device=id, epoch=self.epoch)
            if isinstance(found, HotSet):
                experts |= found.experts
            elif found.reason is not Reason.EMPTY:
                return found
        if experts:
            return HotSet(frozenset(experts))
        return WholeBank(Reason.EMPTY if by_device else Reason.UNREADABLE)


class _StoredRecord(BaseModel):
    header: list[NonNegativeInt]
    bitmap: list[NonNegativeInt]
    counts: list[NonNegativeInt] | None
    is_complete: bool

    @staticmethod
    def of(snapshot: RouteSnapshot) -> "_StoredRecord":
        return _StoredRecord(
            header=snapshot.header.tolist(),
            bitmap=snapshot.bitmap.tolist(),
            counts=None if snapshot.counts is None else snapshot.counts.tolist(),
            is_complete=snapshot.is_complete,
        )

    def snapshot(self, router: Router) -> RouteSnapshot:
        words = [self.header, self.bitmap, self.counts or []]
        require(all(max(each, default=0) < 2**32 for each in words), "a word has more than 32 bits")
        require(len(self.header) == HEADER_WORDS, "a header is incomplete")
        require(router.experts <= 32 * len(self.bitmap), "a bitmap lacks some experts")
        require(self.counts is None or len(self.counts) == router.experts, "the counts lack some experts")
        header, bitmap, counts = (np.array(each, np.uint32) for each in words)
        return RouteSnapshot(header, bitmap, *router[:2], counts if self.counts else None, self.is_complete)


class _Stored(BaseModel):
    """The header of a file. Its arrays are the trace's columns."""

    name: str
    request: int
    epoch: int
    routers: dict[str, tuple[NonNegativeInt, ...]]
    records: dict[str, dict[str, _StoredRecord]]
    trace: tuple[tuple[str, ...], NonNegativeInt] | None
    tokens: tuple[int, ...] | None
    dense_bytes: NonNegativeInt | None = None


def _build(header: dict[str, Any], arrays: list[Array]) -> RouteWindow:
    stored = _Stored.model_validate(header)
    routers = {layer: Router(*fields) for layer, fields in stored.routers.items()}
    require(
        routers and all(1 <= each.k <= each.experts <= MOST_EXPERTS for each in routers.values()),
        "its layers have no valid number of experts",
    )
    records = {
        layer: {id: each.snapshot(router) for id, each in stored.records[layer].items()}
        for layer, router in routers.items()
    }
    trace = None
    if stored.trace is not None:
        step, request, position, layer, experts, weights = arrays
        trace = RouteTrace(step, request, position, layer, experts, weights, *stored.trace)
        limits = np.array([each.experts for each in routers.values()])
        require(
            all(column.shape == (len(trace),) for column in (step, request, position, layer))
            and experts.shape == weights.shape == (len(trace), max(each.k for each in routers.values()))
            and experts.dtype == layer.dtype == np.int32
            and (layer >= 0).all()
            and ((experts >= -1) & (experts < limits[layer, None])).all(),
            "its trace does not fit its layers",
        )
    return RouteWindow(
        stored.name, stored.request, stored.epoch, routers, records, trace, stored.tokens, stored.dense_bytes
    )
