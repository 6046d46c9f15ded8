import itertools
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwrt
from hwrt import Spec, bricks
from hwrt.graph import plan_memory
from hwrt.graph.expansion import expand
from hwrt.graph.segments import assign, split
from hwrt.graph.tracing import trace
from support.bricks import Cube, Increment, MultiplyAdd

X = Spec((4, 8))


def only(*kinds):
    return lambda node: None if type(node.brick) in kinds else "no kernel"


def test_tracing_keeps_what_an_output_or_a_write_needs():
    def function(x, counter):
        bricks.Softmax()(x)
        Increment()(counter)
        return bricks.Silu()(bricks.Silu()(bricks.Silu()(x, name="first")))

    assert [node.name for node in trace(function, [X, X]).graph.nodes] == [
        "Increment",
        "first",
        "Silu",
        "Silu#2",
    ]


def test_outputs_are_arranged_as_they_were_returned():
    pair = namedtuple("pair", "a b")
    traced = trace(lambda x: {"one": [x], "two": pair(Cube()(x), None)}, [X])
    arranged = traced.arrange(["first", "second"])
    assert arranged == {"one": ["first"], "two": ("second", None)}
    assert arranged["two"].a == "second"


@pytest.mark.parametrize(
    "misuse",
    [lambda x: np.tanh(x), lambda x: x or None, lambda x: float(x), lambda x: x.nothing, lambda: 0],
)
def test_a_function_that_needs_values_cannot_be_traced(misuse):
    with pytest.raises(hwrt.TraceError):
        trace(misuse, [X])


def test_a_symbol_cannot_leave_its_trace():
    leaked = []
    trace(leaked.append, [X])
    with pytest.raises(hwrt.TraceError, match="another trace"):
        trace(lambda x: bricks.Add()(x, leaked[0]), [X])
    with pytest.raises(hwrt.TraceError, match="outside a traced function"):
        bricks.Silu()(np.ones(3))


def test_expansion_keeps_the_nodes_name_and_values():
    [node] = trace(lambda x: MultiplyAdd()(x, x, x, name="step"), [X]).graph.nodes
    parts = expand(node)
    assert [part.name for part in parts] == ["step/Multiply", "step"]
    assert parts[-1].outputs == node.outputs


@pytest.mark.parametrize(
    ("expansion", "cause"),
    [
        (lambda self, x: bricks.Add()(x, np.ones((2, 4, 8))), "but its infer gives"),
        (lambda self, x: x, "a brick of its own"),
        (lambda self, x: self(x), "more than 32 expansions"),
    ],
)
def test_a_wrong_expansion_is_an_error(expansion, cause):
    graph = trace(type("Fused", (Cube,), {"expand": expansion})(), [X]).graph
    with pytest.raises(hwrt.TraceError, match=cause):
        assign(graph.nodes, {"a": only(bricks.Add)})


def test_a_graph_is_cut_where_the_device_changes():
    graph = trace(lambda x: bricks.Add()(MultiplyAdd()(bricks.Silu()(x), x, x), x), [X]).graph
    assignment = assign(graph.nodes, {"a": only(bricks.Silu, bricks.Add), "b": only(bricks.Multiply)})
    segments = split(graph, assignment.placed)
    shapes = [(s.device_id, len(s.graph.nodes), len(s.graph.inputs), len(s.graph.outputs)) for s in segments]
    assert shapes == [("a", 1, 1, 1), ("b", 1, 2, 1), ("a", 2, 2, 1)]
    assert assign(graph.nodes, {"b": only(bricks.Multiply, bricks.Add)}).refused == [
        "Silu: Silu(float32[4, 8]): no kernel"
    ]


class Mix(hwrt.Brick):
    def __init__(self, size):
        self.size = size

    def infer(self, a, b):
        return Spec((self.size,))

    def reference(self, a, b):
        return np.full(self.size, a.sum() + b.sum())


@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.integers(0, 500)), min_size=1, max_size=30)
)
def test_values_that_are_alive_together_never_share_memory(steps):
    def function(x):
        made = [x]
        for a, b, size in steps:
            made.append(Mix(size)(made[a % len(made)], made[-1 - b % len(made)]))
        return made[-1], made[len(made) // 2]

    graph = trace(function, [X]).graph
    plan = plan_memory(graph)
    assert not set(plan.offsets) & set(graph.outputs)
    uses = {v: [i for i, n in enumerate(graph.nodes) if v in n.inputs + n.outputs] for v in plan.offsets}
    for a, b in itertools.permutations(plan.offsets, 2):
        assert plan.offsets[a] % 64 == 0
        assert plan.offsets[a] + a.spec.nbytes <= plan.size
        if uses[a][0] <= uses[b][0] <= uses[a][-1] and a.spec.size and b.spec.size:
            assert (
                plan.offsets[a] + a.spec.nbytes <= plan.offsets[b]
                or plan.offsets[b] + b.spec.nbytes <= plan.offsets[a]
            )


def test_a_chain_needs_two_buffers_however_long_it_is():
    def chain(x):
        for _ in range(100):
            x = Cube()(x)
        return x

    assert plan_memory(trace(chain, [X]).graph).size == 2 * X.nbytes
