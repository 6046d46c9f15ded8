"""A loaded model."""

import math
import uuid
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hwrt import Array, ContextLengthError, InvalidInputError, ModelError, Placement
from hwrt.bricks import Sigmoid, require
from hwrt.llm.checkpoints.generation_config import log_softmax
from hwrt.llm.closing import ModelClosedError
from hwrt.llm.encoders.checkpoint import Kind
from hwrt.llm.encoders.engine import Encoded, EncoderEngine
from hwrt.llm.encoders.labels import Aggregation, Classification
from hwrt.llm.encoders.network import Encoder
from hwrt.llm.engine.decoder import MAX_SEQUENCES, Chunk, Decoder
from hwrt.llm.engine.engine import Activity, Engine
from hwrt.llm.engine.generation import Generation
from hwrt.llm.engine.request import Request
from hwrt.llm.engine.sampling import Bias, Sampler, require_number
from hwrt.llm.text.chat import Message
from hwrt.llm.text.stream import TextStream
from hwrt.llm.text.threads import TextThreads
from hwrt.llm.text.tokenizer import TextTooLongError, Tokenizer
from hwrt.routes import RouteRecorder, RouteTelemetry

Prompt = str | Sequence[Message] | Sequence[int] | Array

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 4096

_METHODS = {
    "generation": "generate",
    "embedding": "embed",
    "reranking": "rerank",
    "classification": "classify",
    "token_classification": "classify",
}


@dataclass(frozen=True)
class Score:
    """What `Model.score` returns."""

    tokens: list[int]
    logprobs: list[float]
    """The log-probability of each token after the first, in nats."""

    @property
    def perplexity(self) -> float:
        return float(np.exp(-math.fsum(self.logprobs) / len(self.logprobs)))


