"""Launches for the bricks over ragged sequences."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.steps import SQUARE_SIDE, WARP, KernelLaunch, Lowerings, Target


def _attention(node: Node, target: Target) -> list[KernelLaunch]:
    brick, (q, k, v, sequences, *rest), (out,) = node.brick, node.inputs, node.outputs
    assert isinstance(brick, bricks.RaggedAttention | bricks.DisentangledAttention)
    (rows, width), heads = out.spec.shape, int(brick.heads)
    if isinstance(brick, bricks.DisentangledAttention):
        kernel, reaches = "attend_disentangled", []
    elif brick.is_causal or brick.window or k.spec.shape[1] != width:
        behind = min(int(brick.window) - 1, rows) if brick.window else rows
        kernel, reaches = "attend_masked", [behind, 0 if brick.is_causal else behind]
    else:
        kernel, reaches = "attend_within", []

    spans = Value(Spec((rows, 2), "int64"))
    find = KernelLaunch(
        "ragged", "find_spans", target.blocks_for(rows * WARP), 256, [sequences, spans], [spans]
    )
    # Bands start at multiples of 64 rows of a sequence. An odd grid spreads those over all its blocks.
    blocks = target.blocks_for(rows * heads * math.ceil(width // heads / SQUARE_SIDE), 8) | 1
    operands = [sequences, spans, q, k, v, out, *rest]
    return [
        find._replace(depends_on=(sequences,)),
        KernelLaunch(
            "ragged", kernel, blocks, 256, operands, [out], [brick.scale_for(width)], [heads, *reaches]
        ),
    ]


def _pool(node: Node, target: Target) -> list[KernelLaunch]:
    launch = KernelLaunch.of(node, "ragged", "pool_rows", target.blocks_for(node.outputs[0].spec.size))
    return [launch._replace(options=[vars(node.brick)["mode"] == "max"])]


LOWERINGS: Lowerings = {
    bricks.DisentangledAttention: _attention,
    bricks.RaggedAttention: _attention,
    bricks.RaggedPool: _pool,
}
