"""Time one brick, with enough runs to say how far the figure can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwrt.runs.options import Devices
from hwrt.runtime.program import Program
from hwrt.runtime.runtime import Runtime
from hwrt.values.errors import require

NOISY_FROM = 0.05


@dataclass(frozen=True)
class BrickBenchmark:
    """Times on the device, in microseconds a run."""

    name: str
    device_id: str
    budget_us: float
    samples: tuple[float, ...] = field(repr=False)

    @property
    def median_us(self) -> float:
        return float(np.median(self.samples))

    @property
    def p99_us(self) -> float:
        return float(np.percentile(self.samples, 99))

    @property
    def variation(self) -> float:
        """The standard deviation over the mean."""
        return float(np.std(self.samples) / (np.mean(self.samples) or 1))

    @property
    def is_noisy(self) -> bool:
        return self.variation > NOISY_FROM

    @property
    def budget_met(self) -> bool:
        return self.median_us <= self.budget_us

    def __str__(self) -> str:
        noise = f" It is noisy: the runs vary by {self.variation:.0%}." * self.is_noisy
        return (
            f"{self.name} on {self.device_id}: median {self.median_us:,.1f} µs, p99 {self.p99_us:,.1f} µs, "
            f"budget {self.budget_us:,.1f} µs.{noise}"
        )


async def benchmark(
    rt: Runtime,
    work: Callable[..., Any] | Program,
    *inputs: Any,
    device: Devices = None,
    samples: int = 100,
    warmups: int = 10,
) -> BrickBenchmark:
    """Time repeated runs of a brick or a program.

    All runs are on one device: `device`, or the one that the work would get.
    """
    require(
        isinstance(samples, int) and isinstance(warmups, int) and samples > 0 and warmups >= 0,
        f"{samples} samples after {warmups} warm-ups cannot be taken",
    )
    program = work if isinstance(work, Program) else await rt.capture(work, *inputs, device=device)
    devices, times = (await rt.place(program, *inputs, device=device)).devices, []
    for _ in range(warmups + samples):
        result = await rt.run(program, *inputs, device=devices)
        times.append(result.run_us)
    budget_us = result.budget.us_per_token * max(result.tokens_processed, 1)
    return BrickBenchmark(program.name, result.device_id, budget_us, tuple(times[warmups:]))
