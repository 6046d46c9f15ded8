"""Open a runtime for a command."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

import hwrt
from hwrt.bricks import require
from hwrt.hardware import Feature
from hwrt.hub.onnx_files import names_onnx
from hwrt.values.errors import locate

if TYPE_CHECKING:
    from hwrt.llm import Model
    from hwrt.llm.load_plan import LoadPlan

T = TypeVar("T")

UNCHECKED = {
    "checks": {"assertions": "off", "shadow_rate": 0, "on_budget_miss": "record"},
    "health": {"failures": 10**9},
}
"""For a command that does the checking itself, and must not have a faulty kernel taken away from it."""


def with_runtime(use: Callable[[hwrt.Runtime], Awaitable[T]], config: Path | None, **settings: Any) -> T:
    async def main() -> T:
        async with hwrt.Runtime(hwrt.Config.load(config, **settings)) as rt:
            return await use(rt)

    return anyio.run(main)


async def is_onnx(rt: hwrt.Runtime, name: str) -> bool:
    return await rt.to_thread(names_onnx, name, rt.config)


async def load(rt: hwrt.Runtime, name: str, device: str | None, **options: Any) -> "Model":
    from hwrt import llm

    return await llm.load(rt, name, progress=True, device=several(device), **options)


async def plan_generator(rt: hwrt.Runtime, name: str, device: str | None, **options: Any) -> "LoadPlan":
    """Plan the load of a model that generates text. An encoder is refused before its weights are read."""
    from hwrt.llm.loading import plan_load

    plan = await plan_load(rt, name, device=several(device), show=True, **options)
    require(
        plan.kind == "generation",
        f"{name} is a model for {plan.kind}, and this command needs one that generates text. "
        "hwrt serve, profile, parity, explain, top and prepare take it",
    )
    return plan


async def load_generator(rt: hwrt.Runtime, name: str, device: str | None, **options: Any) -> "Model":
    from hwrt.llm.loading import load_from_plan

    return await load_from_plan(rt, await plan_generator(rt, name, device, **options), show=True)


async def mixtures_among(rt: hwrt.Runtime, names: list[str]) -> list[str]:
    """Return the models that a command's --expert options are for. It is an error if there is none."""
    from hwrt.llm.checkpoints.finding import find_checkpoint

    config, plugins = rt.config, rt.plugins.values()

    def has_experts(name: str) -> bool:
        named = config.models.get(name.lower())
        source, revision = (named.source, named.revision) if named else (name, None)
        with blaming(name):
            found = find_checkpoint(source, revision, (), config, True, plugins, lambda _: None)
        return bool(getattr(found.architecture, "experts", 0))

    if len(names) == 1:
        return names  # Its load refuses a dense one, and does so before the download.
    mixtures = [name for name in names if await rt.to_thread(has_experts, name)]
    require(
        mixtures, f"the --expert options need a mixture of experts, and none of {', '.join(names)} is one"
    )
    return mixtures


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Say which of a command's models an error is about."""
    try:
        yield
    except hwrt.HwrtError as error:
        locate(error, f"cannot load the model {name}")
        raise


def measure_only_to_choose(rt: hwrt.Runtime, device: str | None) -> None:
    """Skip measuring the devices if the result could not change the choice.

    Measuring takes most of a second, which one answer does not repay unless it decides between devices.
    """
    names = {name.lower() for name in several(device) or rt.config.device.prefer}
    named = [
        x for x in rt.devices if x.is_available() and names & {x.device_id, x.device_id.partition(":")[0]}
    ]
    offered = (each.capabilities.features for each in named or rt.devices)
    features = [each for each in offered if Feature.RAGGED in each]  # No other can run a model.
    # The references are no match for vector kernels, but may be for scalar ones.
    compiled = [Feature.VECTOR in each for each in features if Feature.REFERENCE not in each]
    if len(features) == 1 or compiled == [True]:
        rt.skip_measuring()


def several(device: str | None) -> list[str] | None:
    return device.replace(",", " ").split() if device else None
