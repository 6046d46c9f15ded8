"""The kit as pytest cases. Only this module needs pytest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import anyio
import pytest

from hwrt import Brick, Config, HardwareBackend, Runtime
from hwrt.testing import capabilities
from hwrt.testing.brick_contract import BRICK_CONTRACT
from hwrt.testing.contract import CONTRACT
from hwrt.testing.results import NotApplicableError, expect, needs
from hwrt.testing.target import Target, bare
from hwrt.testing.verifying import Outcome, verify

_SHOWN_FAILURES = 3


def _check_kernels(kind: type[Brick] | None, target: Target) -> None:
    """`None` stands for the bricks outside the catalogue, which are not known until a runtime is open."""

    async def main() -> list[Outcome]:
        async with target.open() as rt:
            kinds = [kind] if kind else capabilities.other_bricks(rt, rt.device(target.device))
            return [await verify(rt, target.device, each, target.cases, target.seed) for each in kinds]

    _report(anyio.run(main), kind.__name__ if kind else "a brick outside the catalogue")


def _report(outcomes: Sequence[Outcome], what: str) -> None:
    failures = [f"{each.device_id}: {line}" for each in outcomes for line in each.failures[:_SHOWN_FAILURES]]
    expect(not failures, "\n".join(failures))
    needs(any(each.passed for each in outcomes), what)


@contextmanager
def _skipping() -> Iterator[None]:
    try:
        yield
    except NotApplicableError as error:
        pytest.skip(str(error))


_DEVICE_CASES: dict[str, Callable[[Target], None]] = {
    **{check.name: check.run for check in CONTRACT},
    **{f"kernels.{kind.__name__}": partial(_check_kernels, kind) for kind in capabilities.catalogue()},
    "kernels.of_other_bricks": partial(_check_kernels, None),
}


@pytest.mark.parametrize("check", _DEVICE_CASES)
def test_conformance(hwrt_target: Target | str, check: str) -> None:
    """Import this into a test module that has a fixture `hwrt_target`: a `Target`, or a device's name."""
    with _skipping():
        _DEVICE_CASES[check](Target(hwrt_target) if isinstance(hwrt_target, str) else hwrt_target)


class DeviceConformance:
    """The device checks as pytest cases.

    Subclass it as `Test...` and set `device`, or override the fixture `hwrt_target`.
    """

    device: ClassVar[str] = ""
    """A device's id, or a backend's name for its first."""
    backend: ClassVar[Callable[[], HardwareBackend] | None] = None
    """Makes the backend, for one that is not installed."""

    @pytest.fixture
    def hwrt_target(self) -> Target | str:
        return Target(self.device, backend=type(self).backend)

    @pytest.mark.parametrize("check", _DEVICE_CASES)
    def test_conformance(self, hwrt_target: Target | str, check: str) -> None:
        test_conformance(hwrt_target, check)


class BrickConformance:
    """The brick checks as pytest cases. Subclass it as `Test...`, and set `brick` to the class of a brick."""

    brick: ClassVar[type[Brick]]
    cases: ClassVar[int] = 24
    seed: ClassVar[int] = 0

    @pytest.mark.parametrize("check", BRICK_CONTRACT)
    def test_conformance(self, check: str) -> None:
        with _skipping():
            BRICK_CONTRACT[check]([capabilities.case_of(self.brick, n, self.seed) for n in range(self.cases)])

    def test_every_device_that_runs_it_agrees_with_its_reference(self) -> None:
        async def main() -> list[Outcome]:
            async with Runtime(bare(Config.load(), Target.timeout)) as rt:
                return [await verify(rt, id, self.brick, self.cases, self.seed) for id in rt.health()]

        with _skipping():
            _report(anyio.run(main), f"a device that runs {self.brick.__name__}")
