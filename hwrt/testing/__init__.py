"""The conformance kit: what a device or a brick must do, as pytest cases and behind `hwrt verify`."""

from typing import TYPE_CHECKING, Any

from hwrt.testing.generators import Draw
from hwrt.testing.results import ConformanceError
from hwrt.testing.target import Target

if TYPE_CHECKING:
    from hwrt.testing.suites import BrickConformance, DeviceConformance, test_conformance

__all__ = ["BrickConformance", "ConformanceError", "DeviceConformance", "Draw", "Target", "test_conformance"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'hwrt.testing' has no attribute {name!r}")
    from hwrt.testing import suites  # It imports pytest, which `hwrt verify` does without.

    return getattr(suites, name)
