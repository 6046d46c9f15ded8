"""The endpoints of classifiers, in the forms of vLLM and of Text Embeddings Inference."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response

from hwrt.llm import Classification
from hwrt.serve.embeddings import encoding
from hwrt.serve.encoder_schemas import ClassifyBody, LabellingBody, PredictBody
from hwrt.serve.errors import ApiError
from hwrt.serve.responses import json_response
from hwrt.serve.service import ServedModel, service_of

MAX_TAGGED_CHARACTERS = 1 << 20
"""Of one request to a token classifier, whose answer may have an entity for each."""

router = APIRouter()

_BYTES_A_SCORE, _BYTES_AN_ENTITY = 50, 120


@router.post("/classify")
@router.post("/v1/classify")
async def classify(request: Request) -> Response:
    service = service_of(request)
    body = await service.parse(ClassifyBody, await request.body())
    served, results = await _classify(request, body, body.input, "input")

    def item(index: int) -> dict[str, Any]:
        if (result := results[index]).label is None:
            return {"index": index, "entities": map(asdict, result.entities)}
        probs = list(result.scores.values())
        return {"index": index, "label": result.label, "probs": probs, "num_classes": len(probs)}

    tokens = sum(result.token_count for result in results)
    content = {
        "id": f"classify-{request.scope['hwrt.id']}",
        "object": "list",
        "created": int(time.time()),
        "model": served.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        "data": map(item, range(len(results))),
    }
    return json_response(service.rt, content, _size(results))


@router.post("/predict")
async def predict(request: Request) -> Response:
    service = service_of(request)
    body = await service.parse(PredictBody, await request.body())
    _, results = await _classify(request, body, body.inputs.texts, "inputs")

    def predictions(result: Classification) -> Iterator[dict[str, Any]]:
        yield from map(asdict, result.entities)
        for label, score in sorted(result.scores.items(), key=lambda each: -each[1]):
            yield {"score": score, "label": label}

    content = map(predictions, results) if body.inputs.is_batch else predictions(results[0])
    return json_response(service.rt, content, _size(results))


async def _classify(
    request: Request, body: LabellingBody, texts: list[Any], param: str
) -> tuple[ServedModel, list[Classification]]:
    """Run a classifier. `param` is the field that holds the texts."""
    served = service_of(request).choose(request, body.model, "classification")
    if served.model.kind == "token_classification" and sum(map(len, texts)) > MAX_TAGGED_CHARACTERS:
        message = (
            f"{param}: a token classifier takes up to {MAX_TAGGED_CHARACTERS:,} characters in one request"
        )
        raise ApiError(400, "context_length_exceeded", message, param)
    with encoding(request, served, body, param) as options:
        return served, await served.model.classify(
            texts,
            raw_scores=body.wants_logits,
            aggregation=body.aggregation_strategy,
            ignore_labels=body.ignore_labels,
            **options,
        )


def _size(results: list[Classification]) -> int:
    return sum(_BYTES_A_SCORE * (len(r.scores) + 1) + _BYTES_AN_ENTITY * len(r.entities) for r in results)
