"""Tell a device that fails from inputs that nothing could compute."""

from typing import NamedTuple

import numpy as np

from hwrt.bricks.assertions import read_only
from hwrt.graph.graph import Graph, Value
from hwrt.runtime.session import Session
from hwrt.runtime.signature import Inputs
from hwrt.stations.probing import probe
from hwrt.stations.sources import source_of
from hwrt.stations.station import Station
from hwrt.values.arrays import as_plain, widen
from hwrt.values.dtypes import Array
from hwrt.values.errors import HwrtError, UserCodeTimeoutError, locate
from hwrt.values.memory import Tensor


class Blame(NamedTuple):
    """With neither, it is not known."""

    is_devices: bool = False
    callers_error: HwrtError | None = None


async def assign_blame(session: Session, station: Station, graph: Graph, inputs: Inputs) -> Blame:
    """Try the references on the same inputs. If those are too large to fetch, probe the device."""
    operands = {value: value.constant for value in graph.constants}
    operands |= zip(graph.inputs, inputs.operands, strict=True)
    size = sum(each.spec.nbytes for each in operands.values() if isinstance(each, Tensor))
    try:
        if size > session.config.checks.max_bytes:
            await station.watchdog.wait_for(probe(station.device))
            return Blame()
        read = session.tensors.read
        arrays = {v: await read(x) if isinstance(x, Tensor) else np.asarray(x) for v, x in operands.items()}
    except Exception:
        return Blame(is_devices=True)
    source = source_of(*(node.brick for node in graph.nodes))
    try:
        return await session.user_code.call(lambda: _try_references(graph, arrays), source)
    except UserCodeTimeoutError:  # A reference hangs.
        return Blame()


def _try_references(graph: Graph, arrays: dict[Value, Array]) -> Blame:
    for node, expired in zip(graph.nodes, graph.expiring(), strict=True):
        try:
            with np.errstate(all="ignore"):
                given = [widen(as_plain(arrays[value]), np.float32) for value in node.inputs]
                given = [x if at in node.brick.writes else read_only(x) for at, x in enumerate(given)]
                arrays |= zip(node.outputs, node.brick.evaluate(*given), strict=False)
        except HwrtError as error:
            locate(error, node.name)
            return Blame(callers_error=error)
        except MemoryError:
            return Blame()
        for value in expired:
            arrays.pop(value, None)
    return Blame(is_devices=True)
