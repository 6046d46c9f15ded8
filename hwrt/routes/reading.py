"""Build a window from the devices' records and the host's tally."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hwrt import Array
from hwrt.routes.recording import Tally
from hwrt.routes.snapshot import RouteSnapshot
from hwrt.routes.window import RouteTrace
from hwrt.values import route_record as record
from hwrt.values.route_record import RecordLayout


def read_records(
    layout: RecordLayout, words: Mapping[str, Array], tally: Tally
) -> dict[str, dict[str, RouteSnapshot]]:
    records: dict[str, dict[str, RouteSnapshot]] = {layer: {} for layer in layout.routers}
    for layer, (experts, k, _) in layout.routers.items():
        for id in words:
            header, bitmap, extras, counts = (part.copy() for part in layout.parts(words[id], layer))
            is_complete = not tally.is_spoiled and _agree(extras, tally.rows[id, layer])
            records[layer][id] = RouteSnapshot(
                header, bitmap, experts, k, counts if layout.counting else None, is_complete
            )
    return records


def read_trace(layout: RecordLayout, words: Mapping[str, Array], tally: Tally) -> RouteTrace:
    """Assemble the trace.

    Where a device has other rows than the host sent it, no entry can be labelled, and all are dropped.
    """
    widest, numbers = max(each.k for each in layout.routers.values()), dict[str, int]()
    layers = {layer: number for number, layer in enumerate(layout.routers)}
    keys, ids = [np.empty((5, 0), np.int64)], [np.empty((0, widest), np.int32)]
    weights = [np.empty((0, widest), np.float32)]
    labelled: dict[tuple[int, int], Array] = {}
    for (id, layer), batches in tally.batches.items():
        if not _agree(layout.parts(words[id], layer)[2], tally.rows[id, layer]):
            continue
        for step, rows, labels in batches:
            if (step, rows) not in labelled:
                requests, positions = [-1] * rows, list(range(rows))
                if labels and len(labels[0]) == rows:
                    requests = [numbers.setdefault(each, len(numbers)) for each in labels[0]]
                    positions = list(labels[1])
                labelled[step, rows] = np.array([[step] * rows, range(rows), requests, positions], np.int64)
        known = np.hstack([labelled[each[:2]] for each in batches])[:, : layout.capacity]
        entries, k = layout.entries(words[id], layer)[: known.shape[1]], layout.routers[layer].k
        keys.append(np.vstack([known, np.full(len(entries), layers[layer])]))
        padding = (0, 0), (0, widest - k)
        ids.append(np.pad(entries[:, :k].view(np.int32), padding, constant_values=-1))
        weights.append(np.pad(entries[:, k:].view(np.float32), padding))

    steps, places, request, position, layer_numbers = np.hstack(keys)
    order = np.lexsort((layer_numbers, places, steps))
    trace = RouteTrace(
        steps[order],
        request[order].astype(np.int32),
        position[order],
        layer_numbers[order].astype(np.int32),
        np.vstack(ids)[order],
        np.vstack(weights)[order],
        tuple(numbers),
        tally.rows.total() - len(order),
    )
    # Each device has kept its own first rows, between which others may be missing.
    return first_tokens(trace, layout.capacity) if len(words) > 1 else trace


def first_tokens(trace: RouteTrace, tokens: int) -> RouteTrace:
    """Return the first rows of each layer. The rest count as dropped."""
    is_kept = np.ones(len(trace), bool)
    for layer in np.flatnonzero(np.bincount(trace.layer) > tokens):
        is_kept[np.flatnonzero(trace.layer == layer)[tokens:]] = False
    columns: dict[str, Any] = {name: column[is_kept] for name, column in trace.columns.items()}
    return replace(trace, **columns, dropped=trace.dropped + int((~is_kept).sum()))


def _agree(extras: Array, rows: int) -> bool:
    return int(extras[record.ROWS]) == min(rows, record.MOST)
