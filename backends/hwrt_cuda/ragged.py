"""Launches for the bricks over ragged sequences."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.steps import SQUARE_SIDE, WARP, KernelLaunch, Lowerings, Target


def _attention(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, bricks.RaggedAttention)
    (out,), heads = node.outputs, int(node.brick.heads)
    rows, width = out.spec.shape
    spans = Value(Spec((rows, 2), "int64"))
    operands = [*node.inputs, *[None] * (5 - len(node.inputs)), out, spans]
    # Bands start at multiples of 64 rows of a sequence. An odd grid spreads those over all its blocks.
    blocks = target.blocks_for(rows * heads * math.ceil(width // heads / SQUARE_SIDE), 8) | 1
    return [
        KernelLaunch("ragged", "find_spans", target.blocks_for(rows * WARP), 256, operands, [out, spans]),
        KernelLaunch(
            "ragged", "attend_within", blocks, 256, operands, (), [node.brick.scale_for(width)], [heads]
        ),
    ]


def _pool(node: Node, target: Target) -> list[KernelLaunch]:
    launch = KernelLaunch.of(node, "ragged", "pool_rows", target.blocks_for(node.outputs[0].spec.size))
    return [launch._replace(options=[vars(node.brick)["mode"] == "max"])]


LOWERINGS: Lowerings = {bricks.RaggedAttention: _attention, bricks.RaggedPool: _pool}
