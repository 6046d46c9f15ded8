"""How long each node of a plan may take: its brick's own budget, or what its cost allows on its device."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hwrt.graph.graph import Node, Value
from hwrt.scheduling.costs import Kinds, depends_on_values, load_of
from hwrt.stations.station import Station
from hwrt.values.dtypes import Array
from hwrt.values.lru import Lru

SLACK = 4
"""A derived budget is this many times what the device's limits predict."""
NODE_US = 4.0
"""Each node gets this on top, for a few misses of the cache."""
START_US = 200.0
"""And a run gets this, with `SLACK` launches, for waking threads and filling caches."""

_COARSENESS = 16
"""A cost that depends on positions is worked out again when their sum has moved by this much."""


class Allowance(NamedTuple):
    """Microseconds for one run. The lists have a figure for each kind of node."""

    total_us: float
    budgets: list[float]
    least: list[float]


class Budgets:
    def __init__(self, nodes: Sequence[Node], stations: Sequence[Station]) -> None:
        self._kinds = kinds = Kinds(nodes, stations)
        self._stations = [stations[first] for first, *_ in kinds.members]
        self._of_node = np.array(kinds.of_node, np.intp)
        self._changing = [at for at, node in enumerate(kinds.examples) if depends_on_values(node)]
        self._known = Lru[Hashable, tuple[Allowance, list[int]]](16)
        inputs = (value for at in self._changing for value in kinds.examples[at].inputs)
        self._indices = list({each for each in inputs if each.spec.dtype.is_integer and each.spec.ndim == 1})
        self.declared = [at for at, node in enumerate(nodes) if node.brick.budget is not None]
        """The positions of the nodes that have a budget of their own."""
        self._derived_on = {stations[at] for at, node in enumerate(nodes) if node.brick.budget is None}

    @property
    def depend_on_values(self) -> bool:
        return bool(self._changing)

    def allow(
        self, rows: dict[str, int], values: Mapping[Value, Array], tokens: int, version: int
    ) -> Allowance:
        key = (*rows.values(), tokens, version)
        sums = [sum(values[each].tolist()) // _COARSENESS for each in self._indices if each in values]
        known, known_sums = self._known.use(key) or (None, None)
        if known is not None and sums == known_sums:
            return known
        counts = self._kinds.counts
        budgets, least = (
            (list(known.budgets), list(known.least)) if known else ([0.0] * len(counts), [0.0] * len(counts))
        )
        for kind in self._changing if known else range(len(counts)):
            node, station = self._kinds.examples[kind], self._stations[kind]
            load, own = load_of(node, rows, values, station.widens), node.brick.budget
            least[kind] = load.least_us(station.limits)
            budgets[kind] = (
                own.us_per_token * max(tokens, 1)
                if own
                else NODE_US + SLACK * load.expected_us(station.limits)
            )
        start = sum(START_US + SLACK * station.limits.launch_us for station in self._derived_on)
        total = start + sum(map(float.__mul__, map(float, budgets), counts))
        return self._known.keep(key, (Allowance(total, budgets, least), sums))[0]

    def for_each_node(self, allowance: Allowance) -> tuple[Array, Array]:
        """Budgets and least times. The first node bears the start of the run, unless it has a budget."""
        budgets = np.array(allowance.budgets, float)[self._of_node]
        if self._of_node.size and self.declared[:1] != [0]:
            budgets[0] += allowance.total_us - budgets.sum()
        return budgets, np.array(allowance.least, float)[self._of_node]
