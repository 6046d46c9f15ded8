"""`NonMaxSuppression`, which the host computes in float32, a block of boxes at a time."""

import itertools

import numpy as np

from hwrt import Array
from hwrt.bricks import require
from hwrt.onnx.limits import MAX_BOX_COMPARISONS
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import Known, Value, reserve

_BLOCK = 128
"""The candidates that are compared with each other at once."""
_CHUNK = 512
"""The selected boxes that they are compared with at once."""
_CLASS_COST = 20_000
_BOX_COST = 100
"""A class's fixed work and a candidate's sorting, in comparisons."""


@operator("NonMaxSuppression", on_host=256)
def non_max_suppression(
    boxes: Known,
    scores: Known,
    max_output_boxes_per_class: Known | None = None,
    iou_threshold: Known | None = None,
    score_threshold: Known | None = None,
    *,
    center_point_box: Flag = 0,
) -> Value:
    """Return the batch, class and index of each selected box. Of equal scores the earlier comes first."""
    require(
        boxes.ndim == scores.ndim == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4),
        "it takes boxes of [batch, boxes, 4] and scores of [batch, classes, boxes]",
    )
    most = 0 if max_output_boxes_per_class is None else int(max_output_boxes_per_class.item())
    overlap = np.float32(0 if iou_threshold is None else iou_threshold.item())
    require(0 <= overlap <= 1, "its iou_threshold must be from 0 to 1")
    if most <= 0 or not scores.size:
        return np.zeros((0, 3), np.int64)
    boxes, scores = np.asarray(boxes, np.float32), np.asarray(scores, np.float32)
    passes = (
        np.ones_like(scores, bool) if score_threshold is None else scores > np.float32(score_threshold.item())
    )
    counts = np.count_nonzero(passes, 2)
    picks = np.minimum(counts, min(most, scores.shape[2]))
    work = (counts * (picks / 2 + _BLOCK + _BOX_COST) + _CLASS_COST * (counts > 0)).sum()
    require(
        work <= MAX_BOX_COMPARISONS,
        f"it may take {work:,.0f} comparisons of boxes, and the limit is {MAX_BOX_COMPARISONS:,}. "
        "Raise its score threshold, or ask for fewer boxes",
    )
    reserve(3 * int(picks.sum()))

    found = [np.zeros((0, 3), np.int64)]
    for image, pairs in itertools.groupby(np.argwhere(counts).tolist(), lambda pair: pair[0]):
        edges = _edges(boxes[image], center_point_box)
        for _, label in pairs:
            candidates = np.flatnonzero(passes[image, label])
            candidates = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
            selected = _select(edges, candidates, most, overlap)
            found.append(rows := np.empty((len(selected), 3), np.int64))
            rows[:, 0], rows[:, 1], rows[:, 2] = image, label, selected
    return np.concatenate(found)


def _edges(boxes: Array, is_centered: int) -> Array:
    """Return five rows: the boxes' two lower edges, their two upper edges, and their areas."""
    first, second = boxes.T[:2], boxes.T[2:]
    if is_centered:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    return np.concatenate([low, high, (high - low).prod(0, keepdims=True)])


def _select(edges: Array, candidates: Array, most: int, overlap: np.float32) -> list[int]:
    """Go through the candidates in order, and keep each that overlaps no kept box by more than `overlap`."""
    if len(candidates) == 1:
        return [candidates[0]]
    selected, kept = list[int](), np.empty((5, min(most, len(candidates))), np.float32)
    for start in range(0, len(candidates), _BLOCK):
        block = candidates[start : start + _BLOCK]
        own, before = edges[:, block], len(selected)
        for at in range(0, before, _CHUNK):
            is_free = ~_overlaps(own, kept[:, at : min(at + _CHUNK, before)], overlap).any(1)
            block, own = block[is_free], own[:, is_free]
        # A row's bits say which of the block's boxes that one suppresses.
        rows, suppressed = np.packbits(_overlaps(own, own, overlap), 1, bitorder="little"), 0
        for at, index in enumerate(block.tolist()):
            if not suppressed >> at & 1:
                selected.append(index)
                if len(selected) == most:
                    return selected
                suppressed |= int.from_bytes(rows[at].tobytes(), "little")
        kept[:, before : len(selected)] = edges[:, selected[before:]]
    return selected


def _overlaps(a: Array, b: Array, overlap: np.float32) -> Array:
    """Return, for each pair, whether its intersection over its union is above `overlap`."""
    a, b = a[:, :, None], b[:, None]
    shared = np.maximum(np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]), 0)
    shared *= np.maximum(np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]), 0)
    result: Array = shared / (a[4] + b[4] - shared) > overlap
    return result
