"""How long each node of a plan may take: its brick's own budget, or what its cost allows on its device."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hwrt.bricks.budget import TokenBudget
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.graph import Node, Value
from hwrt.hardware.types import Feature
from hwrt.scheduling.costs import Kinds, depends_on_values, load_of
from hwrt.values.dtypes import Array
from hwrt.values.lru import Lru
from hwrt.values.sizes import rows_key

SLACK = 4
"""A derived budget is this many times what the device's limits predict."""
NODE_US = 4.0
"""Each node gets this on top, for a few misses of the cache."""
START_US = 200.0
"""And a run gets this, with `SLACK` launches, for waking threads and filling caches."""

_COARSENESS = 16
"""A cost that depends on positions is worked out again when their sum has moved by this much."""


class RunBudget(NamedTuple):
    """The microseconds that one run may take. The lists have a figure for each kind of node."""

    total_us: float
    per_token: TokenBudget
    budgets: list[float]
    least: list[float]


class Budgets:
    """Derives the budgets of one plan's runs. Nodes of the same kind are worked out once."""

    def __init__(self, nodes: Sequence[Node], supervisors: Sequence[DeviceSupervisor]) -> None:
        self._kinds = kinds = Kinds(nodes, supervisors)
        self._supervisors = [supervisors[first] for first, *_ in kinds.members]
        self._of_node = np.array(kinds.of_node, np.intp)
        self._changing = [at for at, node in enumerate(kinds.examples) if depends_on_values(node)]
        self.depend_on_values = bool(self._changing)
        self._known = Lru[Hashable, tuple[RunBudget, list[int]]](64)
        inputs = (value for at in self._changing for value in kinds.examples[at].inputs)
        self._indices = list({each for each in inputs if each.spec.dtype.is_integer and each.spec.ndim == 1})
        self.declared = [at for at, node in enumerate(nodes) if node.brick.budget is not None]
        """The positions of the nodes that have a budget of their own."""
        self._derived_on = {supervisors[at] for at, node in enumerate(nodes) if node.brick.budget is None}

    def of_run(
        self, rows: dict[str, int], inputs: Mapping[Value, object], tokens: int, version: int
    ) -> RunBudget:
        """Return the budget of a run with these inputs. `version` is that of the devices' limits."""
        values = {v: x for v, x in inputs.items() if isinstance(x, np.ndarray)} if self._changing else {}
        key = (*rows_key(rows), tokens, version)
        sums = [sum(values[each].tolist()) // _COARSENESS for each in self._indices if each in values]
        known, known_sums = self._known.touch(key) or (None, None)
        if known is not None and sums == known_sums:
            return known
        counts = self._kinds.counts
        budgets, least = (
            (list(known.budgets), list(known.least)) if known else ([0.0] * len(counts), [0.0] * len(counts))
        )
        for kind in self._changing if known else range(len(counts)):
            node, supervisor = self._kinds.examples[kind], self._supervisors[kind]
            load, own = load_of(node, rows, values, supervisor.has(Feature.REFERENCE)), node.brick.budget
            least[kind] = load.least_us(supervisor.limits)
            budgets[kind] = (
                own.us_per_token * max(tokens, 1)
                if own
                else NODE_US + SLACK * load.expected_us(supervisor.limits)
            )
        start = sum(START_US + SLACK * supervisor.limits.launch_us for supervisor in self._derived_on)
        total = start + sum(map(float.__mul__, map(float, budgets), counts))
        return self._known.put(
            key, (RunBudget(total, TokenBudget(total / max(tokens, 1)), budgets, least), sums)
        )[0]

    def for_each_node(self, budget: RunBudget) -> tuple[Array, Array]:
        """Return each node's budget and least time.

        The first node bears the start of the run, unless it has a budget.
        """
        budgets = np.array(budget.budgets, float)[self._of_node]
        if self._of_node.size and self.declared[:1] != [0]:
            budgets[0] += budget.total_us - budgets.sum()
        return budgets, np.array(budget.least, float)[self._of_node]
