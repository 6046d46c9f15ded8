"""A fused product, as the plain product and one chain for all that follows it."""

from dataclasses import replace

from hwrt import bricks
from hwrt.graph import Node, Value
from hwrt_cuda import projections
from hwrt_cuda.steps import Target

FUSED_PRODUCTS: tuple[type[bricks.Brick], ...] = (bricks.FusedConv1d, bricks.FusedConv2d, bricks.FusedLinear)


def apart(node: Node, target: Target) -> list[Node]:
    """Return the nodes whose kernels run a fused product."""
    brick = node.brick
    assert isinstance(brick, bricks.FusedConv1d | bricks.FusedConv2d | bricks.FusedLinear)
    if isinstance(brick, bricks.FusedConv1d) and brick.input_slope != 1:
        x, *others = node.inputs
        rectified = Value(replace(x.spec, dtype=node.outputs[0].spec.dtype))
        rest = Node(node.name, replace(brick, input_slope=1.0), (rectified, *others), node.outputs)
        return [
            Node(node.name, bricks.LeakyRelu(brick.input_slope), (x,), (rectified,)),
            *apart(rest, target),
        ]
    if isinstance(brick, bricks.FusedLinear) and brick.activation is None:
        projection = bricks.FusedProjection(brick.product, adds_residual=len(node.inputs) > 3)
        whole = Node(node.name, projection, node.inputs, node.outputs)
        if projections.refusal(whole, target) is None:
            return [whole]
    taken = 2 if isinstance(brick, bricks.FusedLinear) else 3  # A convolution's kernel adds its bias.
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
