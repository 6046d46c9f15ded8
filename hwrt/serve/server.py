"""Run the application on uvicorn until a signal ends it."""

import contextlib
import gc
import ipaddress
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator

import anyio
import uvicorn
from fastapi import FastAPI

from hwrt import Config, ConfigError
from hwrt.serve.refusals import logger
from hwrt.serve.service import Service

_KEEP_ALIVE_S = 75
"""Longer than clients and load balancers keep an idle connection, so that they are the ones to close it."""
_LAST_WORDS_S, _POLL_S = 1.0, 0.1


class Listener:
    """Has its port from the start, so that a clash shows before a model loads. It listens once it serves."""

    def __init__(self, config: Config) -> None:
        self._settings = settings = config.serve
        with self._explained(), contextlib.ExitStack() as unbound:
            family, kind, protocol, _, address = socket.getaddrinfo(
                settings.host, settings.port, type=socket.SOCK_STREAM
            )[0]
            # Only with the protocol stated does asyncio turn off the delay of small writes.
            self._socket = unbound.enter_context(socket.socket(family, kind, protocol))
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
            unbound.pop_all()
        host, port, *_ = self._socket.getsockname()
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
            logger.warning("%s is open to the network, and has no API key", self.url)

    def close(self) -> None:
        self._socket.close()

    async def serve(self, app: FastAPI, on_ready: Callable[[], None]) -> None:
        """At SIGTERM or SIGINT it stops listening, and returns once its requests have finished."""
        server = _Server(
            uvicorn.Config(
                app,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
            )
        )
        with self._explained():
            self._socket.listen(server.config.backlog)
        gc.freeze()  # A full collection stalls every stream, and what is here by now stays anyway.
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            on_ready()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._wind_down, server, app.state.service, signals, tasks.cancel_scope)
                await server.serve([self._socket])
                tasks.cancel_scope.cancel()

    async def _wind_down(
        self,
        server: uvicorn.Server,
        service: Service,
        signals: AsyncIterator[int],
        serving: anyio.CancelScope,
    ) -> None:
        await anext(signals)
        server.should_exit = True
        if service.places.taken:
            logger.warning(
                "finishing the open requests (%d). A second signal ends them now", service.places.taken
            )

        async def outlast_the_requests() -> None:
            """A client that never reads the end of its answer would keep its connection open for good."""
            while service.places.taken:
                await anyio.sleep(_POLL_S)
            patience.deadline = min(patience.deadline, anyio.current_time() + self._settings.client_timeout)

        with anyio.move_on_after(self._settings.shutdown_timeout) as patience:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(outlast_the_requests)
                await anext(signals)
                patience.cancel()
        service.places.clear()
        await anyio.sleep(_LAST_WORDS_S)
        serving.cancel()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            where, cause = (
                f"{self._settings.host}, port {self._settings.port}",
                getattr(error, "strerror", error),
            )
            raise ConfigError(f"cannot listen on {where}: {cause}") from None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handler raises the signal again at the end, before the runtime could close."""
        yield
