"""The endpoints for embeddings and reranking."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from hwrt import Array, ContextLengthError, InvalidInputError
from hwrt.serve.encoder_schemas import CohereRerankBody, EmbeddingBody, EncodingBody, RerankBody
from hwrt.serve.errors import ApiError, api_error_for
from hwrt.serve.responses import json_response
from hwrt.serve.service import ServedModel, service_of

router = APIRouter()

_BYTES_A_NUMBER = 20
_SUBJECTS = {
    "the query": "query",
    "prompt_name": "prompt_name",
    "aggregation": "aggregation_strategy",
    "ignore_labels": "ignore_labels",
}
"""The field at fault, by how an encoder's error begins."""


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    service = service_of(request)
    body = await service.parse(EmbeddingBody, await request.body())
    served = service.choose(request, body.model, "embedding")
    if body.dimensions is not None and body.dimensions > served.model.width:
        message = f"dimensions: {served.name} gives {served.model.width:,}, so not {body.dimensions:,}"
        raise ApiError(400, "invalid_value", message, "dimensions")
    vectors, usage = await _encode(request, served, body, "input", dimensions=body.dimensions)

    def item(index: int) -> dict[str, Any]:
        row = vectors[index].astype("<f4", copy=False)
        values = row.tolist() if body.encoding_format == "float" else base64.b64encode(row.tobytes()).decode()
        return {"object": "embedding", "index": index, "embedding": values}

    head = {"object": "list", "model": served.name, "usage": usage}
    content = head | {"data": map(item, range(len(vectors)))}
    return json_response(service.rt, content, _BYTES_A_NUMBER * (vectors.size + 4 * len(vectors)))


@router.post("/v1/rerank")
async def rerank(request: Request) -> Response:
    return await _rerank(request, RerankBody, as_probabilities=False)


@router.post("/v2/rerank")
async def rerank_as_cohere(request: Request) -> Response:
    return await _rerank(request, CohereRerankBody, as_probabilities=True)


async def _rerank(request: Request, kind: type[RerankBody], as_probabilities: bool) -> Response:
    service = service_of(request)
    body = await service.parse(kind, await request.body())
    served = service.choose(request, body.model, "reranking")
    scores, usage = await _encode(
        request,
        served,
        body,
        "documents",
        query=body.query,
        prompt=body.instruction or None,
        max_document_tokens=body.max_tokens_per_doc,
    )
    best = np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    if as_probabilities and not served.model.gives_probabilities:
        scores = np.exp(-np.logaddexp(0, -scores.astype(np.float64)))

    def item(index: int) -> dict[str, Any]:
        document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    head = {
        "id": f"rerank-{request.scope['hwrt.id']}",
        "object": "list",
        "model": served.name,
        "usage": usage,
    }
    size = sum(4 * _BYTES_A_NUMBER + body.return_documents * len(body.documents[index]) for index in best)
    return json_response(service.rt, head | {"results": map(item, best)}, size)


@contextmanager
def encoding(
    request: Request, served: ServedModel, body: EncodingBody, param: str
) -> Iterator[dict[str, Any]]:
    """Admit a call of an encoder, and yield the options that all such calls have.

    An error in the call names the field at fault. `param` is the one that holds the texts.
    """
    options = {"truncate": body.truncates_at(served.model.context), "prompt_name": body.prompt_name}
    request.scope["hwrt.slot"].move_to(served.quota, 1)
    try:
        yield options
    except (ContextLengthError, InvalidInputError) as error:
        named = (field for start, field in _SUBJECTS.items() if str(error).startswith(start))
        raise api_error_for(error, next(named, param)) from None


async def _encode(
    request: Request, served: ServedModel, body: EncodingBody, param: str, **options: Any
) -> tuple[Array, dict[str, int]]:
    with encoding(request, served, body, param) as shared:
        encoded = await served.model.encode(getattr(body, param), **options, **shared)
    tokens = sum(encoded.token_counts)
    return encoded.output, {"prompt_tokens": tokens, "total_tokens": tokens}
