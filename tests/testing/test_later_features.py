"""The kit's default cases catch a kernel that declares a later feature of a brick, and then ignores it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import hwrt
from hwrt import testing
from hwrt.testing.cases import case
from hwrt.testing.checking import check
from support import broken

pytestmark = pytest.mark.slow


def without(**defaults):
    return lambda brick, inputs: (replace(brick, **defaults), inputs)


def first(count):
    return lambda brick, inputs: (brick, inputs[:count])


def whole_heads(brick, inputs):
    """Rotate every run of 2 × pairs values, where the row divides into those."""
    x, cos, _ = inputs
    return brick if x.shape[1] % (2 * cos.shape[1]) else replace(brick, head_dim=None), inputs


def no_window(brick, inputs):
    inputs[5] = np.maximum(inputs[5], 0)  # Else the pages that were given away would fail it first.
    return replace(brick, window=None), inputs


def one_kv_head(brick, inputs):
    q, k, v, *others = inputs
    if k.shape != q.shape:
        k, v = (np.tile(each[:, : q.shape[1] // brick.heads], brick.heads) for each in (k, v))
    return brick, [q, k, v, *others]


IGNORED = [
    *[(name, "activation", without(activation="silu")) for name in ("GatedLinear", "ExpertGatedLinear")],
    *[(name, "limit", without(limit=7.0)) for name in ("GatedLinear", "ExpertGatedLinear")],
    ("GatedLinear", "biases", first(3)),
    ("QkvProjection", "biases", first(4)),
    ("ExpertGatedLinear", "biases", first(4)),
    ("ExpertLinear", "biases", first(4)),
    ("TopKRouter", "scores", first(1)),
    ("Rope", "head_dim", whole_heads),
    ("PagedAttention", "window", no_window),
    ("PagedAttention", "softcap", without(softcap=None)),
    ("PagedAttention", "sinks", first(6)),
    ("RaggedAttention", "is_causal", without(is_causal=False)),
    ("RaggedAttention", "window", without(window=None)),
    ("RaggedAttention", "kv_heads", one_kv_head),
    ("CausalConv1d", "activation", without(activation=None)),
    ("GatedDeltaRule", "sharing", without(sharing="neighbours")),
]


@pytest.mark.parametrize(("name", "feature", "ignore"), IGNORED, ids=[f"{n}.{f}" for n, f, _ in IGNORED])
async def test_a_kernel_that_ignores_it_fails(name, feature, ignore):
    class Ignores(broken.Driver):
        def run(self, kernel, node, *buffers):
            brick, inputs = ignore(node.brick, [each.values.copy() for each in buffers[: len(node.inputs)]])
            kernel(*buffers)
            with np.errstate(all="ignore"):
                for buffer, result in zip(buffers[len(node.inputs) :], brick.evaluate(*inputs), strict=True):
                    buffer.values[...] = result

    target = testing.Target("broken", backend=partial(broken.backend_with, Ignores))
    async with target.open() as rt:
        with pytest.raises(hwrt.AssertionFailedError, match="equiv_scalar"):
            for number in range(target.cases):
                await check(rt, "broken", case(name, number))
