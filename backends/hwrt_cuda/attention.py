"""Launches for attention, the KV cache and rotary embedding."""

import math
from typing import NamedTuple

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt.hardware import broadcast_strides
from hwrt_cuda.steps import SQUARE_SIDE, WARP, KernelLaunch, Lowerings, Target
from hwrt_cuda.walks import Walk, merged

_MAX_SPLITS = 64


class _Tiling(NamedTuple):
    """How a kernel of paged attention shares out its work."""

    longest_key: int
    longest_value: int
    queries: int
    """How many queries of one row and KV head make one item of work."""
    chunk: int
    """How many positions an item takes at once."""
    threads: int
    items_a_block: int
    items_a_multiprocessor: int


_BY_WARPS = _Tiling(256, 256, 4, WARP, 4 * WARP, 4, 16)  # `kernels/warp_attention.cuh`
_BY_BLOCKS = _Tiling(576, 512, 16, 128, 256, 1, 2)  # `kernels/latent_attention.cu`


def _cache_of(node: Node) -> tuple[Value, ...]:
    """Return the keys, the values, the positions, the sequences and the page table."""
    return node.inputs[2:] if type(node.brick) is bricks.StoreKv else node.inputs[1:6]


def _tiling_for(keys: Spec, values: Spec) -> _Tiling | None:
    for tiling in (_BY_WARPS, _BY_BLOCKS):
        if keys.shape[2] <= tiling.longest_key and values.shape[3] <= tiling.longest_value:
            return tiling
    return None


def cache_refusal(node: Node) -> str | None:
    keys, values, *_, page_table = (value.spec for value in _cache_of(node))
    page_size = keys.shape[3]
    if page_table.shape[1] * page_size > 2**30:
        return "it takes at most 2³⁰ positions"
    if type(node.brick) is bricks.PagedAttention and (page_size % 8 or not _tiling_for(keys, values)):
        return (
            f"it needs a head_dim of at most {_BY_BLOCKS.longest_key}, a value_dim of at most "
            f"{_BY_BLOCKS.longest_value}, and a page size divisible by 8"
        )
    return None


def _rope_angles(node: Node, target: Target) -> list[KernelLaunch]:
    return [KernelLaunch.of(node, "rotary", "rope_angles", target.blocks_for(node.outputs[0].spec.size))]


