"""Open a runtime for a command."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

import hwrt
from hwrt.bricks import require
from hwrt.cli.options import is_onnx
from hwrt.scheduling.scheduler import wish_for
from hwrt.values.errors import locate

if TYPE_CHECKING:
    from hwrt.llm import Model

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


async def load(rt: hwrt.Runtime, name: str, device: str | None, **options: Any) -> "Model":
    from hwrt import llm

    refuse_onnx(rt.config, name)
    return await llm.load(rt, name, progress=True, device=several(device), **options)


def refuse_onnx(config: hwrt.Config, name: str) -> None:
    source = named.source if (named := config.models.get(name.lower())) else name
    require(
        not is_onnx(source),
        f"{source} is an ONNX file, which has no tokenizer. Give its path to hwrt profile, parity or "
        "explain, or run it with hwrt.onnx.load",
    )


def require_generation(model: "Model") -> "Model":
    require(
        model.kind == "generation",
        f"{model.name} is a model for {model.kind}, and this command needs one that generates text. "
        "hwrt serve, profile, parity, explain, top and prepare take it",
    )
    return model


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Say which of a command's models an error is about."""
    try:
        yield
    except hwrt.HwrtError as error:
        locate(error, f"cannot load the model {name}")
        raise


def measure_only_to_choose(rt: hwrt.Runtime, device: str | None) -> None:
    """Measuring takes most of a second, which one answer does not repay unless it decides between devices."""
    session = rt._session
    offered = (each.device.capabilities.features for each in session.contenders(wish_for(several(device))))
    features = [each for each in offered if "ragged" in each]  # No other can run a model.
    # The references are no match for vector kernels, but may be for scalar ones.
    if len(features) == 1 or ["vector" in each for each in features if "reference" not in each] == [True]:
        session.calibration.waive()


def several(device: str | None) -> list[str] | None:
    return device.replace(",", " ").split() if device else None
