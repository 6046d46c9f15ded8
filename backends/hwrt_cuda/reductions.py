"""Launches for the bricks that reduce axes."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt.hardware import Reduction, contiguous_strides
from hwrt_cuda.steps import WARP, KernelLaunch, Lowerings, Target, power_of_two
from hwrt_cuda.walks import Walk, merged

# In the order of the enum in `kernels/reductions.cu`.
_KINDS: list[type[bricks.Brick]] = [
    bricks.Sum,
    bricks.Mean,
    bricks.Max,
    bricks.Min,
    bricks.Argmax,
    bricks.Argmin,
]
_THREADS, _AT_ONCE = 256, 4
_LEAST_SHARE = 16  # A thread with fewer values than this is not worth a second launch.
_MOST_SHARE = 1024  # A longer chain of float32 sums could leave the tolerance.


def _reduce(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, Reduction)
    (x,), (out,) = node.inputs, node.outputs
    shape, strides, axes = x.spec.shape, contiguous_strides(x.spec.shape), node.brick.axes(x.spec.ndim)
    kept, reduced = (
        merged([shape[axis] for axis in part], [strides[axis] for axis in part])
        for part in ([axis for axis in range(len(shape)) if axis not in axes], axes)
    )
    outputs, length = max(out.spec.size, 1), node.brick.reduction_length(x.spec)
    family = "total" if isinstance(node.brick, bricks.Sum) else "peak"
    in_floats = x.spec.dtype.is_float or out.spec.dtype.is_float

    lanes, spacing = _lanes_for(length), 1
    if kept[-1].strides == (1,):
        lanes = min(lanes, _THREADS // min(WARP, power_of_two(outputs)))
        spacing = _THREADS // lanes
    share = math.ceil(length / lanes)
    to_fill = 8 * target.multiprocessors // math.ceil(outputs * lanes / _THREADS)
    splits = max(1, min(to_fill, share // _LEAST_SHARE), math.ceil(share / _MOST_SHARE))
    partials = [Value(Spec((outputs, splits, 2), "int64"))] if splits > 1 else []

    def launch(lanes: int, spacing: int, splits: int, merges: int) -> KernelLaunch:
        return KernelLaunch(
            "reductions",
            f"{family}_{'floats' if in_floats else 'integers'}",
            target.blocks_for(math.ceil(outputs * lanes / _THREADS) * splits, 1),
            _THREADS,
            [x, out, *partials],
            [] if merges else [out, *partials],
            options=[_KINDS.index(type(node.brick)), len(kept), lanes, spacing, splits, merges],
            walk=Walk(kept + reduced),
        )

    first = launch(lanes, spacing, splits, merges=0)
    return [first, launch(_lanes_for(splits), 1, 1, merges=splits)] if partials else [first]


def _lanes_for(length: int) -> int:
    return min(_THREADS, power_of_two(length // _AT_ONCE))


LOWERINGS: Lowerings = dict.fromkeys(_KINDS, _reduce)
