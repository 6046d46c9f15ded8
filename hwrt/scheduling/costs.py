"""What nodes cost, and how long that takes within a device's limits."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.graph.graph import Node, Value
from hwrt.hardware.limits import Limits
from hwrt.values.dtypes import Array, float32
from hwrt.values.pacing import give_way
from hwrt.values.sizes import Sizes
from hwrt.values.spec import Spec


class Load(NamedTuple):
    """The work of one run of one node."""

    cost: Cost
    written: int
    """Bytes of output."""
    dtype: str
    """The narrowest of its floats, which decides the speed of a product."""

    def least_us(self, limits: Limits) -> float:
        return limits.least_us(self.cost, self.dtype)

    def expected_us(self, limits: Limits) -> float:
        return limits.node_us + self.least_us(limits) + 1e6 * self.written / limits.fill


_as_traced = weakref.WeakKeyDictionary[Node, Load]()
"""The load of each node at its traced specs. Placement, budgets and sampling all ask for it."""
_symbolic = weakref.WeakKeyDictionary[Node, dict[bool, Load]]()
"""The loads of nodes with symbolic sizes, as formulas, on devices that are `widened` and not."""


def load_of(
    node: Node,
    rows: dict[str, int] | None = None,
    values: Mapping[Value, Array] | None = None,
    widened: bool = False,
) -> Load:
    """Return a node's work with the live `rows`, or else at full capacity.

    A `widened` device holds narrow floats as float32.
    """

    if node.environment is not None:
        sizes = rows if isinstance(rows, Sizes) else node.environment.example
        if values and depends_on_values(node):
            live = node.live(sizes)
            given = {
                new: values[old] for old, new in zip(node.inputs, live.inputs, strict=True) if old in values
            }
            return _load_of(live, None, given, widened)
        known = _symbolic.setdefault(node, {})
        if widened not in known:
            with node.environment.active(records_guards=False):
                known[widened] = _load_of(node, None, {}, widened)
        cost, written, dtype = known[widened]
        return Load(Cost(sizes.of(cost.operations), sizes.of(cost.bytes)), sizes.of(written), dtype)
    return _load_of(node, rows, values, widened)


def _load_of(
    node: Node, rows: dict[str, int] | None, values: Mapping[Value, Array] | None, widened: bool
) -> Load:
    def held(spec: Spec) -> Spec:
        if spec.ragged is not None:
            spec = spec.with_rows(spec.shape[0]) if rows is None else spec.live(rows)
        return Spec(spec.shape) if widened and spec.dtype.is_narrow_float else spec

    is_as_traced = all(held(value.spec) is value.spec for value in (*node.inputs, *node.outputs)) and not (
        values and depends_on_values(node)
    )
    if is_as_traced and node in _as_traced:
        return _as_traced[node]
    specs = [held(spec) for spec in node.input_specs]
    written = sum(held(value.spec).nbytes for value in node.outputs)
    try:
        cost = node.brick.cost_given(specs, [(values or {}).get(value) for value in node.inputs])
    except Exception:  # Too few live rows for its shapes, or a fault that the run will report.
        cost = Cost(bytes=written + sum(spec.nbytes for spec in specs))
    narrowest = max((spec.dtype for spec in specs), key=lambda dtype: dtype.epsilon, default=float32)
    load = Load(cost, written, narrowest.name)
    if is_as_traced:
        _as_traced[node] = load
    return load


def depends_on_values(node: Node) -> bool:
    return type(node.brick).cost_given is not Brick.cost_given


class Kinds:
    """Nodes grouped by brick and specs. A model's hundreds of nodes are of about a dozen kinds."""

    def __init__(self, nodes: Sequence[Node], places: Sequence[Hashable] | None = None) -> None:
        self.members: list[list[int]] = []
        """For each kind, the positions of its nodes."""
        self.of_node: list[int] = []
        numbers: dict[Hashable, int] = {}
        for position, node in enumerate(nodes):
            give_way()
            brick, place = node.brick, places and places[position]
            reads = depends_on_values(node) and tuple(v for v in node.inputs if v.spec.dtype.is_integer)
            kind = numbers.setdefault(
                (type(brick), repr(vars(brick)), node.input_specs, place, reads), len(numbers)
            )
            if kind == len(self.members):
                self.members.append([])
            self.members[kind].append(position)
            self.of_node.append(kind)
        self.examples = [nodes[first] for first, *_ in self.members]
        self.counts = list(map(len, self.members))
