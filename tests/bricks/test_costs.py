"""Budgets are derived from costs, so a cost counts the work that is done and no other."""

import numpy as np
import pytest

from hwrt import Spec, bricks
from hwrt.testing.cases import CASES, case

X = Spec((100, 64))
MOVE_ONLY = {
    "Reshape",
    "Transpose",
    "BroadcastTo",
    "Slice",
    "Concatenate",
    "Take",
    "TakeAlongAxis",
    "Embedding",
}


@pytest.mark.parametrize("name", CASES)
def test_a_cost_lies_between_the_outputs_and_everything(name):
    for number in range(4):
        brick, inputs = case(name, number)
        specs = list(map(Spec.of, inputs))
        outputs, bound = brick.output_specs(*specs), brick.cost(*specs)
        cost, written = brick.cost_given(specs, inputs), sum(each.nbytes for each in outputs)
        in_place = sum(specs[at].nbytes for at in brick.writes)
        assert written <= cost.bytes <= written + in_place + sum(each.nbytes for each in specs)
        assert cost.operations <= bound.operations and cost.bytes <= bound.bytes
        if all(each.size for each in (*specs, *outputs)):
            assert (cost.operations == 0) == (name in MOVE_ONLY)


@pytest.mark.parametrize(
    "name",
    ["Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "Sigmoid", "Silu", "Softplus", "Elu", "Gelu", "Softmax"],
)
def test_a_transcendental_function_costs_more_than_a_division_and_that_more_than_an_add(name):
    add, divide = (kind().cost(X, X).operations for kind in (bricks.Add, bricks.Divide))
    assert X.size == add < divide < getattr(bricks, name)().cost(X).operations


@pytest.mark.parametrize(
    ("brick", "inputs", "read", "written"),
    [
        (bricks.Slice(np.s_[:2]), [X], 512, 512),
        (bricks.BroadcastTo((100, 64)), [Spec((64,))], 256, X.nbytes),
        (bricks.Transpose(), [Spec(X.shape, "q8_0")], 200 * 34, X.nbytes),
        (bricks.Concatenate(), [X, Spec(X.shape, "int8")], X.nbytes + X.size, 2 * X.nbytes),
        (bricks.Take(0), [X, Spec((2,), "int64")], 512 + 16, 512),
        (bricks.Embedding(), [Spec((2,), "int32"), Spec((50_000, 64), "q4_0")], 8 + 4 * 18, 512),
        (bricks.Linear(), [Spec((1, 64)), Spec(X.shape, "q8_0")], 256 + 200 * 34, 400),
    ],
    ids=str,
)
def test_only_the_bytes_that_are_touched_count(brick, inputs, read, written):
    assert brick.cost(*inputs).bytes == read + written


def test_a_product_costs_two_operations_a_term():
    assert bricks.MatMul().cost(Spec((7, 1, 3, 5)), Spec((2, 5, 4))).operations == 2 * 14 * 3 * 5 * 4
    conv = bricks.Conv2d(stride=2, groups=2).cost(Spec((1, 4, 7, 7)), Spec((6, 2, 3, 3)))
    assert conv.operations == 2 * (6 * 3 * 3) * (2 * 3 * 3)


def test_a_fused_brick_costs_the_operations_of_its_parts():
    weight, hidden, down = Spec((96, 64)), Spec((100, 96)), Spec((64, 96))
    parts = [bricks.Linear().cost(X, weight)] * 2 + [bricks.Linear().cost(hidden, down)]
    parts += [bricks.Silu().cost(hidden), bricks.Multiply().cost(hidden, hidden)]
    fused = bricks.GatedFeedForward().cost(X, weight, weight, down)
    assert fused.operations == sum(part.operations for part in parts)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (1, 50), (50, 3)])
def test_causal_attention_pays_for_the_keys_that_are_seen(queries, keys):
    specs = Spec((2, queries, 8)), Spec((2, keys, 8)), Spec((2, keys, 8))
    full, causal = (bricks.ScaledDotProductAttention(each).cost(*specs).operations for each in (False, True))
    assert causal / full == pytest.approx(np.tri(queries, keys).mean())


def test_the_cache_costs_the_slots_that_are_used_in_its_own_dtype():
    where = [np.array([9, 8]), np.array([0, 0]), np.arange(100)[None]]
    rows = Spec((2, 8))
    cache = [Spec((100, 1, 8, 16), "float16"), Spec((100, 1, 16, 8), "float16"), *map(Spec.of, where)]
    attention = bricks.PagedAttention().cost_given([rows, *cache], [None] * 3 + where)
    assert attention.bytes == 2 * rows.nbytes + 2 * 10 * 8 * 2
    assert bricks.StoreKv().cost(rows, rows, *cache).bytes == 2 * rows.nbytes + 2 * rows.size * 2
