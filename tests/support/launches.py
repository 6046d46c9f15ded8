"""The kernels that `cuda` would launch for a function, found without a driver."""

from hwrt.graph.fusion import fuse_segment
from hwrt.graph.tracing import trace
from hwrt_cuda import lowering
from hwrt_cuda.launches import launches_of
from hwrt_cuda.steps import Target


def kernels_of(function, specs, tile_formats=("float16",)):
    target = Target(100, frozenset(tile_formats))
    traced = trace(function, specs).graph
    graph = fuse_segment(traced, lambda node: False, lambda node: lowering.refusal(node, target) is None)
    return [launch.kernel for _, launch in launches_of(graph, target)]
