"""Two devices that choose different experts."""

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.observe import BrickTracer, parity
from support import noise
from support.faults import faulty_backend, only_at

STACKS = noise(4, 8, 8), noise(4, 8, 8, seed=1), noise(4, 8, 8, seed=2)
X = noise(2, 8)


def mixture(x, logits):
    experts, gates = bricks.TopKRouter(2)(bricks.Add()(logits, 0.0, name="router"), name="route")
    return bricks.ExpertFeedForward()(x, experts, gates, *STACKS, name="ffn")


def nudged(by):
    def plant(node, kernel, inputs, outputs):
        kernel()
        outputs[0].values[1, 2] += by

    return only_at("router", plant)


def choosing(*experts):
    def plant(node, kernel, inputs, outputs):
        kernel()
        outputs[0].values[1] = experts

    return only_at("route", plant)


async def compared(plant, row, work=mixture):
    logits = np.array([[1, 0, -3, 2], row], np.float32)
    backend = faulty_backend(plant, parameters={"TopGroups": frozenset({"groups", "keep"})})
    async with hwrt.Runtime(hwrt.Config(checks={"shadow_rate": 0}), backends=[backend]) as rt:
        return await parity(rt, work, X, logits, devices=["simd", "faulty"])


async def test_a_near_tie_is_reported_as_a_flip_with_its_margin():
    comparison = await compared(nudged(3e-6), [1.5, 1 + 1e-6, 1, -2])
    first, [flip] = comparison.first_divergence(), comparison.flips
    assert (first.name, first.verdict, first.wrong_on) == ("route", "flip", ())
    assert (flip.row, flip.only_a, flip.only_b, flip.is_near_tie) == (1, (1,), (2,), True)
    assert first.margin == flip.margin == pytest.approx(2e-6, rel=0.1)
    assert "flips a route on a near tie: row 1 takes expert 1 in a, and 2 in b, by a margin of 2" in str(
        first
    )
    assert {diff.verdict for diff in comparison.diffs} == {"flip", "drift"}


def in_groups(x, logits):
    kept = bricks.TopGroups(2, 1)(bricks.Add()(logits, 0.0, name="router"), name="groups")
    return bricks.ExpertFeedForward()(x, *bricks.TopKRouter(2)(kept, name="route"), *STACKS, name="ffn")


async def test_a_near_tie_between_groups_is_a_flip_too_and_explains_the_routes_after_it():
    comparison = await compared(nudged(3e-6), [1.5, 1 + 1e-6, 2, 0.5], in_groups)
    first, [flip] = comparison.first_divergence(), comparison.flips
    assert (first.name, first.verdict, flip.of_groups) == ("groups", "flip", True)
    assert "row 1 takes group 0 in a, and 1 in b, by a margin of " in str(first)
    assert {diff.verdict for diff in comparison.diffs} == {"flip", "drift"}


async def test_a_trace_of_grouped_routing_is_saved_and_loaded(rt, tmp_path):
    program = await rt.capture(in_groups, X, noise(2, 4))
    with program.attach(tracer := BrickTracer(check=True)):
        await rt.run(program, X, noise(2, 4))
    tracer.save(tmp_path / "saved.trace")
    loaded = BrickTracer.load(tmp_path / "saved.trace")
    assert [event.name for event in loaded.events if event.chooses_groups] == ["groups"]
    assert BrickTracer.compare(tracer, loaded).is_equivalent()


async def test_a_router_that_settles_an_exact_tie_the_other_way_is_not_broken():
    first = (await compared(choosing(0, 2), [1.5, 1, 1, -2])).first_divergence()
    assert (first.name, first.verdict, first.margin) == ("route", "flip", 0)


@pytest.mark.parametrize("experts", [(0, 2), (0, 0), (0, 3), (0, -1)])
async def test_a_router_that_passes_over_a_better_expert_is_wrong(experts):
    first = (await compared(choosing(*experts), [1.5, 1.01, 1, -2])).first_divergence()
    assert (first.name, first.verdict, first.wrong_on) == ("route", "wrong", ("faulty:0",))


async def test_a_flip_that_changes_little_is_listed_and_is_no_divergence():
    comparison = await compared(nudged(3e-6), [9, 1 + 1e-6, 1, -2])
    assert comparison.is_equivalent()
    assert "route at position 0: row 1 takes expert 1 in a, and 2 in b" in str(comparison)


async def test_experts_that_swap_places_are_no_flip():
    comparison = await compared(nudged(3e-6), [-1, 1 + 1e-6, 1, -2])
    assert comparison.is_equivalent() and not comparison.flips


async def test_stored_traces_tell_a_near_tie_from_a_wide_margin(rt, tmp_path):
    program, tracers = await rt.capture(bricks.TopKRouter(1), noise(2, 4), device="simd"), []
    for rows in ([[0, 1.001, 1, -1], [3, 0, 1, -1]], [[0, 1, 1.001, -1], [1, 0, 3, -1]]):
        with program.attach(tracer := BrickTracer()):
            await rt.run(program, np.array(rows, np.float32))
        tracer.save(tmp_path / "routes.trace")
        tracers.append(BrickTracer.load(tmp_path / "routes.trace"))
    comparison = BrickTracer.compare(*tracers)
    assert [(flip.row, flip.is_near_tie) for flip in comparison.flips] == [(0, True), (1, False)]
    assert (comparison.first_divergence().verdict, comparison.first_divergence().margin) == ("unknown", 2)
    assert not tracers[0].verbose
