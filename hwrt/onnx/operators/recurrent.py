"""`LSTM`, `GRU` and `RNN`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import RNN_ACTIVATIONS, require
from hwrt.onnx.multiple_outputs import trace_all
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import Indices, Value, along, full, known, less, reshape, shared, transpose, where

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = tuple[str, ...]

_NAMES = {name.replace("_", ""): name for name in RNN_ACTIVATIONS}


@operator("LSTM", outputs=3)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Indices | None = None,
    first_h: Value | None = None,
    first_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: Activations = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Flag = 0,
    layout: Flag = 0,
) -> tuple[Value, ...]:
    functions = activations_of(activations, activation_alpha, activation_beta)
    brick = bricks.Lstm(direction, bool(layout), functions, clip, bool(input_forget))
    return recurrent_layer(brick, hidden_size, x, w, r, bias, lengths, [first_h, first_c], peepholes)


@operator("GRU", outputs=2)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Indices | None = None,
    first_h: Value | None = None,
    *,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: Activations = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Flag = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    functions = activations_of(activations, activation_alpha, activation_beta)
    brick = bricks.Gru(direction, bool(layout), functions, clip, bool(linear_before_reset))
    return recurrent_layer(brick, hidden_size, x, w, r, bias, lengths, [first_h])


@operator("RNN", outputs=2)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Indices | None = None,
    first_h: Value | None = None,
    *,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: Activations = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Flag = 0,
) -> tuple[Value, ...]:
    if len(activations) == 2 and direction != "bidirectional":  # The specification's default lists two.
        activations = activations[:1]
    functions = activations_of(activations, activation_alpha, activation_beta)
    brick = bricks.Rnn(direction, bool(layout), functions, clip)
    return recurrent_layer(brick, hidden_size, x, w, r, bias, lengths, [first_h])


def activations_of(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Any:
    """Return the activations as a brick takes them. Each that has an alpha or a beta takes the next one."""
    given, activations = (iter(alphas), iter(betas)), []
    for name in names:
        require(name.lower() in _NAMES, f"there is no activation {name!r:.60}")
        own = _NAMES[name.lower()]
        parameters = (next(each, usual) for usual, each in zip(RNN_ACTIVATIONS[own], given, strict=False))
        activations.append((own, *parameters))
    return tuple(activations) or None


def recurrent_layer(
    brick: bricks.Lstm | bricks.Gru | bricks.Rnn,
    hidden_size: int,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    firsts: Sequence[Value | None],
    peepholes: Value | None = None,
) -> tuple[Value, ...]:
    require(x.ndim == r.ndim == 3, "the input and the weights must have three axes")
    hidden = r.shape[2]
    require(hidden_size in (0, hidden), f"hidden_size is {hidden_size}, but the weights have {hidden}")
    return run_layer(brick, hidden, x, (w, r, bias), lengths, firsts, peepholes)


def run_layer(
    brick: bricks.Lstm | bricks.Gru | bricks.Rnn,
    hidden: int,
    x: Value,
    weights: tuple[Value, Value, Value | None],
    lengths: Value | None,
    firsts: Sequence[Value | None],
    peepholes: Value | None,
) -> tuple[Value, ...]:
    """Apply a brick to ONNX's inputs, and return ONNX's outputs."""

    def swapped(each: Value) -> Value:
        return transpose(each, (1, 0, 2)) if brick.batch_first else each

    ways, (w, r, bias) = brick.directions, weights
    steps, batch = x.shape[1::-1] if brick.batch_first else x.shape[:2]
    optional = [bias, *(each if each is None else swapped(each) for each in firsts), lengths, peepholes]
    while optional and optional[-1] is None:
        optional.pop()

    def usual(at: int) -> Value:
        if at > len(firsts):
            return full((batch,), shared(known([steps], (), np.int64)), x)
        return full((ways, batch, hidden) if at else (ways, 2 * brick.gates * hidden), 0, x)

    inputs = (usual(at) if each is None else each for at, each in enumerate(optional))
    output, *lasts = trace_all(brick, x, w, r, *inputs)
    if lengths is not None and any(each is not None for each in firsts):
        # ONNX Runtime gives a sequence of no steps states of zero.
        lasts = [where(along(less(0, lengths), 0, 2), each, 0.0) for each in lasts]
    output = reshape(output, (*x.shape[:2], ways, hidden))
    return output if brick.batch_first else transpose(output, (0, 2, 1, 3)), *map(swapped, lasts)
