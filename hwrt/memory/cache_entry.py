"""What `rt.cached` gives."""

from dataclasses import dataclass
from pathlib import Path

from hwrt.values.memory import Tensor


@dataclass
class CacheEntry:
    """The state of one entry, inside `async with rt.cached(...)`."""

    missing: frozenset[Tensor]
    """Those that the cache did not fill, and that the block must write."""
    path: Path | None = None
    """The file that tensors are mapped from, once they are."""
