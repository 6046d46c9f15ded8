"""The host as the slow tier of another device's expert cache."""

import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.hardware.experts.cache import DeviceExpertCache
from hwrt.hardware.experts.offloading import OffloadingExpertCache
from hwrt.hardware.experts.types import ExpertLayer
from hwrt.hardware.loop import Loop
from hwrt.hardware.queue import Priority
from hwrt.hardware.state import cause_of
from hwrt.hardware.types import Feature, HardwareType
from hwrt.hardware.worker import Call
from hwrt.memory.expert_tier import ExpertTier, call_on, needs_of
from hwrt.memory.tensors import Tensors
from hwrt.values.errors import DeviceUnavailableError, HandleError, RuntimeStateError, UnsupportedError
from hwrt.values.memory import MemoryType

logger = logging.getLogger("hwrt")

_SHARE_FOR_ALL = 0.9
"""The host holds all of the experts if they take no more than this share of the machine's free memory."""
_SHARE_FOR_SOME = 0.8
"""Otherwise they get this share of what it could give."""
_AWAITED = Priority()
"""Ahead of the launches of ordinary priority, since another device is waiting for it."""
_WHEN_IDLE = Priority(sys.float_info.max)


async def find_host(
    devices: Iterable[DeviceSupervisor], device: DeviceSupervisor, layers: Sequence[ExpertLayer], routes: int
) -> tuple[DeviceSupervisor | None, int]:
    """Return the device that is the slow tier of one with memory of its own, and its bytes for experts."""
    memory_type = await call_on(device, lambda memory: memory.driver.memory_type)
    # A processor behind OpenCL has its buffers in the host's memory, so a second copy would gain nothing.
    is_on_host = memory_type is MemoryType.HOST or device.device.hardware_type == HardwareType.CPU
    if is_on_host or device.has(Feature.EXPERT_SLOTS):
        return None, 0
    for host in devices:
        if host.has(Feature.EXPERT_SLOTS) and host.is_online and (memory := _room_on(host, layers, routes)):
            return host, memory
    return None, 0


class HostTier(ExpertTier):
    """The host's slots, from which it computes the experts that another device misses."""

    def __init__(
        self,
        tensors: Tensors,
        supervisor: DeviceSupervisor,
        cache: DeviceExpertCache,
        title: str,
        routes: int,
    ) -> None:
        super().__init__(tensors, supervisor, cache, title, routes)
        self.has_failed = False
        self._title, self._loop = title, Loop()
        self._discard_cache: Callable[[], object] = lambda: None

    async def cache_on(self, device: DeviceSupervisor) -> OffloadingExpertCache:
        """Make the cache of the device that this tier serves."""
        # With a handle, the host's cache is closed when the host is reset, lost or shut down.
        handle = await call_on(self.supervisor, lambda x: x.allocations.add(self.cache, 0, MemoryType.CACHE))
        self._discard_cache = self._tensors.free_with(self, handle)
        on_host = partial(_submit, self._loop, self.supervisor, _AWAITED)
        when_idle = partial(_submit, self._loop, device, _WHEN_IDLE)
        on_failure = partial(self._loop.call_soon, self._give_up)
        return await call_on(
            device, lambda memory: OffloadingExpertCache(memory, self.cache, on_host, when_idle, on_failure)
        )

    async def close(self) -> None:
        self._discard_cache()
        await super().close()

    def _give_up(self, error: Exception) -> None:
        self.has_failed = True
        logger.warning(
            "%s reads its missing experts from disk until it is loaded again, as %s has failed: %s",
            self._title,
            self.supervisor.id,
            "a reset has freed its memory" if isinstance(error, HandleError) else error,
        )
        self._loop.spawn(self.close)


def _room_on(host: DeviceSupervisor, layers: Sequence[ExpertLayer], routes: int) -> int:
    """Return the bytes that a host gives to the experts, or 0 if it cannot run them or has too few."""
    try:
        needs, usage = needs_of(host, layers, routes), host.status().memory_usage
    except UnsupportedError:
        return 0
    if usage is None or usage.free is None:
        return needs.most
    free = usage.free if usage.host_free is None else min(usage.free, _SHARE_FOR_ALL * usage.host_free)
    spare = free - needs.working
    memory = needs.most if spare >= needs.most else int(_SHARE_FOR_SOME * spare)
    return memory if memory >= needs.least else 0


def _submit(
    loop: Loop, supervisor: DeviceSupervisor, priority: Priority, function: Callable[[], Any]
) -> Future[Any]:
    """Queue a call on a device from any thread.

    It goes in by way of the loop, which may be running a kernel inline, and under the device's watchdog. With
    a priority it needs no room in the queue. Its result does not wait for the loop.
    """
    future, device = Future[Any](), supervisor.driver_device
    assert device is not None

    def run() -> None:
        try:
            result = function()
        except Exception as error:
            raise device.translate(error) from cause_of(error)
        settle(partial(future.set_result, result))

    def settle(outcome: Callable[[], None]) -> None:
        with suppress(InvalidStateError):  # A call that has been reported as hung may still return.
            outcome()

    async def call() -> None:
        failure: Exception = RuntimeStateError(f"{supervisor.id} has been shut down")
        try:
            if device.is_open:
                if not supervisor.is_online:
                    raise DeviceUnavailableError(f"it takes no work: {supervisor.offline_reason()}")
                await supervisor.call(device.submit(Call(run, priority=priority)))
        except Exception as error:
            failure = error
        finally:
            if not future.done():
                settle(partial(future.set_exception, failure))

    loop.call_soon(loop.spawn, call)
    return future
