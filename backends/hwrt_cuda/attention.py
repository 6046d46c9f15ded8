"""Launches for attention, the KV cache and rotary embedding."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node
from hwrt.hardware import broadcast_strides
from hwrt_cuda.steps import SQUARE_SIDE, WARP, KernelLaunch, Lowerings, Target
from hwrt_cuda.walks import Walk, merged

_MAX_HEAD_DIM, _QUERIES_A_WARP, _MAX_SPLITS = 256, 4, 64


def cache_refusal(node: Node) -> str | None:
    keys, *_, page_table = node.input_specs[-5:]
    _, _, head_dim, page_size = keys.shape
    if page_table.shape[1] * page_size > 2**30:
        return "it takes at most 2³⁰ positions"
    if type(node.brick) is bricks.PagedAttention and (head_dim > _MAX_HEAD_DIM or page_size % 8):
        return f"it needs a head_dim of at most {_MAX_HEAD_DIM}, and a page size divisible by 8"
    return None


def _rope_angles(node: Node, target: Target) -> list[KernelLaunch]:
    return [KernelLaunch.of(node, "rotary", "rope_angles", target.blocks_for(node.outputs[0].spec.size))]


def _rope(node: Node, target: Target) -> list[KernelLaunch]:
    launch = KernelLaunch.of(node, "rotary", "rope", target.blocks_for(node.input_specs[0].size // 2))
    return [launch._replace(options=[vars(node.brick)["pairs"] == "neighbours"])]


def _store_kv(node: Node, target: Target) -> list[KernelLaunch]:
    k, v, *cache = node.inputs
    return [
        KernelLaunch("paged_attention", "check_slots", target.blocks_for(k.spec.shape[0]), 256, cache),
        KernelLaunch("paged_attention", "store_kv", target.blocks_for(k.spec.size), 256, [*cache, k, v]),
    ]


def _paged_attention(node: Node, target: Target) -> list[KernelLaunch]:
    """Launch attention over the KV cache.

    The context is split as finely as it takes to give every multiprocessor its warps.
    """
    assert isinstance(node.brick, bricks.PagedAttention)
    (q, *cache), (out,) = node.inputs, node.outputs
    _, kv_heads, head_dim, page_size = cache[0].spec.shape
    rows, heads = q.spec.shape[0], q.spec.shape[1] // head_dim
    warps = max(1, rows * kv_heads * math.ceil(heads // kv_heads / _QUERIES_A_WARP))
    chunks = math.ceil(cache[-1].spec.shape[1] * page_size / WARP)
    splits = max(1, min(16 * target.multiprocessors // warps, chunks, _MAX_SPLITS))
    launch = KernelLaunch(
        "paged_attention",
        f"attend_{cache[0].spec.dtype}",
        math.ceil(warps * splits / 4),
        4 * WARP,
        [*cache, q, out],
        [out],
        [node.brick.scale_for(head_dim)],
        [splits],
    )
    return _with_merge(launch, "merge_splits", splits, head_dim, target)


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
