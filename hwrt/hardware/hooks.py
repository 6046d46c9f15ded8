"""The hooks that a plugin implements.

A plugin is a module named by an entry point in the group `hwrt`. It sets `HWRT_API_VERSION` to the
version of these hooks that it was written for, and marks its hooks with `hookimpl`.
"""

from collections.abc import Iterable

import pluggy

from hwrt.hardware.protocols import HardwareBackend

API_VERSION = 1
GROUP = "hwrt"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def hwrt_backends() -> Iterable[HardwareBackend]:
    """Return new backends, for one runtime. It is called off the loop, and should touch no hardware."""
    return ()
