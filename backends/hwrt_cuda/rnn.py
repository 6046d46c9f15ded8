"""Launches for `Lstm`, `Gru`, `Rnn`, `QuantizedLstm` and `LinearAttention`."""

from collections.abc import Sequence

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.products import lower_product
from hwrt_cuda.steps import KernelLaunch, Lowerings, Target, threads_for

_MOST_THREADS = 512


def _layer(node: Node, target: Target) -> list[KernelLaunch]:
    """One product takes the inputs of all steps and directions, and one kernel takes the steps."""
    x, weight, recurrence, *optional = node.inputs
    ways, rows, width = weight.spec.shape
    matrix = Value(Spec((ways * rows, width), weight.spec.dtype))
    given = Value(Spec((*x.spec.shape[:2], ways * rows), ragged=x.spec.ragged))
    products = [
        launch.replacing({matrix: weight})._replace(views={1: matrix.spec})
        for launch in lower_product(Node(node.name, bricks.Linear(), (x, matrix), (given,)), target)
    ]
    return [*products, _steps(node, given, recurrence, optional, target)]


def _quantized_lstm(node: Node, target: Target) -> list[KernelLaunch]:
    given, recurrence, scale, zero, *optional = node.inputs
    steps = _steps(node, given, recurrence, [None, *optional], target)
    return [steps._replace(operands=[*steps.operands, scale, zero])]


def _steps(
    node: Node, given: Value, recurrence: Value, optional: Sequence[Value | None], target: Target
) -> KernelLaunch:
    brick = node.brick
    assert isinstance(brick, bricks.Lstm | bricks.Gru | bricks.Rnn)
    ways = brick.directions
    rows = given.spec.shape[2] // ways
    inputs: list[Value | None] = [*optional, *[None] * (5 - len(optional))]
    outputs: list[Value | None] = list(node.outputs)
    if brick.states == 1:
        inputs, outputs = [*inputs[:2], None, *inputs[2:4]], [*outputs, None]
    blocks = target.blocks_for(ways * given.spec.shape[0 if brick.batch_first else 1], 1)
    sums = Value(Spec((blocks, rows)))
    flag = getattr(brick, "input_forget", getattr(brick, "linear_before_reset", False))
    return KernelLaunch(
        "rnn",
        "recurrent_steps",
        blocks,
        min(_MOST_THREADS, threads_for(rows)),
        [given, recurrence, *inputs, *outputs, sums],
        [*node.outputs, sums],
        [brick.clip or 0],
        [brick.direction == "reverse", bool(brick.batch_first), bool(flag), *brick.activation_codes()],
        views={1: Spec((ways, rows, recurrence.spec.shape[-1]), recurrence.spec.dtype)},
    )


def _linear_attention(node: Node, target: Target) -> list[KernelLaunch]:
    batch, _, heads, width = node.input_specs[2].shape
    launch = KernelLaunch.of(
        node, "linear_attention", "linear_attention", target.blocks_for(batch * heads * width)
    )
    operands = [*node.inputs, *[None] * (6 - len(node.inputs)), *node.outputs]
    return [launch._replace(operands=operands, parameters=[vars(node.brick)["scale"]])]


LOWERINGS: Lowerings = {
    **dict.fromkeys((bricks.Lstm, bricks.Gru, bricks.Rnn), _layer),
    bricks.QuantizedLstm: _quantized_lstm,
    bricks.LinearAttention: _linear_attention,
}
