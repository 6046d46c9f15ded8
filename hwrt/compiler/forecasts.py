"""Answer questions about work without running it: where it would go, and how much memory it would take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hwrt.compiler.context import CompilerContext
from hwrt.compiler.function import CompiledFunction
from hwrt.hardware.types import Placement
from hwrt.scheduling.placement import DeviceRequest, listed
from hwrt.values.errors import UnsupportedError
from hwrt.values.spec import Spec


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


async def placement_of(
    context: CompilerContext, function: CompiledFunction, given: Sequence[Any], request: DeviceRequest
) -> Placement:
    """Return the placement, with a device for each tensor that does not exist yet."""
    inputs = await function.bind(given)
    specialization, survey = await function.specialize(inputs, request, exact=True)
    placement = context.scheduler.place(survey, request)
    if len(placement.devices) == 1:
        return placement
    partition = await context.user_code.call(
        lambda: specialization.partition(placement.devices, inputs, placement.favours_first),
        specialization.source,
    )
    if partition.refused:
        raise UnsupportedError(
            f"no device can run these nodes of {function.name}:{listed(partition.refused)}"
        )
    homes = tuple((v.constant, id) for v, id in partition.homes.items() if isinstance(v.constant, Spec))
    return replace(placement, homes=homes)


async def memory_needs_of(
    context: CompilerContext, function: CompiledFunction, given: Sequence[Any], request: DeviceRequest
) -> MemoryNeeds:
    specialization, survey = await function.specialize(await function.bind(given), request, exact=True)
    without_memory = {id: forecast._replace(memory=0) for id, forecast in survey.forecasts.items()}
    placement = context.scheduler.place(replace(survey, forecasts=without_memory), request)
    supervisors = [
        each
        for each in (context.named(request) if context.is_strict(request) else context.devices.values())
        if each.id in placement.devices or (each.is_online and survey.refusals.get(each.id) == ())
    ]
    for each in supervisors:
        await each.sweep()  # Tensors that have just been dropped must not count as used.
    return MemoryNeeds(
        placement,
        {each.id: survey.forecasts[each.id].memory for each in supervisors},
        specialization.working_bytes,
        {each.id: each.reclaimable for each in supervisors},
    )
