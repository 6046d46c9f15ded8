"""Policies in a running model, against the same policies in a replay."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hwrt
from hwrt import routes
from hwrt.routes import (
    POLICIES,
    LivePolicy,
    Lru,
    Optimum,
    Pinned,
    Policy,
    RouteWindow,
    live_policy_class,
    warm_routes,
)
from support.routing import EXPERTS, K, batch, routes_of

STORED = Path(__file__).with_name("format-1.routes")
LIVE = [kind for kind in POLICIES if not kind.sees_future]


@pytest.fixture
def _small_buffer(monkeypatch):
    monkeypatch.setattr(routes.live, "BUFFER_TOKENS", 32)
    monkeypatch.setattr(routes.live, "RESTART_TOKENS", 8)


def stream(tokens, seed=0):
    """Routes to 2 of 6 experts in 3 layers."""
    return np.argsort(np.random.default_rng(seed).gumbel(np.arange(6) / 3, size=(tokens, 3, 6)))[..., :2]


@pytest.mark.parametrize("kind", [kind for kind in LIVE if kind is not Pinned])
def test_a_policy_gives_the_worth_that_it_gives_on_a_whole_trace(kind):
    trace = stream(60)
    whole, live = kind(trace, 6, 3), LivePolicy(kind, 3, 6, 2, 3)
    expected = [whole.worth(token).copy() for token in range(60)]
    learned = {end: live.learn(trace[start:end]) for start, end in [(0, 20), (20, 21), (21, 22), (22, 60)]}
    for end, worth in learned.items():
        assert worth.dtype == np.float64
        assert worth.tolist() == expected[end - 1].tolist()
    assert live.learn(trace[:0]).tolist() == expected[-1].tolist()


@pytest.mark.usefixtures("_small_buffer")
def test_a_full_buffer_restarts_the_policy_with_the_latest_tokens_and_the_new_size():
    made, trace = [], stream(200)

    class Watching(Policy):
        def worth(self, token):
            if token == 0:
                made.append((self, []))
            made[-1][1].append(token)
            assert not self.routes.flags.writeable
            return self.table

    live = LivePolicy(Watching, 3, 6, 2, 3)
    live.learn(trace[:30])
    live.slots = 99
    for start, end in [(30, 32), (32, 35), (35, 65), (65, 200)]:
        live.learn(trace[start:end])
    spans = [(0, 32), (24, 35), (33, 65), (168, 200)]
    assert [policy.slots for policy, _ in made] == [3, 6, 6, 6]
    assert [policy.routes.tolist() for policy, _ in made] == [trace[a:b].tolist() for a, b in spans]
    assert [tokens for _, tokens in made] == [list(range(b - a)) for a, b in spans]


@pytest.mark.usefixtures("_small_buffer")
def test_pinned_keeps_the_hottest_of_the_first_batch_across_restarts():
    live = LivePolicy(Pinned, 1, 4, 1, 1)
    assert np.isfinite(live.learn(np.reshape([1, 2, 2, 2, 1, 3], (6, 1, 1)))).tolist() == [[0, 0, 1, 0]]
    for slots, pins in [(1, [0, 0, 1, 0]), (2, [0, 1, 1, 0])]:
        live.slots = slots
        for _ in range(40):
            worth = live.learn(np.zeros((1, 1, 1), int))
        assert np.isfinite(worth).tolist() == [pins]


def test_worth_is_broadcast_and_a_failure_names_the_policy():
    class Fragile(Policy):
        def worth(self, token):
            return [0, 1, np.nan] if self.routes[-1].all() else 1 / 0

    live = LivePolicy(Fragile, 2, 3, 1, 1)
    with pytest.raises(hwrt.InvalidInputError, match=r"the policy Fragile failed.*division by zero"):
        live.learn(np.zeros((1, 2, 1), int))
    assert live.learn(np.ones((1, 2, 1), int)).tolist() == [[0, 1, -np.inf]] * 2


@pytest.mark.parametrize("bad", [[[0]], [[[0, 1]]], [[[0.0]]], [[[-1]]], [[[3]]]])
def test_routes_of_another_shape_or_range_are_refused(bad):
    with pytest.raises(hwrt.InvalidInputError, match="routes must be"):
        LivePolicy(Lru, 1, 3, 1, 1).learn(np.array(bad))


def test_a_policy_is_found_by_name(tmp_path):
    (tmp_path / "mine.py").write_text("from hwrt.routes import Lru\nclass Mine(Lru): pass\n")
    assert {live_policy_class(each) for each in (Lru, "lru", "LRU", "hwrt.routes:Lru")} == {Lru}
    assert live_policy_class(f"{tmp_path}/mine.py:Mine").__name__ == "Mine"
    assert routes.DEFAULT_POLICY in LIVE


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Optimum, "only in a replay"),
        ("optimum", "only in a replay"),
        ("fifo", "there is no policy 'fifo'. Give one of pinned, lru"),
        ("nowhere.py:Mine", "cannot load"),
        (Policy, "does not define worth"),
        (None, "no subclass"),
    ],
)
def test_what_cannot_run_live_is_refused(given, message):
    for refuse in (live_policy_class, lambda kind: LivePolicy(kind, 1, 2, 1, 1)):
        with pytest.raises(hwrt.InvalidInputError, match=message):
            refuse(given)


@pytest.mark.usefixtures("_small_buffer")
@pytest.mark.parametrize("tokens", [20, 64])
async def test_a_recording_warms_from_its_trace_or_else_its_counts(rt, program, tokens):
    async with routes.record(rt, program, trace=tokens) as recorder:
        await rt.run(program, *batch(tokens))
    window, kept = recorder.last, min(tokens, 32)
    traced = warm_routes(window, window.layers, EXPERTS, K)
    assert traced[:, 0].tolist() == routes_of(batch(tokens))[-32:].tolist()

    made_up = warm_routes(replace(window, trace=None), window.layers, EXPERTS, K)
    assert made_up.shape == (kept, 1, K)
    assert all(len(set(route)) == K for route in made_up[:, 0].tolist())
    counts = np.bincount(made_up.ravel(), minlength=EXPERTS)
    assert np.abs(counts - window.counts[0] * kept / tokens).max() < 1


async def test_nothing_is_learned_from_a_window_that_fails_closed_or_has_only_a_bitmap(rt, program):
    async with routes.record(rt, program, counts=False) as recorder:
        await rt.run(program, *batch(5))
    for window in (recorder.last, replace(RouteWindow.load(STORED), epoch=2)):
        assert warm_routes(window, window.layers, EXPERTS, K) is None


def test_a_recording_of_another_model_is_refused():
    window = RouteWindow.load(STORED)
    for layers, experts, k, message in [
        (window.layers * 2, EXPERTS, K, "1 routing layers, and the model has 2"),
        (["other"], EXPERTS, K, "where the model has other"),
        (window.layers, 99, K, "experts in a layer, and the model has 99"),
        (window.layers, EXPERTS, 1, "and the model to 1"),
    ]:
        with pytest.raises(hwrt.InvalidInputError, match=message):
            warm_routes(window, layers, experts, k)
