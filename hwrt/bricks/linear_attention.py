"""Linear attention over a batch of sequences, with its state as an input and an output."""

from dataclasses import dataclass

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import require_finite, require_floats
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class LinearAttention(Brick):
    """Each token decays a matrix for each head, adds its key times its value, and reads it with its query.

    `q`, `k` and `v` are (batch, tokens, heads, width), and `state` is (batch, value heads, key width, value
    width). Neighbouring heads share one of an input that has fewer. `log_decay` is (batch, tokens, value
    heads, 1 or key width). With `beta`, of (batch, tokens, value heads), the delta rule applies: a token adds
    that share of what the state lacks of its value.

    It gives the output and the last state, and if it `keeps_states` also the state after each token.
    """

    scale: float = 1.0
    keeps_states: bool = False

    def infer(
        self, q: Spec, k: Spec, v: Spec, state: Spec, log_decay: Spec, beta: Spec | None = None
    ) -> tuple[Spec, ...]:
        require_floats(q=q, k=k, v=v, state=state, log_decay=log_decay, beta=beta)
        require_finite(scale=self.scale)
        require(
            all(x.ndim == 4 and x.shape[:2] == q.shape[:2] and all(x.shape[2:]) for x in (q, k, v)),
            "q, k and v must be (batch, tokens, heads, width), with one batch and one count of tokens",
        )
        (batch, tokens, heads, width), depth = v.shape, k.shape[3]
        most = max(heads, q.shape[2])
        require(q.shape[3] == depth, "the queries and the keys must have one width")
        require(
            heads % k.shape[2] == most % heads == most % q.shape[2] == 0, "the counts of heads do not divide"
        )
        require(state.shape == (batch, heads, depth, width), "state must be a matrix for each value head")
        require(
            log_decay.shape in ((batch, tokens, heads, 1), (batch, tokens, heads, depth)),
            "log_decay must have one value for each value head, or one for each of its keys' values",
        )
        require(beta is None or beta.shape == v.shape[:3], "beta must have one value for each value head")
        states = [Spec((batch, tokens, heads, depth, width))] if self.keeps_states else []
        return Spec((batch, tokens, most, width)), Spec(state.shape), *states

    def reference(
        self, q: Array, k: Array, v: Array, state: Array, log_decay: Array, beta: Array | None = None
    ) -> tuple[Array, ...]:
        batch, tokens, heads, width = v.shape
        most, state = max(heads, q.shape[2]), state.copy()
        k, q = k.repeat(heads // k.shape[2], 2), q.repeat(most // q.shape[2], 2)
        q = q.reshape(batch, tokens, heads, most // heads, q.shape[3])
        output = np.empty((batch, tokens, heads, most // heads, width), v.dtype)
        states = np.empty((batch, tokens if self.keeps_states else 0, *state.shape[1:]), v.dtype)
        for at in range(tokens):
            state *= np.exp(log_decay[:, at, :, :, None])
            value = v[:, at, :, None]
            if beta is not None:
                value = beta[:, at, :, None, None] * (value - k[:, at, :, None] @ state)
            state += k[:, at, :, :, None] * value
            output[:, at] = self.scale * (q[:, at] @ state)
            states[:, at : at + 1] = state[:, None]
        return (output.reshape(batch, tokens, most, width), state, states)[: 2 + bool(self.keeps_states)]

    def reduction_length(self, *inputs: Spec) -> int:
        return 2 * inputs[0].shape[3] + 4 * inputs[0].shape[1]

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(16 * self.infer(*inputs)[0].size * inputs[0].shape[3], super().cost(*inputs).bytes)
