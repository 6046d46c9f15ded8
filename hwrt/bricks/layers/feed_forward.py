"""Feed-forward layers: dense ones, and mixtures of experts with their routers."""

from typing import Any

from hwrt.bricks.activations import Sigmoid
from hwrt.bricks.experts import ExpertFeedForward
from hwrt.bricks.gated import GateActivation, GatedFeedForward
from hwrt.bricks.layers.basic import linear
from hwrt.bricks.layers.weights import Weights, weights_then_biases
from hwrt.bricks.naming import scope
from hwrt.bricks.routing import TopGroups, TopKRouter


def gated_mlp(x: Any, w: Weights, activation: GateActivation = "silu", name: str = "ffn") -> Any:
    """Apply `GatedFeedForward` by `w.gate_proj`, `w.up_proj` and `w.down_proj`."""
    weights = weights_then_biases(w.gate_proj, w.up_proj, w.down_proj)
    return GatedFeedForward(activation)(x, *weights, name=w.step(name))


def route(x: Any, w: Weights, router: TopKRouter) -> Any:
    """Return each row's experts and their gate weights, from a softmax of the logits of `w.router`."""
    return router(linear(x, w.router, "router"), name=w.step("route"))


def route_by_scores(
    scores: Any, w: Weights, router: TopKRouter, groups: TopGroups | None = None, scale: float = 1
) -> Any:
    """Return each row's experts and their gate weights, as DeepSeek-V3 chooses them from their `scores`.

    Any `w.router.choice_bias` counts in the choice and not in the weights. `scale` multiplies the weights.
    """
    with scope(w.step("routing")):
        ranks = scores + w.router.choice_bias if "choice_bias" in w.router else scores
        ranks = groups(ranks) if groups else ranks
    chosen, gates = router(ranks, scores, name=w.step("route"))
    with scope(w.step("routing")):
        return chosen, gates if scale == 1 else gates * scale


def experts(
    x: Any, w: Weights, routes: tuple[Any, Any], activation: GateActivation = "silu", limit: float = 7.0
) -> Any:
    """Mix the stacks in `w.experts` by `routes`, and add `w.shared_expert` if there is one.

    The sigmoid of any `w.shared_expert_gate` multiplies the shared expert's result.
    """
    stacks = weights_then_biases(w.experts.gate_proj, w.experts.up_proj, w.experts.down_proj)
    h = ExpertFeedForward(activation, limit)(x, *routes, *stacks, name=w.step("ffn"))
    if "shared_expert" not in w:
        return h
    gate = linear(x, w.shared_expert_gate, "shared_gate") if "shared_expert_gate" in w else None
    shared = gated_mlp(x, w.shared_expert, activation, "shared_ffn")
    with scope(w.step("shared_sum")):
        return h + (shared if gate is None else shared * Sigmoid()(gate))
