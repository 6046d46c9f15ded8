"""Copies to the GPU from other threads, on a stream of their own, so that they overlap with runs."""

import threading
from contextlib import ExitStack
from typing import Any

from hwrt import Array
from hwrt_cuda.api import call
from hwrt_cuda.gpu import Gpu, new_event, new_stream
from hwrt_cuda.staging import pinned_bytes

_PINNED_BYTES = 4 << 20
"""A run's own copies share the bus, and wait for at most one piece of this size."""


class BackgroundCopier:
    """A stream and pinned memory, which are made for the first copy. Threads take turns with them."""

    def __init__(self, gpu: Gpu, cleanup: ExitStack) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._cleanup = cleanup.enter_context(ExitStack())
        self._opened: tuple[Any, Any, int] | None = None

    def upload(self, address: int, data: Array) -> None:
        with self._lock:
            self._gpu.use_on_this_thread()
            stream, event, pinned = self._opened = self._opened or self._open()
            for start in range(0, len(data), _PINNED_BYTES):
                piece = data[start : start + _PINNED_BYTES]
                pinned_bytes(pinned, len(piece))[:] = piece
                call("cuMemcpyHtoDAsync", address + start, pinned, len(piece), stream)
                call("cuEventRecord", event, stream)
                call("cuEventSynchronize", event)

    def _open(self) -> tuple[Any, Any, int]:
        with ExitStack() as cleanup:
            stream, event = new_stream(cleanup), new_event(cleanup)
            cleanup.callback(call, "cuMemFreeHost", pinned := call("cuMemHostAlloc", _PINNED_BYTES, 0))
            self._cleanup.enter_context(cleanup.pop_all())
        return stream, event, int(pinned)
