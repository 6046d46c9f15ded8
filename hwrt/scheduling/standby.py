"""Keep a device that compiles subgraphs for this machine's processor from slowing the work of the others.

Such a device shares the cores with the built-in kernels, so it adds no capacity, and a trial on it costs a
compile and a copy of the weights. Unless it is named, it stands by until it has measured faster.
"""

from hwrt.hardware.types import Feature, Forecast, HardwareCapabilities, HardwareType
from hwrt.scheduling.history import STABLE, TRIAL_SHARE, Learned

MARGIN = 0.95
"""It gets the work if it takes less than this share of the time that the best other device takes."""
_NEAR_LIMITS = 1.5
"""Work that takes at most this many times what the processor's limits allow is not tried on it."""
_RUNS_PER_COMPILE = 10
"""Its first trial waits until the work has run for this many times as long as compiling would take."""
_START_US, _FIRST_START_US, _NODE_US, _BYTES_PER_US = 20_000, 300_000, 1000, 150


def is_standby(hardware_type: HardwareType, capabilities: HardwareCapabilities) -> bool:
    return hardware_type == HardwareType.CPU and Feature.SUBGRAPHS in capabilities.features


def compile_us(nodes: int, constant_bytes: int, is_first: bool) -> float:
    """Estimate the time to compile a subgraph. A device's first compile also loads its libraries."""
    return (_FIRST_START_US if is_first else _START_US) + _NODE_US * nodes + constant_bytes / _BYTES_PER_US


def is_worth_compiling(
    own: Forecast, learned: Learned | None, best: Forecast, best_us: float, credit_us: float
) -> bool:
    """Whether the work has run for long enough, and slowly enough, to pay for a trial."""
    if best_us <= _NEAR_LIMITS * best.least_us:
        return False
    has_lost = learned is not None and (learned.samples >= STABLE or learned.run_us > best_us)
    return own.compile_us <= (credit_us if has_lost else credit_us / TRIAL_SHARE / _RUNS_PER_COMPILE)
