"""A plan: a traced graph with a device for each node, its constants in place, and its segments linked."""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap

import anyio
import numpy as np

from hwrt.compiler.bisection import Bisection
from hwrt.compiler.claims import Claims
from hwrt.compiler.constants import ConstantStore, Snapshot
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.segments import NO_INSTRUMENTATION, Instrumentation, Segment, segments_of, spans_of
from hwrt.devices.supervisor import QUICK_LINK_S, DeviceSupervisor
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.segments import grouped
from hwrt.hardware.types import Feature
from hwrt.memory.tensors import Replica
from hwrt.scheduling.placement import listed
from hwrt.values.errors import HwrtError, InvalidInputError, UnsupportedError
from hwrt.values.lru import Lru
from hwrt.values.memory import DeviceMemory, Tensor

logger = logging.getLogger("hwrt")

_MOST_SEGMENT_SETS = 3
_FEW_NODES = 16
"""A plan of this many nodes is split on the loop, which is quicker than handing it to a thread."""


@dataclass(eq=False)
class LinkedSegment:
    """A segment that is ready to launch. Its device frees it when this object is collected."""

    segment: Segment
    handle: DeviceMemory
    replicas: Sequence[tuple[Tensor, Replica]]
    """The copies of other devices' tensors that it reads. A run refreshes those that are stale."""
    owner: "LinkedSegment | None" = None
    """An equal segment that was linked before, if the handle is that one's."""


class CompileError(UnsupportedError):
    """A device could not compile a subgraph. The nodes at fault are now declined, so a new plan may work."""


