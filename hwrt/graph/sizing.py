"""Turn a symbolic graph into the plain graph for one call's sizes, without tracing or fusing again."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from hwrt.bricks.base import Brick
from hwrt.bricks.sizing import map_sizes
from hwrt.graph.graph import Graph, Node, Value
from hwrt.values.pacing import give_way
from hwrt.values.sizes import Sizes, as_examples


def graph_at(graph: Graph, sizes: Sizes) -> Graph:
    """Return the graph as tracing at these sizes would give it. Its tables become constants."""
    copier = _Copier(sizes)
    with as_examples():
        return Graph(
            tuple(map(copier.value, graph.inputs)),
            tuple(map(copier.node, graph.nodes)),
            tuple(map(copier.value, graph.outputs)),
        )


class _Copier:
    """Copies each value, brick and node once, with numbers for its sizes."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._values: dict[Value, Value] = {}
        self._nodes: dict[Node, Node] = {}
        self._bricks: dict[int, Brick] = {}

    def value(self, value: Value) -> Value:
        if value.table is None and not value.spec.is_symbolic:
            return value
        if value not in self._values:
            constant = None if value.table is None else value.table.at(value.spec, self._sizes)
            self._values[value] = Value(value.spec.live(self._sizes), constant)
        return self._values[value]

    def node(self, node: Node) -> Node:
        if node not in self._nodes:
            give_way()
            if id(node.brick) not in self._bricks:
                self._bricks[id(node.brick)] = map_sizes(node.brick, self._sizes.of)
            self._nodes[node] = Node(
                node.name,
                self._bricks[id(node.brick)],
                tuple(map(self.value, node.inputs)),
                tuple(map(self.value, node.outputs)),
                node.part_of and self.node(node.part_of),
                node.is_named,
                tuple(map(self.node, node.pieces)),
            )
        return self._nodes[node]


def symbolically(nodes: Iterable[Node], records_guards: bool = True) -> AbstractContextManager[None]:
    """Return a context in which these nodes' sizes are symbolic, if they have any such sizes.

    What is worked out from them in it holds for each run, since each comparison becomes a guard.
    """
    environment = next((node.environment for node in nodes if node.environment), None)
    return nullcontext() if environment is None else environment.active(records_guards)
