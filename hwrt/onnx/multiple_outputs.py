"""Apply a brick that has several outputs, which `values.apply` does not take."""

from hwrt import Brick, TraceError
from hwrt.onnx.values import TooLargeToFold, Value, shared


def trace_all(brick: Brick, *inputs: Value) -> tuple[Value, ...]:
    """Return the brick's outputs. It is never folded, so at load its node is left for a trace."""
    try:
        outputs: tuple[Value, ...] = brick(*map(shared, inputs))
    except TraceError:
        raise TooLargeToFold from None
    return outputs
