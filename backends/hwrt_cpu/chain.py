"""The steps of an `ElementwiseChain`, as the links that `chain.c` reads."""

import numpy as np

from hwrt import bricks

_LOOPS = """
    Add Subtract Multiply Divide Power Maximum Minimum Negative Abs Square Reciprocal Sqrt Rsqrt Exp
    Log Tanh Erf Sin Cos Clip Relu LeakyRelu Sigmoid Silu Softplus Elu Gelu Hardsigmoid Hardswish tanh
""".split()  # noqa: SIM905

_LINK = np.dtype([("loop", "u2"), ("count", "u2"), ("operands", "u2", 2), ("parameters", "f4", 2)])


def links(chain: bricks.ElementwiseChain) -> list[int]:
    with np.errstate(over="ignore"):
        table = np.array([_link(*step) for step in chain.steps], _LINK)
    return list(table.view(np.int64))


def _link(brick: bricks.Brick, *operands: int) -> tuple[object, ...]:
    loop, parameters = brick.name, (0.0, 0.0)
    match brick:
        case bricks.Gelu(approximate="tanh"):
            loop = "tanh"
        case bricks.Clip():
            parameters = brick.limits
        case bricks.LeakyRelu(negative_slope=first) | bricks.Elu(alpha=first):
            parameters = (first, 0)
    return _LOOPS.index(loop), len(operands), (operands[0], operands[-1]), parameters
