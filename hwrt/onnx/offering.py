"""Offer the classical operators that hwrt can import to a backend that has its own kernels for them."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

from onnx import NodeProto
from xxhash import xxh3_128_hexdigest

from hwrt import Spec
from hwrt.bricks import Cost, Symbol
from hwrt.graph import trace
from hwrt.onnx.foreign import ForeignOperator, ImportedNode, OperatorName
from hwrt.onnx.limits import FOLDING_BYTES
from hwrt.onnx.steps import Step
from hwrt.onnx.values import Work, remembered

DOMAIN = "ai.onnx.ml"
_ROWS = 61
"""The rows of the trace from which the outputs and the cost are learnt."""


def suits(step: Step) -> bool:
    """ONNX Runtime's `Binarizer` fails on NaN, where hwrt's own gives a result."""
    is_classical = step.kind.startswith(f"{DOMAIN}.") and step.kind != f"{DOMAIN}.Binarizer"
    return is_classical and len(step.inputs) == 1 and not step.lacks


def offer(step: Step, node: NodeProto, opset: int) -> None:
    """Have a step traced as one brick, which holds the file's own node."""
    assert step.operator is not None
    bare = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute).SerializeToString()
    function, memo = partial(step.operator.function, **step.attributes), step.memo

    def as_bricks(x: Symbol) -> tuple[Any, ...]:
        with Work(True, FOLDING_BYTES, memo=memo).active():
            result = remembered(function, x)
        return result if isinstance(result, tuple) else (result,)

    names = (OperatorName(DOMAIN, node.op_type, opset),)
    graph_for = lru_cache(2)(lambda spec: trace(as_bricks, [spec]).graph)
    source = ImportedNode(xxh3_128_hexdigest(bare), names, bare, as_bricks, graph_for)
    step.foreign = partial(_apply, cache(partial(_brick_for, source)))


def _apply(brick_for: Callable[[Spec], ForeignOperator | None], x: Any) -> Any:
    """Return the outputs, or `None` unless `x` is a matrix of float32 whose rows are mapped one by one."""
    if not (isinstance(x, Symbol) and x.ndim == 2 and x.dtype == "float32"):
        return None
    brick = brick_for(Spec((int(x.shape[1]),)))
    return None if brick is None else brick(x)


def _brick_for(source: ImportedNode, row: Spec) -> ForeignOperator | None:
    graph = source.graph_for(Spec((_ROWS, *row.shape)))
    specs = [value.spec for value in graph.outputs]
    if any(spec.shape[:1] != (_ROWS,) or spec.dtype == "float64" for spec in specs):
        return None
    costs = [node.brick.cost(*node.input_specs) for node in graph.nodes]
    cost = Cost(sum(x.operations for x in costs) // _ROWS, sum(x.bytes for x in costs) // _ROWS)
    return ForeignOperator(source, row, tuple(Spec(spec.shape[1:], spec.dtype) for spec in specs), cost)
