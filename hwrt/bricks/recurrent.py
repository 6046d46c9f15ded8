"""Layers that carry a state of a fixed size from one token to the next, in place of a KV cache.

`state` has a slot for each sequence along its first axis, and is changed in place. Each row has a position
and a slot. The rows are applied in their order, each to the state in its slot. A row at position 0 starts
from a state of zeros whatever the slot holds, so a slot needs no clearing between sequences.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hwrt.bricks.activations import Silu
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import require_floats, require_in_range, require_integers
from hwrt.values.dtypes import Array, float32, float64
from hwrt.values.errors import require
from hwrt.values.spec import Spec

_NORM_EPS = 1e-6
_LEAST_DECAY = 1e-20
"""Terms count as decaying by no more than this, so that a kernel may take a far smaller decay for zero."""


def _require_rows(x: Spec, state: Spec, positions: Spec, slots: Spec) -> None:
    require_floats(rows=x)
    require_integers(positions=positions, slots=slots)
    require(state.dtype in (float32, float64), f"state must be float32, but is {state}")
    require(x.ndim == 2, "the rows must be a matrix")
    require(positions.shape == slots.shape == x.shape[:1], "each row needs a position and a slot")


def _bytes_moved(brick: Brick, inputs: tuple[Spec, ...], state: Spec) -> int:
    """Count the state of as many slots as the rows can name, once read and once written."""
    used = min(inputs[0].shape[0], state.shape[0]) * state.with_rows(1).nbytes
    return Brick.cost(brick, *inputs).bytes - state.nbytes + 2 * used


@dataclass(frozen=True)
class CausalConv1d(Brick):
    """Convolve each channel over the latest rows of its sequence, then add `bias` and apply `activation`.

    `x` is (rows, channels). `weight` is (taps, channels), and its last tap meets the row itself. `state` is
    (slots, taps - 1, channels), and holds the rows that came before, oldest first.
    """

    activation: Literal["silu"] | None = None

    writes = (2,)

    def infer(
        self, x: Spec, weight: Spec, state: Spec, positions: Spec, slots: Spec, bias: Spec | None = None
    ) -> Spec:
        require(self.activation in (None, "silu"), f"activation is {self.activation!r}, not None or silu")
        _require_rows(x, state, positions, slots)
        require_floats(weight=weight, bias=bias)
        channels = x.shape[1]
        require(weight.shape[1:] == (channels,) and weight.shape[0], f"weight must be (taps, {channels})")
        earlier = weight.shape[0] - 1
        require(state.shape[1:] == (earlier, channels), f"state must be (slots, {earlier}, {channels})")
        require(bias is None or bias.shape == (channels,), "bias must have one value for each channel")
        return Spec(x.shape)

    def reference(
        self, x: Array, weight: Array, state: Array, positions: Array, slots: Array, bias: Array | None = None
    ) -> Array:
        require_in_range(slots, len(state))
        sums = np.empty_like(x)
        for row, (position, slot) in enumerate(zip(positions.tolist(), slots.tolist(), strict=True)):
            latest = np.concatenate([state[slot] if position else np.zeros_like(state[slot]), x[row, None]])
            sums[row], state[slot] = (latest * weight).sum(0), latest[1:]
        sums = sums if bias is None else sums + bias
        return Silu().reference(sums) if self.activation else sums

    def effects(self, *inputs: Array) -> tuple[Array, ...]:
        """Return the state of the rows' sequences, whichever slots they are in."""
        return (_states_of(inputs[2], inputs[4]),)

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[1].shape[0]

    def term_size(self, *inputs: Array) -> Array:
        return CausalConv1d().reference(*map(np.abs, inputs))

    def cost(self, *inputs: Spec) -> Cost:
        effort = 2 * inputs[1].shape[0] + (Silu.effort if self.activation else 0)
        return Cost(effort * inputs[0].size, _bytes_moved(self, inputs, inputs[2]))


