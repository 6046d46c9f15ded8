"""Values, nodes and graphs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.sizing import Table, map_sizes, sizes_in
from hwrt.values.dtypes import Array, DType
from hwrt.values.memory import Tensor
from hwrt.values.sizes import ShapeEnvironment, Sizes
from hwrt.values.spec import Spec


@dataclass(frozen=True, eq=False)
class Value:
    """An edge of a graph. Values compare by identity, and keep it through expansion and splitting."""

    spec: Spec
    constant: Tensor | Array | Spec | None = None
    """What the traced function closed over. A `Spec` stands in for a tensor that is not made yet.

    Its values are converted to `spec.dtype` on their way to a device.
    """
    table: Table | None = None
    """How the host computes it from the sizes of each run. A segment that uses it gets it as an input."""

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @cached_property
    def is_frozen(self) -> bool:
        """Whether it is a constant whose values never change, so that a device may compile them in.

        Those are host arrays, and tensors that have been frozen by the time that this is first asked.
        """
        constant = self.constant
        return constant.is_frozen if isinstance(constant, Tensor) else isinstance(constant, np.ndarray)

    @property
    def tiered_on(self) -> str | None:
        """The device of the `ExpertCache` that it is a stack of, if it is one."""
        constant = self.constant
        return constant.device_id if isinstance(constant, Tensor) and constant.is_tiered else None


@dataclass(frozen=True, eq=False)
class Node:
    """One brick, applied."""

    name: str
    brick: Brick
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    part_of: "Node | None" = None
    """The traced node, if this one comes from its expansion, or stands for it in a linked segment."""
    is_named: bool = False
    """Whether the function chose its name, which keeps it in the graph that observers see."""
    pieces: "tuple[Node, ...]" = ()
    """The nodes that it was fused from, which a device without its kernel runs instead."""

    @property
    def origin(self) -> "Node":
        return self.part_of or self

    def __str__(self) -> str:
        return f"{self.name}: {self.brick.name}({', '.join(map(str, self.input_specs))})"

    @cached_property
    def input_specs(self) -> tuple[Spec, ...]:
        return tuple(value.spec for value in self.inputs)

    @cached_property
    def dtypes(self) -> frozenset[DType]:
        """The dtypes of its inputs and outputs."""
        return frozenset(value.spec.dtype for value in (*self.inputs, *self.outputs))

    @property
    def written(self) -> tuple[Value, ...]:
        """The inputs that the brick changes in place."""
        return tuple(self.inputs[position] for position in self.brick.writes)

    @property
    def is_ragged(self) -> bool:
        return any(spec.ragged is not None for spec in self.input_specs)

    @cached_property
    def environment(self) -> ShapeEnvironment | None:
        """That of the symbolic sizes in its specs or its brick, if it has any."""
        specs = [value.spec for value in (*self.inputs, *self.outputs) if value.spec.is_symbolic]
        found = sizes_in(specs[0].shape if specs else self.brick)
        return found[0].environment if found else None

    def live(self, rows: dict[str, int]) -> "Node":
        """Return the node as it is in one run, with numbers in place of its symbolic sizes."""
        if self.environment is None or not isinstance(rows, Sizes):
            return self
        inputs, outputs = (
            tuple(Value(x.spec.live(rows)) if x.spec.is_symbolic else x for x in values)
            for values in (self.inputs, self.outputs)
        )
        return Node(self.name, map_sizes(self.brick, rows.of), inputs, outputs, self.part_of, self.is_named)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they must run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def constants(self) -> tuple[Value, ...]:
        used = (*(value for node in self.nodes for value in node.inputs), *self.outputs)
        return tuple(dict.fromkeys(value for value in used if value.is_constant))

    @cached_property
    def dtypes(self) -> frozenset[DType]:
        """The dtypes of all that it computes with or returns."""
        returned = frozenset(value.spec.dtype for value in self.outputs)
        return returned.union(*(node.dtypes for node in self.nodes))

    @cached_property
    def is_symbolic(self) -> bool:
        """Whether a node has symbolic sizes. Only a device with `Feature.SYMBOLIC_SIZES` gets those."""
        return any(node.environment for node in self.nodes)

    @cached_property
    def written(self) -> frozenset[Value]:
        return frozenset(value for node in self.nodes for value in node.written)

    @cached_property
    def structure(self) -> int:
        """A hash of its nodes' names, kinds and dtypes, which a program's graphs share at all sizes."""
        return hash(tuple((node.name, type(node.brick), node.dtypes) for node in self.nodes))

    def expiring(self) -> list[list[Value]]:
        """List, for each node, the intermediate values that nothing needs once it has run."""
        last_use: dict[Value, int] = {}
        for index, node in enumerate(self.nodes):
            last_use |= {value: index for value in node.inputs if value in last_use}
            last_use |= dict.fromkeys(node.outputs, index)
        expiring: list[list[Value]] = [[] for _ in self.nodes]
        outputs = set(self.outputs)
        for value, index in last_use.items():
            if value not in outputs:
                expiring[index].append(value)
        return expiring
