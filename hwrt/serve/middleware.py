"""ASGI middleware: the API-key check, the concurrency limit and request metrics."""

import secrets
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from hwrt.serve.errors import ApiError, api_error_for, logger
from hwrt.serve.exchange import Exchange
from hwrt.serve.service import Service

_OPEN_TO_ALL = {("GET", "/health"), ("HEAD", "/health")}
"""These need no key. None is a POST, with which a client that has no key could hold a slot."""


class RequestMiddleware:
    """Checks the key, gives each POST a slot, cancels it if its client leaves, and reports errors."""

    def __init__(self, app: ASGIApp, service: Service, paths: frozenset[str]) -> None:
        self._app, self._service, self._paths = app, service, paths
        self._settings = service.rt.config.serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange = Exchange(scope, receive, send, self._settings.client_timeout)
        scope["hwrt.id"] = exchange.id
        path, began = scope["path"].removeprefix(scope.get("root_path", "")), time.perf_counter()
        try:
            if (scope["method"], path) not in _OPEN_TO_ALL:
                self._require_key(exchange.headers.get("authorization", ""))
            if scope["method"] == "POST":
                with self._service.admission.hold(exchange.size) as scope["hwrt.slot"]:
                    await exchange.run(self._app, await exchange.read(self._settings.max_body))
            else:
                await self._app(scope, receive, exchange.send)
        except Exception as error:
            api_error = api_error_for(error)
            if served := scope.get("hwrt.served"):
                api_error.args = (served.under_its_name(str(api_error)),)
            await exchange.refuse(api_error)
        seconds = time.perf_counter() - began
        known_path = path if path in self._paths else "other"
        model = scope["hwrt.served"].name if "hwrt.served" in scope else None
        self._service.metrics.note_request(known_path, model, exchange.status, seconds)
        logger.info("%s %.200r %s %.3f s %s", scope["method"], path, exchange.status, seconds, exchange.id)

    def _require_key(self, authorization: str) -> None:
        if (key := self._settings.api_key) is None:
            return
        scheme, _, given = authorization.partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), key.get_secret_value().encode())
        if not is_right or scheme.lower() != "bearer":
            raise ApiError(
                401,
                "invalid_api_key",
                "the API key is wrong or missing. Send it as 'Authorization: Bearer KEY'",
            )
