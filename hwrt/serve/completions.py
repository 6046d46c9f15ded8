"""The endpoints that generate text."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio
from fastapi import APIRouter, Request, Response

from hwrt import InvalidInputError, ModelError
from hwrt.llm import Generation
from hwrt.llm.model import Prompt
from hwrt.serve.choices import ChatChoice, Choice, TextChoice
from hwrt.serve.errors import ApiError, api_error_for, logger
from hwrt.serve.responses import Emit, Events, json_response
from hwrt.serve.schemas import MAX_CHOICES, MAX_LOGPROBS, ChatBody, CompletionBody, GenerationBody
from hwrt.serve.service import ServedModel, Service, service_of

router = APIRouter()

_BYTES_A_TOKEN, _BYTES_A_LOGPROB = 8, 80


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = await service_of(request).parse(ChatBody, await request.body())
    reply = _Reply(request, body, prompts=1)
    messages = await reply.service.rt.to_thread(lambda: [each.for_template() for each in body.messages])
    tokens = await reply.tokenize(messages, "messages")
    spelling = reply.served.spelling if body.logprobs else None
    return await reply.give(
        [ChatChoice(index, each, spelling) for index, each in enumerate(await reply.generations(tokens))]
    )


@router.post("/v1/completions")
async def complete(request: Request) -> Response:
    body = await service_of(request).parse(CompletionBody, await request.body())
    reply = _Reply(request, body, prompts=len(body.prompt))
    model, choices = reply.served.model, list[Choice]()
    spelling = None if body.logprobs is None else reply.served.spelling
    for prompt in body.prompt:
        tokens = await reply.tokenize(prompt, "prompt")
        text = prompt if isinstance(prompt, str) else await model.detokenize(tokens)
        generations = enumerate(await reply.generations(tokens), len(choices))
        choices += [TextChoice(index, each, spelling, text, body.echo) for index, each in generations]
        reply.echoed += body.echo * body.n * len(text)
    return await reply.give(choices)


class _Reply:
    """The response to one request.

    All that can be wrong with a request is found before its response begins.
    """

    def __init__(self, request: Request, body: GenerationBody, prompts: int) -> None:
        self.service: Service = service_of(request)
        self.served: ServedModel = self.service.choose(request, body.model, "generation")
        self._body, self._id, self._began = body, request.scope["hwrt.id"], time.perf_counter()
        count, most = prompts * body.n, min(MAX_CHOICES, self.served.quota.limit)
        if count > most:
            raise ApiError(400, "invalid_value", f"n: a request may have {most} choices, not {count:,}", "n")
        request.scope["hwrt.slot"].move_to(self.served.quota, count)
        self._count = count
        self.echoed = 0
        """How many characters of prompts the answer repeats."""

    async def tokenize(self, prompt: Prompt, param: str) -> list[int]:
        try:
            return await self.served.model.tokenize(prompt, must_fit=True)
        except InvalidInputError as error:
            raise api_error_for(error, param) from None
        except ModelError as error:  # It names the server's files, and advises whoever runs it.
            logger.warning("a chat was refused: %s", error)
            advice = "the model has no chat template that can be used. Send a prompt to /v1/completions"
            raise ApiError(400, "invalid_value", advice, param) from None

    async def generations(self, tokens: list[int]) -> list[Generation]:
        """Make a generation for each of a prompt's choices. None runs yet."""
        made, most = [], self._max_tokens(self.served.model.context - len(tokens))
        for choice in range(self._body.n):
            made.append(self.served.model.generate(tokens, max_tokens=most, **self._body.options(choice)))
            await anyio.sleep(0)  # Checking many biases for many choices would stall the streams.
        return made

    def _max_tokens(self, room: int) -> int | None:
        """Return the longest answer that is allowed.

        An unstreamed answer is held whole, so the number of its logprobs is bounded.
        """
        asked, per_token = self._body.token_limit, self._count * self._body.logprobs_per_token
        if self._body.stream or not per_token:
            return asked
        most = MAX_LOGPROBS // per_token
        if asked is not None and min(asked, room) > most:
            message = (
                f"max_tokens: an unstreamed answer may have {MAX_LOGPROBS:,} logprobs, and this one would "
                f"have {per_token:,} for each token. Stream it, lower n or top_logprobs, or ask for up to "
                f"{most:,} tokens"
            )
            raise ApiError(400, "invalid_value", message, "max_tokens")
        return most if asked is None else asked

    async def give(self, choices: Sequence[Choice]) -> Response:
        if self._body.stream:
            return Events(partial(self._stream, choices))
        head = self._head(choices[0], choices[0].OBJECT)
        await self._generate(choices, None)
        usage, token_size = (
            self._usage(choices),
            _BYTES_A_TOKEN + _BYTES_A_LOGPROB * self._body.logprobs_per_token,
        )
        content = head | {"choices": (each.whole() for each in choices), "usage": usage}
        return json_response(self.service.rt, content, self.echoed + token_size * usage["completion_tokens"])

    async def _stream(self, choices: Sequence[Choice], emit: Emit) -> None:
        wants_usage = self._body.stream_options.include_usage
        head = self._head(choices[0], choices[0].CHUNK_OBJECT) | ({"usage": None} if wants_usage else {})

        async def pass_on(choice: Choice) -> None:
            for chunk in choice.chunks():
                await emit(head | {"choices": [chunk]})

        await self._generate(choices, pass_on)
        if wants_usage:
            await emit(head | {"choices": [], "usage": self._usage(choices)})

    async def _generate(
        self, choices: Sequence[Choice], pass_on: Callable[[Choice], Awaitable[None]] | None
    ) -> None:
        async def follow(choice: Choice) -> None:
            async with choice.generation as generation:
                timer = self.service.metrics.token_timer(self.served.name, self._began)
                async for piece in generation:
                    timer()
                    choice.add(piece)
                    if pass_on and choice.has_chunk:
                        await pass_on(choice)
            choice.finish()
            if pass_on:
                await pass_on(choice)

        async with anyio.create_task_group() as tasks:
            for choice in choices:
                tasks.start_soon(follow, choice)

    def _head(self, choice: Choice, kind: str) -> dict[str, Any]:
        id = f"{choice.ID_PREFIX}-{self._id}"
        return {"id": id, "object": kind, "created": int(time.time()), "model": self.served.name}

    def _usage(self, choices: Sequence[Choice]) -> dict[str, Any]:
        """Count the tokens. A prompt counts once, however many choices it has."""
        usages, n = [choice.usage for choice in choices], self._body.n
        prompts = [usages[first : first + n] for first in range(0, len(usages), n)]
        read = sum(each[0].prompt_tokens for each in prompts)
        cached = sum(min(usage.cached_tokens for usage in each) for each in prompts)
        written = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
