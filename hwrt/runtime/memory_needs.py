"""How much memory work would allocate, for a caller that sizes the work to fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hwrt.hardware.records import Placement, Survey
from hwrt.runtime.session import Session
from hwrt.runtime.variant import Variant
from hwrt.scheduling.placement import Wish


@dataclass(frozen=True)
class MemoryNeeds:
    """What `rt.memory_needs` returns. Sizes are in bytes."""

    placement: Placement
    """Where the work would run if every device had room for it."""
    total: Mapping[str, int]
    """What each device that may take the work would allocate for all of it, with a margin for scratch."""
    working: int
    """The scratch memory and the outputs of one run, without a margin."""
    reclaimable: Mapping[str, int]
    """The scratch memory that other programs hold on those devices, and give up if memory runs out."""


async def memory_needs(session: Session, variant: Variant, survey: Survey, wish: Wish) -> MemoryNeeds:
    weightless = {id: forecast._replace(memory=0) for id, forecast in survey.forecasts.items()}
    placement = session.scheduler.place(replace(survey, forecasts=weightless), wish)
    is_bound = (wish.devices or session.config.device.required) and not wish.fallback
    stations = [
        station
        for station in (session.named(wish) if is_bound else session.stations.values())
        if station.id in placement.devices or (station.is_online and survey.refusals.get(station.id) == ())
    ]
    for station in stations:
        await station.sweep()  # Tensors that have just been dropped must not count as used.
    return MemoryNeeds(
        placement,
        {station.id: survey.forecasts[station.id].memory for station in stations},
        variant.working_bytes,
        {station.id: station.reclaimable for station in stations},
    )
