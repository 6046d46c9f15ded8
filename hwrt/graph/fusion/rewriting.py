"""A graph that is being rewritten, and the checks that every rule's proposal must pass."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from hwrt.bricks.arithmetic import Add
from hwrt.bricks.base import Brick
from hwrt.bricks.quantization import DequantizeLinear, Quantized
from hwrt.graph.fusion.folding import Folds
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.tracing import array_identity, outputs_of
from hwrt.values.dtypes import WIDE_DTYPES, Array, bool_, float32, float64, int32
from hwrt.values.errors import InvalidInputError
from hwrt.values.pacing import give_way
from hwrt.values.spec import Spec


class Replacement:
    """What a rule proposes in place of a node. A call among the inputs becomes a small node before it.

    The new node is named after the last one that it replaces, unless it `stands_for` another of them.
    """

    def __init__(self, brick: Brick, *inputs: "Operand | None", stands_for: Node | None = None) -> None:
        self.brick, self.inputs = brick, tuple(each for each in inputs if each is not None)
        self.stands_for = stands_for


Operand = Value | Array | Replacement
Rule = Callable[["Draft", Node], Replacement | None]
Rules = Mapping[type[Brick], tuple[Rule, ...]]
"""By the exact type of the last brick of what they match. The first proposal that passes is taken."""


class Draft:
    """The graph while fusion rewrites it.

    A rule only says what a node computes from which earlier values. All between them is replaced.
    """

    def __init__(
        self,
        graph: Graph,
        folds: Folds,
        spares: Callable[[Node], bool],
        takes: Callable[[Node], bool] = lambda node: True,
    ) -> None:
        """The nodes that it `spares` stay as they are, and it makes only fused nodes that it `takes`."""
        self.folds, self._graph, self._spares, self._takes = folds, graph, spares, takes
        self.uses = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs])
        self._slots = [[node] for node in graph.nodes]
        """What stands in each traced node's place."""
        self._open: dict[Value, int] = {}
        """The slot of each node that may be fused, by its first output."""
        self._writes_before, writes = [], 0
        for slot, node in enumerate(graph.nodes):
            self._writes_before.append(writes := writes + bool(node.brick.writes))
            if self.may_fuse(node):
                self._open[node.outputs[0]] = slot

    @cached_property
    def _arrays(self) -> dict[Hashable, Value]:
        """The constants that are host arrays, so that a rule which names one again gets the same value."""
        return {
            (array_identity(array), value.spec.dtype): value
            for value in self._graph.constants
            if (array := host_array(value)) is not None
        }

    def graph(self) -> Graph:
        nodes = tuple(node for slot in self._slots for node in slot)
        return (
            self._graph
            if nodes == self._graph.nodes
            else Graph(self._graph.inputs, nodes, self._graph.outputs)
        )

    def maker(self, value: Value, *kinds: type[Brick]) -> Node | None:
        """Return the node that gives `value`, if it may be fused, and is of one of these exact types."""
        node = self._slots[self._open[value]][-1] if value in self._open else None
        return node if node and type(node.brick) in kinds else None

    def sole_maker(self, value: Value, *kinds: type[Brick]) -> Node | None:
        """Like `maker`, for a value that is used only once."""
        return self.maker(value, *kinds) if self.uses[value] == 1 else None

    def position(self, node: Node) -> int:
        return self._open[node.outputs[0]]

    def sweep(self, rules: Rules, backwards: bool = False, takes_float64: bool = False) -> None:
        """Apply rules to each node in turn.

        Only rules that hold their constants to the precision of the work may take float64.
        """
        for value in sorted(self._open, key=self._open.__getitem__, reverse=backwards):
            give_way()
            if value in self._open and (takes_float64 or value.spec.dtype is not float64):
                node = self._slots[self._open[value]][-1]
                for rule in rules.get(type(node.brick), ()):
                    if (call := rule(self, node)) and self._replace(node, call):
                        break

    def may_fuse(self, node: Node) -> bool:
        """Whether a node may be fused away. What the user asked to have checked must stay to be seen."""
        brick, outputs = node.brick, {value.spec.dtype for value in node.outputs}
        is_single = outputs in ({float32}, {bool_}) and WIDE_DTYPES.isdisjoint(node.dtypes)
        is_double = outputs == {float64} and node.dtypes == {float64}
        is_whole = isinstance(brick, Quantized) or (type(brick) is Add and node.dtypes == {int32})
        return (
            not (brick.writes or brick.budget or self._spares(node))
            and brick.assertions is Brick.assertions
            and (is_single or is_double or (is_whole and WIDE_DTYPES.isdisjoint(node.dtypes)))
        )

    def _replace(self, last: Node, call: Replacement) -> bool:
        try:
            *helpers, fused = self._nodes(call, last.name, last.outputs[0].spec.dtype is float64)
        except InvalidInputError:
            return False
        given = {value for node in (*helpers, fused) for value in node.inputs}
        replaced = self._between(given, last)
        if not replaced or fused.outputs[0].spec != last.outputs[0].spec:
            return False
        shared = self._shared(replaced)
        pieces = _with_copies(shared, [piece for node in replaced for piece in node.pieces or (node,)], last)
        name, origin = (
            (call.stands_for.name, call.stands_for.origin) if call.stands_for else (last.name, None)
        )
        fused = Node(name, fused.brick, fused.inputs, last.outputs, origin, pieces=pieces)
        if not self._takes(fused):
            return False

        slot = self.position(last)
        for node in (node for node in replaced if node not in shared):
            self._count_uses(node, -1)
            self._slots[self._open.pop(node.outputs[0])].pop()
        for node in (*helpers, fused):
            self._count_uses(node, 1)
            self._slots[slot].append(node)
        if self.may_fuse(fused):
            self._open[last.outputs[0]] = slot
        return True

    def _shared(self, group: list[Node]) -> list[Node]:
        """Return the dequantisations in a group that something else needs too. They stay beside it."""
        return [
            node
            for node in group[:-1]
            if type(node.brick) is DequantizeLinear
            and self.uses[node.outputs[0]] > sum(each.inputs.count(node.outputs[0]) for each in group)
        ]

    def _count_uses(self, node: Node, change: int) -> None:
        for value in node.inputs:
            self.uses[value] += change

    def _between(self, given: set[Value], last: Node) -> list[Node] | None:
        """Return the nodes from `given` to `last`, unless one must stay or a write comes between them."""
        found, waiting, inner = {self.position(last): last}, [last], []
        while waiting:
            for value in waiting.pop().inputs:
                if value in given or host_array(value) is not None:
                    continue
                if value not in self._open or len(self._slots[self._open[value]][-1].outputs) > 1:
                    return None
                inner.append(value)
                if (slot := self._open[value]) not in found:
                    waiting.append(found.setdefault(slot, self._slots[slot][-1]))
        is_closed = all(
            self.uses[value] == inner.count(value) or self.maker(value, DequantizeLinear) for value in inner
        )
        if not is_closed or self._writes_before[min(found)] != self._writes_before[max(found)]:
            return None
        return [found[slot] for slot in sorted(found)]

    def _nodes(self, call: Replacement, name: str, is_double: bool) -> Iterator[Node]:
        inputs = []
        for position, operand in enumerate(call.inputs):
            if isinstance(operand, Replacement):
                *earlier, helper = self._nodes(operand, f"{name}/input{position}", is_double)
                yield from (*earlier, helper)
                inputs.append(helper.outputs[0])
            elif isinstance(operand, Value):
                inputs.append(operand)
            else:
                spec = Spec.of(operand)
                if is_double or spec.dtype is float64:  # It is converted on its way to the device.
                    spec = Spec(spec.shape, float64 if is_double else float32)
                key = array_identity(operand), spec.dtype
                inputs.append(self._arrays.setdefault(key, Value(spec, operand)))
        outputs = outputs_of(call.brick, tuple(value.spec for value in inputs))
        yield Node(name, call.brick, tuple(inputs), tuple(map(Value, outputs)))


def _with_copies(shared: list[Node], pieces: list[Node], last: Node) -> tuple[Node, ...]:
    """Give the pieces their own values and names for the nodes that also stay in the graph."""
    copies = {
        value: Value(value.spec)
        for node in shared
        for each in node.pieces or (node,)
        for value in each.outputs
    }
    return tuple(
        piece
        if not copies
        else replace(
            piece,
            name=f"{last.name}/{piece.name}" if piece.outputs[0] in copies else piece.name,
            inputs=tuple(copies.get(value, value) for value in piece.inputs),
            outputs=tuple(copies.get(value, value) for value in piece.outputs),
        )
        for piece in pieces
    )


def host_array(operand: Operand | None) -> Array | None:
    """Return its values, if they are known while tracing."""
    found = operand.constant if isinstance(operand, Value) else operand
    return found if isinstance(found, np.ndarray) else None


def scalar(value: Value) -> float | None:
    array = host_array(value)
    return None if array is None or value.spec.size != 1 else float(array.item())


def either_way(node: Node) -> tuple[tuple[Value, Value], ...]:
    a, b = node.inputs
    return (a, b), (b, a)
