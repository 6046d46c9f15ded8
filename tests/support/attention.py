"""Checks of attention beside NaNs and infinities, for any device. The oracle is NumPy, step by step."""

import numpy as np

from hwrt import bricks
from support import noise

LOWEST = float(np.finfo(np.float32).min)
QUERIES, KEYS, DIM = 5, 140, 16
SEEN = np.arange(KEYS) < np.array([0, 3, 70, 130, 135])[:, None]
BIAS = noise(QUERIES, KEYS)


def _added(hidden):
    return np.where(SEEN, 0, hidden).astype(np.float32)


ATTENTIONS = {
    "filled": (lambda where, s: where(SEEN, s, -1e9), False),
    "filled with -inf": (lambda where, s: where(~SEEN, -np.inf, s), False),
    "filled after a bias": (lambda where, s: where(SEEN, s + BIAS, LOWEST), False),
    "filled before a bias": (lambda where, s: where(SEEN, s, -np.inf) + BIAS, True),
    "added": (lambda where, s: s + _added(-np.inf), False),
    "added and guarded": (lambda where, s: s + _added(-np.inf), True),
}
"""How the scores are masked, and whether the NaNs of the softmax are replaced by zeros."""


def _spoiled_inputs():
    """Each matrix of the stack has a bad value of its own, in a key or a value that some queries see."""
    places = [(at, bad) for at in range(3) for bad in (np.nan, np.inf, -1e20)]
    q, k, v = (noise(len(places) + 1, rows, DIM, seed=at) for at, rows in enumerate((QUERIES, KEYS, KEYS)))
    for matrix, (at, bad) in enumerate(places):
        (q, k, v)[at][matrix, (0, 100, 100)[at], 2] = bad
    return q, k, v


def _softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


async def assert_is_as_written(rt, device, name):
    masked, is_guarded = ATTENTIONS[name]

    def attend(q, k, v, where=bricks.Where(), softmax=bricks.Softmax()):  # noqa: B008
        weights = softmax(masked(where, q @ k.transpose(0, 2, 1) / 4))
        return (where(weights != weights, 0.0, weights) if is_guarded else weights) @ v

    inputs = _spoiled_inputs()
    with np.errstate(all="ignore"):
        expected = attend(*inputs, np.where, _softmax)
    found = (await rt.run(attend, *inputs, device=device)).output
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5, err_msg=name)


async def assert_hidden_keys_have_no_effect(rt, device):
    ways = [
        (False, SEEN, [SEEN]),
        (False, SEEN, [_added(-np.inf)]),
        (True, np.tri(QUERIES, KEYS, 0, bool), []),
    ]
    for is_causal, seen, mask in ways:
        q, k, v = (noise(4, rows, DIM, seed=at) for at, rows in enumerate((QUERIES, KEYS, KEYS)))
        key = 3 if is_causal else 100
        k[0, key], v[1, key, 1], v[2, key, 2], v[3, key, 3] = np.nan, np.nan, -np.inf, -3.4e38
        k[:, 138], v[:, 138] = np.inf, np.nan
        expected = np.zeros(q.shape)
        for row in np.flatnonzero(seen.any(1)):
            scores = q[:, [row]].astype(float) @ k[:, seen[row]].transpose(0, 2, 1) / 4
            expected[:, [row]] = _softmax(scores) @ v[:, seen[row]]
        brick = bricks.ScaledDotProductAttention(is_causal)
        found = (await rt.run(brick, q, k, v, *mask, device=device)).output
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)
