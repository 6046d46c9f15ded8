"""Run the application on uvicorn until a signal ends it."""

import contextlib
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator

import anyio
import uvicorn
from fastapi import FastAPI

from hwrt import Config, ConfigError
from hwrt.serve.connections import Acceptor, connection_limit, through_connections
from hwrt.serve.errors import logger
from hwrt.serve.service import Service

_KEEP_ALIVE_S = 75
"""Longer than clients and load balancers keep an idle connection, so that they are the ones to close it."""
_LAST_WORDS_S = 1.0


class Listener:
    """The server's socket.

    It binds at once, so that a clash shows before a model loads, and listens later.
    """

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
        """Serve until a signal.

        At SIGTERM or SIGINT it stops listening, and returns once its requests have finished.
        """
        server = _Server(
            uvicorn.Config(
                through_connections(app),
                interface="asgi3",
                http="h11",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
            )
        )
        # uvicorn warns of each malformed request, with which any client could flood the log.
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        service: Service = app.state.service
        limit = connection_limit(service.admission.limit)
        service.admission.most_connections = limit * 7 // 8
        acceptor = Acceptor(server, limit, self._settings.client_timeout)
        with self._explained():
            self._socket.listen(server.config.backlog)
        gc.freeze()  # A full collection stalls every stream, and what is here by now stays anyway.
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            on_ready()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._accept_until_signal, acceptor, service, signals, tasks.cancel_scope)
                await server.serve(sockets=[])
                tasks.cancel_scope.cancel()

    async def _accept_until_signal(
        self, acceptor: Acceptor, service: Service, signals: AsyncIterator[int], serving: anyio.CancelScope
    ) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(acceptor.accept_from, self._socket)
            await anext(signals)
            tasks.cancel_scope.cancel()
        self._socket.close()
        acceptor.server.should_exit = True
        await self._wind_down(service, signals)
        serving.cancel()

    async def _wind_down(self, service: Service, signals: AsyncIterator[int]) -> None:
        if service.admission.taken:
            logger.warning(
                "finishing the open requests (%d). A second signal ends them now", service.admission.taken
            )
        with anyio.move_on_after(self._settings.shutdown_timeout):
            await anext(signals)
        service.admission.cancel_all()
        await anyio.sleep(_LAST_WORDS_S)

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
        """Leave signals alone.

        uvicorn's own handler raises the signal again at the end, before the runtime could close.
        """
        yield
