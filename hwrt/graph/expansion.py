"""Replace a fused brick by the simpler ones that it stands for."""

from collections.abc import Iterator
from dataclasses import replace

from hwrt.graph.graph import Node
from hwrt.graph.promotion import Floats
from hwrt.graph.sizing import symbolically
from hwrt.graph.tracing import Tracer
from hwrt.values.errors import TraceError


def expansions(node: Node) -> Iterator[tuple[Node, ...]]:
    """Return the ways to run a node in parts, best first.

    One that fusion made can always go back to its pieces. Its brick's own expansion comes before them where
    it has fewer steps, or spares a second copy of the weights.
    """
    parts, pieces = expand(node), pieces_of(node)
    same_inputs = all(value in node.inputs for piece in pieces for value in piece.inputs if value.is_constant)
    ways = (pieces, parts) if same_inputs and len(pieces) <= len(parts or ()) else (parts, pieces)
    return filter(None, ways)


def pieces_of(node: Node) -> tuple[Node, ...]:
    return tuple(replace(piece, part_of=node) for piece in node.pieces)


def expand(node: Node) -> tuple[Node, ...] | None:
    """Return the nodes of `node.brick.expand`, wired to the node's own inputs and outputs, if it has any.

    The last one takes the node's name, and the others are named under it.
    """
    if node.brick.expand is None:
        return None
    with symbolically([node]):
        return _expand(node)


def _expand(node: Node) -> tuple[Node, ...] | None:
    tracer = Tracer(Floats.on_a_device(value.spec for value in (*node.inputs, *node.outputs)))
    returned = tracer.call(node.brick.expand, node.inputs)
    if returned is NotImplemented:
        return None
    if returned is None:
        returned = ()
    results = [tracer.value_of(leaf) for leaf in (returned if isinstance(returned, tuple) else (returned,))]

    expected, found = [value.spec for value in node.outputs], [value.spec for value in results]
    if found != expected:
        raise TraceError(f"{node.brick.name}.expand gives {found}, but its infer gives {expected}")
    made = {value for part in tracer.nodes for value in part.outputs}
    if len(made.intersection(results)) != len(results):
        raise TraceError(f"each output of {node.brick.name}.expand must be the result of a brick of its own")

    renamed = dict(zip(results, node.outputs, strict=True))
    return tuple(
        Node(
            node.name if part is tracer.nodes[-1] else f"{node.name}/{part.name}",
            part.brick,
            tuple(renamed.get(value, value) for value in part.inputs),
            tuple(renamed.get(value, value) for value in part.outputs),
            node.origin,
        )
        for part in tracer.nodes
    )
