"""What describes an expert cache: its layers, its slow tier, and the report of one pass."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from hwrt.bricks.experts import ExpertFeedForward
from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.driver import Executable
from hwrt.hardware.mapping import Buffer, MappingDriver
from hwrt.values.dtypes import Array
from hwrt.values.spec import Spec


class ExpertStack(NamedTuple):
    """One weight or bias of all of a layer's experts."""

    spec: Spec
    read: Callable[[int], Array]
    """Returns one expert's part, with a first axis of 1. It blocks, and is called from several threads."""


class ExpertLayer(NamedTuple):
    """An `ExpertFeedForward`, and the stacks that follow its gates among its inputs."""

    brick: ExpertFeedForward
    stacks: Sequence[ExpertStack]

    @property
    def experts(self) -> int:
        return self.stacks[0].spec.shape[0]

    @property
    def slot_specs(self) -> tuple[Spec, ...]:
        return tuple(stack.spec.with_rows(1) for stack in self.stacks)

    @property
    def expert_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.slot_specs)

    @property
    def kind(self) -> Hashable:
        """Layers of one kind share a pool of slots."""
        return self.brick, self.slot_specs


@dataclass(eq=False)
class ExpertPass:
    """One run of a program that uses an expert cache. The device fills in all but `learned_rows`."""

    learned_rows: Sequence[int] | None = None
    """The rows whose experts may displace others, such as those that decode. By default all."""
    routes: dict[int, Array] = field(default_factory=dict)
    """For each layer that has run, the experts that each row chose."""
    hits: int = 0
    """The experts that a layer needed and had. Each counts once, however many rows chose it."""
    misses: int = 0
    bytes_read: int = 0
    """The experts that were brought from the slow tier, or were asked for."""
    stalled_s: float = 0.0
    """How long the device waited for the slow tier, with nothing to compute."""


class ExpertSource(Protocol):
    """Where missing experts are read from. All calls block, and come from several threads."""

    def read(self, layer: int, expert: int) -> Sequence[Array]:
        """Return the expert's part of each stack."""

    def fill(self, layer: int, expert: int, slots: Sequence[Array]) -> bool:
        """Fill one slot of each stack as a `SlotDriver` lays them out, or return that it cannot."""

    def close(self) -> None: ...


class SlotLayer(Protocol):
    """The core's side of one `ExpertFeedForward` in a `SlotExecutable`."""

    routes: Array
    """Room for the node's `experts` as int32. A run that finds them all resident copies them here."""

    def run_in_waves(
        self, experts: Array, compute: Callable[[Array], None], interrupt: ctypes.c_int
    ) -> Iterator[None]:
        """Bring in the experts that a run misses. Where this yields, the run should pause.

        It calls `compute` with tables like that of `use_slots`, which between them have each needed expert
        once. Keep each route's output, and sum them at the end in an order that does not depend on the waves.
        """


class SlotExecutable(Executable[Buffer]):
    """Computes the layers whose experts are all resident itself, with no call to the core."""

    @abstractmethod
    def use_slots(self, slots: Mapping[Node, tuple[Sequence[Buffer], Array]]) -> None:
        """Take each node's stacks of slots, and its experts' slots as int32, which are -1 for the absent.

        It is called before the first run and after each resize. The table changes in `run_in_waves`, and
        between runs. Keep neither alive: the core checks before each run that they still are.
        """


class SlotDriver(MappingDriver[Buffer]):
    """A base in place of `MappingDriver`, for a driver whose experts I/O threads can fill in place.

    Any other driver gets them through `write`, on its own thread, and none are kept packed on disk.
    """

    @abstractmethod
    def slots_of(self, buffer: Buffer) -> Array:
        """Return a new stack's memory as (slots, bytes). From now on the driver takes it to be packed.

        Other threads write slots while runs read other slots.
        """

    @abstractmethod
    def pack_slot(self, array: Array, slot: Array) -> None:
        """Lay one entry of a stack out in a slot's bytes. It is called from any thread."""

    @abstractmethod
    def unpack_slot(self, slot: Array, spec: Spec) -> Array:
        """Return the entry that a slot holds. It is called from any thread."""

    def link_slots(
        self, graph: Graph, constants: Mapping[Value, Buffer], layers: Mapping[Node, SlotLayer]
    ) -> SlotExecutable[Buffer] | None:
        """Link a graph whole, though the stacks of its `layers` are in an expert cache and have no buffers.

        It spares each layer that only hits two calls from Python. By default the core splits the graph.
        """
        return None
