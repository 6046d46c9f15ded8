"""Evaluate a whole graph with its bricks' NumPy references."""

import numpy as np

from hwrt.bricks.assertions import read_only
from hwrt.graph.graph import Graph, Value
from hwrt.values.arrays import as_plain, widen
from hwrt.values.dtypes import Array
from hwrt.values.errors import HwrtError, locate


def run_references(graph: Graph, arrays: dict[Value, Array]) -> list[Array]:
    """Return the graph's outputs, given its inputs and constants. An error names its node."""
    for node, expired in zip(graph.nodes, graph.expiring(), strict=True):
        try:
            with np.errstate(all="ignore"):
                given = [widen(as_plain(arrays[value]), np.float32) for value in node.inputs]
                given = [x if at in node.brick.writes else read_only(x) for at, x in enumerate(given)]
                arrays |= zip(node.outputs, node.brick.evaluate(*given), strict=False)
        except HwrtError as error:
            locate(error, node.name)
            raise
        for value in expired:
            arrays.pop(value, None)
    return [arrays[value] for value in graph.outputs]
