"""A variant made ready on its devices: a device for each node, its constants in place, its legs linked."""

from collections.abc import Sequence
from dataclasses import dataclass

import anyio
import numpy as np

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.records import Placement
from hwrt.runtime.budgets import Budgets
from hwrt.runtime.constants import Snapshot, Snapshots
from hwrt.runtime.route import BLIND, Leg, Sight, legs_of, spans_of
from hwrt.runtime.sampling import Rotation
from hwrt.runtime.session import Session
from hwrt.runtime.signature import Inputs
from hwrt.runtime.tensors import Replica
from hwrt.runtime.variant import Variant
from hwrt.scheduling.placement import listed
from hwrt.stations.station import Station
from hwrt.values.errors import InvalidInputError, UnsupportedError
from hwrt.values.lru import Lru
from hwrt.values.memory import DeviceMemory, Tensor


@dataclass(eq=False)
class Linked:
    leg: Leg
    memory: DeviceMemory
    replicas: Sequence[tuple[Tensor, Replica]]


class Plan:
    def __init__(
        self, session: Session, graph: Graph, placed: Sequence[tuple[str, Node]], home: str, store: Snapshots
    ) -> None:
        self.session, self.graph, self.placed, self.home = session, graph, placed, home
        self.stations = {
            node: session.stations[placed[span[-1]][0]] for node, span in spans_of(placed).items()
        }
        """Of each placed node, and of each traced one's last part."""
        self.devices = [self.stations[node].id for node in graph.nodes]
        self.budgets = Budgets(graph.nodes, [self.stations[node] for node in graph.nodes])
        limit = session.config.checks.max_bytes
        self.kernels = Rotation([node for _, node in placed], limit)
        # A fused node that runs in parts is checked through those.
        self._undone = dict.fromkeys(
            node.part_of for _, node in placed if node.part_of and node.part_of.pieces
        )
        checked = (node for node in self.stations if node not in self._undone)
        self.samples = Rotation(
            [n for n in checked if any(each.sampled for each in n.brick.assertions)], limit
        )
        self.constants: dict[Value, Tensor] = {}
        self.sights = Lru[tuple[object, ...], Sight](2)
        """What every run has to show, by who is looking."""
        self.runs = 0
        self.trusted = session.quarantines
        """It may use a kernel that was quarantined after this count."""
        self._store, self._snapshots = store, list[Snapshot]()
        self._holders: set[Station] = set()
        self._times_itself = all(station.times_nodes for station in self.stations.values())
        self._routes = Lru[Sight, list[Linked]](3)
        self._linking = anyio.Lock()

    @classmethod
    async def build(
        cls, session: Session, variant: Variant, inputs: Inputs, placement: Placement, snapshots: Snapshots
    ) -> "Plan":
        def cut() -> Plan:
            chosen = variant.cut(placement.devices, inputs, placement.favours_first)
            if chosen.refused:
                raise UnsupportedError(
                    f"no device can run these nodes of {variant.name}:{listed(chosen.refused)}"
                )
            return cls(session, variant.graph, chosen.placed, placement.device_id, snapshots)

        plan = await session.user_code.call(cut, variant.source)
        uses = [(id, value) for id, node in plan.placed for value in node.inputs]
        for device_id, value in (*uses, *((plan.home, value) for value in variant.graph.outputs)):
            await plan._place(value, device_id)
        return plan

    def has_lost_constants(self) -> bool:
        return any(station.is_lost for station in self._holders)

    def held_on(self, station: Station) -> int:
        return sum(
            each.memory.size
            for route in self._routes.values()
            for each in route
            if each.leg.station is station
        )

    def vacate(self) -> None:
        """Let go of the linked legs. Those that are running live on until they end."""
        self._routes.clear()

    async def route(self, sight: Sight, lasting: bool = True) -> list[Linked]:
        """The linked legs that show what `sight` asks for. Unless `lasting`, they are for one run."""
        for node in self._undone if sight.subjects else ():
            for value in node.inputs if sight.subjects.get(node) else ():
                await self._place(value, self.stations[node].id)  # Its pieces may have had other constants.
        if len(self.placed) == 1 or not (sight.subjects or (sight.is_timed and not self._times_itself)):
            sight, lasting = BLIND, True
        if not lasting:
            return await self._link(sight)
        if (route := self._routes.use(sight)) is not None:
            return route
        async with self._linking:
            return self._routes.get(sight) or self._routes.keep(sight, await self._link(sight))

    async def _link(self, sight: Sight) -> list[Linked]:
        session, route = self.session, []
        for leg in await session.host.call(lambda: legs_of(self.graph, self.placed, session.stations, sight)):
            memories, replicas = {}, []
            for value in leg.graph.constants:
                tensor = self.constants[value]
                if tensor.device_id != leg.station.id or tensor.dtype is not value.spec.dtype:
                    replica = await session.tensors.replica(tensor, leg.station.id, value.spec.dtype)
                    replicas.append((tensor, replica))
                    tensor = replica.tensor
                memories[value] = tensor.memory
            route.append(Linked(leg, await leg.station.link(leg.graph, memories), replicas))
            session.tensors.free_with(route[-1], route[-1].memory)
            leg.station.tenants.add(self)
        return route

    async def _place(self, value: Value, device_id: str) -> None:
        constant = value.constant
        if constant is None or value in self.constants:
            return
        if isinstance(constant, np.ndarray):
            snapshot, constant = await self._store.take(constant, value.spec.dtype, device_id)
            self._snapshots.append(snapshot)
        if not isinstance(constant, Tensor):
            raise InvalidInputError(
                f"the constant {constant} has no values; only `rt.place` takes a Spec for one"
            )
        self.constants[value] = self.session.tensors.check(constant)
        self._holders.add(self.session.stations[constant.device_id])
