"""Cases for products with weights, dense or by experts, and for routers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hwrt import Array, Brick, DType, bricks
from hwrt.testing.generators import FLOATS, INTEGERS, WEIGHTS, Draw, Drawn


def _whole_blocks(size: int, dtypes: list[str]) -> int:
    return size + -size % max(DType.of(dtype).block for dtype in dtypes)


def _gating(draw: Draw) -> tuple[Any, float]:
    """Draw the activation of a gated product, and its limit."""
    activation = draw.one(["silu", "silu", "gelu", "gelu_tanh", "swiglu_oai", "swiglu_oai"])
    return activation, draw.one([2.0, 0.25]) if activation == "swiglu_oai" else 7.0


def _projection(brick: Brick, count: int, draw: Draw) -> Drawn:
    first, mixed = draw.one(WEIGHTS), draw.one([False, False, True])
    dtypes = [first, *(draw.one(WEIGHTS) if mixed else first for _ in range(count - 1))]
    in_blocks = any(DType.of(dtype).block > 1 for dtype in dtypes) or draw.one([False, True])
    held = [*dtypes, *["q8_0"] * in_blocks]
    depth, width = draw.depth(held), draw.depth(held, most=1056)
    depth, width = (_whole_blocks(64, held), _whole_blocks(96, held)) if draw.wide else (depth, width)
    if type(brick) is bricks.GatedFeedForward:
        shapes = [(width, depth), (width, depth), (min(draw.wide, 8195) or draw.size(), width)]
    else:
        outputs = [min(draw.wide, 8195) or draw.size() for _ in dtypes]
        shapes = [(outputs[0 if type(brick) is bricks.GatedLinear else i], depth) for i in range(count)]
    leading = draw.one([draw.leading(), draw.leading(), (draw.size(1, 4),)])
    # The largest scale is beyond float16, which a kernel that rounds activations must allow for.
    x = draw.array(
        (*leading, depth), draw.one([*FLOATS, *["q8_0"] * in_blocks]), draw.one([1e-3, 1, 100, 1e5])
    )
    weights = [draw.array(shape, dtype, 0.1) for shape, dtype in zip(shapes, dtypes, strict=True)]
    biases = draw.one([[], [], [draw.array(shape[:1]) for shape in shapes]])
    if isinstance(brick, bricks.GatedLinear | bricks.GatedFeedForward):
        brick = type(brick)(*_gating(draw))
    return brick, [x, *weights, *biases]


def _grouped_linear(draw: Draw) -> Drawn:
    dtype, groups = draw.one(WEIGHTS), draw.one([1, 2, 5, 16, 0])
    depth, rows = draw.depth([dtype], most=512), draw.one([1, 1, 3, draw.size(most=129)])
    x = draw.array((rows, groups * depth), draw.one(FLOATS), draw.one([1e-3, 1, 100, 1e5]))
    return bricks.GroupedLinear(), [x, draw.array((groups, draw.size(most=129), depth), dtype, 0.1)]


def _router(draw: Draw) -> Drawn:
    count = draw.size(1)
    logits = draw.stressful((draw.size(), count), draw.one(FLOATS))
    brick = bricks.TopKRouter(min(draw.one([1, 2, 8, 8, 33]), count), draw.one([True, False]))
    scores = draw.random.random(logits.shape, np.float32) * draw.one([1, 1, 1, 0])
    return brick, [logits, *draw.one([[], [], [scores]])]


def _top_groups(draw: Draw) -> Drawn:
    groups, size = draw.one([1, 2, 8, 8, 35]), draw.one([2, 3, 16, 32, 37])
    logits = draw.stressful((draw.size(), groups * size), draw.one(FLOATS))
    return bricks.TopGroups(groups, min(draw.one([1, 3, 4, 33]), groups)), [logits]


def _experts(brick: Brick, draw: Draw) -> Drawn:
    dtypes = [draw.one(WEIGHTS)] * 2
    dtypes.append(draw.one([dtypes[0], dtypes[0], draw.one(WEIGHTS)]))
    depth, inner = draw.depth(dtypes[:1], most=512), draw.depth(dtypes[2:], most=512)
    count, k, rows = draw.one([1, 2, 5, 33]), draw.one([1, 2, 3, 8]), draw.one([1, 1, draw.size(most=129)])
    experts = draw.random.integers(draw.one([0, 0, -1]), count, (rows, k)).astype(draw.one(INTEGERS[:2]))
    gates = draw.array((rows, k), draw.one(FLOATS))
    shapes = [(inner, depth), (inner, depth), (draw.size(), inner)]
    gate, up, down = (draw.array((count, *s), dtype, 0.1) for s, dtype in zip(shapes, dtypes, strict=True))
    shape = (rows, k, inner) if type(brick) is bricks.ExpertLinear else (rows, depth)
    x = draw.array(shape, draw.one(FLOATS), draw.one([1e-3, 1, 100, 1e5]))
    biases = draw.one([[], [], [draw.array((count, s[0]), draw.one(FLOATS)) for s in shapes]])
    rest: dict[type, list[Array]] = {
        bricks.ExpertGatedLinear: [gate, up, *biases[:2]],
        bricks.ExpertLinear: [gates, down, *biases[2:]],
        bricks.ExpertFeedForward: [gates, gate, up, down, *biases],
    }
    if isinstance(brick, bricks.ExpertGatedLinear | bricks.ExpertFeedForward):
        brick = type(brick)(*_gating(draw))
    return brick, [x, experts, *rest[type(brick)]]


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "Linear": partial(_projection, bricks.Linear(), 1),
    "QkvProjection": partial(_projection, bricks.QkvProjection(), 3),
    "GatedLinear": partial(_projection, bricks.GatedLinear(), 2),
    "GatedFeedForward": partial(_projection, bricks.GatedFeedForward(), 3),
    "GroupedLinear": _grouped_linear,
    "TopKRouter": _router,
    "TopGroups": _top_groups,
    "ExpertGatedLinear": partial(_experts, bricks.ExpertGatedLinear()),
    "ExpertLinear": partial(_experts, bricks.ExpertLinear()),
    "ExpertFeedForward": partial(_experts, bricks.ExpertFeedForward()),
}