@dataclass(frozen=True)
class GatedDeltaRule(Brick):
    """The linear attention of Gated DeltaNet, whose state is a matrix for each head.

    `state` is (slots, heads, key_dim, value_dim). A row of `qkv` holds the queries and the keys, of
    key_heads × key_dim values each, and then heads × value_dim values. `log_decay` and `beta` are (rows,
    heads), and the result is (rows, heads × value_dim).

    Each head of the queries and the keys is divided by `sqrt(sum of its squares + 1e-6)`, and the queries
    also by √key_dim. Then, for each row and head:

        S *= exp(log_decay)
        S += outer(k, beta * (v - k @ S))
        result = q @ S

    Heads that share a key head are neighbours. With `sharing="tiled"`, as in GGUF files, head h has the key
    head `h % key_heads`.
    """

    sharing: Literal["neighbours", "tiled"] = "neighbours"

    writes = (3,)

    def infer(
        self, qkv: Spec, log_decay: Spec, beta: Spec, state: Spec, positions: Spec, slots: Spec
    ) -> Spec:
        require(
            self.sharing in ("neighbours", "tiled"), f"sharing is {self.sharing!r}, not neighbours or tiled"
        )
        _require_rows(qkv, state, positions, slots)
        require_floats(log_decay=log_decay, beta=beta)
        require(state.ndim == 4 and all(state.shape[1:]), "state must be (slots, heads, key_dim, value_dim)")
        (_, heads, key_dim, value_dim), key_heads = state.shape, self.key_heads(qkv, state)
        require(
            key_heads > 0
            and heads % key_heads == 0
            and qkv.shape[1] == 2 * key_heads * key_dim + heads * value_dim,
            f"rows of qkv must hold 2 × key_heads × {key_dim} + {heads * value_dim} values, "
            f"where key_heads divides {heads}",
        )
        rows = qkv.shape[0]
        require(log_decay.shape == beta.shape == (rows, heads), f"log_decay and beta must be (rows, {heads})")
        return Spec((rows, heads * value_dim))

    @staticmethod
    def key_heads(qkv: Spec | Array, state: Spec | Array) -> int:
        _, heads, key_dim, value_dim = state.shape
        return int(qkv.shape[1] - heads * value_dim) // (2 * key_dim)

    def reference(
        self, qkv: Array, log_decay: Array, beta: Array, state: Array, positions: Array, slots: Array
    ) -> Array:
        require_in_range(slots, len(state))
        q, k, v = self._heads(qkv, state)
        output = np.empty_like(v)
        for row, (position, slot) in enumerate(zip(positions.tolist(), slots.tolist(), strict=True)):
            held = state[slot] if position else np.zeros_like(state[slot])
            held = held * np.exp(log_decay[row])[:, None, None]
            change = beta[row, :, None, None] * (v[row, :, None] - k[row, :, None] @ held)
            state[slot] = held + k[row, :, :, None] * change
            output[row] = (q[row, :, None] @ state[slot])[:, 0]
        return output.reshape(len(qkv), state.shape[1] * state.shape[3])

    def _heads(self, qkv: Array, state: Array) -> tuple[Array, Array, Array]:
        """Return the normalised queries and keys, and the values, each as (rows, heads, dim)."""
        (_, heads, key_dim, value_dim), key_heads = state.shape, self.key_heads(qkv, state)
        both, v = np.split(qkv, [2 * key_heads * key_dim], 1)
        both = both.reshape(len(qkv), 2, key_heads, key_dim)
        both = both / np.sqrt(np.square(both).sum(-1, keepdims=True) + _NORM_EPS)
        numbers = np.arange(heads)
        shared = numbers % key_heads if self.sharing == "tiled" else numbers // (heads // key_heads)
        q, k = both[:, 0, shared], both[:, 1, shared]
        return q / math.sqrt(key_dim), k, v.reshape(len(qkv), heads, value_dim)

    def effects(self, *inputs: Array) -> tuple[Array, ...]:
        """Return the state of the rows' sequences, whichever slots they are in."""
        return (_states_of(inputs[3], inputs[5]),)

    def reduction_length(self, *inputs: Spec) -> int:
        """Rounding stays in the state, so each row may add to it."""
        return 2 * inputs[3].shape[2] + 4 * inputs[0].shape[0]

    def term_size(self, *inputs: Array) -> tuple[Array, Array]:
        """Estimate the length of each column of the state, as if nothing that was added to it had cancelled.

        Heads and columns differ too much in size for one root mean square to stand for them all.
        """
        qkv, log_decay, beta, state, positions, slots = inputs
        require_in_range(slots, len(state))
        lengths, added = np.linalg.norm(state, axis=2), self._heads(qkv, state)[2] * beta[..., None]
        decays, sizes = np.maximum(np.exp(log_decay), _LEAST_DECAY)[..., None], np.empty_like(added)
        for row, (position, slot) in enumerate(zip(positions.tolist(), slots.tolist(), strict=True)):
            sizes[row] = lengths[slot] = np.hypot(lengths[slot] * decays[row] if position else 0, added[row])
        by_row = sizes.reshape(len(qkv), state.shape[1] * state.shape[3]) / math.sqrt(state.shape[2])
        return by_row, np.nan_to_num(lengths[:, :, None], nan=0, posinf=0)

    def cost(self, *inputs: Spec) -> Cost:
        qkv, state = inputs[0], inputs[3]
        return Cost(7 * qkv.shape[0] * math.prod(state.shape[1:]), _bytes_moved(self, inputs, state))


def _states_of(state: Array, slots: Array) -> Array:
    states: Array = state[list(dict.fromkeys(slots.tolist()))]
    return states
