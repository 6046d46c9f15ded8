"""An encoder's forward pass as one program over ragged rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import anyio
import numpy as np

from hwrt import Array, Program, Runtime, Spec, Tensor, TokenResult
from hwrt.bricks import Concatenate, Symbol
from hwrt.llm.architectures.encoders.base import EncoderArchitecture, Rows
from hwrt.llm.architectures.encoders.stages import Head, Spans, pool
from hwrt.llm.closing import free_all
from hwrt.llm.encoders.texts import Text

MAX_ROWS = 2048
"""Of one pass, unless two texts can be longer."""
MAX_TEXTS = 256

_SMALL_PLANS = (64, 512)
_LARGEST_PLAN = 2 * MAX_ROWS
"""Of those that are made at load. A longer text takes far longer to run than its plan takes to make."""


@dataclass(frozen=True)
class Network:
    """An encoder's architecture and head, as a function of bricks."""

    architecture: EncoderArchitecture
    head: Head
    context: int

    @property
    def most_rows(self) -> int:
        return max(self.planned_rows, self.context)

    @property
    def planned_rows(self) -> int:
        """The rows of the largest pass that is prepared at load."""
        return min(max(MAX_ROWS, 2 * self.context), _LARGEST_PLAN)

    def input_specs(self, rows: int) -> tuple[Spec, ...]:
        each_row, each_text = Spec((rows,), "int32", "rows"), Spec((min(rows, MAX_TEXTS),), "int32", "texts")
        own = self.architecture.own_inputs(np.zeros(1, int), np.ones(1, int))
        return *[each_row] * 5, each_text, each_text, *[each_row] * len(own)

    def forward(self, weights: Mapping[str, Any]) -> Callable[..., Any]:
        def encode(*inputs: Symbol) -> Any:
            rows, spans, modes = Rows._make((*inputs[:4], inputs[7:])), Spans(*inputs[4:7]), self.head.modes
            if not modes:
                x = self.architecture.forward(weights, rows)
            elif modes == ("cls",):
                x = self.architecture.forward(weights, rows, spans.starts)
            elif modes == ("lasttoken",):
                x = self.architecture.forward(weights, rows, spans.ends - 1)
            else:
                last = self.architecture.forward(weights, rows)
                x, *others = (pool(mode, last, spans) for mode in modes)
                x = Concatenate(1)(x, *others) if others else x
            for stage in self.head.stages:
                x = stage(x, weights)
            return x

        return encode

    def inputs(self, texts: Sequence[Text]) -> Sequence[Array]:
        lengths = np.array([len(text.tokens) for text in texts])
        tokens, ends = np.concatenate([text.tokens for text in texts]), np.cumsum(lengths)
        starts, sequences = ends - lengths, np.repeat(np.arange(len(texts)), lengths)
        places = np.arange(len(tokens)) - starts[sequences]
        types = places >= np.array([text.second_at for text in texts])[sequences]
        if not self.head.pools_prompt:
            starts = np.minimum(starts + [text.prompt_tokens for text in texts], ends - 1)
        positions = self.architecture.positions(tokens, places)
        if self.head.padding is not None:
            ends = starts + np.maximum.reduceat(np.where(tokens == self.head.padding, 0, places), starts) + 1
        own = self.architecture.own_inputs(places, lengths[sequences])
        return [
            each.astype(np.int32)
            for each in (tokens, positions, types, sequences, places, starts, ends, *own)
        ]


class Encoder:
    """An encoder's tensors and its program."""

    def __init__(self, rt: Runtime, program: Program, network: Network, tensors: Sequence[Tensor]) -> None:
        self.rt, self.program, self.network, self.tensors = rt, program, network, tensors
        self.is_closed = False

    @classmethod
    async def build(
        cls,
        rt: Runtime,
        network: Network,
        weights: Mapping[str, Tensor],
        devices: Sequence[str],
        fallback: bool,
    ) -> Self:
        specs = network.input_specs(_SMALL_PLANS[0])
        program = await rt.capture(network.forward(weights), *specs, device=devices, fallback=fallback)
        return cls(rt, program, network, list(weights.values()))

    async def warm(self) -> None:
        """Make plans, so that no call waits for one unless it has a very long text."""
        for rows in (*_SMALL_PLANS[1:], self.network.planned_rows):
            await self.program.warm(*self.network.input_specs(rows))

    async def close(self) -> None:
        """Free all memory, after the pass that is running."""
        with anyio.CancelScope(shield=True):
            await free_all(self.rt, self.tensors)
            await self.program.close()
        self.is_closed = True

    async def step(self, texts: Sequence[Text]) -> TokenResult:
        """Run one pass. Its output has a row for each text, or from a token classifier for each token."""
        return await self.rt.run(self.program, *self.network.inputs(texts))
