"""The runtime's side of the connections to a worker. All of it runs on the cluster's own event loop."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Self

import anyio
from distributed import Security
from distributed.comm import Comm, connect

import hwrt
from hwrt.hardware import DeviceStatus, time_limit
from hwrt_dask import wire
from hwrt_dask.options import DaskOptions


class Channel:
    """One connection, with one request at a time. It raises `OSError` once it is broken."""

    def __init__(self, comm: Comm) -> None:
        self._comm, self._turn = comm, anyio.Lock(fast_acquire=True)

    @classmethod
    async def open(cls, address: str, security: Security, timeout: float) -> Self:
        comm = await connect(address, timeout, **security.get_connection_args("client"))
        await comm.write({"op": wire.HANDLER, "reply": False})
        return cls(comm)

    async def ask(self, request: str, *arguments: Any) -> wire.Reply:
        async with self._turn:
            await wire.send(self._comm, (request, arguments))
            reply: wire.Reply = await wire.receive(self._comm)
            return reply

    def close(self) -> None:
        self._comm.abort()


def result_of(reply: wire.Reply, speaker: str) -> Any:
    if reply.error is not None:
        kind, message = reply.error
        raise getattr(hwrt, kind)(f"{speaker}: {message}")
    return reply.result


@contextlib.contextmanager
def _fail_after(seconds: float) -> Iterator[None]:
    """A worker has not been silent for the time that this process was paused."""
    with time_limit(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TimeoutError


class Connection:
    """Two channels to one device: one for its work, and one for what must be answered while that runs."""

    def __init__(
        self, device_id: str, address: str, options: DaskOptions, on_loss: Callable[[], None]
    ) -> None:
        self.status = DeviceStatus(online=True)
        """As it was last reported."""
        self.is_broken = False
        self._id, self._address, self._options, self._on_loss = device_id, address, options, on_loss
        self._lines: list[Channel] = []

    async def open(self, security: Security, *what: Any) -> Any:
        key = uuid.uuid4().hex
        try:
            with _fail_after(self._options.silence_timeout):
                for _ in range(2):
                    self._lines.append(
                        await Channel.open(self._address, security, self._options.connect_timeout)
                    )
                found = await self.work("open", key, *what)
                await self.aside("attach", key)
        except BaseException:
            self.close("it did not open")
            raise
        return found

    async def work(self, request: str, *arguments: Any) -> Any:
        return await self._ask(self._lines[0], None, request, *arguments)

    async def aside(self, request: str, *arguments: Any) -> Any:
        return await self._ask(self._lines[1], self._options.silence_timeout, request, *arguments)

    async def keep_watch(self) -> None:
        """Poll the worker. A worker that freezes, or is cut off, closes no connection."""
        try:
            while not self.is_broken:
                await anyio.sleep(self._options.poll_interval)
                with contextlib.suppress(hwrt.HwrtError):
                    await self.aside("check")
        finally:
            self.close("the runtime has left the cluster")

    async def finish(self) -> None:
        """Wait until the worker has given its memory back."""
        try:
            await self.work("close")
        finally:
            self.close("it has been shut down")

    def close(self, reason: str) -> None:
        if not self.is_broken:
            self.is_broken, self.status = True, DeviceStatus(online=False, error=reason)
            for line in self._lines:
                line.close()

    async def _ask(self, line: Channel, patience: float | None, request: str, *arguments: Any) -> Any:
        try:
            with contextlib.nullcontext() if patience is None else _fail_after(patience):
                reply = await line.ask(request, *arguments)
        except OSError as error:
            if not self.is_broken:
                is_silent = isinstance(error, TimeoutError) and patience
                cause = f"has not answered for {patience:g} s" if is_silent else "has closed its connection"
                self.close(f"the worker {self._address} {cause}")
                self._on_loss()
            raise hwrt.DeviceLostError(f"{self._id} is lost: {self.status.error}") from None
        except BaseException:
            self.close("a request to it was cut short")  # Its reply would pass for the next one's.
            raise
        if reply.status is not None and not self.is_broken:
            self.status = reply.status
        return result_of(reply, self._id)
