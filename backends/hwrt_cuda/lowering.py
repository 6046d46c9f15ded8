"""Which bricks have kernels, and the launches for each."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from hwrt import bricks
from hwrt.graph import Node, Value
from hwrt.values.spec import Spec
from hwrt_cuda.projections import PROJECTIONS, fast_family, lower_product
from hwrt_cuda.steps import MAX_RANK, WARP, Launch, Target, threads_for

_MAX_HEAD_DIM, _QUERIES_A_WARP, _MAX_SPLITS = 256, 4, 64


def _launch(
    node: Node, family: str, kernel: str, blocks: int, threads: int = 256, **rest: Any
) -> list[Launch]:
    return [Launch(family, kernel, blocks, threads, node.inputs + node.outputs, node.outputs, **rest)]


def _each(family: str, kernel: str, at_a_time: int, node: Node, target: Target) -> list[Launch]:
    """A kernel whose threads stride over the output."""
    return _launch(node, family, kernel, target.blocks_for(node.outputs[0].spec.size // at_a_time))


def _by_rows(kernel: str, node: Node, target: Target, **rest: Any) -> list[Launch]:
    x = node.input_specs[0]
    blocks = target.blocks_for(x.size, max(x.shape[-1], 1))
    return _launch(node, "normalization", kernel, blocks, threads_for(x.shape[-1] // 4), **rest)


def _softmax(node: Node, target: Target) -> list[Launch]:
    x = node.input_specs[0]
    axis = vars(node.brick)["axis"] % x.ndim
    options = type(node.brick) is bricks.LogSoftmax, axis
    if axis == x.ndim - 1:
        return _by_rows("softmax_rows", node, target, options=options)
    blocks = target.blocks_for(x.size // max(x.shape[axis], 1))
    return _launch(node, "normalization", "softmax_columns", blocks, options=options)


def _rms_norm(node: Node, target: Target) -> list[Launch]:
    return _by_rows("rms_norm", node, target, parameter=vars(node.brick)["eps"])


def _rope(node: Node, target: Target) -> list[Launch]:
    blocks = target.blocks_for(node.input_specs[0].size // 2)
    return _launch(node, "rotary", "rope", blocks, options=[vars(node.brick)["pairs"] == "neighbours"])


def _store_kv(node: Node, target: Target) -> list[Launch]:
    k, v, *cache = node.inputs
    return [
        Launch("attention", "check_slots", target.blocks_for(k.spec.shape[0]), 256, cache),
        Launch("attention", "store_kv", target.blocks_for(k.spec.size), 256, [*cache, k, v]),
    ]


def _attention(node: Node, target: Target) -> list[Launch]:
    """The context is split as finely as it takes to give every multiprocessor its warps."""
    assert isinstance(node.brick, bricks.PagedAttention)
    (q, *cache), (out,) = node.inputs, node.outputs
    _, kv_heads, head_dim, page_size = cache[0].spec.shape
    rows, heads = q.spec.shape[0], q.spec.shape[1] // head_dim
    warps = max(1, rows * kv_heads * math.ceil(heads // kv_heads / _QUERIES_A_WARP))
    chunks = math.ceil(cache[-1].spec.shape[1] * page_size / WARP)
    splits = max(1, min(16 * target.multiprocessors // warps, chunks, _MAX_SPLITS))

    partials = Value(Spec((rows, heads, splits, head_dim + 2))) if splits > 1 else None
    kernel, operands = f"attend_{cache[0].spec.dtype}", [*cache, q, out, partials]
    blocks, scale = math.ceil(warps * splits / 4), node.brick.scale_for(head_dim)
    if partials is None:
        return [Launch("attention", kernel, blocks, 4 * WARP, operands, [out], scale, [splits])]
    return [
        Launch("attention", kernel, blocks, 4 * WARP, operands, [out, partials], scale, [splits]),
        Launch(
            "attention", "merge_splits", target.blocks_for(out.spec.size), 256, operands, options=[splits]
        ),
    ]


# By exact type: a subclass may have another reference. `fusion.py` lowers the fast projections.
LOWERINGS: dict[type[bricks.Brick], Callable[[Node, Target], list[Launch]]] = {
    bricks.Add: partial(_each, "elementwise", "add", 4),
    bricks.Embedding: partial(_each, "indexing", "embedding", 1),
    bricks.Linear: lower_product,
    bricks.LogSoftmax: _softmax,
    bricks.MatMul: lower_product,
    bricks.Multiply: partial(_each, "elementwise", "multiply", 4),
    bricks.PagedAttention: _attention,
    bricks.RmsNorm: _rms_norm,
    bricks.Rope: _rope,
    bricks.RopeAngles: partial(_each, "rotary", "rope_angles", 1),
    bricks.Silu: partial(_each, "elementwise", "silu", 4),
    bricks.Softmax: _softmax,
    bricks.StoreKv: _store_kv,
}
OPERATIONS = tuple(sorted(brick.__name__ for brick in LOWERINGS.keys() | PROJECTIONS))


def refusal(node: Node, target: Target) -> str | None:
    kind, specs = type(node.brick), [value.spec for value in (*node.inputs, *node.outputs)]
    if kind not in LOWERINGS and not fast_family(node, target):
        return (
            "its fused kernel does not take these operands"
            if kind in PROJECTIONS
            else "it has no kernel for this brick"
        )
    if any(spec.ndim > MAX_RANK for spec in specs):
        return f"it takes at most {MAX_RANK} axes"
    if kind is bricks.MatMul and not specs[-1].dtype.is_float:
        return "it multiplies matrices of floats only"
    if kind in (bricks.PagedAttention, bricks.StoreKv):
        keys, *_, page_table = node.input_specs[-5:]
        _, _, head_dim, page_size = keys.shape
        if page_table.shape[1] * page_size > 2**30:
            return "it takes at most 2³⁰ positions"
        if kind is bricks.PagedAttention and (head_dim > _MAX_HEAD_DIM or page_size % 8):
            return f"it needs a head_dim of at most {_MAX_HEAD_DIM}, and a page size divisible by 8"
    return None
