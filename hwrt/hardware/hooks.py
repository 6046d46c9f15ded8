"""The hooks that a plugin implements.

A plugin is a module named by an entry point in the group `hwrt`. It sets `HWRT_API_VERSION` to the version
of these hooks that it was written for, or to a tuple of versions, and marks its hooks with `hookimpl`.

Each hook is optional, and is called off the loop, once for each runtime. It may leave out the argument
`settings`, which is the plugin's validated table of the config, or `None` if it declares none.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pluggy

from hwrt.bricks.base import Brick
from hwrt.hardware.extra_kernel import ExtraKernel
from hwrt.hardware.policy import PlacementPolicy
from hwrt.hardware.protocols import HardwareBackend
from hwrt.values.settings import Section

API_VERSION = 1
"""Rises when a plugin that was right would no longer be. A new hook does not raise it."""
GROUP = "hwrt"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec(firstresult=True)
def hwrt_settings() -> type[Section] | None:
    """Return the model of the table `[plugins.NAME]`, where NAME is that of the entry point."""


@hookspec
def hwrt_backends(settings: Any) -> Iterable[HardwareBackend]:
    """Return new backends. This should touch no hardware."""
    return ()


@hookspec
def hwrt_bricks(settings: Any) -> Iterable[type[Brick]]:
    """Return classes of bricks, so that commands, rules and the conformance kit know them by name."""
    return ()


@hookspec
def hwrt_kernels(settings: Any) -> Iterable[ExtraKernel]:
    """Return kernels for backends that have a driver, whoever wrote those."""
    return ()


@hookspec(firstresult=True)
def hwrt_scheduler(settings: Any) -> PlacementPolicy | None:
    """Return a way to choose devices. It is used if `scheduler.plugin` names the plugin."""


@hookspec(firstresult=True)
def hwrt_architectures(settings: Any) -> Mapping[str, type] | None:
    """Return subclasses of `hwrt.llm.Architecture`, by the `model_type` of their config.json.

    Unlike the others, it is called only for a model that hwrt does not know. Import `hwrt.llm` inside it.
    """
