"""Find a program's routing nodes, check that they can be recorded, and allocate their records."""

from collections.abc import Sequence

from hwrt import DeviceError, HardwareDevice, InvalidInputError, Program, Spec, Tensor, bricks
from hwrt.graph import Graph, Node
from hwrt.hardware.discovery import backend_of
from hwrt.routes import errors
from hwrt.routes.snapshot import device_number
from hwrt.runtime.marking import shape_of
from hwrt.runtime.scope import Origin
from hwrt.values.route_record import MOST_EXPERTS, RecordLayout, Router

MAX_RECORD_BYTES = 1 << 30

_EXPERT_BRICKS = (bricks.ExpertFeedForward, bricks.ExpertGatedLinear, bricks.ExpertLinear)


def routing_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.brick, bricks.TopKRouter)]


def find_routers(name: str, graph: Graph, experts: int | None, k: int | None) -> dict[str, Router]:
    """`experts` and `k`, if given, are what the caller expects of each node."""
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


def choose_devices(program: Program, graph: Graph, named: Sequence[HardwareDevice] | None) -> list[str]:
    """Those named, each of which must be fit. Else all that are fit, of which there must be one."""
    stations = program._session.stations
    devices = [station.device for station in stations.values()] if named is None else named
    refusals = [refusal for device in devices if (refusal := _refusal(program, graph, device))]
    if refusals and (named is not None or len(refusals) == len(devices)):
        raise min(refusals, key=lambda refusal: isinstance(refusal, errors.DeviceMismatchError))
    return [device.device_id for device in devices if not _refusal(program, graph, device)]


def _refusal(program: Program, graph: Graph, device: HardwareDevice) -> errors.ArmError | None:
    id, bound = device.device_id, program._usual_wish.devices
    station = program._session.stations.get(id)
    if station is None or station.device is not device:
        return errors.DeviceMismatchError(f"this {id} belongs to another runtime")
    if bound and id not in bound and backend_of(id) not in bound:
        return errors.DeviceMismatchError(f"{program.name} runs on {', '.join(bound)}, not on {id}")
    reasons = [station.absence(), *map(station.supports, routing_nodes(graph))]
    if reason := next(filter(None, reasons), None):
        return errors.DeviceMismatchError(f"{id} does not run the routing of {program.name}: {reason}")
    if "routes" not in device.capabilities.features:
        return errors.StaleCaptureError(
            f'{id} lacks the feature "routes": its captured programs have no cell to find a record by'
        )
    return None


def _room(program: Program, device_id: str) -> int | None:
    """For a trace: half of what is free once the largest run has its inputs and outputs."""
    usage = program._session.stations[device_id].status().memory_usage
    if usage is None or usage.free is None:
        return None
    graphs = [plans.variant.graph for plans in program._variants.values()]
    passing = max(sum(value.spec.nbytes for value in (*each.inputs, *each.outputs)) for each in graphs)
    return max(usage.free - passing, 0) // 2


async def allocate(program: Program, layout: RecordLayout, device_id: str, request: int) -> Tensor:
    """The records of window 1."""
    tensors, size = program._session.tensors, 4 * layout.words
    try:
        if size > MAX_RECORD_BYTES:
            raise DeviceError(f"the limit is {MAX_RECORD_BYTES:,}")
        if layout.capacity and (room := _room(program, device_id)) is not None and size > room:
            raise DeviceError(f"it can spare {room:,} beside its runs")
        origin = Origin(f"the route records of {program.name}")
        tensor = await tensors.zeros(Spec([layout.words], "uint32"), device_id, origin)
        await tensors.write(tensor, layout.blank(1, request, device_number(device_id)))
    except DeviceError as error:
        advice = ". Ask for a shorter trace" if layout.capacity else ""
        raise errors.RecordAllocationError(
            f"{device_id} cannot hold {size:,} bytes of route records: {error}{advice}"
        ) from error
    return tensor