class Plan:
    """A specialization's nodes assigned to devices, with its constants uploaded. It is built on a thread.

    Its segments are linked once for ordinary runs, and once more for each instrumentation that needs other
    splits. They hold scratch memory, so a device that runs out can evict them. The next run links again.
    """

    def __init__(
        self,
        context: CompilerContext,
        graph: Graph,
        assignments: Sequence[tuple[str, Node]],
        home: str,
        store: ConstantStore,
        claims: Claims,
    ) -> None:
        def subgraph_of(id: str, node: Node) -> Hashable:
            return claims.subgraph_of(context.devices[id], node)

        self._claims, self._claims_version = claims, claims.version
        self.has_subgraphs = any(context.devices[id].has(Feature.SUBGRAPHS) for id in dict(assignments))
        """Whether one of its devices compiles whole subgraphs."""
        if self.has_subgraphs and not graph.written:
            assignments = grouped(assignments, subgraph_of)
        self._subgraphs = list(starmap(subgraph_of, assignments)) if self.has_subgraphs else []
        self.graph, self.assignments, self.home = graph, assignments, home
        self.supervisors = {
            n: context.devices[assignments[span[-1]][0]] for n, span in spans_of(assignments).items()
        }
        """The device of each assigned node, and of each traced node's last part."""
        self.expanded_fusions = dict.fromkeys(
            n.part_of for _, n in assignments if n.part_of and n.part_of.pieces
        )
        """The fused nodes that run in parts."""
        self.constants: dict[Value, Tensor] = {}
        self.holders: set[DeviceSupervisor] = set()
        """The devices that hold those constants."""
        self.quarantines = context.devices.quarantines
        """The runtime's count of quarantined kernels when this plan was built."""
        self.segment_cache = Lru[Instrumentation, list[LinkedSegment]](_MOST_SEGMENT_SETS)
        self.spare: list[LinkedSegment] | None = None
        """Segments that were linked in the background, for one later run."""
        self._sampled: list[LinkedSegment] = []
        """The subgraphs among the latest of those, which are too costly to compile for each sample."""
        self.relinks_beside_runs = True
        """Whether another set of segments can be linked without holding up a device's runs."""
        self._context, self._store, self._snapshots = context, store, list[Snapshot]()
        self._times_nodes = all(each.has(Feature.TIMED) for each in set(self.supervisors.values()))
        self._linking = anyio.Lock()

    async def upload_constants(self) -> None:
        """Copy each captured host array to the first device that uses it."""
        uses = [(id, value) for id, node in self.assignments for value in node.inputs]
        for device_id, value in (*uses, *((self.home, value) for value in self.graph.outputs)):
            await self._upload(value, device_id)

    def is_usable(self) -> bool:
        """Whether its constants are still there, and nothing has been quarantined or failed to compile."""
        is_current = (self.quarantines, self._claims_version) == (
            self._context.devices.quarantines,
            self._claims.version,
        )
        return is_current and not any(x.is_lost for x in self.holders)

    def held_on(self, supervisor: DeviceSupervisor) -> int:
        return sum(x.handle.size for x in self._linked() if x.segment.supervisor is supervisor)

    def evict(self) -> None:
        """Drop the linked segments. Those that are running live on until they end."""
        self.segment_cache.clear()
        self.spare, self._sampled = None, []

    def needs_own_segments(self, instrumentation: Instrumentation) -> bool:
        """Whether the ordinary segments cannot expose what is wanted. A single node exposes everything."""
        needs_splits = instrumentation.nodes or (instrumentation.is_timed and not self._times_nodes)
        return len(self.assignments) > 1 and bool(needs_splits)

    async def link(self, instrumentation: Instrumentation, may_evict: bool = True) -> list[LinkedSegment]:
        """Return the segments for runs with this instrumentation, and link them if that is still to do.

        If a subgraph does not compile, this raises a `CompileError`, and the work must be placed again.
        """
        await self._upload_for(instrumentation)
        key = instrumentation if self.needs_own_segments(instrumentation) else NO_INSTRUMENTATION
        if (segments := self.segment_cache.touch(key)) is not None:
            return segments
        async with self._linking:
            return self.segment_cache.get(key) or self.segment_cache.put(
                key, await self._link(key, may_evict)
            )

    async def link_spare(self, instrumentation: Instrumentation) -> None:
        """Link `spare`. This evicts nothing to make room."""
        await self._upload_for(instrumentation)
        self.spare = await self._link(instrumentation, may_evict=False, may_repartition=False)
        self._sampled = [x for x in self.spare if x.segment.supervisor.has(Feature.SUBGRAPHS)]

    def _linked(self) -> Iterable[LinkedSegment]:
        """Return a linked segment for each handle that it holds."""
        sets = (*self.segment_cache.values(), self.spare or (), self._sampled)
        return {x.handle: x for each in sets for x in each}.values()

    async def _link(
        self, instrumentation: Instrumentation, may_evict: bool, may_repartition: bool = True
    ) -> list[LinkedSegment]:
        context, linked = self._context, []
        if self._claims_version != self._claims.version:  # Another call has just met the failure.
            raise CompileError("a subgraph of this plan does not compile")
        arguments = self.graph, self.assignments, context.devices, instrumentation, context.config.fusion
        split, is_small = (
            partial(segments_of, *arguments, self._subgraphs),
            len(self.assignments) <= _FEW_NODES,
        )
        compiled = {
            _identity(x.segment): x for x in self._linked() if x.segment.supervisor.has(Feature.SUBGRAPHS)
        }
        for segment in split() if is_small else await context.user_code.call(split, None):
            if compiled and (same := compiled.get(_identity(segment))):
                linked.append(LinkedSegment(segment, same.handle, same.replicas, same.owner or same))
            else:
                linked.append(await self._link_segment(segment, may_evict, may_repartition))
        return linked

    async def _link_segment(self, segment: Segment, may_evict: bool, may_repartition: bool) -> LinkedSegment:
        tensors, supervisor, handles, replicas = self._context.tensors, segment.supervisor, {}, []
        compiles = supervisor.has(Feature.SUBGRAPHS)
        for value in segment.graph.constants:
            tensor = self.constants[value]
            if tensor.device_id != supervisor.id or tensor.dtype is not value.spec.dtype:
                replica = await tensors.replica(tensor, supervisor.id, value.spec.dtype)
                replicas.append((tensor, replica))
                if value.is_frozen:  # The device may read it now.
                    await tensors.refresh(tensor, replica)
                tensor = replica.tensor
            handles[value] = tensor.memory
        try:
            handle = await supervisor.link(segment.graph, handles, may_evict)
        except UnsupportedError as error:
            if compiles and may_repartition:
                raise await self._note_failure(segment, handles, error) from error
            raise
        linked = LinkedSegment(segment, handle, replicas)
        tensors.free_with(linked, handle)
        supervisor.evictables.add(self)
        if not (compiles or supervisor.relinks_beside_runs) and (supervisor.last_link_s or 0) > QUICK_LINK_S:
            self.relinks_beside_runs = False
        return linked

    async def _note_failure(
        self, segment: Segment, handles: Mapping[Value, DeviceMemory], error: UnsupportedError
    ) -> HwrtError:
        """Find what keeps a subgraph from compiling, so that the next partition avoids it."""
        supervisor = segment.supervisor

        async def try_link(part: Graph) -> None:
            supervisor.discard(await supervisor.link(part, {x: handles[x] for x in part.constants}))

        bisection = Bisection(segment.graph, try_link)
        await bisection.search(error)
        failed = [(node, f"compiling it failed: {reason}") for node, reason in bisection.failed]
        self._claims.note_failure(supervisor.id, bisection.compiled, failed)
        self._context.devices.note_change()
        lines = [f"{node.origin}: {reason}" for node, reason in bisection.failed]
        cause = listed(lines) or f" {error}. Its nodes compile in {len(bisection.compiled)} parts"
        sizes = " with symbolic sizes" * segment.graph.is_symbolic
        failure = CompileError(f"{supervisor.id} cannot compile a subgraph{sizes}:{cause}")
        logger.warning("%s", failure)
        return supervisor.tag_error(failure)

    async def _upload_for(self, instrumentation: Instrumentation) -> None:
        """Upload the constants of expanded fused nodes whose inputs a hook wants."""
        for node in self.expanded_fusions if instrumentation.nodes else ():
            for value in node.inputs if instrumentation.nodes.get(node) else ():
                await self._upload(value, self.supervisors[node].id)

    async def _upload(self, value: Value, device_id: str) -> None:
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
        self.constants[value] = self._context.tensors.check(constant)
        self.holders.add(self._context.devices[constant.device_id])


def _identity(segment: Segment) -> Hashable:
    """The nodes that a device fuses are new in each split, so they count by the values that they make."""
    graph = segment.graph
    return segment.supervisor, graph.inputs, graph.outputs, *(node.outputs for node in graph.nodes)
