"""Element-wise bricks whose results only feed one another."""

from collections import Counter

from hwrt.bricks import Power, Square
from hwrt.bricks.chain import LINKS, MAX_INPUTS, MAX_STEPS, ElementwiseChain
from hwrt.graph.fusion.rewriting import Draft, Replacement, Rules, scalar
from hwrt.graph.graph import Node, Value
from hwrt.values.dtypes import float32


def _chain(draft: Draft, last: Node) -> Replacement | None:
    """Propose a chain that ends at this node.

    It takes in only nodes of its own shape, since one that is broadcast would be computed many times.
    """
    if last.outputs[0].spec.dtype != float32:
        return None
    nodes, inputs = [last], Counter(last.inputs)
    while len(nodes) < MAX_STEPS and (node := _next(draft, inputs, last)):
        nodes.append(node)
        del inputs[node.outputs[0]]
        inputs.update(node.inputs)
    if len(nodes) == 1:
        return None
    nodes.sort(key=draft.position)
    numbers = {value: at for at, value in enumerate((*inputs, *(node.outputs[0] for node in nodes)))}
    steps = tuple((node.brick, *map(numbers.__getitem__, node.inputs)) for node in nodes)
    return Replacement(ElementwiseChain(steps), *inputs)


def _next(draft: Draft, inputs: Counter[Value], last: Node) -> Node | None:
    for value, uses in inputs.items():
        node = draft.maker(value, *LINKS) if uses == draft.uses[value] else None
        if node and value.spec == last.outputs[0].spec and len({*inputs, *node.inputs}) - 1 <= MAX_INPUTS:
            return node
    return None


def _square(draft: Draft, node: Node) -> Replacement | None:
    """Match `x ** 2`, which would take a logarithm and an exponential."""
    x, exponent = node.inputs
    return Replacement(Square(), x) if scalar(exponent) == 2 else None


SQUARES: Rules = {Power: (_square,)}
RULES: Rules = dict.fromkeys(LINKS, (_chain,))
