"""Zeros that were joined to a convolution's input, and that its own padding can stand for."""

from dataclasses import replace
from typing import cast

import numpy as np

from hwrt.bricks import BroadcastTo, Concatenate, Conv1d, Conv2d
from hwrt.graph.fusion.rewriting import Draft, Replacement, Rules, host_array
from hwrt.graph.graph import Node, Value


def _is_zeros(draft: Draft, value: Value) -> bool:
    spread = draft.sole_maker(value, BroadcastTo)
    array = host_array(spread.inputs[0] if spread else value)
    return array is not None and array.dtype == np.float32 and not array.any()


def _unpadded(draft: Draft, value: Value) -> tuple[Value, int, int, int] | None:
    """Return what lies between zeros, the axis counted from the end, and the zeros before and after."""
    if not (node := draft.sole_maker(value, Concatenate)):
        return None
    axis = cast(Concatenate, node.brick).axis % value.spec.ndim - value.spec.ndim
    kept = [at for at, each in enumerate(node.inputs) if not _is_zeros(draft, each)]
    if len(kept) != 1:
        return None
    [at], sizes = kept, [each.spec.shape[axis] for each in node.inputs]
    before, after = sum(sizes[:at]), sum(sizes[at + 1 :])
    is_fixed = isinstance(before, int) and isinstance(after, int)
    return (node.inputs[at], axis, before, after) if is_fixed else None


def _padding(draft: Draft, node: Node) -> Replacement | None:
    brick, (x, *others) = cast(Conv1d | Conv2d, node.brick), node.inputs
    if not draft.sole_maker(x, Concatenate):
        return None
    slides, axes = brick.slides(x.spec, others[0].spec), 1 if type(brick) is Conv1d else 2
    before, after = [each.before for each in slides], [each.after for each in slides]
    while (found := _unpadded(draft, x)) and found[1] >= -axes:
        x, axis, first, last = found
        before[axis] += first
        after[axis] += last
    if x is node.inputs[0]:
        return None
    if isinstance(brick, Conv1d):
        return Replacement(replace(brick, padding=(before[1], after[1])), x, *others)
    extra = 0 if before == after else (after[0] - before[0], after[1] - before[1])
    return Replacement(replace(brick, padding=before, extra_padding=extra), x, *others)


RULES: Rules = dict.fromkeys((Conv1d, Conv2d), (_padding,))
