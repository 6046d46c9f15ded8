"""Drive a policy with the routes of a running model, as `replay` does with a trace."""

from collections.abc import Sequence

import numpy as np

from hwrt import Array, InvalidInputError
from hwrt.bricks import require
from hwrt.routes.policies import Policy, naming_failures, policy_class
from hwrt.routes.residency import routes_of
from hwrt.routes.window import RouteWindow

BUFFER_TOKENS = 4096
"""The most tokens that one policy sees."""
RESTART_TOKENS = 512
"""How many of the latest tokens the next policy starts with."""

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class LivePolicy:
    """Feeds a `Policy` an endless stream of routes, in bounded memory. It blocks, and is not thread-safe.

    The policy is made at the first batch, and its `routes` are the tokens so far, with all of the batch that
    is being learned. When those would exceed `BUFFER_TOKENS`, there is a restart: a new policy takes over,
    and is fed the latest `RESTART_TOKENS` again, numbered from 0.
    """

    def __init__(self, kind: type[Policy], layers: int, experts: int, k: int, slots: int) -> None:
        self.kind = live_policy_class(kind)
        self.slots = slots
        """The experts that each layer has room for. A new value reaches the policy at the next restart."""
        self._buffer, self._tokens = np.empty((0, layers, k), np.int32), 0
        self._policy: Policy | None = None
        self._worth = np.zeros((layers, experts))

    def learn(self, routes: Array) -> Array:
        """Take (tokens, layers, k) ids, best first, and return the (layers, experts) worth after the last.

        Only the last `BUFFER_TOKENS` of a larger batch count. Raises `InvalidInputError` if the policy fails,
        and then restarts at the next batch.
        """
        batch = self._checked(routes)[-BUFFER_TOKENS:]
        if not len(batch):
            return self._worth.copy()
        previous, self._policy = self._policy, None
        policy = previous if self._tokens + len(batch) <= BUFFER_TOKENS else None
        first = self._tokens if policy is not None else 0
        if policy is None:
            self._keep_latest(min(self._tokens, RESTART_TOKENS, BUFFER_TOKENS - len(batch)))
        self._buffer[self._tokens : self._tokens + len(batch)] = batch
        self._tokens += len(batch)
        so_far = self._buffer[: self._tokens]
        so_far.flags.writeable = False

        with naming_failures(self.kind):
            if policy is None:
                experts = self._worth.shape[1]
                policy = self.kind(so_far, experts, min(self.slots, experts))
                if previous is not None:
                    policy.take_over(previous)
            else:
                policy.routes = so_far
            for token in range(first, self._tokens):
                worth = policy.worth(token)
            np.fmax(worth, -np.inf, out=self._worth)  # Unlike `maximum`, it replaces NaN.
        self._policy = policy
        return self._worth.copy()

    def _checked(self, routes: Array) -> Array:
        batch, (_, layers, k), experts = np.asarray(routes), self._buffer.shape, self._worth.shape[1]
        if batch.shape[1:] != (layers, k) or batch.dtype.kind not in "iu":
            raise InvalidInputError(
                f"routes must be integers of shape (tokens, {layers}, {k}), not {batch.dtype} {batch.shape}"
            )
        if batch.size and not 0 <= batch.min() <= batch.max() < experts:
            raise InvalidInputError(f"routes must be ids from 0 to {experts - 1}")
        return batch

    def _keep_latest(self, tokens: int) -> None:
        # The buffer is a new one, because the previous policy still has a view of the old one.
        buffer = np.empty((BUFFER_TOKENS, *self._buffer.shape[1:]), np.int32)
        buffer[:tokens] = self._buffer[self._tokens - tokens : self._tokens]
        self._buffer, self._tokens = buffer, tokens


def live_policy_class(given: type[Policy] | str) -> type[Policy]:
    """Return the class of a policy that a running model can use, or raise `InvalidInputError`.

    A string is a built-in's name in any letter case, `module:Class` or `file.py:Class`.
    """
    kind = policy_class(given)
    require(
        not kind.sees_future,
        f"the policy {kind.__name__} needs the routes of future tokens, so it works only in a replay",
    )
    return kind


def warm_routes(window: RouteWindow, layers: Sequence[str], experts: int, k: int) -> Array | None:
    """Return (tokens, layers, k) routes from a recording, for a `LivePolicy` to learn first.

    They are the end of its trace, or else are made up to follow its counts. The result is None if it has
    neither, or fails closed. `layers` names the model's routing nodes in order, and a recording of a model
    with other routing raises `InvalidInputError`.
    """
    if difference := _difference(window, tuple(layers), experts, k):
        raise InvalidInputError(f"the recording of {window.name} does not fit this model: {difference}")
    if window.decision != "hot_set":
        return None
    trace = window.trace
    if trace is not None and len(np.unique(trace.layer[(trace.experts >= 0).all(-1)])) == len(layers):
        return routes_of(window)[0][-BUFFER_TOKENS:].copy()
    if window.counts is None:
        return None
    tokens = min(window.rows, BUFFER_TOKENS)
    return np.stack([_following(counts, tokens, k) for counts in window.counts], 1)


def _difference(window: RouteWindow, layers: tuple[str, ...], experts: int, k: int) -> str | None:
    if len(window.layers) != len(layers):
        return f"it has {len(window.layers)} routing layers, and the model has {len(layers)}"
    for (recorded, router), layer in zip(window.routers.items(), layers, strict=True):
        if router.experts != experts:
            return f"it has {router.experts} experts in a layer, and the model has {experts}"
        if router.k != k:
            return f"it routes a token to {router.k} experts, and the model to {k}"
        if recorded != layer:
            return f"it has the routing layer {recorded} where the model has {layer}"
    return None


def _following(counts: Array, tokens: int, k: int) -> Array:
    """Make up (tokens, k) routes that use each expert in proportion to its count.

    All counted routes are lined up, hottest expert first, and a token takes k of them at equal distances. No
    expert has more routes than that distance, so the k differ. The golden ratio spreads the tokens' starting
    points, so that the latest few tokens follow the counts too.
    """
    hottest, distance = np.argsort(-counts, kind="stable"), int(counts.sum()) // k
    starts = (np.arange(tokens) * _GOLDEN_RATIO % 1).argsort().argsort() * distance // tokens
    places = starts[:, None] + distance * np.arange(k)
    return hottest[np.searchsorted(np.cumsum(counts[hottest])[:-1], places, "right")].astype(np.int32)
