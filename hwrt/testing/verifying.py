"""Hold every kernel of a device to its reference, and the device to its claims."""

import itertools
import logging
from dataclasses import dataclass, field

from hwrt import Brick, HwrtError, Runtime, UnsupportedError
from hwrt.hardware import Feature
from hwrt.testing import capabilities
from hwrt.testing.cases import CASES, Case
from hwrt.testing.checking import OTHER_SIZES, WAYS, check
from hwrt.values.errors import describe

logger = logging.getLogger("hwrt.testing")

_DRAWS = 500
"""How many more cases are looked through for those that a choosy kernel takes."""


@dataclass
class Outcome:
    """One brick on one device."""

    brick: str
    device_id: str
    passed: int = 0
    declined: int = 0
    """Cases for which the device has no kernel."""
    failures: list[str] = field(default_factory=list)

    async def add(self, rt: Runtime, label: str, drawn: Case, way: str) -> bool:
        """Count a case, and return whether the device took it."""
        logger.info("%s on %s: %s, %s as %s", self.brick, self.device_id, label, drawn, way)
        try:
            await check(rt, self.device_id, drawn, way, guard_inputs=True)
            self.passed += 1
        except Exception as error:
            is_refusal = isinstance(error, UnsupportedError)
            if isinstance(error, UnsupportedError) and error.device_id is None:  # It was asked, and said no.
                self.declined += 1
                return False
            self.failures.append(
                f"{label}, {drawn} as {way}: {'it said yes, and then: ' * is_refusal}{describe(error)}"
            )
        return True


async def verify(rt: Runtime, name: str, kind: type[Brick], cases: int = 24, seed: int = 0) -> Outcome:
    """Check a device's kernels.

    The cases take turns in how their inputs reach the kernel. A seed gives the same ones everywhere.
    """
    outcome = Outcome(kind.__name__, rt.device(name).device_id)
    try:
        await _fill(outcome, rt, kind, cases, seed)
    except HwrtError as error:  # No case can be drawn, or `supports` is at fault.
        outcome.failures.append(str(error))
    return outcome


async def _fill(outcome: Outcome, rt: Runtime, kind: type[Brick], cases: int, seed: int) -> None:
    device = rt.device(outcome.device_id)
    claimed, own = capabilities.claimed_names(rt, device), 0
    is_named = kind.__name__ in claimed
    is_claimed = is_named or (capabilities.ANY in claimed and kind.__name__ in CASES)
    for number in range(cases):
        drawn, way = await rt.to_thread(capabilities.case_of, kind, number, seed), WAYS[number % len(WAYS)]
        if number % (2 * len(WAYS)) == len(WAYS) and Feature.SYMBOLIC_SIZES in device.capabilities.features:
            way = OTHER_SIZES
        has_kernel = capabilities.has_kernel(device, drawn, way == "constants")
        if await outcome.add(rt, f"case {number}", drawn, way):
            own += has_kernel or not is_named

    wanted = max(cases // 3, 1) - own
    if is_claimed and wanted > 0 and not outcome.failures:
        search = capabilities.cases_with_kernels(device, kind, range(cases, cases + _DRAWS), seed)
        for number, drawn, way in await rt.to_thread(lambda: list(itertools.islice(search, wanted))):
            own += await outcome.add(rt, f"case {number}", drawn, way)
        if not own:
            outcome.failures.append(f"it claims {kind.__name__}, but has a kernel for none of its cases")
