"""What every device must do, whichever bricks it has. Each module is a part, and each function a promise."""

from hwrt.testing.contract import cancellation, copies, handles, lifecycle, ordering, replay, routes
from hwrt.testing.contract.registry import CHECKS, Check

PARTS = [
    module.__name__.rpartition(".")[2]
    for module in (lifecycle, handles, copies, replay, ordering, cancellation, routes)
]
CONTRACT = sorted(CHECKS.values(), key=lambda each: PARTS.index(each.part))

__all__ = ["CONTRACT", "PARTS", "Check"]
