"""The launch for `RoiAlign`."""

from hwrt import bricks
from hwrt.graph import Node
from hwrt_cuda.steps import KernelLaunch, Lowerings, Target


def _roi_align(node: Node, target: Target) -> list[KernelLaunch]:
    brick = node.brick
    assert isinstance(brick, bricks.RoiAlign)
    launch = KernelLaunch.of(node, "regions", "roi_align", target.blocks_for(node.outputs[0].spec.size))
    options = [brick.sampling_ratio, bool(brick.aligned), brick.mode == "max"]
    return [launch._replace(parameters=[brick.spatial_scale], options=options)]


LOWERINGS: Lowerings = {bricks.RoiAlign: _roi_align}
