"""Which bricks have kernels, and in which dtypes those take their inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from hwrt import Spec, bricks
from hwrt.graph import Graph, Node, Value
from hwrt.hardware import Lowering, LoweringTable
from hwrt_opencl import attention, elementwise, products, reductions
from hwrt_opencl.steps import Step

_FLOATS, _INDICES, _ANY = "float32", "int64", None


class Recipe(NamedTuple):
    """How a brick becomes launches."""

    steps: Callable[..., Iterator[Step]]
    """Called with the brick, then an `Operand` for each input and each output."""
    takes: tuple[str | None, ...] = ()
    """The one dtype of each input. Kernels read weights, caches and any further inputs as they are."""


def _kernel(
    steps: Callable[..., Iterator[Step]], takes: tuple[str | None, ...] = (), **rest: Any
) -> Lowering[Recipe]:
    return Lowering(Recipe(steps, takes), **rest)


def _bias_refusal(node: Node) -> str | None:
    return "it adds a bias as a step of its own" if len(node.inputs) > 2 else None


def _formats_refusal(node: Node) -> str | None:
    gate, up = node.input_specs[2:4]
    return None if gate.dtype == up.dtype else "it needs the gate and up weights in one format"


_PLACES = _INDICES, _INDICES, _INDICES

LOWERINGS = LoweringTable[Recipe](
    {
        **{getattr(bricks, name): _kernel(elementwise.apply) for name in elementwise.OPERATIONS},
        **dict.fromkeys((bricks.Transpose, bricks.Slice, bricks.BroadcastTo), _kernel(elementwise.view)),
        bricks.Reshape: _kernel(elementwise.reshape),
        bricks.Concatenate: _kernel(elementwise.concatenate),
        bricks.Take: _kernel(elementwise.take, (_ANY, _INDICES)),
        bricks.Embedding: _kernel(elementwise.embed, (_INDICES,)),
        bricks.Quantize: _kernel(elementwise.quantize, (_FLOATS,)),
        **dict.fromkeys((bricks.Sum, bricks.Mean), _kernel(reductions.total)),
        **dict.fromkeys((bricks.Max, bricks.Min, bricks.Argmax, bricks.Argmin), _kernel(reductions.extreme)),
        **dict.fromkeys((bricks.Softmax, bricks.LogSoftmax), _kernel(reductions.softmax, (_FLOATS,))),
        **dict.fromkeys((bricks.RmsNorm, bricks.LayerNorm), _kernel(reductions.normalize, (_FLOATS,))),
        **dict.fromkeys((bricks.MaxPool2d, bricks.AvgPool2d), _kernel(reductions.pool, (_FLOATS,))),
        bricks.Conv2d: _kernel(reductions.convolve, (_FLOATS, _FLOATS, _FLOATS)),
        bricks.MatMul: _kernel(products.matmul),
        bricks.Linear: _kernel(products.linear, (_FLOATS,), refusal=_bias_refusal),
        bricks.TopKRouter: _kernel(products.route, (_FLOATS,)),
        bricks.ExpertGatedLinear: _kernel(
            products.gate_experts, (_FLOATS, _INDICES), refusal=_formats_refusal
        ),
        bricks.ExpertLinear: _kernel(products.mix_experts, (_FLOATS, _INDICES, _FLOATS)),
        bricks.RopeAngles: _kernel(attention.rope_angles, (_INDICES, _FLOATS)),
        bricks.Rope: _kernel(attention.rope, (_FLOATS, _FLOATS, _FLOATS)),
        bricks.StoreKv: _kernel(attention.store_kv, (_FLOATS, _FLOATS, _ANY, _ANY, *_PLACES)),
        bricks.PagedAttention: _kernel(attention.attend_pages, (_FLOATS, _ANY, _ANY, *_PLACES)),
        bricks.ScaledDotProductAttention: _kernel(
            attention.attend,
            (_FLOATS, _FLOATS, _FLOATS),
            parameters=("is_causal", "scale", "fill", "softmax"),
        ),
    }
)


def with_casts(graph: Graph) -> Graph:
    """Return the graph with a `Cast` before each input that is not in its kernel's dtype.

    Nodes share the cast of a value that nothing writes. A cast has the name of the node that first needs it.
    """
    nodes, casts = list[Node](), dict[tuple[Value, str], Value]()
    for node in graph.nodes:
        inputs = list(node.inputs)
        for at, (value, dtype) in enumerate(
            zip(node.inputs, LOWERINGS[type(node.brick)].lower.takes, strict=False)
        ):
            if dtype is not None and value.spec.dtype != dtype:
                if (value, dtype) not in casts or value in graph.written:
                    casts[value, dtype] = Value(Spec(value.spec.shape, dtype, value.spec.ragged))
                    nodes.append(Node(node.name, bricks.Cast(dtype), (value,), (casts[value, dtype],), node))
                inputs[at] = casts[value, dtype]
        nodes.append(replace(node, inputs=tuple(inputs), part_of=node))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)