class Model:
    """A language model or an encoder. `hwrt.llm.load` makes one, and any number of tasks may share it."""

    def __init__(
        self,
        name: str,
        core: Decoder | EncoderEngine,
        tokenizer: Tokenizer | None,
        eos: Set[int],
        placement: Placement,
    ) -> None:
        self.name, self.placement = name, placement
        self.kind: Literal["generation"] | Kind
        self.width: int
        """The length of an embedding.

        For a classifier or a reranker it counts the labels. For a model that generates it is the hidden size.
        """
        self.experts = 0
        """How many each of its routers chooses among. Zero for a dense model."""
        self.gives_probabilities = False
        """Whether a reranking model's scores have been through a sigmoid. Otherwise they are logits."""
        self.labels: tuple[str, ...] = ()
        """What `classify` chooses among. A model that cannot classify has none."""
        self._runner: Engine | EncoderEngine
        held: Decoder | Encoder
        if isinstance(core, Decoder):
            held, layout, self._runner, self.kind = core, core.layout, Engine(core), "generation"
            self.width = layout.architecture.hidden_size
            self.vocab_size, self.experts = layout.architecture.vocab_size, layout.architecture.experts
        else:
            held, self._runner, self.kind, self.width = core.encoder, core, core.task.kind, core.width
            self.vocab_size = held.network.architecture.vocab_size
            self.gives_probabilities, self.labels = core.task.rank_activation == Sigmoid(), core.task.labels
        self.devices = tuple(dict.fromkeys(tensor.device_id for tensor in held.tensors))
        """The devices that hold its layers, in the layers' order."""
        self.device_id = self.devices[0]
        self.weights = held.tensors[0].dtype.name
        """The format in which most of its values are held."""
        self.packed_file: Path | None = None
        """The entry of the cache that its weights are mapped from, as one copy for all processes."""
        self.packed_experts: Path | None = None
        """The entry that its expert cache reads from. `packed_file` then has only the other weights."""
        self.program = held.program
        """Its forward pass, to attach a tracer or a profile to."""
        self.eos_tokens = frozenset(eos)
        self._rt, self._tokenizer, self._is_closed = held.rt, tokenizer, False
        self._threads = TextThreads(self._rt)

    def __repr__(self) -> str:
        return f"<model {self.name} on {self.device_id}>"

    @property
    def context(self) -> int:
        """The most tokens in one sequence. Unless it was named, it can shrink as other models load."""
        return self._runner.context

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        ignore_eos: bool = False,
        top_logprobs: int = 0,
        reuse_prefix: bool = True,
        cache_salt: str | None = None,
        continues: bool | None = None,
    ) -> Generation:
        """Answer messages through the chat template, or continue text or token ids as they are.

        It is greedy unless given a `temperature`, or `top_k` or `top_p`, with which the temperature
        defaults to 1. It ends at one of the model's EOS tokens, before a `stop` string, after
        `max_tokens`, or at the end of the context. Cached prefixes are shared only between requests with
        the same `cache_salt`. Without `reuse_prefix` it computes every token, and caches none for others.

        The text `continues` that of the prompt, so that the two join to the decoded whole, unless the prompt
        is messages. Pass `continues=False` with the ids of a chat, whose answer starts a new text.
        """
        engine = self._engine
        require(
            max_tokens is None or (isinstance(max_tokens, Integral) and max_tokens >= 0),
            f"max_tokens must be a count, not {max_tokens!r}",
        )
        require(
            cache_salt is None or (isinstance(cache_salt, str) and 0 < len(cache_salt) <= MAX_SALT_LENGTH),
            f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH:,} characters, not {cache_salt!r:.80}",
        )
        stops, settings = _stop_strings(stop), engine.decoder.layout.generation
        if self._tokenizer is not None and not ignore_eos:
            stops += settings.stop_strings
        text = TextStream(self._text_tokenizer() if stops else self._tokenizer, stops)
        bias = Bias(presence_penalty, frequency_penalty, logit_bias, self.vocab_size)
        sampler = Sampler(temperature, top_k, top_p, seed, top_logprobs, bias)
        eos = frozenset() if ignore_eos else self.eos_tokens
        request = Request(sampler, text, eos, reuse_prefix, cache_salt)

        async def prepare() -> None:
            request.tokens = await self.tokenize(prompt, must_fit=True)
            if not _is_chat(prompt) if continues is None else continues:
                text.continue_from(request.tokens)
            room = self.context - len(request.tokens)
            request.max_tokens = room if max_tokens is None else min(int(max_tokens), room)
            sampler.processor = settings.processor(request.tokens, request.max_tokens, eos)
            if not request.max_tokens:
                request.finish("length")

        return Generation(request, lambda: engine.admit(request, prepare))

    async def embed(
        self,
        texts: Sequence[str],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Array:
        """Return a float32 vector for each text, with the model's own pooling and normalisation.

        A text that is longer than `context` is a `ContextLengthError`, or with `truncate` loses its end.
        `dimensions` keeps so many of each vector's first values, and normalises them again if the model
        normalises. `prompt_name` picks one of the model's own prompts to stand before each text, or
        `prompt` gives another.
        """
        encoder = self._encoder("embedding")
        return (await encoder.encode(texts, None, truncate, dimensions, prompt_name, None, prompt)).output

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Array:
        """Return a score for each document, in their order. A higher one is a better match for the query.

        The query and a document share the `context`. With `truncate`, the longer of them loses its end.
        `prompt_name` picks one of the model's own prompts to stand before the query, or `prompt` gives
        another. A model that has a template takes it as its instruction.
        """
        encoder = self._encoder("reranking")
        require(query is not None, "query must be a string, not None")
        return (await encoder.encode(documents, query, truncate, None, prompt_name, None, prompt)).output

    async def classify(
        self,
        texts: Sequence[str | Sequence[str]],
        *,
        truncate: bool = False,
        raw_scores: bool = False,
        prompt_name: str | None = None,
        aggregation: Aggregation | None = None,
        ignore_labels: Collection[str] | None = None,
    ) -> list[Classification]:
        """Return the label of each text or pair of texts, or from a token classifier each text's entities.

        Scores are those of transformers' pipelines, or with `raw_scores` the logits. A token classifier reads
        a text that is longer than `context` in overlapping windows, unless `truncate` is set. It groups
        tokens by `aggregation`, which defaults to "simple", and leaves out `ignore_labels`, by default "O".
        """
        encoder = self._encoder("classification")
        return await encoder.classify(texts, truncate, raw_scores, prompt_name, aggregation, ignore_labels)

    async def encode(
        self,
        texts: Sequence[str | Sequence[int]],
        *,
        query: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        max_document_tokens: int | None = None,
    ) -> Encoded:
        """Return what `embed` gives, or with a `query` what `rerank` does, and each text's token count.

        Without a query any kind of encoder will do, and a text may be token ids, which run as they are. A
        classifier gives its logits. With a query, each document is first cut to `max_document_tokens`.
        """
        encoder = self._encoder(None if query is None else "reranking")
        return await encoder.encode(
            texts, query, truncate, dimensions, prompt_name, max_document_tokens, prompt
        )

    def activity(self) -> Activity:
        """Return the counts of running and waiting calls, the KV cache's use, and the totals so far."""
        return self._runner.activity()

    def routes(self, *, counts: bool = True, trace: int = 0) -> RouteRecorder:
        """Record which experts all its callers' tokens use, inside `async with`.

        `counts` adds a count for each expert, and `trace` keeps that many tokens of each window, in order.
        """
        telemetry = RouteTelemetry(self._rt, self.program, counts=counts, trace=trace, name=self.name)
        return RouteRecorder(telemetry, ())

    async def tokenize(self, prompt: Prompt, *, must_fit: bool = False) -> list[int]:
        """Return the ids that `generate` or `score` would start from.

        With `must_fit`, a prompt that is empty or leaves no room for an answer is refused, as by `generate`.
        """
        self._require_open()
        encode = self._encode_prompt if must_fit else self._encode
        return await self._threads.run(lambda: encode(prompt), prompt)

    def token_bytes(self, token: int) -> bytes:
        """Return what one token stands for, which may be part of a character.

        A special one gives its spelling.
        """
        return self._text_tokenizer().token_bytes(*self._checked([token]))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        """Return the text of token ids, without the special ones."""
        return await self._threads.run(lambda: self._text_tokenizer().decode(self._checked(tokens)), tokens)

    async def score(self, text: Prompt) -> Score:
        """Return the log-probability of each token after the first.

        A text longer than the context goes in windows of the context that do not overlap. The last
        row of each window predicts the first token of the next.
        """
        decoder, tokens = self.decoder, await self.tokenize(text)
        require(len(tokens) >= 2, f"scoring needs at least 2 tokens, but the text has {len(tokens)}")
        logprobs, id, window = list[float](), uuid.uuid4().hex, self.context
        for first in range(0, len(tokens), window):
            end = min(first + window, len(tokens))
            async with self._engine.sequence(end - first) as sequence:
                for start in range(first, end, MAX_SEQUENCES):
                    rows = tokens[start : min(start + MAX_SEQUENCES, end)]
                    table = await self._logprobs(await decoder.step([Chunk(sequence, rows, len(rows), id)]))
                    following = tokens[start + 1 : start + 1 + len(rows)]
                    chosen = table[np.arange(len(following)), following]
                    require_number(float(chosen.sum()))
                    logprobs += chosen.tolist()
        return Score(tokens, logprobs)

    async def next_logprobs(self, prompt: Prompt, *, decoded: int = 0) -> Array:
        """Return the log-probability of each token that could follow.

        The prompt's last `decoded` tokens pass one at a time, as the tokens of an answer do.
        """
        decoder = self.decoder
        require(isinstance(decoded, Integral) and decoded >= 0, f"decoded must be a count, not {decoded!r}")
        tokens = await self._threads.run(lambda: self._encode_prompt(prompt, needs_answer=False), prompt)
        together = max(len(tokens) - decoded, 0)
        starts = [*range(0, together, decoder.layout.max_rows), *range(together, len(tokens) + 1)]
        id = uuid.uuid4().hex
        async with self._engine.sequence(len(tokens)) as sequence:
            for start, end in pairwise(starts):
                table = await decoder.step([Chunk(sequence, tokens[start:end], 1, id)])
        row: Array = (await self._logprobs(table))[0]
        return row

    async def close(self) -> None:
        """Return the model's memory now, rather than when it is collected.

        Unfinished calls end with a `ModelError`, as later ones do. Closing twice does no harm.
        """
        self._is_closed, self._tokenizer = True, None
        await self._runner.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ModelClosedError.of(self.name)

    @property
    def _engine(self) -> Engine:
        if not isinstance(self._runner, Engine):
            raise self._wrong_work("generate or score text")
        return self._runner

    @property
    def decoder(self) -> Decoder:
        """Its forward pass and KV cache, which benchmarks time without the engine."""
        return self._engine.decoder

    async def _logprobs(self, table: Array) -> Array:
        """Return a step's log-probabilities. Its rows are logits if the generation config needs those."""
        if self.decoder.layout.generation.needs_logits:
            return await self._rt.to_thread(log_softmax, table)
        return table

    def _encoder(self, kind: Kind | None) -> EncoderEngine:
        is_able = self.labels if kind == "classification" else kind in (None, self.kind)
        if not (isinstance(self._runner, EncoderEngine) and is_able):
            raise self._wrong_work(_METHODS[kind] if kind else "embed or rerank")
        return self._runner

    def _wrong_work(self, asked: str) -> ModelError:
        kind, method = self.kind.replace("_", " "), _METHODS[self.kind]
        return ModelError(f"{self.name} is a model for {kind}, so it cannot {asked}. It can {method}")

    def _encode_prompt(self, prompt: Prompt, needs_answer: bool = True) -> list[int]:
        """Encode a prompt that must fit the context, with work that the context bounds where it can."""
        most = self.context - needs_answer

        def too_long(size: str) -> ContextLengthError:
            reason = ", and the answer needs one of them" if needs_answer else ""
            return ContextLengthError(
                f"the prompt has {size}, but {self.name} has a context of {self.context:,} tokens{reason}"
            )

        if isinstance(prompt, list | tuple | range | np.ndarray) and not _is_chat(prompt):
            count = prompt.size if isinstance(prompt, np.ndarray) else len(prompt)
            if count > most:
                raise too_long(f"{count:,} tokens")
        try:
            tokens = self._encode(prompt, most)
        except TextTooLongError as error:
            raise too_long(f"{error.characters:,} characters") from None
        require(tokens, "the prompt is empty")
        if len(tokens) > most:
            raise too_long(f"{len(tokens):,} tokens")
        return tokens

    def _encode(self, prompt: Any, limit: int | None = None) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._text_tokenizer().encode(prompt, limit)
        elif _is_chat(prompt):
            prompt = self._text_tokenizer().encode_chat(prompt, limit)
        return self._checked(prompt)

    def _checked(self, tokens: Any) -> list[int]:
        ids = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
        if not isinstance(ids, list | tuple | range) or not all(
            isinstance(id, int | np.integer) for id in ids
        ):
            raise InvalidInputError(
                f"a prompt is text, a list of messages or a list of token ids, not {tokens!r:.80}"
            )
        for id in ids:
            if not 0 <= id < self.vocab_size:
                raise InvalidInputError(
                    f"token id {id} is out of range for a vocabulary of {self.vocab_size:,}"
                )
        return list(map(int, ids))

    def _text_tokenizer(self) -> Tokenizer:
        self._require_open()
        if self._tokenizer is None:
            raise ModelError(f"{self.name} has no tokenizer, so it takes and gives only token ids")
        return self._tokenizer


def _stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    require(
        len(stops) <= MAX_STOP_STRINGS
        and all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops),
        f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters, not {stop!r:.80}",
    )
    return stops


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
