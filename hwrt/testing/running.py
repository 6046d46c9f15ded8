"""Run the kit without pytest."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import anyio

from hwrt import Brick, DeviceUnavailableError
from hwrt.testing import capabilities
from hwrt.testing.brick_contract import BRICK_CONTRACT
from hwrt.testing.contract import Check
from hwrt.testing.results import CheckResult
from hwrt.testing.target import Target
from hwrt.testing.verifying import Outcome, logger, verify


def check_contract(
    target: Target, checks: Iterable[Check], on_progress: Callable[[], None]
) -> list[CheckResult]:
    results = []
    for check in checks:
        results.append(_result_of(check.name, target.device, partial(check.run, target)))
        on_progress()
    return results


def check_kernels(
    target: Target, kinds: Sequence[type[Brick]], on_progress: Callable[[], None]
) -> list[Outcome]:
    """Check each brick's kernel. The bricks share a runtime, until one of them ruins the device."""
    outcomes: list[Outcome] = []

    async def go_on() -> None:
        async with target.open() as rt:
            device = rt.device(target.device)
            for kind in kinds[len(outcomes) :]:
                outcomes.append(await verify(rt, device.device_id, kind, target.cases, target.seed))
                on_progress()
                if rt.health()[device.device_id].state != "healthy":
                    return

    while len(outcomes) < len(kinds):
        try:
            anyio.run(go_on)
        except DeviceUnavailableError as error:  # What was found so far must still be reported.
            lack = f"the device did not open again: {error}"
            outcomes += [
                Outcome(kind.__name__, target.device, failures=[lack]) for kind in kinds[len(outcomes) :]
            ]
    return outcomes


def check_brick(kind: type[Brick], cases: int, seed: int) -> list[CheckResult]:
    def run(name: str) -> None:
        BRICK_CONTRACT[name]([capabilities.case_of(kind, number, seed) for number in range(cases)])

    return [_result_of(name, kind.__name__, partial(run, name)) for name in BRICK_CONTRACT]


def _result_of(check: str, subject: str, run: Callable[[], None]) -> CheckResult:
    logger.info("%s on %s", check, subject)
    try:
        run()
    except Exception as error:
        return CheckResult.of(check, subject, error)
    return CheckResult.of(check, subject, None)
