"""Build the ASGI application."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NoReturn

import anyio
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from hwrt import Runtime
from hwrt.bricks import require
from hwrt.llm import Model
from hwrt.routes import RouteError
from hwrt.serve import classification, completions, embeddings, status
from hwrt.serve.errors import ApiError, logger
from hwrt.serve.expert_stats import ExpertStats
from hwrt.serve.middleware import RequestMiddleware
from hwrt.serve.service import ServedModel, Service

_ROUTERS = (completions.router, embeddings.router, classification.router, status.router)
_PATHS = frozenset(getattr(route, "path", "") for router in _ROUTERS for route in router.routes)


@asynccontextmanager
async def application(rt: Runtime, models: Mapping[str, Model]) -> AsyncIterator[FastAPI]:
    """Yield an ASGI application that serves the models under these names, for as long as the block lasts.

    It takes its key and its limits from `rt.config.serve`, and must run on the runtime's loop.
    """
    require(
        isinstance(models, Mapping)
        and models
        and all(name and isinstance(name, str) and isinstance(each, Model) for name, each in models.items()),
        f"expected loaded models by their names, not {models!r:.200}",
    )
    service = Service(rt, models)
    require(len(service.models) == len(models), f"two names differ only in letter case: {', '.join(models)}")
    async with AsyncExitStack() as stack:
        for served in service.models.values():
            await served.model.detokenize([])  # Without a tokenizer, every answer would be empty.
            if served.model.experts and rt.config.serve.routes:
                served.routes = await _record_routes(served, stack)
        failure = None
        async with anyio.create_task_group() as tasks:
            for served in service.models.values():
                if served.routes:
                    tasks.start_soon(served.routes.keep_up)
            try:
                yield _assemble(service)
            except Exception as error:  # It is the caller's own, and must not come back in a group.
                failure = error
            service.admission.cancel_all()
            tasks.cancel_scope.cancel()
        if failure is not None:
            raise failure


async def _record_routes(served: ServedModel, stack: AsyncExitStack) -> ExpertStats | None:
    try:
        recorder = await stack.enter_async_context(served.model.routes())
    except RouteError as error:
        logger.warning("%s is served without a record of its routes: %s", served.name, error)
        return None
    return ExpertStats(served.model, recorder, await recorder.window())


def _assemble(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_such_endpoint})
    app.state.service = service
    for router in _ROUTERS:
        app.include_router(router)
    app.add_middleware(RequestMiddleware, service=service, paths=_PATHS)
    return app


async def _no_such_endpoint(request: Request, error: HTTPException) -> NoReturn:
    path = request.scope["path"]
    meant = "/v1" + path.removeprefix(request.scope.get("root_path", ""))
    hint = f". There is {meant}: a client's base URL ends in /v1" if meant in _PATHS else ""
    refusal = ApiError(error.status_code, "unknown_url", f"there is no {request.method} {path!r:.200}{hint}")
    refusal.headers |= error.headers or {}
    raise refusal
