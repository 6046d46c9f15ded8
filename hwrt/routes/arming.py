"""Find a program's routing nodes, check that they can be recorded, and allocate their records."""

from collections.abc import Sequence
from itertools import chain

from hwrt import DeviceError, HardwareDevice, InvalidInputError, Runtime, Tensor, bricks
from hwrt.graph import Graph, Node
from hwrt.hardware import Feature
from hwrt.routes import errors
from hwrt.routes.recording import shape_of
from hwrt.routes.snapshot import device_number
from hwrt.values.route_record import MOST_EXPERTS, RecordLayout, Router

MAX_RECORD_BYTES = 1 << 30

_EXPERT_BRICKS = (bricks.ExpertFeedForward, bricks.ExpertGatedLinear, bricks.ExpertLinear)


def routing_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.brick, bricks.TopKRouter)]


def find_routers(name: str, graph: Graph, experts: int | None, k: int | None) -> dict[str, Router]:
    """Describe each routing node. `experts` and `k`, if given, are what the caller expects of each node."""
    nodes, routers = routing_nodes(graph), {}
    if not nodes:
        raise errors.ZeroExpertsError(f"{name} has no experts: none of its steps is a TopKRouter")
    for node in nodes:
        own_count, own_k = shape_of(node)
        count, chosen = own_count if experts is None else experts, own_k if k is None else k
        if count < 1:
            raise errors.ZeroExpertsError(f"a record needs at least one expert, not {count}")
        if count > MOST_EXPERTS:
            raise InvalidInputError(f"a record takes up to {MOST_EXPERTS:,} experts, not {count:,}")
        if not 1 <= chosen <= count:
            raise errors.TopKRangeError(f"k must be from 1 to the {count} experts, not {chosen}")
        if chosen != own_k:
            raise errors.TopKMismatchError(f"k is {chosen}, but {node.name} chooses {own_k} experts")
        routers[node.name] = Router(count, own_k, _expert_bytes(graph, node))
    return routers


def _expert_bytes(graph: Graph, router: Node) -> int:
    stacks = {
        value
        for node in graph.nodes
        if isinstance(node.brick, _EXPERT_BRICKS) and node.inputs[1] is router.outputs[0]
        for value in node.inputs[2:]
        if value.spec.ndim == 3
    }
    return sum(value.spec.nbytes // max(value.spec.shape[0], 1) for value in stacks)


def dense_bytes(graph: Graph) -> int:
    """Return the bytes of the weights that every token reads in full.

    That leaves out experts, tables in which rows are only looked up, and what is written, such as a KV cache.
    """
    partly_read = (*_EXPERT_BRICKS, bricks.Embedding, bricks.Take)
    read = {value for node in graph.nodes if not isinstance(node.brick, partly_read) for value in node.inputs}
    return sum(value.spec.nbytes for value in read - graph.written if value.is_constant)


def choose_devices(
    rt: Runtime, name: str, bound: Sequence[str], graph: Graph, named: Sequence[HardwareDevice] | None
) -> list[str]:
    """Return the `named` devices, each of which must be able to record. Without any, all that are able.

    `bound` has the backends or devices that the program was captured for.
    """
    devices = rt.devices if named is None else named
    refusals = [_refusal(rt, name, bound, graph, device) for device in devices]
    if any(refusals) and (named is not None or all(refusals)):
        raise min(filter(None, refusals), key=lambda each: isinstance(each, errors.DeviceMismatchError))
    return [device.device_id for device, refusal in zip(devices, refusals, strict=True) if not refusal]


def _refusal(
    rt: Runtime, name: str, bound: Sequence[str], graph: Graph, device: HardwareDevice
) -> errors.ArmError | None:
    id = device.device_id
    if not any(device is each for each in rt.devices):
        return errors.DeviceMismatchError(f"this {id} belongs to another runtime")
    if bound and id not in bound and id.partition(":")[0] not in bound:
        return errors.DeviceMismatchError(f"{name} runs on {', '.join(bound)}, not on {id}")
    health = rt.health()[id]
    quarantined = (
        f"its kernel is quarantined, as {x.reason}" for x in health.quarantined if x.brick == "TopKRouter"
    )
    reasons = chain([health.reason], quarantined, map(device.supports, routing_nodes(graph)))
    if reason := next(filter(None, reasons), None):
        return errors.DeviceMismatchError(f"{id} does not run the routing of {name}: {reason}")
    if Feature.ROUTES not in device.capabilities.features:
        return errors.StaleCaptureError(
            f'{id} lacks the feature "routes": its captured programs have no cell to find a record by'
        )
    return None


def _room(device: HardwareDevice, graphs: Sequence[Graph]) -> int | None:
    """Return the bytes that a trace may take: half of what the largest run leaves free."""
    usage = device.status().memory_usage
    if usage is None or usage.free is None:
        return None
    passing = max(sum(value.spec.nbytes for value in (*each.inputs, *each.outputs)) for each in graphs)
    return max(usage.free - passing, 0) // 2


async def allocate(
    rt: Runtime, name: str, graphs: Sequence[Graph], layout: RecordLayout, device_id: str, request: int
) -> Tensor:
    """Allocate one device's records, ready for window 1."""
    size = 4 * layout.words
    try:
        if size > MAX_RECORD_BYTES:
            raise DeviceError(f"the limit is {MAX_RECORD_BYTES:,}")
        if layout.capacity and (room := _room(rt.device(device_id), graphs)) is not None and size > room:
            raise DeviceError(f"it can spare {room:,} beside its runs")
        tensor = await rt.zeros(
            [layout.words], "uint32", device=device_id, owner=f"the route records of {name}"
        )
        await rt.write(tensor, layout.blank(1, request, device_number(device_id)))
    except DeviceError as error:
        advice = ". Ask for a shorter trace" if layout.capacity else ""
        raise errors.RecordAllocationError(
            f"{device_id} cannot hold {size:,} bytes of route records: {error}{advice}"
        ) from error
    return tensor
