"""Replay a trace against policies that decide which experts stay in fast memory.

Each layer has room for the same number of experts, and starts with none. An expert that a token needs and
that is not there is moved in. After the token, those that the policy values most stay.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from hwrt import Array, InvalidInputError
from hwrt.bricks import require
from hwrt.routes.policies import POLICIES, Policy, naming_failures, policy_class
from hwrt.routes.window import RouteWindow


@dataclass(frozen=True)
class Residency:
    """How well one policy does with one memory size."""

    policy: str
    slots: int
    """Experts that each layer may keep."""
    memory: int
    """The bytes that those take, in all layers."""
    hit_rate: float
    bytes_per_token: float


def replay(
    window: RouteWindow, policies: Iterable[type[Policy] | str] = POLICIES, slots: Iterable[int] | None = None
) -> list[Residency]:
    """Replay a trace against each policy at each size. The sizes default to eighths of the experts."""
    require(
        isinstance(window, RouteWindow), f"expected a window, such as a recorder's `last`, not {window!r}"
    )
    require(
        isinstance(policies, Iterable) and not isinstance(policies, str),
        f"policies must be a list, not {policies!r}",
    )
    require(slots is None or isinstance(slots, Iterable), f"slots must be a list of counts, not {slots!r}")
    routes, sizes = routes_of(window)
    experts = max(each.experts for each in window.routers.values())
    kinds = list(map(policy_class, policies))
    counts = sorted({-(-experts * eighths // 8) for eighths in range(1, 9)}) if slots is None else list(slots)
    for count in counts:
        require(isinstance(count, Integral) and count >= 0, f"slots must be counts, not {count!r}")
    needed = int((np.diff(np.sort(routes), prepend=-1) != 0).sum())
    results = []
    for kind in kinds:
        for count in counts:
            misses = _misses(kind, routes, experts, min(count, experts))
            memory = sum(min(count, each.experts) * each.expert_bytes for each in window.routers.values())
            moved = float(misses @ sizes) / len(routes)
            results.append(
                Residency(kind.__name__, int(count), memory, 1 - int(misses.sum()) / needed, moved)
            )
    return results


def routes_of(window: RouteWindow) -> tuple[Array, Array]:
    """Return (tokens, layers, k) ids, and the bytes of one expert in each layer.

    A smaller k repeats its last.
    """
    trace = window.trace
    if trace is None:
        raise InvalidInputError("this window has no trace to replay. Record it with `trace=` some tokens")
    by_layer, sizes = [], []
    for layer, router in enumerate(window.routers.values()):
        ids = trace.experts[trace.layer == layer, : router.k]
        if len(ids := ids[(ids >= 0).all(-1)]):
            by_layer.append(np.pad(ids, ((0, 0), (0, trace.experts.shape[1] - router.k)), "edge"))
            sizes.append(router.expert_bytes)
    require(by_layer, "the trace is empty")
    routes = np.stack([ids[: min(map(len, by_layer))] for ids in by_layer], 1)
    routes.flags.writeable = False
    return routes, np.array(sizes, np.float64)


def _misses(kind: type[Policy], routes: Array, experts: int, slots: int) -> Array:
    """Count the misses in each layer."""
    layers = np.arange(routes.shape[1])[:, None]
    held, misses = np.zeros((len(layers), experts), bool), np.zeros(len(layers), np.int64)
    with naming_failures(kind):
        policy = kind(routes, experts, slots)
        for token, chosen in enumerate(routes):
            misses -= held.sum(-1)
            held[layers, chosen] = True
            misses += held.sum(-1)
            worth = np.where(held, np.broadcast_to(policy.worth(token), held.shape), -np.inf)
            held = worth > -np.inf
            held[layers, np.argsort(-worth, kind="stable")[:, slots:]] = False
    return misses
