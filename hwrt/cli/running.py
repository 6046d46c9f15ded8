"""Open a runtime for a command."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

import hwrt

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

    return await llm.load(rt, name, progress=True, device=several(device), **options)


def several(device: str | None) -> list[str] | None:
    return device.replace(",", " ").split() if device else None
