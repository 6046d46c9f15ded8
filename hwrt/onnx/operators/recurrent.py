"""`LSTM` and `GRU`, unrolled: the graph grows with the length of the sequence."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.layout import pieces
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Value,
    add,
    along,
    apply,
    concatenate,
    full,
    less,
    matmul,
    multiply,
    reshape,
    sliced,
    subtract,
    transpose,
    where,
)

Direction = Literal["forward", "reverse", "bidirectional"]
Cell = Callable[[int, Value, Sequence[Value]], Sequence[Value]]
"""From the direction's number, one step's projected input and the states, to the next states."""


@operator("LSTM", outputs=3)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_h: Value | None = None,
    first_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: Flag = 0,
) -> tuple[Value, ...]:
    width = _width(r, hidden_size)

    def cell(way: int, given: Value, states: Sequence[Value]) -> Sequence[Value]:
        def gate(sums: Value, at: int, c: Value) -> Value:
            if peepholes is not None:
                sums = add(sums, multiply(_rows(peepholes, way, at * width, width), c))
            return apply(bricks.Sigmoid(), sums)

        h, c = states
        i, o, f, new = pieces(add(_recur(h, r, bias, way, 0, 4 * width), given), 1, [width] * 4)
        c = add(multiply(gate(f, 2, c), c), multiply(gate(i, 0, c), apply(bricks.Tanh(), new)))
        return multiply(gate(o, 1, c), apply(bricks.Tanh(), c)), c

    return _unroll(cell, x, w, bias, lengths, [first_h, first_c], width, direction, layout)


@operator("GRU", outputs=2)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_h: Value | None = None,
    *,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Flag = 0,
    linear_before_reset: Flag = 0,
) -> tuple[Value, ...]:
    width = _width(r, hidden_size)

    def cell(way: int, given: Value, states: Sequence[Value]) -> Sequence[Value]:
        [h], (gates, new) = states, pieces(given, 1, [2 * width, width])
        gates = apply(bricks.Sigmoid(), add(_recur(h, r, bias, way, 0, 2 * width), gates))
        keep, reset = pieces(gates, 1, [width] * 2)
        past = _recur(h if linear_before_reset else multiply(h, reset), r, bias, way, 2 * width, width)
        new = apply(bricks.Tanh(), add(multiply(past, reset) if linear_before_reset else past, new))
        return [add(new, multiply(keep, subtract(h, new)))]

    return _unroll(cell, x, w, bias, lengths, [first_h], width, direction, layout)


def _width(r: Value, hidden_size: int) -> int:
    require(
        hidden_size in (0, r.shape[2]), f"hidden_size is {hidden_size}, but the weights have {r.shape[2]}"
    )
    return r.shape[2]


def _rows(x: Value, way: int, start: int, count: int) -> Value:
    """Of a constant this is a view, so all steps and all traces share one copy on the device."""
    key = (way, slice(start, start + count))
    return x[key] if isinstance(x, np.ndarray) else apply(bricks.Slice(key), x)


def _recur(h: Value, r: Value, bias: Value | None, way: int, start: int, count: int) -> Value:
    """The bias of the recurrence is the second half of `bias`."""
    sums = matmul(h, turned(_rows(r, way, start, count)))
    return sums if bias is None else add(sums, _rows(bias, way, r.shape[1] + start, count))


def _unroll(
    cell: Cell,
    x: Value,
    w: Value,
    bias: Value | None,
    lengths: Value | None,
    firsts: Sequence[Value | None],
    width: int,
    direction: Direction,
    layout: int,
) -> tuple[Value, ...]:
    def swapped(each: Value) -> Value:
        return transpose(each, (1, 0, 2)) if layout else each

    x, ways = swapped(x), ("forward", "reverse") if direction == "bidirectional" else (direction,)
    (steps, batch, _), gates = x.shape, w.shape[1]
    require(steps > 0, "it needs at least one step")
    require(w.shape[0] == len(ways), f"it needs weights for {len(ways)} directions")
    outputs, lasts = [], []
    for way, name in enumerate(ways):
        given = matmul(x, turned(_rows(w, way, 0, gates)))
        given = given if bias is None else add(given, _rows(bias, way, 0, gates))
        states: Sequence[Value] = [
            full((batch, width), 0, x) if first is None else sliced(swapped(first), 0, way)
            for first in firsts
        ]
        shown, order = [], -1 if name == "reverse" else 1
        for step in range(steps)[::order]:
            new = cell(way, sliced(given, 0, step), states)
            h = new[0]
            if lengths is not None:
                is_on = less(step, along(lengths, 0, 2))
                h, new = where(is_on, h, 0.0), [where(is_on, *pair) for pair in zip(new, states, strict=True)]
            states = new
            shown.append(reshape(h, (1, 1, batch, width)))
        outputs.append(concatenate(shown[::order], 0))
        lasts.append([reshape(state, (1, batch, width)) for state in states])
    every = concatenate(outputs, 1)
    return (
        transpose(every, (2, 0, 1, 3)) if layout else every,
        *(swapped(concatenate(each, 0)) for each in zip(*lasts, strict=True)),
    )
