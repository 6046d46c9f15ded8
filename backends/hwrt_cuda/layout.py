"""Launches for the bricks that move values."""

import math

from hwrt import bricks
from hwrt.graph import Node
from hwrt.hardware import View, contiguous_strides
from hwrt_cuda.pool import ALIGNMENT
from hwrt_cuda.steps import MAX_OPERANDS, WARP, KernelLaunch, Lowerings, Target
from hwrt_cuda.walks import Walk, merged

_LEAST_TURNED = 8  # With a shorter side, most threads of a transposing block would be idle.


def slice_refusal(node: Node) -> str | None:
    """Refuse a slice that moves with the live rows.

    The kernel's strides are fixed, so the rows must be taken as they come.
    """
    assert isinstance(node.brick, View)
    x, out = node.input_specs[0], node.outputs[0].spec
    if x.ragged is None:
        return None
    starts = {node.brick.strides(x.with_rows(x.shape[0] + more))[0] for more in (1, 2)}
    if out.ragged is None or len(starts) > 1:
        return "it cannot cut, index or reverse a ragged axis"
    return None


def _view(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, View)
    x, out = node.input_specs[0], node.outputs[0].spec
    start, strides = node.brick.strides(x)
    *outer, last = axes = merged(out.shape, strides, contiguous_strides(out.shape))

    along = next((axis for axis in outer if axis.strides[0] == 1), None)
    if out.size and along and abs(last.strides[0]) > 1 and min(along.size, last.size) >= _LEAST_TURNED:
        outer.remove(along)
        squares = math.prod([axis.size for axis in outer] + [math.ceil(a.size / WARP) for a in (along, last)])
        kernel, blocks, walk = "transpose_view", target.blocks_for(squares, 1), Walk([*outer, along, last])
    else:
        run = ALIGNMENT // out.dtype.storage.itemsize
        edges = [start, *(stride for axis in outer for stride in axis.strides)]
        if x.dtype != out.dtype or last.strides[0] != 1 or any(edge % run for edge in edges):
            run = 1
        kernel, blocks, walk = "copy_view", target.blocks_for(out.size, 256 * run), Walk(axes, run)
    return [KernelLaunch.of(node, "layout", kernel, blocks)._replace(options=[start], walk=walk)]


def _concatenate(node: Node, target: Target) -> list[KernelLaunch]:
    """Launch a concatenation, with as many inputs to a launch as a step has room for."""
    (out,), launches, at = node.outputs, list[KernelLaunch](), 0
    axis = vars(node.brick)["axis"] % out.spec.ndim
    for first in range(0, len(node.inputs), MAX_OPERANDS - 1):
        parts = node.inputs[first : first + MAX_OPERANDS - 1]
        blocks, makes = target.blocks_for(max(part.spec.size for part in parts)), [] if first else [out]
        launches.append(
            KernelLaunch("layout", "concatenate", blocks, 256, [out, *parts], makes, options=[axis, at])
        )
        at += sum(part.spec.shape[axis] for part in parts)
    return launches


def _take(node: Node, target: Target) -> list[KernelLaunch]:
    (x, indices), axis = node.input_specs, vars(node.brick)["axis"]
    first, end = (0, x.ndim) if axis is None else (axis % x.ndim, axis % x.ndim + 1)
    blocks = target.blocks_for(node.outputs[0].spec.size or indices.size)
    return [KernelLaunch.of(node, "indexing", "take", blocks)._replace(options=[first, end, True])]


def _embedding(node: Node, target: Target) -> list[KernelLaunch]:
    (indices, table), (out,) = node.inputs, node.outputs
    blocks = target.blocks_for(out.spec.size or indices.spec.size)
    return [
        KernelLaunch("indexing", "take", blocks, 256, [table, indices, out], [out], options=[0, 1, False])
    ]


LOWERINGS: Lowerings = {
    **dict.fromkeys([bricks.BroadcastTo, bricks.Reshape, bricks.Slice, bricks.Transpose], _view),
    bricks.Concatenate: _concatenate,
    bricks.Embedding: _embedding,
    bricks.Take: _take,
}
