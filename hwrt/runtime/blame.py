"""Tell a kernel that fails from inputs that nothing could compute."""

import numpy as np

from hwrt.graph.graph import Graph, Value
from hwrt.runtime.session import Session
from hwrt.runtime.signature import Inputs
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array
from hwrt.values.errors import HwrtError
from hwrt.values.memory import Tensor


async def is_callers_fault(session: Session, graph: Graph, inputs: Inputs) -> bool:
    """Whether the references fail on these inputs too. A graph that is too large to try is not."""
    operands = {value: value.constant for value in graph.constants} | dict(
        zip(graph.inputs, inputs.operands, strict=True)
    )
    if sum(value.spec.nbytes for value in operands) > session.config.checks.max_bytes:
        return False
    try:
        arrays = {
            v: await session.tensors.read(x) if isinstance(x, Tensor) else np.asarray(x)
            for v, x in operands.items()
        }
    except HwrtError:
        return False
    return await session.host.call(lambda: _fails(graph, arrays))


def _fails(graph: Graph, arrays: dict[Value, Array]) -> bool:
    try:
        with np.errstate(all="ignore"):
            for node, expired in zip(graph.nodes, graph.expiring(), strict=True):
                given = [widen(arrays[value], np.float32) for value in node.inputs]
                arrays |= zip(node.outputs, node.brick.evaluate(*given), strict=False)
                for value in expired:
                    arrays.pop(value, None)
    except HwrtError:
        return True
    except MemoryError:
        return False
    return False
