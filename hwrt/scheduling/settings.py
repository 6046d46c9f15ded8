"""The tables of the config that steer placement."""

from functools import partial
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from hwrt.hardware.discovery import backend_of
from hwrt.hardware.limiter import Limiter
from hwrt.hardware.types import BrickUse
from hwrt.values.dtypes import DType
from hwrt.values.errors import QueueFullError
from hwrt.values.settings import AnyCase, Name, Names, Section, Size


class Rule(Section):
    """A `[[device.rules]]` table. It matches a brick that meets all of its conditions."""

    bricks: Names = ()
    """Names of bricks. None means any."""
    dtypes: Annotated[Names, AfterValidator(lambda names: tuple(DType.of(each).name for each in names))] = ()
    """One of the inputs has one of these. None means any."""
    min_size: NonNegativeInt = 0
    """The fewest values in the largest input."""
    max_size: NonNegativeInt | None = None
    """The most values in the largest input."""
    use: Names = ()
    """Backends or device ids to prefer, best first, if the brick is the costliest of the call."""
    deny: Names = ()
    """Backends or device ids that may not run a call with the brick."""

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if not (self.use or self.deny):
            raise ValueError("a rule needs `use` or `deny`")
        if self.max_size is not None and self.max_size < self.min_size:
            raise ValueError("its max_size is below its min_size")
        return self

    def matches(self, brick: BrickUse) -> bool:
        return (
            (not self.bricks or brick.name.lower() in self.bricks)
            and (not self.dtypes or not brick.dtypes.isdisjoint(self.dtypes))
            and self.min_size <= brick.size <= (brick.size if self.max_size is None else self.max_size)
        )


class DeviceSettings(Section):
    """The `[device]` table."""

    prefer: Names = ()
    """Backends or device ids, best first."""
    required: bool = False
    """Whether work may run on the preferred devices only."""
    allow: Names = ()
    """The only backends or device ids to open. None means all."""
    deny: Names = ()
    """Backends or device ids never to open."""
    priority: dict[Name, NonNegativeFloat] = Field(default_factory=dict)
    """By backend or device id. The default is 1, and only the highest that can run a call compete for it."""
    rules: Annotated[tuple[Rule, ...], Field(max_length=1000)] = ()
    """Choices by brick, dtype and size."""
    queue_depth: PositiveInt = 64
    """Calls that a device queues before callers wait."""
    memory_limit: dict[Name, Annotated[Size, Field(gt=0)]] = Field(default_factory=dict)
    """By backend or device id."""

    @field_validator("required")
    @classmethod
    def _needs_a_preference(cls, required: bool, info: ValidationInfo) -> bool:
        if required and info.data.get("prefer") == ():
            raise ValueError("device.prefer names no device to require")
        return required

    def exclusion(self, name: str) -> str | None:
        """Return the key that keeps a backend or a device from being opened, if one does."""
        if not {name, backend_of(name)}.isdisjoint(self.deny):
            return "deny"
        allowed = not self.allow or any(name in (each, backend_of(each)) for each in self.allow)
        return None if allowed or backend_of(name) in self.allow else "allow"


class SchedulerSettings(Section):
    """The `[scheduler]` table."""

    mode: Annotated[Literal["adaptive", "fixed"], AnyCase] = "adaptive"
    """With "fixed", nothing that was measured counts, so the same work always goes to the same device."""
    plugin: Name | None = None
    """The plugin whose scheduler chooses among the devices that may run a call."""
    learn: bool = True
    """Whether to record the times of runs. Without them nothing is learned, and nothing runs inline."""
    measure: bool = True
    """Whether to time each device before its first run. If not, its limits are those that it declares."""
    persist: bool = True
    """Whether to keep times and limits in `cache_dir`, between runs."""
    max_jobs: PositiveInt = 10_000
    """The most that are queued or running, on all devices together."""
    when_full: Annotated[Literal["wait", "refuse"], AnyCase] = "wait"
    inline: bool = True
    """Whether work that is cheaper than a hop to a thread may run on the event loop."""

    def limiter(self, what: str) -> Limiter:
        """Return a limiter that applies `max_jobs` and `when_full` to `what`, such as "jobs"."""
        refusal = partial(
            QueueFullError, f"{self.max_jobs:,} {what} are unfinished, which is scheduler.max_jobs"
        )
        return Limiter(self.max_jobs, refusal if self.when_full == "refuse" else None)
