"""Placement, as a pure function of the work, the devices and the config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import ByteSize, Field, PositiveInt, ValidationInfo, field_validator

from hwrt.hardware.discovery import backend_of
from hwrt.hardware.records import HardwareCapabilities, HardwareType, Placement, Survey
from hwrt.values.errors import DeviceUnavailableError, UnsupportedError
from hwrt.values.requirements import OperationRequirements
from hwrt.values.settings import Name, Names, Section

_SHOWN_NODES = 12


class DeviceSettings(Section):
    """The `[device]` table."""

    prefer: Names = ()
    """Backends or device ids, best first."""
    required: bool = False
    """Whether work may run on the preferred devices only."""
    queue_depth: PositiveInt = 64
    memory_limit: dict[Name, Annotated[ByteSize, Field(gt=0)]] = Field(default_factory=dict)
    """By backend or device id."""

    @field_validator("required")
    @classmethod
    def _needs_a_preference(cls, required: bool, info: ValidationInfo) -> bool:
        if required and info.data.get("prefer") == ():
            raise ValueError("device.prefer names no device to require")
        return required


class Candidate(NamedTuple):
    """A device that is online."""

    id: str
    hardware_type: HardwareType
    capabilities: HardwareCapabilities
    priority: float = 1.0

    def answers_to(self, name: str) -> bool:
        return name in (self.id, backend_of(self.id))

    @property
    def speed(self) -> tuple[bool, bool, bool]:
        """A rank by declared traits: a GPU, then compiled programs, then vector units."""
        features = self.capabilities.features
        return self.hardware_type == HardwareType.GPU, "compiled" in features, "vector" in features


@dataclass(frozen=True)
class Situation:
    """All that placement knows apart from the work."""

    candidates: Sequence[Candidate]
    settings: DeviceSettings
    missing: Mapping[str, str] = field(default_factory=dict)
    """Why each unusable device or backend is so."""
    source: str = "the config"
    """Where `settings.prefer` was set."""

    def named(self, names: Sequence[str]) -> list[Candidate]:
        """The candidates that answer to `names`, in that order."""
        matches = {each.id: each for name in names for each in self.candidates if each.answers_to(name)}
        return list(matches.values())

    def absence(self, names: Sequence[str], wanted: str) -> str:
        """Say that none of `names` is here, though it was `wanted`."""
        causes = [
            next(
                (why for id, why in self.missing.items() if name in (id, backend_of(id))),
                "no such device is here",
            )
            for name in names
        ]
        available = ", ".join(each.id for each in self.candidates) or "none"
        cause = "; ".join(dict.fromkeys(cause.rstrip(".") for cause in causes))
        return f"{' or '.join(names)} was {wanted}, but {cause}. Available: {available}."


def place(work: Survey, situation: Situation, device: str | None = None, fallback: bool = False) -> Placement:
    """Choose by the caller's wish, then the config, then support, then where the data lives, then speed."""
    settings = situation.settings
    names = (device,) if device else settings.prefer
    strict = bool(device) or settings.required
    wanted = "asked for" if device else f"{'required' if strict else 'preferred'} by {situation.source}"
    chosen = situation.named(names)
    if not situation.candidates or (strict and not chosen and not fallback):
        raise DeviceUnavailableError(situation.absence(names or ("a device",), wanted))

    def merits(each: Candidate) -> tuple[Any, ...]:
        wish = next((index for index, name in enumerate(names) if each.answers_to(name)), len(names))
        return -wish, work.resident_bytes.get(each.id, 0), each.priority, each.speed

    ranked = sorted(situation.candidates, key=merits, reverse=True)
    unmet = {each.id: _unmet(work.requirements, each.capabilities) for each in ranked}
    objections = {each.id: unmet[each.id] or work.refusals.get(each.id, ()) for each in ranked}
    allowed = [each for each in ranked if each in chosen] if strict and chosen else ranked
    winner = next((each for each in allowed if not objections[each.id]), None)

    if winner is None and strict and not fallback:
        raise UnsupportedError(
            f"{allowed[0].id} was {wanted}, but cannot run {work.name}:{listed(objections[allowed[0].id])}\n"
            "Pass fallback=True to run the rest elsewhere."
        )
    if winner is None:
        order = tuple(each.id for each in ranked if not unmet[each.id])
        if not order:
            raise UnsupportedError(f"no device can run {work.name}:{listed([*unmet[ranked[0].id]])}")
        lead = f"no {'chosen ' if strict else ''}device can run all of it, so each node goes to the first of"
        reasons = [f"{id}: {_summary(objections[id])}" for id in objections if objections[id]]
        return Placement(order, (f"{lead} {', '.join(order)} that can", *reasons), fell_back=bool(names))

    def verdict(loser: Candidate) -> str:
        if objections[loser.id]:
            return _summary(objections[loser.id])
        return next(
            (phrase for phrase, a, b in zip(_LOSSES, merits(winner), merits(loser), strict=True) if a != b),
            "it ranks the same, and comes later",
        )

    rival = next((each for each in ranked if each is not winner and not objections[each.id]), None)
    if winner in chosen:
        why = f"it was {wanted}"
    elif rival is None:
        why = "it alone can run all of it"
    else:
        differences = zip(_WINS, merits(winner), merits(rival), strict=True)
        why = next((phrase for phrase, a, b in differences if a != b), "it comes first among equals")
    reasons = [
        f"{winner.id}: {why}",
        *(f"{each.id}: {verdict(each)}" for each in ranked if each is not winner),
    ]
    if names and not chosen:
        reasons.append(situation.absence(names, wanted))
    # A preferred device that is absent was reported when the runtime opened.
    fell_back = winner is not ranked[0] if chosen else strict
    return Placement((winner.id,), tuple(reasons), fell_back)


# For each of a candidate's merits, how it wins and how it loses by it.
_WINS = (
    "it is the first choice that can run all of it",
    "it holds the most of the data",
    "it has the highest priority",
    "it is the fastest kind of device that can run all of it",
)
_LOSSES = (
    "another device was chosen before it",
    "it holds less of the data",
    "its priority is lower",
    "it is a slower kind of device",
)


def listed(lines: Sequence[str]) -> str:
    more = len(lines) - _SHOWN_NODES
    return "".join(f"\n  {line}" for line in (*lines[:_SHOWN_NODES], *[f"and {more} more"] * (more > 0)))


def _summary(objections: Sequence[str]) -> str:
    more = f" (and {len(objections) - 1} more)" if len(objections) > 1 else ""
    return f"it cannot run {objections[0]}{more}"


def _unmet(needs: OperationRequirements, has: HardwareCapabilities) -> tuple[str, ...]:
    """The requirements that a device is known to miss."""
    figures = (
        ("bytes of memory", needs.min_memory, has.memory_size),
        ("compute units", needs.compute_units, has.compute_units),
        ("operations a second", needs.performance.min_throughput, has.throughput),
        ("bytes a second", needs.performance.memory_bandwidth, has.bandwidth),
    )
    return (
        *(
            f"work that needs {least:,} {unit}, with {found:,}"
            for unit, least, found in figures
            if least and found is not None and found < least
        ),
        *(f"work that needs the feature {name!r}" for name in sorted(needs.capabilities - has.features)),
    )
