"""Turn a graph into its kernel launches."""

from collections.abc import Hashable, Sequence

from hwrt.graph import Graph, Node, Value
from hwrt_cuda.lowering import LOWERINGS
from hwrt_cuda.steps import KernelLaunch, Target


def launches_of(graph: Graph, target: Target) -> list[tuple[Node, KernelLaunch]]:
    """Return each launch, with the node to which its time, and any bad index, is attributed.

    Of the launches that have one kernel and one `depends_on`, only the first is made.
    """
    launches, made = [], dict[Hashable, Sequence[Value]]()
    for node in graph.nodes:
        earlier: dict[Value | None, Value] = {}
        for launch in LOWERINGS[type(node.brick)].lower(node, target):
            if earlier:
                launch = launch.replacing(earlier)
            if launch.depends_on is not None and graph.written.isdisjoint(launch.depends_on):
                key = launch.kernel, launch.depends_on
                if key in made:
                    earlier.update(zip(launch.makes, made[key], strict=True))
                    continue
                made[key] = launch.makes
            launches.append((node, launch))
    return launches
