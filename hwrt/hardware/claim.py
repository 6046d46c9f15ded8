"""What a backend that compiles whole subgraphs answers when it is shown a graph."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hwrt.graph.graph import Node


class Claim(NamedTuple):
    """The nodes that a device wants, in groups that it compiles together.

    The core never links two groups as one. It may link part of a group, or split one: where a node outside
    it lies between two of its own, where compiling fails, and where an observer wants each node's time.
    """

    subgraphs: Sequence[Collection[Node]]
    declined: Mapping[Node, str] = {}
    """Why it leaves out each other node. Placements and errors show these reasons."""
