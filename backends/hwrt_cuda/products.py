"""Launches for products on the ordinary cores, of any dtypes and sizes."""

import math

import numpy as np

from hwrt import Spec, bricks
from hwrt.graph import Node
from hwrt_cuda.steps import SQUARE_SIDE, WARP, KernelLaunch, Lowerings, Target
from hwrt_cuda.walks import Walk, broadcasting

FEW_ROWS = 4
"""Up to this many rows, reading the weights takes longer than multiplying by them."""
_LEAST_DEPTH = 128  # Fewer terms than this for a thread are not worth a second launch.


def lower_product(node: Node, target: Target) -> list[KernelLaunch]:
    """Launch a `MatMul`, or a `Linear` that no kernel of `projections.py` takes."""
    a, b = node.input_specs
    transposed, out = type(node.brick) is bricks.Linear, node.outputs[0].spec
    columns = max(1, b.shape[0] if transposed else b.shape[-1] if b.ndim > 1 else 1)
    rows = max(1, out.size // columns if b.ndim <= 2 else a.shape[-2] if a.ndim > 1 else 1)
    family = "matmul" if out.dtype.is_float else "integer_matmul"
    if (transposed or columns == 1) and min(rows, columns) <= FEW_ROWS:
        kernel, items, a_block, least_depth = "dots", out.size, 256 // WARP, WARP * _LEAST_DEPTH
    else:
        kernel, a_block, least_depth = "long_squares" if out.dtype == "int64" else "squares", 1, _LEAST_DEPTH
        items = out.size // rows // columns * math.ceil(rows / SQUARE_SIDE) * math.ceil(columns / SQUARE_SIDE)
    to_fill = 2 * target.multiprocessors * a_block // max(items, 1)
    splits = max(1, min(to_fill, a.shape[-1] // least_depth)) if out.dtype.is_float else 1

    stacks = a.shape[:-2], b.shape[:-2]
    launch = KernelLaunch.of(
        node, family, f"{family}_{kernel}", target.blocks_for(items * splits, a_block)
    )._replace(options=[transposed, splits], walk=Walk(broadcasting(np.broadcast_shapes(*stacks), *stacks)))
    return [launch] if splits == 1 else launch.merged_by("matmul_merge", Spec((splits, out.size)), target)


LOWERINGS: Lowerings = {bricks.MatMul: lower_product}
