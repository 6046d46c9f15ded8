"""The blocking wrappers of a model and its answers."""

import queue
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

import anyio

import hwrt
from hwrt.blocking.facade import Closable, Facade
from hwrt.blocking.routes import RouteRecorder

if TYPE_CHECKING:
    from hwrt import llm
    from hwrt.llm.encoders.labels import Aggregation
    from hwrt.llm.model import Prompt


class Generation(Facade["llm.Generation"]):
    """One answer. Nothing runs until it is used, in one of three ways.

    - `for piece in generation` streams it. Leaving the loop stops the work.
    - `generation.result()` waits for all of it, and gives the generation back.
    - `with generation` admits or refuses the request on entry, and frees its place on exit.
    """

    def __init__(self, inner: "llm.Generation", owner: Facade[Any]) -> None:
        super().__init__(inner, owner)
        self._pieces: queue.SimpleQueue[llm.Piece | None] = queue.SimpleQueue()
        self._stream: Future[None] | None = None
        self._entered = False

    def __str__(self) -> str:
        return self._read(self._inner.__str__)

    def __enter__(self) -> Self:
        async def enter() -> None:
            await self._inner.__aenter__()

        self._bridge.call(enter)
        self._entered = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator["llm.Piece"]:
        pieces = self._pieces
        try:
            if self._stream is None:
                self._stream = self._bridge.submit(self._pass_on)
                self._stream.add_done_callback(lambda _: pieces.put(None))
            while (piece := pieces.get()) is not None:
                yield piece
            pieces.put(None)  # for the next loop
            if self._stream.cancelled():
                raise hwrt.RuntimeStateError("the runtime closed before the answer was complete")
            self._stream.result()
        finally:
            if not self._entered:  # Inside `with`, a second loop may go on where this one stopped.
                self.cancel()

    def result(self, timeout: float | None = None) -> Self:
        """Wait for the whole answer. After `timeout` seconds that is a `TimeoutError`, and the work stops."""

        async def wait() -> None:
            with anyio.fail_after(timeout):
                if self._stream is not None:  # It has one reader already.
                    await self._passed_on.wait()
                await self._inner

        self._bridge.call(wait)
        return self

    def cancel(self) -> None:
        """Stop within one step. The pieces so far stay readable."""
        self._bridge.call_soon(self._inner.cancel)

    async def _pass_on(self) -> None:
        """Queue the answer's pieces for the reading thread.

        One task reads the whole answer, so that a piece costs its reader no trip to the loop.
        """
        self._passed_on = anyio.Event()
        try:
            async for piece in self._inner:
                self._pieces.put(piece)
        finally:
            self._passed_on.set()


class Model(Closable["llm.Model"]):
    """A loaded model, with blocking methods.

    `Runtime.load` makes one. Threads that share it share its forward passes.
    """

    def generate(self, prompt: "Prompt", **options: Any) -> Generation:
        """Answer messages, or continue text or token ids, with the options of `hwrt.llm.Model.generate`."""
        [generation] = self._bridge.call(lambda: [self._inner.generate(prompt, **options)])
        return Generation(generation, self)

    def embed(
        self,
        texts: Sequence[str],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> hwrt.Array:
        """Return a vector for each text. See `hwrt.llm.Model.embed`."""
        vectors: hwrt.Array = self._call(
            self._inner.embed,
            texts,
            truncate=truncate,
            dimensions=dimensions,
            prompt_name=prompt_name,
            prompt=prompt,
        )
        return vectors

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> hwrt.Array:
        """Return a score for each document, in their order. See `hwrt.llm.Model.rerank`."""
        scores: hwrt.Array = self._call(
            self._inner.rerank, query, documents, truncate=truncate, prompt_name=prompt_name, prompt=prompt
        )
        return scores

    def classify(
        self,
        texts: Sequence[str | Sequence[str]],
        *,
        truncate: bool = False,
        raw_scores: bool = False,
        prompt_name: str | None = None,
        aggregation: "Aggregation | None" = None,
        ignore_labels: Collection[str] | None = None,
    ) -> list["llm.Classification"]:
        """Return the label or the entities of each text. See `hwrt.llm.Model.classify`."""
        results: list[llm.Classification] = self._call(
            self._inner.classify,
            texts,
            truncate=truncate,
            raw_scores=raw_scores,
            prompt_name=prompt_name,
            aggregation=aggregation,
            ignore_labels=ignore_labels,
        )
        return results

    def routes(self, *, counts: bool = True, trace: int = 0) -> RouteRecorder:
        """Record, inside `with`, which experts its tokens use. See `hwrt.llm.Model.routes`."""
        return RouteRecorder(self._call(self._inner.routes, counts=counts, trace=trace), self)
