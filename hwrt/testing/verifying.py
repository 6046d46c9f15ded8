"""Hold every kernel of a device to its reference."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from hwrt import BrickError, DeviceError, Runtime, UnsupportedError
from hwrt.testing.cases import CASES, Case, case
from hwrt.testing.checking import WAYS, check


@dataclass
class Outcome:
    """One brick on one device."""

    brick: str
    device_id: str
    passed: int = 0
    declined: int = 0
    """Cases for which the device has no kernel."""
    failures: list[str] = field(default_factory=list)

    async def add(self, rt: Runtime, label: str, drawn: Case, way: str) -> None:
        try:
            await check(rt, self.device_id, drawn, way)
            self.passed += 1
        except UnsupportedError:
            self.declined += 1
        except (BrickError, DeviceError) as error:
            self.failures.append(f"{label}, {drawn} as {way}: {error}")


async def verify(
    rt: Runtime,
    device: str,
    bricks: Iterable[str] = CASES,
    cases: int = 24,
    seed: int = 0,
    on_progress: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    """The cases take turns in how their inputs reach the kernel. A seed gives the same ones everywhere."""
    outcomes = [Outcome(name, rt.device(device).device_id) for name in bricks]
    for outcome in outcomes:
        for number in range(cases):
            drawn = await rt.to_thread(case, outcome.brick, number, seed)
            await outcome.add(rt, f"case {number}", drawn, WAYS[number % len(WAYS)])
        on_progress()
    return outcomes
