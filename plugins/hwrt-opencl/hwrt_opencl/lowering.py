"""Which bricks have kernels, and in which dtypes those take their inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from hwrt import Brick, Spec, bricks
from hwrt.graph import Graph, Node, Value
from hwrt_opencl import attention, elementwise, products, reductions
from hwrt_opencl.steps import MAX_AXES, Step

_FLOATS, _INDICES, _ANY = "float32", "int64", None


class Lowering(NamedTuple):
    steps: Callable[..., Iterator[Step]]
    """Called with the brick, then an `Operand` for each input and each output."""
    takes: tuple[str | None, ...] = ()
    """The one dtype of each input. Kernels read weights, caches and any further inputs as they are."""


_PLACES = _INDICES, _INDICES, _INDICES

LOWERINGS: dict[type[Brick], Lowering] = {
    **{getattr(bricks, name): Lowering(elementwise.apply) for name in elementwise.OPERATIONS},
    **dict.fromkeys((bricks.Transpose, bricks.Slice, bricks.BroadcastTo), Lowering(elementwise.view)),
    bricks.Reshape: Lowering(elementwise.reshape),
    bricks.Concatenate: Lowering(elementwise.concatenate),
    bricks.Take: Lowering(elementwise.take, (_ANY, _INDICES)),
    bricks.Embedding: Lowering(elementwise.embed, (_INDICES,)),
    bricks.Quantize: Lowering(elementwise.quantize, (_FLOATS,)),
    **dict.fromkeys((bricks.Sum, bricks.Mean), Lowering(reductions.total)),
    **dict.fromkeys((bricks.Max, bricks.Min, bricks.Argmax, bricks.Argmin), Lowering(reductions.extreme)),
    **dict.fromkeys((bricks.Softmax, bricks.LogSoftmax), Lowering(reductions.softmax, (_FLOATS,))),
    **dict.fromkeys((bricks.RmsNorm, bricks.LayerNorm), Lowering(reductions.normalize, (_FLOATS,))),
    **dict.fromkeys((bricks.MaxPool2d, bricks.AvgPool2d), Lowering(reductions.pool, (_FLOATS,))),
    bricks.Conv2d: Lowering(reductions.convolve, (_FLOATS, _FLOATS, _FLOATS)),
    bricks.MatMul: Lowering(products.matmul),
    bricks.Linear: Lowering(products.linear, (_FLOATS,)),
    bricks.TopKRouter: Lowering(products.route, (_FLOATS,)),
    bricks.ExpertGatedLinear: Lowering(products.gate_experts, (_FLOATS, _INDICES)),
    bricks.ExpertLinear: Lowering(products.mix_experts, (_FLOATS, _INDICES, _FLOATS)),
    bricks.RopeAngles: Lowering(attention.rope_angles, (_INDICES, _FLOATS)),
    bricks.Rope: Lowering(attention.rope, (_FLOATS, _FLOATS, _FLOATS)),
    bricks.StoreKv: Lowering(attention.store_kv, (_FLOATS, _FLOATS, _ANY, _ANY, *_PLACES)),
    bricks.PagedAttention: Lowering(attention.attend_pages, (_FLOATS, _ANY, _ANY, *_PLACES)),
    bricks.ScaledDotProductAttention: Lowering(attention.attend, (_FLOATS, _FLOATS, _FLOATS)),
}


def refusal(node: Node) -> str | None:
    kind, specs = type(node.brick), node.input_specs
    if kind not in LOWERINGS:
        return "it has no kernel for this brick"
    if any(value.spec.ndim > MAX_AXES for value in (*node.inputs, *node.outputs)):
        return f"its kernels take up to {MAX_AXES} axes"
    if kind is bricks.Linear and len(specs) > 2:
        return "it adds a bias as a step of its own"
    if kind is bricks.ExpertGatedLinear and specs[2].dtype != specs[3].dtype:
        return "it needs the gate and up weights in one format"
    return None


def with_casts(graph: Graph) -> Graph:
    """The graph with a `Cast` before each input that is not in its kernel's dtype.

    Nodes share the cast of a value that nothing writes. A cast has the name of the node that first needs it.
    """
    nodes, casts = list[Node](), dict[tuple[Value, str], Value]()
    for node in graph.nodes:
        inputs = list(node.inputs)
        for at, (value, dtype) in enumerate(
            zip(node.inputs, LOWERINGS[type(node.brick)].takes, strict=False)
        ):
            if dtype is not None and value.spec.dtype != dtype:
                if (value, dtype) not in casts or value in graph.written:
                    casts[value, dtype] = Value(Spec(value.spec.shape, dtype, value.spec.ragged))
                    nodes.append(Node(node.name, bricks.Cast(dtype), (value,), (casts[value, dtype],), node))
                inputs[at] = casts[value, dtype]
        nodes.append(replace(node, inputs=tuple(inputs), part_of=node))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)
