"""Launches for the bricks that work element by element."""

import numpy as np

from hwrt import bricks
from hwrt.graph import Node
from hwrt_cuda.steps import KernelLaunch, Lowerings, Target
from hwrt_cuda.walks import Walk, broadcasting


def _named(names: str) -> list[type[bricks.Brick]]:
    return [getattr(bricks, name) for name in names.split()]


# In the order of the enums in `functions.cuh`, `binary.cu` and `chain.cu`. Gelu's approximation follows Gelu.
_UNARY = _named(
    "Cast Negative Abs Sign Square Floor Ceil Round Relu Clip Invert LogicalNot Reciprocal Sqrt Rsqrt "
    "Exp Log Tanh Erf Sin Cos LeakyRelu Sigmoid Silu Softplus Elu Hardsigmoid Hardswish Gelu"
)
_BINARY = _named(
    "Add Subtract Multiply Divide FloorDivide Remainder Power Maximum Minimum Equal NotEqual Less "
    "LessEqual Greater GreaterEqual LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor"
)
_PAIRINGS = _named("Add Subtract Multiply Divide Power Maximum Minimum")
_RUN = 4


def float_function(brick: bricks.Brick) -> tuple[int, tuple[float, float]]:
    """Return the function and the parameters that `of_float` takes."""
    function = _UNARY.index(type(brick))
    match brick:
        case bricks.Clip():
            return function, brick.limits
        case bricks.LeakyRelu(negative_slope=parameter) | bricks.Elu(alpha=parameter):
            return function, (parameter, 0)
        case bricks.Gelu(approximate="tanh"):
            function += 1
    return function, (0, 0)


def _unary(node: Node, target: Target) -> list[KernelLaunch]:
    brick, x, out = node.brick, node.input_specs[0], node.outputs[0].spec
    in_floats = x.dtype.is_float or out.dtype.is_float
    function, parameters = float_function(brick)
    options = [function]
    if isinstance(brick, bricks.Clip) and not in_floats:
        held, (low, high) = np.iinfo(out.dtype.storage), brick.limits
        options += int(max(low, held.min)), int(min(high, held.max))

    kernel = "unary_floats" if in_floats else "unary_integers"
    if isinstance(brick, bricks.Cast) and in_floats and out.dtype.is_integer:
        kernel, parameters = "floats_to_integers", brick.limits
    elif x.dtype == "float64":
        kernel = "round_doubles"
    blocks = target.blocks_for(out.size, 256 * _RUN)
    return [KernelLaunch.of(node, "unary", kernel, blocks)._replace(parameters=parameters, options=options)]


def _broadcast(node: Node, target: Target) -> list[KernelLaunch]:
    """Return a function of two elements, or `Where`, whose kernel takes the condition after them."""
    (*condition, a, b), (out,) = node.inputs, node.outputs
    inputs = [a, b, *condition]
    axes = broadcasting(out.spec.shape, *(value.spec.shape for value in inputs))
    walk = Walk(axes, _RUN if len(axes) == 1 or axes[-1].size % _RUN == 0 else 1)
    kind = "floats" if any(value.spec.dtype.is_float for value in (a, b, out)) else "integers"
    kernel, options = (
        (f"where_{kind}", []) if condition else (f"binary_{kind}", [_BINARY.index(type(node.brick))])
    )
    blocks = target.blocks_for(out.spec.size, 256 * walk.run)
    return [KernelLaunch("binary", kernel, blocks, 256, [*inputs, out], [out], options=options, walk=walk)]


def _chain(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, bricks.ElementwiseChain)
    (out,), options = node.outputs, [len(node.inputs), len(node.brick.steps)]
    for brick, *operands in node.brick.steps:
        function, parameters = (
            (_PAIRINGS.index(type(brick)), (0.0, 0.0)) if len(operands) == 2 else float_function(brick)
        )
        with np.errstate(over="ignore"):  # A limit beyond float32 is as good as none.
            bits = np.array(parameters, np.float32).view(np.int64).item()
        options += int.from_bytes([function, len(operands), *operands], "little"), bits
    walk = Walk(broadcasting(out.spec.shape, *(spec.shape for spec in node.input_specs)))
    blocks = target.blocks_for(out.spec.size)
    return [
        KernelLaunch("chain", "chain", blocks, 256, [out, *node.inputs], [out], options=options, walk=walk)
    ]


def _quantize(node: Node, target: Target) -> list[KernelLaunch]:
    return [
        KernelLaunch.of(node, "quantize", "quantize", target.blocks_for(node.input_specs[0].size, 256 * _RUN))
    ]


LOWERINGS: Lowerings = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys([*_BINARY, bricks.Where], _broadcast),
    bricks.ElementwiseChain: _chain,
    bricks.Quantize: _quantize,
}
