"""A fused product, as the plain product and one chain for all that follows it."""

from hwrt import bricks
from hwrt.graph import Node, Value

FUSED_PRODUCTS = frozenset({bricks.FusedConv2d, bricks.FusedLinear})


def apart(node: Node) -> list[Node]:
    """Return the nodes that have kernels. Any other node is its own only part."""
    brick = node.brick
    if type(brick) not in FUSED_PRODUCTS:
        return [node]
    assert isinstance(brick, bricks.FusedConv2d | bricks.FusedLinear)
    taken = 3 if isinstance(brick, bricks.FusedConv2d) else 2  # A convolution's kernel adds its bias.
    factors, addends = node.inputs[:taken], node.inputs[taken:]

    links: list[tuple[object, ...]] = []
    latest = 0
    for addend in range(1, len(addends) + 1):
        links.append((bricks.Add(), latest, addend))
        latest = len(addends) + len(links)
    if brick.activation is not None:
        links.append((brick.activation, latest))
    if not links:
        return [Node(node.name, brick.product, factors, node.outputs)]
    sums = Value(node.outputs[0].spec)
    return [
        Node(node.name, brick.product, factors, (sums,)),
        Node(node.name, bricks.ElementwiseChain(links), (sums, *addends), node.outputs),
    ]
