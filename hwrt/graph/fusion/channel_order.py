"""Keep the channels last between quantised convolutions, which is how integer kernels read and write them."""

from collections.abc import Callable
from dataclasses import replace

from hwrt.bricks import QuantizedAdd, QuantizedConv, Transpose
from hwrt.bricks.quantization import BYTES
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.tracing import outputs_of

_IMAGES: dict[type, tuple[int, ...]] = {QuantizedConv: (0,), QuantizedAdd: (0, 3)}
"""The inputs that each of these bricks may take with their channels last."""


def with_channels_last(graph: Graph, may_change: Callable[[Node], bool]) -> Graph:
    """Return the graph with the images turned that pass from one such node to the next.

    A `Transpose` follows where something else needs one of them too.
    """
    flexible = {node for node in graph.nodes if type(node.brick) in _IMAGES and may_change(node)}
    flexible -= {node for node in flexible if any(getattr(node.brick, "channels_last", ()))}
    if not flexible or any(node.brick.writes for node in graph.nodes):
        return graph
    wanted, needed = set[Value](), set(graph.outputs)
    """The values that are read with their channels last, and those that are read as they are."""
    for node in graph.nodes:
        for at, value in enumerate(node.inputs):
            (wanted if node in flexible and at in _IMAGES[type(node.brick)] else needed).add(value)

    turned, nodes = dict[Value, Value](), list[Node]()

    def add(node: Node) -> Value:
        [spec] = outputs_of(node.brick, node.input_specs)
        nodes.append(replace(node, outputs=(Value(spec),)))
        return nodes[-1].outputs[0]

    for node in graph.nodes:
        images = _IMAGES[type(node.brick)] if node in flexible else ()
        brick, reads = node.brick, any(node.inputs[at] in turned for at in images)
        writes = reads
        if images and isinstance(brick, QuantizedConv):
            writes = node.outputs[0] in wanted and node.outputs[0].spec.dtype in BYTES
            brick = replace(brick, channels_last=(reads, writes))
        if not (reads or writes):
            nodes.append(node)
            continue
        inputs, [output] = list(node.inputs), node.outputs
        spatial = range(2, output.spec.ndim)
        for at in images if reads else ():
            if (image := inputs[at]) not in turned:
                turned[image] = add(Node(f"{node.name}/input{at}", Transpose((0, *spatial, 1)), (image,), ()))
            inputs[at] = turned[image]
        changed = Node(node.name, brick, tuple(inputs), node.outputs)
        if not writes:
            nodes.append(changed)
            continue
        turned[output] = add(changed)
        if output in needed:
            back = Transpose((0, output.spec.ndim - 1, *range(1, output.spec.ndim - 1)))
            nodes.append(Node(f"{node.name}/output", back, (turned[output],), node.outputs))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)
