"""Turn a symbolic graph into the plain graph for one call's sizes, without tracing or fusing again."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from hwrt.bricks.base import Brick
from hwrt.bricks.sizing import map_sizes
from hwrt.graph.graph import Graph, Node, Value
from hwrt.values.sizes import Sizes, as_examples


def graph_at(graph: Graph, sizes: Sizes) -> Graph:
    """Return the graph as tracing at these sizes would give it. Its tables become constants."""
    values: dict[Value, Value] = {}
    nodes: dict[Node, Node] = {}
    bricks: dict[int, Brick] = {}

    def value_at(value: Value) -> Value:
        if value.table is None and not value.spec.is_symbolic:
            return value
        if value not in values:
            constant = None if value.table is None else value.table.at(value.spec, sizes)
            values[value] = Value(value.spec.live(sizes), constant)
        return values[value]

    def node_at(node: Node) -> Node:
        if node not in nodes:
            if id(node.brick) not in bricks:
                bricks[id(node.brick)] = map_sizes(node.brick, sizes.of)
            nodes[node] = Node(
                node.name,
                bricks[id(node.brick)],
                tuple(map(value_at, node.inputs)),
                tuple(map(value_at, node.outputs)),
                node.part_of and node_at(node.part_of),
                node.is_named,
                tuple(map(node_at, node.pieces)),
            )
        return nodes[node]

    with as_examples():
        return Graph(
            tuple(map(value_at, graph.inputs)),
            tuple(map(node_at, graph.nodes)),
            tuple(map(value_at, graph.outputs)),
        )


def symbolically(nodes: Iterable[Node], records_guards: bool = True) -> AbstractContextManager[None]:
    """Return a context in which these nodes' sizes are symbolic, if they have any such sizes.

    What is worked out from them in it holds for each run, since each comparison becomes a guard.
    """
    environment = next((node.environment for node in nodes if node.environment), None)
    return nullcontext() if environment is None else environment.active(records_guards)
