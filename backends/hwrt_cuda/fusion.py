"""Turn a graph into launches, with fewer of them than it has nodes."""

from collections import Counter
from collections.abc import Hashable, Iterator

from hwrt import bricks
from hwrt.graph import Graph, Node
from hwrt_cuda.epilogues import apart
from hwrt_cuda.experts import EXPERT_PRODUCTS, Groups
from hwrt_cuda.lowering import LOWERINGS
from hwrt_cuda.projections import Projection, fast_family, lower_projection
from hwrt_cuda.steps import KernelLaunch, Target


def launches_of(graph: Graph, target: Target) -> list[tuple[Node, KernelLaunch]]:
    """Return each launch, with the node to which its time, and any bad index, is attributed."""
    launches, checked, groups = [], set[Hashable](), Groups()
    owners = {part: node for node in graph.nodes for part in apart(node)}
    for unit in _fuse(Graph(graph.inputs, tuple(owners), graph.outputs), target):
        if isinstance(unit, Projection):
            launches += [(owners[unit.node], launch) for launch in lower_projection(unit, target, groups)]
            continue
        for launch in LOWERINGS[type(unit.brick)].lower(unit, target):
            if launch.kernel == "check_slots":  # A model's layers all store at the same slots.
                slots = (unit.input_specs[2], *launch.operands[2:])
                if slots in checked:
                    continue
                checked.add(slots)
            launches.append((owners[unit], launch))
    return launches


def _fuse(graph: Graph, target: Target) -> Iterator[Node | Projection]:
    """Group nodes into launches.

    A projection takes in the norm before it and the sum after, if nothing else needs what is between.
    """
    uses = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs])

    def absorbs_norm(norm: Node, node: Node) -> bool:
        return (
            type(norm.brick) is bricks.RmsNorm
            and all(spec.dtype == "float32" for spec in norm.input_specs)
            and fast_family(node, target) is not None
            and node.inputs[0] is norm.outputs[0]
            and uses[norm.outputs[0]] == 1
        )

    def absorbs_sum(node: Node, add: Node) -> bool:
        result, *others = node.outputs
        return (
            type(add.brick) is bricks.Add
            and add.input_specs == (result.spec, result.spec)
            and result in add.inputs
            and uses[result] == 1
            and not others
        )

    waiting = list(reversed(graph.nodes))
    while waiting:
        node, norm = waiting.pop(), None
        if waiting and absorbs_norm(node, waiting[-1]):
            norm, node = node, waiting.pop()
        if fast_family(node, target) or type(node.brick) in EXPERT_PRODUCTS:
            yield Projection(
                node, norm, waiting.pop() if waiting and absorbs_sum(node, waiting[-1]) else None
            )
        else:
            yield node
