"""Routers and the layers of experts. A loop goes through the experts that were chosen."""

import math
from collections.abc import Callable

import numpy as np

from hwrt import bricks
from hwrt.onnx.exporter.builder import INT64, Builder, OnnxValue
from hwrt.onnx.exporter.indexing import top_k
from hwrt.onnx.exporter.translations import Translation, translates


@translates(bricks.TopKRouter)
def _router(
    b: Builder, t: Translation, logits: OnnxValue, scores: OnnxValue | None = None
) -> list[OnnxValue]:
    is_nan = b.op("IsNaN", logits)
    best, experts = top_k(b, b.where(is_nan, 0, logits), t.brick.k)
    if scores is not None:
        gates = b.op("GatherElements", scores, experts, axis=1)
        gates = gates / (gates.reduce("Sum", [1]) + 1e-20) if t.brick.normalize else gates
    elif t.brick.normalize:
        gates = b.op("Softmax", best, axis=1)
    else:
        gates = b.op("GatherElements", b.op("Softmax", logits, axis=1), experts, axis=1)
    is_void = is_nan.any([1])
    return [b.where(is_void, -1, experts), b.where(is_void, math.nan, gates)]


@translates(bricks.TopGroups)
def _top_groups(b: Builder, t: Translation, logits: OnnxValue) -> OnnxValue:
    (rows, count), groups = logits.dims, int(t.brick.groups)
    grouped = logits.reshape(rows, groups, count // groups)
    sums = top_k(b, grouped, 2)[0].cast(np.float64).reduce("Sum", [2], keepdims=False)
    is_kept = b.equal(top_k(b, sums, t.brick.keep)[1].unsqueeze(1), b.counting(groups).unsqueeze(1)).any([2])
    is_void = b.op("IsNaN", logits).any([1]) | b.op("IsNaN", sums).any([1])
    return b.where(is_void, math.nan, b.where(is_kept, grouped, -math.inf).reshape(rows, count))


def _by_route(
    b: Builder,
    experts: OnnxValue,
    stack: OnnxValue,
    apply: Callable[[OnnxValue, OnnxValue], OnnxValue],
) -> OnnxValue:
    """Return (rows, k, outputs). `apply` gets an expert, and the flat positions of its routes."""
    (count, outputs, _), routes = stack.dims, experts.cast(INT64).reshape(-1)
    is_none = b.equal(routes, -1)
    routes = b.where(is_none, -1, b.indices(b.where(is_none, 0, routes), count))
    chosen = b.op("Compress", found := b.op("Unique", routes), found >= 0, axis=0)

    def run_expert(number: OnnxValue) -> list[OnnxValue]:
        expert = chosen.take(number.reshape())
        places = b.op("NonZero", b.equal(routes, expert)).squeeze(0)
        return [places, apply(expert, places)]

    firsts = [b.full([0], 0, INT64), b.full([0, outputs], 0, stack.dtype)]
    places, results = b.loop(b.length(chosen), run_expert, firsts)
    zeros = b.full([b.length(routes), outputs], 0, stack.dtype)
    return b.op("ScatterND", zeros, places.unsqueeze(1), results).reshape(*experts.dims, outputs)


def _linear(b: Builder, x: OnnxValue, expert: OnnxValue, *stacks: OnnxValue) -> OnnxValue:
    return b.op("Gemm", x, *(stack.take(expert) for stack in stacks), transB=1)


@translates(bricks.ExpertGatedLinear)
def _gated(b: Builder, t: Translation, x: OnnxValue, experts: OnnxValue, *stacks: OnnxValue) -> OnnxValue:
    activation, limit = t.brick.activation, float(t.brick.limit)

    def apply(expert: OnnxValue, places: OnnxValue) -> OnnxValue:
        rows = x.take(places / experts.dims[1])
        gates, ups = (_linear(b, rows, expert, *stacks[at::2]) for at in range(2))
        if activation == "silu":
            return gates * b.op("Sigmoid", gates) * ups
        if activation != "swiglu_oai":
            return b.op("Gelu", gates, approximate="none" if activation == "gelu" else "tanh") * ups
        gates = b.op("Clip", gates, -math.inf, limit)
        return gates * b.op("Sigmoid", gates * 1.702) * (b.op("Clip", ups, -limit, limit) + 1)

    return _by_route(b, experts, stacks[0], apply)


@translates(bricks.ExpertLinear)
def _mixed(
    b: Builder, t: Translation, x: OnnxValue, experts: OnnxValue, gates: OnnxValue, *stacks: OnnxValue
) -> OnnxValue:
    rows = b.op("Flatten", x, axis=2)
    outputs = _by_route(b, experts, stacks[0], lambda expert, at: _linear(b, rows.take(at), expert, *stacks))
    return (outputs * gates.unsqueeze(2)).reduce("Sum", [1], keepdims=False)
