"""Launches for the bricks that carry a state from row to row."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.steps import WARP, KernelLaunch, Lowerings, Target

_KEY_DIMS = (128, 256)  # the most that each kernel of the delta rule holds in registers
_STATE_COLUMNS = 32
_MOST = 2**22  # so that the kernels can count rows, and the values of a head's state, in 32 bits


def refusal(node: Node) -> str | None:
    state = node.written[0].spec
    is_delta_rule = type(node.brick) is bricks.GatedDeltaRule
    if is_delta_rule and state.shape[2] > _KEY_DIMS[-1]:
        return f"it needs a key_dim of at most {_KEY_DIMS[-1]}"
    if max(node.input_specs[0].shape[0], state.shape[0], state.shape[-1] * is_delta_rule) > _MOST:
        return "it takes at most 2²² rows, slots and values in a head"
    return None


def _sorting(state: Value, positions: Value, slots: Value, target: Target) -> KernelLaunch:
    """Return the launch that makes the `Place`s of `kernels/recurrent.cu`. A model's layers share it."""
    rows = slots.spec.shape[0]
    order = Value(Spec((rows, 4), "int32", slots.spec.ragged))
    blocks, operands = target.blocks_for(rows * WARP), [order, state, positions, slots]
    launch = KernelLaunch("recurrent", "sort_by_slot", blocks, 256, operands, [order])
    return launch._replace(depends_on=(positions, slots, state.spec.shape[0], state.spec.ragged))


def _convolution(node: Node, target: Target) -> list[KernelLaunch]:
    (x, weight, state, positions, slots, *bias), (out,) = node.inputs, node.outputs
    sorting, blocks = _sorting(state, positions, slots, target), target.blocks_for(x.spec.size)
    operands = [*sorting.makes, state, out, x, weight, *bias]
    launch = KernelLaunch("recurrent", "causal_convolution", blocks, 256, operands, [out])
    return [sorting, launch._replace(options=[vars(node.brick)["activation"] == "silu"])]


def _delta_rule(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, bricks.GatedDeltaRule)
    (qkv, log_decay, beta, state, positions, slots), (out,) = node.inputs, node.outputs
    sorting = _sorting(state, positions, slots, target)
    count, heads, key_dim, value_dim = state.spec.shape
    sequences = max(1, min(qkv.spec.shape[0], count))
    launch = KernelLaunch(
        "recurrent",
        f"delta_rule_{min(most for most in _KEY_DIMS if most >= key_dim)}",
        sequences * heads * math.ceil(value_dim / _STATE_COLUMNS),
        4 * WARP,
        [*sorting.makes, state, out, qkv, log_decay, beta],
        [out],
        options=[node.brick.key_heads(qkv.spec, state.spec), node.brick.sharing == "tiled"],
    )
    return [sorting, launch]


LOWERINGS: Lowerings = {bricks.CausalConv1d: _convolution, bricks.GatedDeltaRule: _delta_rule}
