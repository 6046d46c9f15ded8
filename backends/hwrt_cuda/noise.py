"""Launches for random numbers."""

from hwrt import bricks
from hwrt.graph import Node
from hwrt_cuda.steps import KernelLaunch, Lowerings, Target


def _noise(node: Node, target: Target) -> list[KernelLaunch]:
    launch = KernelLaunch.of(node, "noise", "noise", target.blocks_for(-(-node.outputs[0].spec.size // 8)))
    return [launch._replace(options=[isinstance(node.brick, bricks.RandomNormal)])]


LOWERINGS: Lowerings = dict.fromkeys((bricks.RandomNormal, bricks.RandomUniform), _noise)
