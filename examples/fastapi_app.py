"""A FastAPI service that streams a model's answers, and ranks documents with a program of its own.

    WEB_CONCURRENCY=2 uvicorn fastapi_app:app --app-dir examples
    curl -N localhost:8000/chat --json '{"message": "Why is the sky blue?"}'
    curl localhost:8000/rank --json '{"query": [1, 0], "documents": [[0, 1], [2, 0]]}'

MODEL in the environment chooses the model, and HWRT_CONFIG the runtime's settings.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

import hwrt
from hwrt import bricks, llm

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


class Question(BaseModel):
    message: str
    max_tokens: int = Field(128, ge=1)


class Search(BaseModel):
    query: list[float]
    documents: list[list[float]]


def relevance(documents: Any, query: Any) -> Any:
    return bricks.Softmax()(bricks.MatMul()(documents, query))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    """Each worker process runs this once. What it yields becomes the `state` of every request."""
    async with hwrt.Runtime() as rt:
        yield {
            "rt": rt,
            "model": await llm.load(rt, MODEL, weights="q8_0"),
            "ranker": await rt.capture(relevance, hwrt.Spec((64, 2), ragged="documents"), hwrt.Spec((2,))),
        }


app = FastAPI(lifespan=lifespan)


@app.exception_handler(hwrt.InvalidInputError)
@app.exception_handler(hwrt.ContextLengthError)
@app.exception_handler(hwrt.QueueFullError)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 503 if isinstance(error, hwrt.QueueFullError) else 400)


async def admitted(question: Question, request: Request) -> AsyncIterator[llm.Generation]:
    """A refusal comes before the response starts, and the work stops when it ends or the client hangs up."""
    messages = [{"role": "user", "content": question.message}]
    async with request.state.model.generate(messages, max_tokens=question.max_tokens) as generation:
        yield generation


@app.post("/chat")
async def chat(generation: Annotated[llm.Generation, Depends(admitted)]) -> StreamingResponse:
    return StreamingResponse((piece.text async for piece in generation), media_type="text/plain")


@app.post("/rank")
async def rank(search: Search, request: Request) -> dict[str, Any]:
    result = await request.state.rt.run(request.state.ranker, search.documents, search.query)
    return {"order": np.argsort(-result.output).tolist(), "device": result.device_id}
