"""Bricks that stand for nodes of an ONNX file, which go to a backend as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hwrt import (
    Array,
    Brick,
    HardwareDevice,
    Runtime,
    Spec,
    TokenBudget,
    UnsupportedError,
    bricks,
    convert,
)
from hwrt.bricks import Cost, Symbol, require
from hwrt.graph import Graph, Node, Value, run_references
from hwrt.onnx.ports import OPAQUE, printable

if TYPE_CHECKING:
    from hwrt.onnx.exported_model import OnnxModel

PLUGIN = "hwrt-onnxruntime"
_BOX = Spec((), OPAQUE)
_MOST_TERMS = 4096
"""How many terms a classical model is assumed to sum, such as the votes of its trees."""


class OperatorName(NamedTuple):
    """An operator, with the opset that a file imports for its domain. The standard domain is ""."""

    domain: str
    name: str
    opset: int


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """Some nodes of a file. It shows as its digest, so that a fingerprint is the same in every process."""

    digest: str
    operators: tuple[OperatorName, ...]

    def __repr__(self) -> str:
        return f"{', '.join(dict.fromkeys(each.name for each in self.operators))} {self.digest}"


@dataclass(frozen=True, eq=False, repr=False)
class ImportedNode(Source):
    """A node of one input that hwrt can also run as bricks."""

    message: bytes
    as_bricks: Callable[[Symbol], tuple[Any, ...]]
    graph_for: Callable[[Spec], Graph]
    """Traces `as_bricks`, and remembers its last few graphs."""


@dataclass(frozen=True, eq=False, repr=False)
class OpaqueNodes(Source):
    """Nodes that only a backend can run."""

    output_count: int
    model_for: Callable[[tuple[str, ...]], "OnnxModel"]
    """Makes their model, given the name of the dtype of each input."""


@dataclass(frozen=True)
class ForeignOperator(Brick):
    """An `ai.onnx.ml` node that maps each row of a matrix. Its expansion is how hwrt itself runs the node."""

    source: ImportedNode
    row: Spec
    """One row of its input."""
    output_rows: tuple[Spec, ...]
    row_cost: Cost

    is_foreign, sets_dtype = True, True

    @property
    def name(self) -> str:
        return self.source.operators[0].name

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        require(x.shape[1:] == self.row.shape and x.dtype is self.row.dtype, f"its rows must be {self.row}")
        return tuple(Spec((x.shape[0], *each.shape), each.dtype) for each in self.output_rows)

    def reference(self, x: Array) -> tuple[Array, ...]:
        x = x.astype(self.row.dtype.storage)
        graph = self.source.graph_for(Spec.of(x))
        constants = {value: convert(value.constant, value.spec.dtype) for value in graph.constants}
        return tuple(run_references(graph, constants | {graph.inputs[0]: x}))

    def expand(self, x: Symbol) -> Any:
        results = self.source.as_bricks(x)
        is_own = (
            isinstance(y, Symbol) and all(y is not z for z in (x, *results[:at]))
            for at, y in enumerate(results)
        )
        return tuple(y if own else bricks.Reshape(y.shape)(y) for y, own in zip(results, is_own, strict=True))

    def reduction_length(self, *inputs: Spec) -> int:
        return _MOST_TERMS

    def cost(self, *inputs: Spec) -> Cost:
        rows = inputs[0].shape[0]
        return Cost(rows * self.row_cost.operations, rows * self.row_cost.bytes)


def _has_values(*boxes: Array) -> bool:
    return all(unboxed(each) is not None for each in boxes)


@dataclass(frozen=True)
class Opaque(Brick):
    """Nodes that hwrt cannot import. Each input and output is one object of any size, in a box."""

    source: OpaqueNodes
    dtypes: tuple[str, ...] = ()

    is_foreign = True
    assertions = (bricks.Assertion("has_values", bricks.custom("", _has_values).find, sampled=True),)
    budget = TokenBudget(1e18)
    """Nothing is known of its cost."""

    @property
    def name(self) -> str:
        """That of its operator, or those of its first few."""
        names = list(dict.fromkeys(printable(each.name) for each in self.source.operators))
        return "+".join([*names[:3], *["…"] * bool(names[3:])]) or "Opaque"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (_BOX,) * self.source.output_count

    def reference(self, *inputs: Array) -> Any:
        raise UnsupportedError(f"hwrt has no reference for {self.name}")


def boxed(value: Any) -> Array:
    box = np.empty((), OPAQUE.storage)
    box["value"][()] = value
    return box


def unboxed(box: Array) -> Any:
    return box["value"][()]


class Takers(NamedTuple):
    """The devices that may run ONNX's own nodes: those that a model's runs can use, and the others."""

    usable: list[HardwareDevice]
    others: list[HardwareDevice]

    def take(self, operators: Sequence[OperatorName]) -> bool:
        return any(refusal_by(device, operators) is None for device in self.usable)


def takers_in(rt: Runtime, named: str | Sequence[str] | None, fallback: bool) -> Takers:
    names = {x.lower() for x in ([named] if isinstance(named, str) else named or ())}
    takers = Takers([], [])
    for device in (each for each in rt.devices if OPAQUE in each.capabilities.dtypes):
        id = device.device_id
        is_usable = fallback or not names or not names.isdisjoint((id, id.partition(":")[0]))
        (takers.usable if is_usable else takers.others).append(device)
    return takers


def refusal_by(device: HardwareDevice, operators: Sequence[OperatorName]) -> str | None:
    def no_model(dtypes: tuple[str, ...]) -> "OnnxModel":
        raise UnsupportedError("this node only asks whether a device has its operators")

    brick = Opaque(OpaqueNodes("", tuple(operators), 1, no_model))
    return device.supports(Node(brick.name, brick, (), (Value(_BOX),)))
