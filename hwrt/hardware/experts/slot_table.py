"""Which slot holds which expert, and which expert is evicted next."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from hwrt.values.dtypes import Array

ABSENT = -1

_NEARLY_ALL = 0.7
"""From this share of resident experts on, the layers compete for slots. Below it that costs hits, as a layer
loses the experts that it is about to use. Above it, layers that leave some experts unused make room."""


def slot_line(slot_of: Mapping[int, int], experts: int) -> Array:
    """Return a line like those of `SlotTable.slot_of`, in which all but some experts are absent."""
    line = [ABSENT] * (experts + 1)
    for expert, slot in slot_of.items():
        line[expert] = slot
    return np.array(line, np.int32)


class SlotTable:
    """The slots that some layers share.

    A slot that has been taken belongs to no layer until `enter`, so it is safe while it is filled and used.
    The victim is the least worthy expert of the layer that holds most. Each layer thus ends with an equal
    share, filled with what the policy values most, and a prompt's other experts only pass through. Where
    nearly all experts fit, the victim is the least worthy of all layers.
    """

    def __init__(self, layers: int, experts: int, slots: int) -> None:
        self.slots = slots
        self.slot_of = np.full((layers, experts + 1), ABSENT, np.int32)
        """By layer and expert. The last column is always absent, so that an id of -1 can index it."""
        self._held = np.zeros(layers)
        self._layers_compete = slots >= _NEARLY_ALL * layers * experts
        self._free = list(reversed(range(slots)))
        # Among layers that hold as many, the one that has just run gives first, as it is needed last.
        self._tie_breaks = (np.arange(layers)[:, None] - 1 - np.arange(layers)) % layers / (2 * layers)

    def enter(self, layer: int, expert: int, slot: int) -> None:
        self.slot_of[layer, expert] = slot
        self._held[layer] += 1

    def give_back(self, slot: int) -> None:
        """Return a slot that was taken, and that holds nothing of use."""
        self._free.append(slot)

    def take(self, worth: Array, running: int, spared: Collection[int] = ()) -> int | None:
        """Return a slot to fill while a layer is `running`, which evicts none of its `spared` experts."""
        if self._free:
            return self._free.pop()
        if self._layers_compete:
            is_candidate = self.slot_of[:, :-1] != ABSENT
            is_candidate[running, list(spared)] = False
            if not len(candidates := is_candidate.ravel().nonzero()[0]):
                return None
            return self._evict(*divmod(int(candidates[worth.take(candidates).argmin()]), worth.shape[1]))
        for layer in (self._tie_breaks[running] - self._held).argsort()[:2].tolist():
            victim = self._least_worthy(worth, layer, spared if layer == running else ())
            if victim is not None:
                return self._evict(layer, victim)
        return None

    def take_for(self, worth: Array, layer: int, expert: int) -> int | None:
        """Like `take`, for an expert that can also stay out: it evicts only one that is worth less."""
        if self._free:
            return self._free.pop()
        giver = int(self._held.argmax()) if self._held.max() > self._held[layer] + 1 else layer
        victim = self._least_worthy(worth, giver, ())
        if victim is None or (giver == layer and worth[layer, victim] >= worth[layer, expert]):
            return None
        return self._evict(giver, victim)

    def drop_worthless(self, worth: Array) -> None:
        for layer, expert in np.argwhere((worth == -math.inf) & (self.slot_of[:, :-1] != ABSENT)).tolist():
            self.give_back(self._evict(layer, expert))

    def _least_worthy(self, worth: Array, layer: int, spared: Collection[int]) -> int | None:
        is_candidate = self.slot_of[layer] != ABSENT
        if spared:
            is_candidate[list(spared)] = False
        candidates = is_candidate.nonzero()[0]
        return int(candidates[worth[layer][candidates].argmin()]) if len(candidates) else None

    def _evict(self, layer: int, expert: int) -> int:
        slot = int(self.slot_of[layer, expert])
        self.slot_of[layer, expert] = ABSENT
        self._held[layer] -= 1
        return slot