def _rope(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, bricks.Rope)
    size, pairs = node.input_specs[0].size, node.input_specs[1].shape[1]
    head_dim = int(node.brick.head_dim_for(pairs))
    kernel, items = ("rope", size // 2) if head_dim == 2 * pairs else ("partial_rope", size)
    launch = KernelLaunch.of(node, "rotary", kernel, target.blocks_for(items))
    return [launch._replace(options=[node.brick.pairs == "neighbours", head_dim])]


def _store_kv(node: Node, target: Target) -> list[KernelLaunch]:
    k, v, *cache = node.inputs
    check = KernelLaunch("paged_attention", "check_slots", target.blocks_for(k.spec.shape[0]), 256, cache)
    blocks = target.blocks_for(max(k.spec.size, v.spec.size))
    return [
        check._replace(depends_on=(cache[0].spec, *cache[2:])),
        KernelLaunch("paged_attention", "store_kv", blocks, 256, [*cache, k, v]),
    ]


def _paged_attention(node: Node, target: Target) -> list[KernelLaunch]:
    """Launch attention over the KV cache.

    What a row can see is split as finely as it takes to give every multiprocessor its work.
    """
    brick, q, cache, sinks, (out,) = (
        node.brick,
        node.inputs[0],
        _cache_of(node),
        node.inputs[6:],
        node.outputs,
    )
    keys, values = cache[0].spec, cache[1].spec
    (_, kv_heads, head_dim, page_size), value_dim, tiling = (
        keys.shape,
        values.shape[3],
        _tiling_for(keys, values),
    )
    assert isinstance(brick, bricks.PagedAttention)
    assert tiling is not None
    room = cache[-1].spec.shape[1] * page_size
    window = min(int(brick.window or room), room)
    if tiling is _BY_BLOCKS:
        family = kernel = "latent_attention"
    elif window < room or brick.softcap or sinks or value_dim != head_dim:
        family = kernel = "general_attention"
    else:
        family, kernel = "paged_attention", "attend"

    rows, group = q.spec.shape[0], q.spec.shape[1] // head_dim // kv_heads
    items = max(1, rows * kv_heads * math.ceil(group / tiling.queries))
    chunks = math.ceil(window / tiling.chunk) + (window < room)  # A window may start inside a chunk.
    splits = max(1, min(tiling.items_a_multiprocessor * target.multiprocessors // items, chunks, _MAX_SPLITS))
    launch = KernelLaunch(
        family,
        f"{kernel}_{keys.dtype}",
        math.ceil(items * splits / tiling.items_a_block),
        tiling.threads,
        [*cache, q, out, *(sinks or [None])],
        [out],
        [brick.scale_for(head_dim), brick.softcap or 0],
        [splits, window, tiling.chunk],
    )
    first, *merge = _with_merge(launch, "merge_splits", splits, value_dim, target)
    return [first, *(each._replace(family="paged_attention") for each in merge)]


def _attention(node: Node, target: Target) -> list[KernelLaunch]:
    """Launch attention over plain arrays.

    The keys are split as finely as it takes to give every multiprocessor its blocks.
    """
    brick, (q, k, v, *masks), (out,) = node.brick, node.input_specs, node.outputs
    heads = 1
    if isinstance(brick, bricks.MultiHeadAttention):
        heads = int(brick.heads)
        brick = brick.by_head
        q, k, v = (Spec((x.shape[0], heads, x.shape[1], x.shape[2] // heads)) for x in (q, k, v))
    assert isinstance(brick, bricks.ScaledDotProductAttention)
    matrices, width = max(math.prod(k.shape[:-2]), 1), max(v.shape[-1], 1)
    kernel, columns = (
        ("attend_wide", 2 * SQUARE_SIDE) if width > SQUARE_SIDE else ("attend_narrow", SQUARE_SIDE)
    )
    bands = math.ceil(math.prod(q.shape[:-1]) // matrices / SQUARE_SIDE)
    blocks = max(1, matrices * bands * math.ceil(width / columns))
    splits = max(1, min(2 * target.multiprocessors // blocks, k.shape[-2] // SQUARE_SIDE, _MAX_SPLITS))
    *query_strides, key_stride = broadcast_strides(masks[0].shape if masks else (), q.ndim)
    launch = KernelLaunch(
        "attention",
        kernel,
        target.blocks_for(blocks * splits, 1),
        256,
        [*node.inputs, *([] if masks else [None]), out],
        [out],
        [brick.scale_for(q.shape[-1]), brick.fill_limit],
        [bool(brick.is_causal), key_stride, splits, heads, brick.softmax_number],
        Walk(merged(q.shape[:-1], query_strides)),
    )
    return _with_merge(launch, "merge_attention", splits, width, target)


def _with_merge(
    launch: KernelLaunch, merge: str, splits: int, width: int, target: Target
) -> list[KernelLaunch]:
    """Add the launch that merges a split launch's partial results.

    A split launch leaves a partial for each head of `width` values, and a second one merges those.
    """
    partials = Spec((launch.makes[0].spec.size // width, splits, width + 2))
    return [launch] if splits == 1 else launch.merged_by(merge, partials, target)


LOWERINGS: Lowerings = {
    bricks.MultiHeadAttention: _attention,
    bricks.PagedAttention: _paged_attention,
    bricks.Rope: _rope,
    bricks.RopeAngles: _rope_angles,
    bricks.ScaledDotProductAttention: _attention,
    bricks.StoreKv: _store_kv,
}
