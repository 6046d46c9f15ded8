"""The worker's side. A connection opens one device in a runtime of its own, which ends when it does."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from distributed import Worker
from distributed.comm import Comm

import hwrt
from hwrt import Array
from hwrt.hardware import DeviceMemory, Feature, HardwareDevice, Launch, Limits, host_cores
from hwrt_dask import wire

_MEMORY_SHARE = 0.7
"""Of the worker's limit. Dask pauses a worker at 80% of that, and kills it at 95%."""
_PLAIN_CALLS = {
    "allocate_memory",
    "allocate_tensor",
    "free_memory",
    "metrics",
    "read",
    "reset",
    "synchronize",
    "write",
}
_KEEP_MEMORY_AS_IT_IS = {"echo", "launch", "read", "supports", "synchronize", "write"}

_sessions = weakref.WeakValueDictionary[str, "WorkerSession"]()


def install(dask_worker: Worker) -> str:
    """Called by `Client.run`. From now on the worker answers runtimes directly."""

    async def serve(comm: Comm) -> None:
        async with contextlib.AsyncExitStack() as lease:
            session = WorkerSession(dask_worker, lease)
            with contextlib.suppress(OSError):  # The runtime has left, or died.
                while True:
                    await wire.send(comm, await _next_reply(comm, session))

    dask_worker.handlers[wire.HANDLER] = serve
    return wire.VERSIONS


async def _next_reply(comm: Comm, session: "WorkerSession") -> wire.Reply:
    try:
        request, arguments = await wire.receive(comm)
    except OSError:
        raise
    except Exception as error:  # It names a dtype or a class that only the runtime has.
        return wire.Reply(
            error=wire.flatten(hwrt.UnsupportedError(f"the worker cannot load the request: {error}"))
        )
    return await session.answer(request, arguments)


class WorkerSession:
    """One runtime's connection to a device of this worker.

    Each public coroutine answers the request of its name.
    """

    rt: hwrt.Runtime
    device: HardwareDevice

    def __init__(self, worker: Worker, lease: contextlib.AsyncExitStack) -> None:
        self._worker, self._lease, self._is_open = worker, lease, False

    async def answer(self, request: str, arguments: Sequence[Any]) -> wire.Reply:
        try:
            reply = wire.Reply(
                await getattr(self.device if request in _PLAIN_CALLS else self, request)(*arguments)
            )
        except Exception as error:
            reply = wire.Reply(error=wire.flatten(error))
        if self._is_open and (reply.error or request not in _KEEP_MEMORY_AS_IT_IS):
            return reply._replace(status=self.device.status())
        return reply

    async def list_devices(self) -> list[tuple[str, int | None]]:
        """Return each id, with the most memory that it may use. GPUs come first, then compiled backends."""
        config, own = self._config(), self._worker.memory_manager.memory_limit

        def rank(device: HardwareDevice) -> tuple[bool, bool]:
            return device.hardware_type != "gpu", Feature.COMPILED not in device.capabilities.features

        def limit(device: HardwareDevice) -> int | None:
            share = int(_MEMORY_SHARE * own) if own and device.hardware_type == "cpu" else None
            return min(filter(None, (share, config.for_device(device.device_id).memory_limit)), default=None)

        async with hwrt.Runtime(config) as rt:
            return [(device.device_id, limit(device)) for device in sorted(rt.devices, key=rank)]

    async def open(self, key: str, device_id: str, limit: int | None) -> tuple[Any, ...]:
        """Return the device's type, capabilities and operations."""
        config = self._config(allow=[device_id], memory_limit={device_id: limit} if limit else {})
        self.rt = await self._lease.enter_async_context(hwrt.Runtime(config))
        self.device = device = self.rt.device(device_id)
        self._is_open, _sessions[key] = True, self
        backend = self.rt.backends[device_id.partition(":")[0]]
        operations = getattr(device, "supported_operations", backend.supported_operations)
        return device.hardware_type, device.capabilities, frozenset(operations)

    async def attach(self, key: str) -> None:
        """Share another connection's device, for requests that must not wait behind its work."""
        self.rt, self.device, self._is_open = _sessions[key].rt, _sessions[key].device, True

    async def close(self) -> None:
        await self._lease.aclose()

    async def echo(self, payload: Array | None = None) -> Array | None:
        return payload

    async def check(self) -> None:
        """Do nothing. The reply carries the device's status."""

    async def limits(self, again: bool) -> Limits:
        return await self.rt.limits(self.device.device_id, again=again)

    async def supports(self, packed: bytes) -> str | None:
        return await self.rt.to_thread(lambda: self.device.supports(wire.unpack(packed).nodes[0]))

    async def link(self, packed: bytes, constants: Sequence[DeviceMemory]) -> DeviceMemory:
        graph = await self.rt.to_thread(wire.unpack, packed)
        return await self.device.link(graph, dict(zip(graph.constants, constants, strict=True)))

    async def launch(
        self, linked: DeviceMemory, inputs: Sequence[Array | DeviceMemory], options: Mapping[str, Any]
    ) -> Launch:
        return await self.device.launch(linked, inputs, on_start=lambda: None, **options)

    launch_and_keep = launch

    def _config(self, **device: Any) -> hwrt.Config:
        """Return the worker's own config, with its share of the machine.

        It never reaches out to a cluster itself.
        """
        return hwrt.Config.load(
            processes=max(host_cores() // self._worker.state.nthreads, 1),
            device={"prefer": [], "required": False, **device},
            scheduler={"measure": True},
            backends={"dask": {"address": None}},
        )
