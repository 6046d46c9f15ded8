"""Follow a cluster's workers, on an event loop of its own, since the runtime's may be trio's."""

import asyncio
import concurrent.futures
import contextlib
import copy
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import chain, zip_longest
from typing import Any, NamedTuple, TypeVar

import anyio
import dask.config
from anyio.from_thread import start_blocking_portal
from distributed import Client, Security
from distributed.utils import import_term

from hwrt import DeviceLostError, HwrtError
from hwrt_dask import wire
from hwrt_dask.connection import Channel, Connection, result_of
from hwrt_dask.device import RemoteDevice
from hwrt_dask.options import DaskOptions
from hwrt_dask.worker import install

logger = logging.getLogger("hwrt.dask")

T = TypeVar("T")


class WorkerDevice(NamedTuple):
    """One device of one worker."""

    address: str
    device_id: str
    """As the worker knows it."""
    memory_limit: int | None


class Cluster:
    """The connection to a Dask scheduler and its workers.

    Its plain methods block, and are for any thread but that of its loop.
    """

    def __init__(self, options: DaskOptions) -> None:
        self.arrivals: deque[WorkerDevice] = deque()
        self.options, self.security = options, _security(options)
        self._client: Client | None = None
        self._meetings: dict[str, asyncio.Task[list[WorkerDevice]]] = {}
        self._met: set[str] = set()
        self._taken: set[WorkerDevice] = set()
        self._troubles: dict[str, str] = {}
        """By the address of a worker, or of the scheduler."""
        self._closing, self._thread = threading.Lock(), contextlib.ExitStack()
        self._portal = self._thread.enter_context(start_blocking_portal())

    def call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        try:
            return self._portal.start_task_soon(function, *arguments).result()
        except (concurrent.futures.CancelledError, RuntimeError) as error:
            if self._closing.locked():
                raise DeviceLostError("the runtime has left the cluster") from error
            raise

    def look(self, patience: float) -> None:
        """Add to `arrivals`. A worker that needs longer to list its devices is taken in by a later look."""
        self.call(self._look, patience)

    def explain_emptiness(self) -> str:
        waits = [f"the worker {address} has not answered yet" for address in list(self._meetings)]
        reasons = [*list(self._troubles.values()), *waits]
        return "; ".join(reasons[:3]) or f"the cluster {self.options.address} has no worker yet"

    def device_for(self, device_id: str, target: WorkerDevice) -> RemoteDevice:
        return RemoteDevice(device_id, target, self)

    def connect(
        self, device_id: str, target: WorkerDevice, memory_limit: int | None
    ) -> tuple[Connection, Any]:
        """Open a device. If its connection breaks and its worker lives on, it arrives again."""

        def release_worker() -> None:
            self._taken.discard(target)
            self._met.discard(target.address)

        connection = Connection(device_id, target.address, self.options, release_worker)
        limit = min(filter(None, (memory_limit, target.memory_limit)), default=None)
        found = self.call(connection.open, self.security, target.device_id, limit)
        self._portal.start_task_soon(connection.keep_watch)
        return connection, found

    def close(self) -> None:
        if self._closing.acquire(blocking=False):
            with self._thread:
                self._portal.call(self._leave)
                self._portal.call(self._portal.stop, True)

    async def _look(self, patience: float) -> None:
        workers = await self._workers()
        if workers is None:
            return
        self._met &= workers
        self._troubles = {address: why for address, why in self._troubles.items() if address in workers}
        new = {
            address: asyncio.create_task(self._meet(address))
            for address in sorted(workers - self._met - self._meetings.keys())
        }
        self._meetings |= new
        if new:
            await asyncio.wait(new.values(), timeout=patience)
        ended = [
            self._meetings.pop(address).result()
            for address, task in list(self._meetings.items())
            if task.done()
        ]
        for target in chain(*zip_longest(*ended)):  # Each worker's best device comes before any second best.
            if target and target not in self._taken:
                self._taken.add(target)
                self.arrivals.append(target)

    async def _workers(self) -> set[str] | None:
        options = self.options
        try:
            with anyio.fail_after(options.connect_timeout + options.silence_timeout):
                if self._client is None:
                    self._client = Client(
                        options.address,
                        timeout=options.connect_timeout,
                        security=self.security,
                        asynchronous=True,
                        set_as_default=False,
                        name="hwrt",
                    )
                    await self._client
                return set(await self._client.nthreads())
        except Exception as error:
            self._note(str(options.address), f"the cluster {options.address} cannot be reached", error)
            await self._hang_up()
            return None

    async def _meet(self, address: str) -> list[WorkerDevice]:
        try:
            with anyio.fail_after(self.options.silence_timeout):
                found = await self._devices_of(address)
        except OSError as error:
            self._note(address, f"the worker {address} cannot be reached", error)
            return []
        except Exception as error:
            self._note(address, f"the worker {address} is left out", error)
            found = []
        else:
            wanted = set(self.options.devices)
            found = [each for each in found if not wanted or wanted & {each[0], each[0].partition(":")[0]}]
            if not found:
                self._note(address, f"the worker {address} has no device that backends.dask.devices allows")
        self._met.add(address)
        return [WorkerDevice(address, *each) for each in found]

    async def _devices_of(self, address: str) -> Any:
        if self._client is None:
            raise ConnectionError("the scheduler is gone")
        try:
            versions = (await self._client.run(install, workers=[address]))[address]
        except OSError:
            raise
        except Exception as error:  # Dask gives a failure to import as a plain `Exception`.
            raise HwrtError(f"it needs {wire.VERSIONS}: {error}") from None
        if versions != wire.VERSIONS:
            raise HwrtError(f"it needs {wire.VERSIONS}: it has {versions}")
        line = await Channel.open(address, self.security, self.options.connect_timeout)
        with contextlib.closing(line):
            return result_of(await line.ask("list_devices"), "its runtime")

    def _note(self, address: str, trouble: str, error: BaseException | None = None) -> None:
        if error is not None:
            cause = error.__cause__ or error
            is_silence = isinstance(error, TimeoutError)
            trouble += ": " + ("no answer came in time" if is_silence else str(cause) or type(cause).__name__)
        if address not in self._troubles:
            logger.warning("%s", trouble)
        self._troubles[address] = trouble

    async def _hang_up(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(Exception), anyio.move_on_after(self.options.connect_timeout):
                await client.close()

    async def _leave(self) -> None:
        for meeting in self._meetings.values():
            meeting.cancel()
        await self._hang_up()


def _security(options: DaskOptions) -> Security:
    """Build the TLS settings.

    Dask's own security settings hold. hwrt's may name other certificates, and never weaken them.
    """
    if tls := options.tls:
        return Security(
            require_encryption=True,
            tls_ca_file=str(tls.ca_file),
            tls_client_cert=str(tls.cert_file),
            tls_client_key=tls.key_file and str(tls.key_file),
        )
    loader = dask.config.get("distributed.client.security-loader")
    loaded = import_term(loader)({"address": options.address}) if loader else None
    security = Security(**loaded) if isinstance(loaded, dict) else copy.copy(loaded) or Security()
    if str(options.address).startswith("tls"):
        security.require_encryption = True
    return security
