"""The launch for `Fft`."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.steps import KernelLaunch, Lowerings, Target, power_of_two, threads_for

_SCRATCH_VALUES = 1 << 22
"""Long signals get fewer blocks, so that all together hold about this many complex numbers."""


def _fft(node: Node, target: Target) -> list[KernelLaunch]:
    brick, (x,), (out,) = node.brick, node.inputs, node.outputs
    assert isinstance(brick, bricks.Fft)
    size = power_of_two(2 * brick.length_for(x.spec.shape[-2]) - 1)
    blocks = target.blocks_for(min(math.prod(x.spec.shape[:-2]), _SCRATCH_VALUES // (2 * size)), 1)
    scratch = Value(Spec((blocks, 2 * size, 2)))
    options = [brick.length or 0, bool(brick.inverse), bool(brick.onesided)]
    threads = min(256, threads_for(size // 4))
    return [
        KernelLaunch("fourier", "fft", blocks, threads, [x, out, scratch], [out, scratch], options=options)
    ]


LOWERINGS: Lowerings = {bricks.Fft: _fft}
