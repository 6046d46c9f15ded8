"""How a check says what it found."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hwrt import Array, HwrtError, Spec
from hwrt.values.errors import describe

NOT_CLAIMED = "not claimed: "


class ConformanceError(HwrtError, AssertionError):
    """A device or a brick broke its contract."""


class NotApplicableError(HwrtError):
    """The check is about something that was not claimed, or that cannot be tried here."""


@dataclass(frozen=True)
class CheckResult:
    """One check of one device or brick."""

    check: str
    subject: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""

    @classmethod
    def of(cls, check: str, subject: str, error: Exception | None) -> "CheckResult":
        if error is None:
            return cls(check, subject, "passed")
        return cls(
            check, subject, "skipped" if isinstance(error, NotApplicableError) else "failed", describe(error)
        )


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise ConformanceError(complaint)


def expect_same(found: Array, expected: Array, what: str) -> None:
    """Fail unless two arrays are equal bit for bit. All NaNs count as equal."""
    expect(isinstance(found, np.ndarray), f"{what} is a {type(found).__name__}, not an array")
    expect(
        (found.dtype, found.shape) == (expected.dtype, expected.shape),
        f"{what} is {found.dtype}{list(found.shape)}, not {Spec.of(expected)}",
    )
    spec, found, expected = Spec.of(expected), found.ravel(), expected.ravel()
    differs = (found.view(np.uint8) != expected.view(np.uint8)).reshape(-1, found.itemsize).any(axis=1)
    if expected.dtype.names is None:
        with np.errstate(invalid="ignore"):
            differs &= ~((found != found) & (expected != expected))
    if differs.any():
        at = int(differs.argmax())
        raise ConformanceError(f"{what} has {found[at]} at place {at:,} of {spec}, not {expected[at]}")


def needs(claim: object, what: str) -> None:
    """Skip the check unless `claim` holds."""
    if not claim:
        raise NotApplicableError(NOT_CLAIMED + what)


async def expect_error(kind: type[Exception], what: str, call: Awaitable[object]) -> None:
    try:
        await call
    except kind:
        return
    except Exception as error:
        found = f"{type(error).__name__}: {error}"
        raise ConformanceError(f"{what} must raise {kind.__name__}, but raised {found}") from error
    raise ConformanceError(f"{what} must raise {kind.__name__}, but succeeded")
