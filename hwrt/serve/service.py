"""What the endpoints of one server share."""

import re
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TypeVar

from starlette.requests import Request

from hwrt import Limiter, Runtime
from hwrt.llm import Model
from hwrt.serve.admission import Admission, ModelQuota
from hwrt.serve.errors import ApiError
from hwrt.serve.expert_stats import ExpertStats
from hwrt.serve.metrics import Metrics
from hwrt.serve.schemas import Body

B = TypeVar("B", bound=Body)

ENDPOINTS = {
    "generation": "/v1/chat/completions",
    "embedding": "/v1/embeddings",
    "reranking": "/v1/rerank",
    "classification": "/classify",
    "token_classification": "/classify",
}

_INLINE_BYTES = 16 << 10
"""A body of this size is checked in less time than the hop to a thread takes."""


class ServedModel:
    """A model, under the name that clients know it by."""

    def __init__(self, name: str, model: Model, quota: ModelQuota) -> None:
        self.name, self.model, self.quota = name, model, quota
        self.routes: ExpertStats | None = None
        self.spelling = lru_cache(maxsize=1 << 16)(self._spelling)

    def can_do(self, kind: str) -> bool:
        """Whether it answers at the endpoint of that kind. A reranker can classify too."""
        return bool(self.model.labels) if kind == "classification" else self.model.kind == kind

    def under_its_name(self, text: str) -> str:
        """Return an error's text, with the served name in place of the model's path."""
        return re.sub(rf"(?<![\w/.-]){re.escape(self.model.name)}(?![\w/-])", lambda _: self.name, text)

    def _spelling(self, token: int) -> bytes:
        """Return a token's bytes. The end of an answer has a log-probability, but is no part of its text."""
        return b"" if token in self.model.eos_tokens else self.model.token_bytes(token)


class Service:
    """One server's models, admission limits and metrics."""

    def __init__(self, rt: Runtime, models: Mapping[str, Model]) -> None:
        self.rt, self.started = rt, time.time()
        self.admission = Admission(models, min(rt.config.serve.max_requests, rt.config.scheduler.max_jobs))
        self.models = {
            name.casefold(): ServedModel(name, model, self.admission.quotas[name])
            for name, model in models.items()
        }
        self.metrics = Metrics()
        self._parsing = Limiter(1)
        """A flood of large bodies must leave threads for the models. They share one interpreter anyway."""

    def find(self, name: str) -> ServedModel:
        if served := self.models.get(name.casefold()):
            return served
        for served in self.models.values():  # `hwrt serve PATH` lists only the end of the path.
            if name == served.model.name and name.rstrip("/").endswith(f"/{served.name}"):
                return served
        names = _names(self.models.values())
        raise ApiError(404, "model_not_found", f"there is no model {name!r:.200} here, only {names}", "model")

    def choose(self, request: Request, name: str | None, kind: str) -> ServedModel:
        """Return the model that is to answer. A request may leave the name out where only one could."""
        able = [each for each in self.models.values() if ENDPOINTS[each.model.kind] == ENDPOINTS[kind]]
        able = able or [each for each in self.models.values() if each.can_do(kind)]
        others = f"For {kind} there is {_names(able)}" if able else f"No model here serves {ENDPOINTS[kind]}"
        if name is None and len(able) != 1:
            raise ApiError(404, "model_not_found", f"the request names no model. {others}", "model")
        served = able[0] if name is None else self.find(name)
        request.scope["hwrt.served"] = served
        if not served.can_do(kind):
            its_own = served.model.kind
            message = f"{served.name!r} is for {its_own}, at {ENDPOINTS[its_own]}. {others}"
            raise ApiError(400 if able else 404, "wrong_kind_of_model", message, "model")
        return served

    async def parse(self, kind: type[B], body: bytes) -> B:
        if len(body) <= _INLINE_BYTES:
            return kind.parse(body)
        async with self._parsing:
            return await self.rt.to_thread(kind.parse, body)


def _names(models: Iterable[ServedModel]) -> str:
    return ", ".join(repr(each.name) for each in models)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
