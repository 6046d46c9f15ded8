"""What the kit is to check, and how it gets a runtime of its own for that."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from hwrt import Config, HardwareBackend, Runtime
from hwrt.bricks import require
from hwrt.hardware.device import DriverDevice


@dataclass(frozen=True)
class Target:
    """A device to hold to the contract."""

    device: str
    """A device's id, or a backend's name for its first."""
    config: Config | None = None
    """By default, what `Runtime()` would read."""
    backend: Callable[[], HardwareBackend] | None = None
    """Makes the backend, for one that is not installed."""
    cases: int = 24
    """How many for each brick."""
    seed: int = 0
    timeout: float = 120.0
    """Seconds after which a check, or one call to the device, counts as hanging."""

    def __post_init__(self) -> None:
        require(isinstance(self.device, str) and self.device, f"device must be a name, not {self.device!r}")
        require(isinstance(self.config, Config | None), f"config must be a Config, not {self.config!r}")
        require(
            self.backend is None or callable(self.backend),
            "backend must be a function that makes the backend, since each check opens a runtime of its own",
        )
        require(
            self.cases >= 1 and 0 < self.timeout < math.inf, "cases and timeout must be finite and above 0"
        )

    @asynccontextmanager
    async def open(self, **device: Any) -> AsyncIterator[Runtime]:
        """Yield a runtime with this device alone, and the given `[device]` settings."""
        if "memory_limit" in device:
            device["memory_limit"] = {self.device: device["memory_limit"]}
        config = bare(self.config or Config.load(), self.timeout, allow=[self.device], **device)
        async with Runtime(config, backends=[self.backend()] if self.backend else []) as rt:
            for each in (each for each in rt.devices if isinstance(each, DriverDevice)):
                each.claims_subgraphs = False  # It may well decline graphs as small as the kit's.
            yield rt


def bare(config: Config, timeout: float, **device: Any) -> Config:
    """Return the config, with all that could hide a faulty kernel or device from the kit turned off."""
    changes: dict[str, dict[str, Any]] = {
        "checks": {"assertions": "off", "shadow_rate": 0, "on_budget_miss": "record"},
        "health": {"failures": 10**9, "hang_timeout": timeout},
        "scheduler": {"learn": False, "measure": False, "persist": False},
        "device": {key: getattr(config.device, key) for key in ("allow", "deny", "memory_limit")} | device,
    }
    return config.model_copy(
        update={key: type(getattr(config, key)).parse(new) for key, new in changes.items()}
        | {"packed_cache_size": 0}
    )
