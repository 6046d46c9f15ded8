"""The default device affinity of a single brick, which counts until its runs have been timed."""

from collections.abc import Callable
from typing import NamedTuple

from hwrt import bricks
from hwrt.bricks.arithmetic import Binary
from hwrt.bricks.functions import Unary
from hwrt.hardware.types import BrickUse, Feature, HardwareType
from hwrt.scheduling.state import Candidate

_GPU_FROM = dict.fromkeys(("MatMul", "Linear", "Add", "Transpose"), 10_000)
_GPU_FROM |= dict.fromkeys(("Conv1d", "Conv2d", "MaxPool2d", "AvgPool2d"), 1_000)
_VECTOR = {"Dot", "Where", "Sum", "Mean", "Max", "Min"} | {
    name for name, kind in vars(bricks).items() if isinstance(kind, type) and issubclass(kind, Binary | Unary)
}


class Trait(NamedTuple):
    """A property of a device that a brick can prefer."""

    name: str
    is_of: Callable[[Candidate], bool]


GPU = Trait("a GPU", lambda device: device.hardware_type == HardwareType.GPU)
VECTOR = Trait("vector units", lambda device: Feature.VECTOR in device.capabilities.features)
CPU = Trait("a CPU", lambda device: device.hardware_type == HardwareType.CPU)


def affinity(brick: BrickUse) -> tuple[Trait, ...]:
    """Return the traits of the devices that suit the brick, best first."""
    otherwise = (VECTOR, CPU) if brick.name in _VECTOR else (CPU,)
    return (GPU, *otherwise) if brick.size > _GPU_FROM.get(brick.name, brick.size) else otherwise
