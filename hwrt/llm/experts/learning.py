"""Feed a model's routes to its policy, and the policy's verdict to its expert cache."""

import logging
from collections.abc import Sequence

import anyio
import numpy as np

from hwrt import Array, ExpertCache, ExpertPass, HwrtError, Runtime
from hwrt.llm.experts.layers import ExpertLayers
from hwrt.routes import DEFAULT_POLICY, POLICIES, LivePolicy, Policy

logger = logging.getLogger("hwrt.llm")

_INLINE_TOKENS = 4
"""A built-in policy learns so many in less time than a hop to a thread takes."""
_PATIENCE_S = 10.0
"""A policy that takes longer for one pass is replaced by the default."""


class Learner:
    """Runs a model's policy. One that fails is replaced by the default, so it costs only speed."""

    def __init__(
        self, rt: Runtime, cache: ExpertCache, found: ExpertLayers, kind: type[Policy], name: str
    ) -> None:
        self._rt, self._cache, self._found, self._name = rt, cache, found, name
        self._policy = self._live(kind)
        self._worth = np.zeros((len(found.layers), found.experts)), 1.0
        self.has_learned = False

    @property
    def policy_name(self) -> str:
        return self._policy.kind.__name__

    async def learn_pass(self, report: ExpertPass, tokens: int, rows: Sequence[int]) -> None:
        """Learn from some rows of a pass that succeeded.

        It fails closed if a row had no expert, or if a layer's routes are not those of its `tokens` rows.
        """
        by_layer = [report.routes.get(layer, ()) for layer in range(len(self._found.layers))]
        if (
            rows
            and set(map(len, by_layer)) == {tokens}
            and (routes := np.array(by_layer).swapaxes(0, 1)).min() >= 0
        ):
            await self.learn(routes if len(rows) == tokens else routes[list(rows)])
        else:
            self.forget_pass()

    def forget_pass(self) -> None:
        """Take back what the cache itself has counted during a pass that is not learned from."""
        self._cache.set_worth(*self._worth)

    async def learn(self, routes: Array) -> None:
        policy = self._policy
        policy.slots = self._slots_per_layer()
        try:
            if policy.kind in POLICIES and len(routes) <= _INLINE_TOKENS:
                worth = policy.learn(routes)
            else:
                worth = await self._learn_on_thread(routes)
        except (HwrtError, TimeoutError) as error:
            cause = str(error) or f"the policy {self.policy_name} took more than {_PATIENCE_S:g} s"
            logger.warning("%s goes on with the policy %s, as %s", self._name, DEFAULT_POLICY.__name__, cause)
            self._policy = self._live(DEFAULT_POLICY)
            return
        self._worth, self.has_learned = (worth, _worth_of_a_use(worth, routes[-1])), True
        self._cache.set_worth(*self._worth)

    async def _learn_on_thread(self, routes: Array) -> Array:
        # The caller's cancellation must not leave the policy running while the next pass calls it again.
        with anyio.fail_after(_PATIENCE_S, shield=True):
            return await self._rt.to_thread(self._policy.learn, routes)

    def _live(self, kind: type[Policy]) -> LivePolicy:
        found = self._found
        return LivePolicy(kind, len(found.layers), found.experts, found.k, self._slots_per_layer())

    def _slots_per_layer(self) -> int:
        return self._cache.slots // len(self._found.layers)


def _worth_of_a_use(worth: Array, last: Array) -> float:
    """Estimate what a use adds: how far the least worthy of the last token's experts is above all others."""
    used, lowest = worth[np.arange(len(last))[:, None], last], worth.min()
    if not np.isfinite(lowest):
        used, lowest = used[np.isfinite(used)], worth[np.isfinite(worth)].min(initial=np.inf)
    gain = float(used.min(initial=np.inf)) - float(lowest)
    return gain if np.isfinite(gain) else 0.0
