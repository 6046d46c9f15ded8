"""A symbolic size acts as an int, and its guards hold exactly where an int would act the same."""

import json
import operator

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hwrt.values.sizes import ShapeEnvironment, Size, Sizes, guarding_text, surely_equal

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
OTHERS = [
    min,
    max,
    lambda a, b: a if a == b else b + 1,
    lambda a, b: a if a >= b else -a,
    lambda a, b: abs(a) or b,
    lambda a, b: -(-a // b),
    lambda a, b: a**2 - b,
    lambda a, b: int(a / 2) + b,
    lambda a, b: len(range(a % 7)) + (b >> 1),
]


def expressions(operations):
    leaves = st.sampled_from("abc") | st.integers(-4, 6)
    return st.recursive(
        leaves, lambda inner: st.tuples(st.sampled_from(operations), inner, inner), max_leaves=8
    )


def value_of(expression, variables):
    if isinstance(expression, tuple):
        function, *operands = expression
        return function(*(value_of(each, variables) for each in operands))
    return variables["abc".index(expression)] if isinstance(expression, str) else expression


triples = st.tuples(*[st.integers(0, 6)] * 3)


@settings(max_examples=300)
@given(expressions(ARITHMETIC + OTHERS), triples, st.lists(triples, min_size=8, max_size=8))
@example((operator.floordiv, (operator.mul, "a", "b"), "b"), (2, 3, 4), [(2, 0, 4)] * 8)
@example((operator.floordiv, (operator.sub, (operator.mul, "a", 2), 5), 2), (4, 3, 4), [(1, 3, 4)] * 8)
def test_wherever_the_guards_hold_a_size_has_the_value_that_ints_give(expression, traced, others):
    environment = ShapeEnvironment(traced)
    try:
        with environment.active():
            size = value_of(expression, environment.variables)
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            value_of(expression, traced)
        return
    assert environment.admits(Sizes(environment, traced))
    for values in (traced, *others):
        if environment.admits(sizes := Sizes(environment, values)):
            assert sizes.of(size) == value_of(expression, values)


@given(expressions(ARITHMETIC[:3]), triples, triples)
def test_sums_and_products_limit_nothing(expression, traced, other):
    environment = ShapeEnvironment(traced)
    with environment.active():
        value_of(expression, environment.variables)
    assert environment.admits(Sizes(environment, other))


def text_of(size):
    with guarding_text(True):
        return f"{size}"


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        hash,
        range,
        np.arange,
        np.sqrt,
        np.zeros,
        text_of,
        lambda n: [0] * n,
        lambda n: "abcdefgh"[n],
        lambda n: np.float32([1, 2]) * n,
        lambda n: n.bit_length(),
        lambda n: n**-0.5,
    ],
)
def test_any_other_use_gives_what_an_int_gives_and_fixes_the_size(use):
    environment = ShapeEnvironment([5])
    with environment.active():
        found = use(environment.variables[0])
    assert repr(found) == repr(use(5))
    assert [n for n in range(9) if environment.admits(Sizes(environment, [n]))] == [5]


def test_code_that_reads_an_int_directly_fails_and_never_takes_the_example():
    environment = ShapeEnvironment([5])
    with environment.active(), pytest.raises(TypeError):
        json.dumps(environment.variables)


def test_a_search_for_equal_sizes_limits_nothing():
    environment = ShapeEnvironment([12, 12])
    with environment.active():
        a, b = environment.variables
        assert type(a) is Size and surely_equal((2 * a * b // b, 3), [a + a, 3])
        assert not (surely_equal(a, b) or surely_equal(a, 12) or surely_equal((a,), (a, 1)))
    assert environment.admits(Sizes(environment, [3, 4]))
