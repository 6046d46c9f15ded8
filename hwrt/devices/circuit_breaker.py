"""Count a device's consecutive failures, to decide when it should get no more work."""

from collections.abc import Callable

from hwrt.devices.health import HealthSettings
from hwrt.values.lru import Lru

_AVOID_S = 60.0
"""How long a kind of work avoids a device that keeps failing it, though the device runs other kinds."""
_MOST_KINDS = 256


class CircuitBreaker:
    """Stops work from going to a device that keeps failing.

    It opens for the whole device after `health.failures` failures in a row, and for one kind of work after
    twice as many.
    """

    def __init__(self, settings: HealthSettings, now: Callable[[], float]) -> None:
        self._limit, self._now = settings.failures, now
        self.failed_runs = self.failed_calls = 0
        """Consecutive failures of runs, and of other calls. A copy that works says nothing about runs."""
        self.failing_kinds = Lru[str | None, tuple[int, float]](_MOST_KINDS)
        """For each kind of work, its consecutive failures and the time of the last."""

    @property
    def failures(self) -> int:
        return self.failed_runs + self.failed_calls

    def record_success(self, kind: str | None) -> None:
        """Reset the failure counters after a successful run."""
        self.failed_runs = self.failed_calls = 0
        self.failing_kinds.pop(kind, None)

    def record_failure(self, kind: str | None) -> bool:
        """Count a failure, and return whether the breaker should open. `kind` is given for a run."""
        if kind is None:
            self.failed_calls += 1
        else:
            self.failed_runs += 1
            self.failing_kinds.put(kind, (self.failing_kinds.get(kind, (0,))[0] + 1, self._now()))
        return self.failures >= self._limit

    def is_open_for(self, kind: str | None) -> bool:
        count, last = self.failing_kinds.get(kind, (0, 0.0))
        return count >= 2 * self._limit and self._now() < last + _AVOID_S

    def reset(self) -> None:
        self.failed_runs = self.failed_calls = 0
        self.failing_kinds.clear()
