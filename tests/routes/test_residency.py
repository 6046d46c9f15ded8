"""Replaying traces, against the standard library's cache and against trying every choice."""

import functools
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import hwrt
from hwrt.routes import (
    DEFAULT_POLICY,
    POLICIES,
    Lfu,
    Lrfu,
    Lru,
    Optimum,
    Pinned,
    Policy,
    RouteTrace,
    RouteWindow,
    replay,
)
from hwrt.values.route_record import Router


def window_of(routes, experts):
    """One layer, whose experts take 100 bytes each."""
    ids = np.array(routes, np.int32).reshape(len(routes), -1)
    steps, zeros = np.arange(len(ids)), np.zeros(len(ids), np.int32)
    trace = RouteTrace(steps, zeros, steps, zeros, ids, np.ones(ids.shape, np.float32))
    return RouteWindow("made up", 0, 1, {"layer": Router(experts, ids.shape[1], 100)}, {"layer": {}}, trace)


def random_routes(tokens, experts, k, seed):
    return np.argsort(np.random.default_rng(seed).gumbel(np.arange(experts) / 3, size=(tokens, experts)))[
        :, :k
    ]


def misses(routes, experts, policy, slots):
    (result,) = replay(window_of(routes, experts), [policy], [slots])
    assert result.memory == 100 * slots
    moved = round(result.bytes_per_token * len(routes) / 100)
    assert result.hit_rate == pytest.approx(1 - moved / np.size(routes))
    return moved


@pytest.mark.parametrize("slots", [0, 1, 3, 8])
def test_lru_misses_as_often_as_lru_cache(slots):
    routes, cached = random_routes(300, 8, 1, seed=slots).ravel().tolist(), functools.lru_cache(slots)(str)
    for expert in routes:
        cached(expert)
    assert misses(routes, 8, Lru, slots) == cached.cache_info().misses


@pytest.mark.parametrize("seed", range(8))
def test_the_optimum_is_the_best_of_all_choices(seed):
    routes, slots = random_routes(14, 6, 2, seed), 1 + seed % 4

    @functools.cache
    def fewest(token, held):
        if token == len(routes):
            return 0
        present = {*held, *routes[token].tolist()}
        choices = combinations(sorted(present), min(slots, len(present)))
        return len(present) - len(held) + min(fewest(token + 1, kept) for kept in choices)

    assert misses(routes, 6, Optimum, slots) == fewest(0, ())
    assert all(misses(routes, 6, policy, slots) >= fewest(0, ()) for policy in POLICIES)


def test_pinned_and_lfu_keep_the_often_used():
    routes = [0, 0, 1, 2, 0, 1, 1, 1, 1, 0]
    assert misses(routes, 3, Pinned, 1) == 6  # All but the last four uses of 1.
    assert misses(routes, 3, Lfu, 1) == 6  # 0 stays until 1 has been used as often.


def test_lrfu_is_worth_the_halving_sum_of_uses_and_a_bonus_by_rank():
    routes = random_routes(100, 8, 4, seed=0)
    policy = Lrfu(routes[:, None], 8, 4)
    worth = [policy.worth(token) for token in range(100)][-1][0]
    weights = 0.5 ** (np.arange(100)[::-1] / 40) * (1 - 0.5 ** (1 / 40))
    expected = np.bincount(routes.ravel(), np.repeat(weights, 4), 8)
    expected[routes[-1]] += [4 / 16, 3 / 16, 2 / 16, 1 / 16]
    assert worth == pytest.approx(expected)


def test_the_default_beats_the_other_live_policies_on_real_text():
    """The file has one layer's routes as Granite 3.1 1B-A400M wrote a story, then code, then German."""
    routes = np.load(Path(__file__).with_name("granite-layer-12.npy"))
    assert misses(routes, 32, DEFAULT_POLICY, 13) < min(misses(routes, 32, x, 13) for x in (Pinned, Lru, Lfu))


def test_a_users_policy_is_replayed_and_named_if_it_fails():
    class LowestId(Policy):
        def worth(self, token):
            return -np.arange(3)

    class Broken(Policy):
        def worth(self, token):
            return np.zeros(7)

    assert misses([2, 1, 2, 0, 1, 0], 3, LowestId, 1) == 5
    with pytest.raises(hwrt.InvalidInputError, match="the policy Broken failed"):
        misses([0], 3, Broken, 1)
