"""Keep long Python work on the runtime's threads, such as tracing and linking, from stalling the event loop.

Such work does so in two ways. It holds the GIL for 5 ms at a time, and for far longer if it often lets go and
takes it straight back. And the objects that it keeps bring on a full garbage collection, which finds none of
them dead, and takes tens or hundreds of milliseconds.
"""

import gc
import math
import sys
import threading
import time

_TURN_S = 0.002
_MOST_POSTPONEMENTS = 32
"""Of one full collection, so that a process which never stops tracing still gets it."""
_IMMORTAL_OBJECTS = 1000
"""Python 3.12 freezes a few hundred of its own."""


class _Turn(threading.local):
    ends_at = math.inf


class _FullCollections:
    """Restarts the count of young collections after which Python makes a full one."""

    def __init__(self) -> None:
        self._applies = sys.version_info < (3, 14)  # Later collectors count differently.
        self._made = self._postponements = 0

    def postpone(self) -> None:
        if not (self._applies and gc.isenabled() and 0 < gc.get_threshold()[2] <= 2 * gc.get_count()[2]):
            return
        if (made := gc.get_stats()[2]["collections"]) != self._made:
            self._made, self._postponements = made, 0
        if self._postponements >= _MOST_POSTPONEMENTS:
            return
        # An application that has frozen objects manages the collector itself, and they must stay frozen.
        self._applies = gc.get_freeze_count() < _IMMORTAL_OBJECTS
        if self._applies:
            self._postponements += 1
            gc.collect(1)  # The next two calls make all young objects old, so the dead ones must go first.
            gc.freeze()
            gc.unfreeze()


_turn, _full_collections = _Turn(), _FullCollections()


def pace_this_thread() -> None:
    """Make `give_way` act on this thread, which must not run an event loop."""
    _turn.ends_at = 0.0


def give_way() -> None:
    """Let other threads run if that is due. Call it for each node in a long pass over a graph."""
    if time.perf_counter() > _turn.ends_at:
        _full_collections.postpone()
        time.sleep(1e-5)
        _turn.ends_at = time.perf_counter() + _TURN_S
