"""The size that was chosen for a model's expert cache."""

from dataclasses import dataclass

from hwrt import ExpertNeeds
from hwrt.llm.experts.layers import ExpertLayers


@dataclass(frozen=True)
class TieredFit:
    """A model's experts, and the memory that they get on its device."""

    found: ExpertLayers
    needs: ExpertNeeds
    device_id: str
    memory: int
    """The bytes that they start with."""
    budget: int | None
    """What the experts and the KV cache have together, if the experts get all that the cache leaves."""
    pass_bytes: int
    """What a pass allocates while it runs."""

    def memory_beside(self, cache_bytes: int) -> int:
        if self.budget is None:
            return self.memory
        return min(max(self.budget - cache_bytes, self.needs.least), self.needs.most)
