"""The list of the contract's checks, and how one is run."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import anyio

from hwrt.testing.device_under_test import DeviceUnderTest
from hwrt.testing.results import NotApplicableError, expect
from hwrt.testing.target import Target

Steps = Callable[[DeviceUnderTest], Awaitable[None]]


@dataclass(frozen=True)
class Check:
    """One promise of the contract. It gets a runtime of its own, so it may ruin its device."""

    name: str
    """`part.promise`."""
    steps: Steps
    loop: str
    settings: Mapping[str, Any]

    @property
    def part(self) -> str:
        return self.name.partition(".")[0]

    def run(self, target: Target) -> None:
        async def main() -> None:
            async with target.open(**self.settings) as rt:
                with anyio.move_on_after(target.timeout) as scope:
                    await self.steps(DeviceUnderTest(target, rt))
            expect(not scope.cancelled_caught, f"it hangs: no answer came within {target.timeout:g} s")

        if find_spec(self.loop) is None:
            raise NotApplicableError(f"{self.loop} is not installed")
        anyio.run(main, backend=self.loop)


CHECKS: dict[str, Check] = {}


def check(name: str | None = None, loop: str = "asyncio", **settings: Any) -> Callable[[Steps], Steps]:
    """Add a function to the contract, under its module's name and its own. `settings` go to `[device]`."""

    def register(steps: Steps) -> Steps:
        full = f"{steps.__module__.rpartition('.')[2]}.{name or steps.__name__}"
        CHECKS[full] = Check(full, steps, loop, settings)
        return steps

    return register
