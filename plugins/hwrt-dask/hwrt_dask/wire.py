"""What a runtime and a worker say to each other, over one of Dask's own connections."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
from distributed.comm import Comm
from distributed.protocol.serialize import ToPickle

import hwrt
from hwrt.graph import Graph, Node, Value
from hwrt.hardware import DeviceStatus
from hwrt_dask.version import VERSION

HANDLER = "hwrt"
VERSIONS = f"hwrt {hwrt.__version__} and hwrt-dask {VERSION}"
"""Both ends must have the same, since they exchange pickles."""


class Reply(NamedTuple):
    """A worker's answer to one request."""

    result: Any = None
    error: tuple[str, str] | None = None
    """The name of one of hwrt's errors, and the message."""
    status: DeviceStatus | None = None
    """The device's, unless the request cannot have changed it."""


async def send(comm: Comm, body: object) -> None:
    """Send a message. Arrays travel as frames of their own, beside the pickle."""
    await comm.write({"body": ToPickle(body)})


async def receive(comm: Comm) -> Any:
    return (await comm.read())["body"]


def flatten(error: Exception) -> tuple[str, str]:
    """Turn an error into its name and its message.

    Errors cross as text. Not all of them survive pickling, and their tracebacks hold arrays.
    """
    if not isinstance(error, hwrt.HwrtError):
        return "DeviceError", f"{type(error).__name__}: {error}"
    public = (kind for kind in type(error).__mro__ if getattr(hwrt, kind.__name__, None) is kind)
    return next(kind.__name__ for kind in public if "__init__" not in vars(kind)), str(error)


def pack(graph: Graph) -> bytes:
    """Return the graph without its constants' values and its bricks' assertions, which stay with the runtime.

    It is unpickled apart from its request, so a brick that the worker cannot import fails nothing else.
    """
    copies: dict[Value, Value] = {}

    def bare(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(copies.setdefault(v, Value(v.spec, v.spec if v.is_constant else None)) for v in values)

    nodes = tuple(
        Node(
            node.name,
            node.brick.with_assertions() if "assertions" in vars(node.brick) else node.brick,
            bare(node.inputs),
            bare(node.outputs),
        )
        for node in graph.nodes
    )
    try:
        packed: bytes = cloudpickle.dumps(Graph(bare(graph.inputs), nodes, bare(graph.outputs)))
    except Exception as error:
        raise hwrt.UnsupportedError(f"the brick cannot be sent to a worker: {error}") from error
    return packed


def pack_alone(node: Node) -> bytes:
    """Pack one node. Nodes that differ only in their names give the same bytes."""
    return pack(Graph((), (replace(node, name=""),), ()))


def unpack(packed: bytes) -> Graph:
    try:
        graph: Graph = cloudpickle.loads(packed)
    except Exception as error:
        raise hwrt.UnsupportedError(f"the worker cannot load the brick: {error}") from error
    return graph
