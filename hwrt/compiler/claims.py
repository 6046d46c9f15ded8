"""What the devices that compile whole subgraphs have claimed of one traced graph, and failed to compile."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.graph import Graph, Node
from hwrt.graph.segments import assign
from hwrt.hardware.types import Feature
from hwrt.values.errors import describe

Answers = dict[int, int | str]
"""By a node's position: the number of its subgraph, or why it is declined."""


class Claims:
    """Shows the graph to each such device once, and keeps the answers. It is used on worker threads.

    An answer is about a traced node, and holds for all parts of its expansion.
    """

    def __init__(self, graph: Graph, example: Callable[[], Graph]) -> None:
        """`example` gives the same graph with numbers for its sizes, which is what devices are shown."""
        self._graph, self._example = graph, example
        self._positions: dict[Node, int] = {}
        self._answers: dict[Hashable, Answers] = {}
        self._failures = defaultdict[str, dict[int, str]](dict)
        self._splits = defaultdict[str, dict[int, int]](dict)
        self.version = 0
        """Rises when compiling fails. A plan that was built at a lower one would fail again."""

    def refusal(self, supervisor: DeviceSupervisor, node: Node) -> str | None:
        if not supervisor.has(Feature.SUBGRAPHS):
            return None
        if reason := supervisor.subgraph_quarantine(self._graph, node):
            return reason
        if (failures := self._failures.get(supervisor.id)) and (reason := failures.get(self._position(node))):
            return reason
        answer = self._answer(supervisor, node)
        return answer if isinstance(answer, str) else None

    def subgraph_of(self, supervisor: DeviceSupervisor, node: Node) -> Hashable:
        """Return a key that the nodes which may be linked together share."""
        if not supervisor.has(Feature.SUBGRAPHS):
            return supervisor.id
        splits = self._splits.get(supervisor.id)
        return (
            supervisor.id,
            self._answer(supervisor, node),
            splits.get(self._position(node)) if splits else None,
        )

    def note_failure(
        self, device_id: str, compiled: Sequence[Sequence[Node]], failed: Sequence[tuple[Node, str]]
    ) -> None:
        """Decline the `failed` nodes with their reasons, and keep each group that `compiled` apart."""
        splits = self._splits[device_id]
        for number, nodes in enumerate(compiled, 1 + max(splits.values(), default=0)):
            splits.update(dict.fromkeys(map(self._position, nodes), number))
        self._failures[device_id].update((self._position(node), reason) for node, reason in failed)
        self.version += 1

    def _position(self, node: Node) -> int:
        if not self._positions:
            graphs = self._graph, self._example()
            numbered = [(at, each) for graph in graphs for at, each in enumerate(graph.nodes)]
            self._positions = {part: at for at, each in numbered for part in _with_pieces(each)}
        while node not in self._positions and node.part_of is not None:
            node = node.part_of
        return self._positions[node]

    def _answer(self, supervisor: DeviceSupervisor, node: Node) -> int | str:
        if not supervisor.claims_subgraphs:
            return 0
        if (answers := self._answers.get(key := (supervisor.id, len(supervisor.quarantined)))) is None:
            answers = self._answers[key] = self._ask(supervisor)
        return answers.get(self._position(node), 0)

    def _ask(self, supervisor: DeviceSupervisor) -> Answers:
        """Call `claim`. The nodes that `supports` refuses get no answer, so that its reasons are shown."""
        graph, alone = self._example(), {supervisor.id: supervisor.supports}
        runnable = [node for node in graph.nodes if not assign([node], alone, may_unroll=False).refused]
        try:
            subgraphs, declined = supervisor.claim(graph, runnable)
            answers: Answers = dict.fromkeys(map(self._position, runnable), "it did not claim this node")
            answers |= {self._position(node): at for at, nodes in enumerate(subgraphs) for node in nodes}
            return answers | {self._position(node): str(reason) for node, reason in declined.items()}
        except Exception as error:
            return dict.fromkeys(range(len(graph.nodes)), f"its `claim` failed with {describe(error)}")


def _with_pieces(node: Node) -> Iterator[Node]:
    yield node
    for piece in node.pieces:
        yield from _with_pieces(piece)
