#!/usr/bin/env python3
"""Time `cuda` and PyTorch under CUDA graphs in turns, on the same random weights.

Prefill is 512 tokens into an empty cache. Decode is 32 steps, for one stream or a batch, from an empty cache
or a deep one. Each side takes its tokens from the host and brings log-probabilities back. Where hwrt's
weights are quantised, PyTorch has the same values in bfloat16.

It prints a Markdown table row by row, and exits with status 1 if the two sides disagree on the numbers.
"""

import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import anyio
import numpy as np
import torch
from gpu_peer import Peer

import hwrt
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.engine.decoder import MAX_ROWS, Chunk, Decoder, DecoderLayout
from hwrt.llm.engine.pages import PAGE_SIZE, CachedSequence, pages_for
from hwrt.observe import Profile

LEAST_CORRELATION = 0.99
DISTINCT_ROWS = 1021
"""A quantised matrix is drawn from so many random rows, as quantising all of it would take minutes."""


class Workload(NamedTuple):
    """`steps` decode steps of `streams` sequences with `depth` cached tokens. With no steps, a prefill."""

    depth: int
    streams: int = 1
    steps: int = 32
    times_bricks: bool = False

    def __str__(self) -> str:
        if not self.steps:
            return f"prefill of {self.depth:,}"
        return f"decode, {self.streams} × depth {self.depth:,}{', each brick timed' * self.times_bricks}"

    @property
    def context(self) -> int:
        return pages_for(self.depth + self.steps) * PAGE_SIZE


class Figures(NamedTuple):
    ours: float
    """Tokens a second, summed over the streams."""
    peer: float
    correlation: float
    """Between the two sides' log-probabilities after the last step, for the stream that agrees least."""
    weight_bytes_per_s: float
    """How fast hwrt's decode steps read the weights."""


def llama(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int, tied: bool
) -> Llama:
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    return Llama.model_validate(
        sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}
    )


SHAPES = {
    "SmolLM2-360M": llama(960, 2560, 32, 15, 5, 49152, tied=True),
    "Llama-3-8B": llama(4096, 14336, 32, 32, 8, 128256, tied=False),
}
PREFILL, DECODE, TIMED = Workload(512, steps=0), Workload(0), Workload(0, times_bricks=True)
DEEP_AND_BATCHED = (Workload(4000), Workload(2000, streams=8), Workload(2000, streams=32))
RUNS = (
    ("SmolLM2-360M", "bfloat16", (PREFILL, DECODE, TIMED)),
    ("Llama-3-8B", "q4_k_m", (PREFILL, DECODE, *DEEP_AND_BATCHED)),
    ("Llama-3-8B", "bfloat16", (PREFILL, DECODE, TIMED, *DEEP_AND_BATCHED)),
    ("Llama-3-8B", "q8_0", (PREFILL, DECODE)),
)


def dtype_of(name: str, weights: str) -> str:
    """Q4_K_M keeps the head, and the values and down projection of half of the layers, in Q6_K."""
    if weights != "q4_k_m":
        return weights
    is_finer = name == HEAD or (("v_proj" in name or "down_proj" in name) and int(name.split(".")[2]) % 2)
    return "q6_k" if is_finer else "q4_k"


async def random_weights(
    rt: hwrt.Runtime, shape: Llama, weights: str, device: str, peer_device: str
) -> tuple[dict[str, hwrt.Tensor], dict[str, Any]]:
    """The same values as hwrt's tensors and as PyTorch's."""
    torch.manual_seed(0)
    rng, ours, theirs = np.random.default_rng(0), dict[str, hwrt.Tensor](), dict[str, Any]()
    rows: dict[tuple[int, str], tuple[hwrt.Array, Any]] = {}
    for name, size in shape.weight_shapes():
        width, dtype = size[-1], dtype_of(name, weights)
        if name == HEAD and shape.tie_word_embeddings:
            ours[name], theirs[name] = ours[EMBEDDING], theirs[EMBEDDING]
            continue
        if len(size) == 1:
            theirs[name] = torch.ones(size, dtype=torch.bfloat16, device=peer_device)
            values = theirs[name].float()
        elif dtype == "bfloat16":
            values = theirs[name] = torch.randn(size, dtype=torch.bfloat16, device=peer_device) * width**-0.5
        else:
            if (width, dtype) not in rows:
                blocks = hwrt.convert(rng.standard_normal((DISTINCT_ROWS, width)) * width**-0.5, dtype)
                floats = torch.from_numpy(hwrt.convert(blocks, "float32")).bfloat16().to(peer_device)
                rows[width, dtype] = blocks, floats
            (blocks, floats), drawn = rows[width, dtype], rng.integers(DISTINCT_ROWS, size=size[0])
            # NumPy gathers rows of bytes many times faster than rows of records.
            values = blocks.view(np.uint8)[drawn].view(blocks.dtype)
            theirs[name] = floats[torch.from_numpy(drawn).to(peer_device)]
        ours[name] = await rt.put(values, device=device)
    return ours, theirs


async def fill(decoder: Decoder, sequence: CachedSequence, tokens: list[int]) -> Any:
    """Prefill in chunks, as `generate` does, and return the last token's log-probabilities."""
    for start in range(0, len(tokens), MAX_ROWS):
        wanted = int(start + MAX_ROWS >= len(tokens))
        table = await decoder.step([Chunk(sequence, tokens[start : start + MAX_ROWS], wanted, "benchmark")])
    return table


async def in_turns(
    ours: Callable[[], Awaitable[Any]], theirs: Callable[[], Any], rounds: int
) -> tuple[list[float], list[Any]]:
    """Each side's median seconds after one round of warming up, and its last result."""
    turns = []
    for _ in range(1 + rounds):
        start, our_table = time.perf_counter(), await ours()
        middle, their_table = time.perf_counter(), theirs()
        turns.append((middle - start, time.perf_counter() - middle))
    return [statistics.median(side) for side in zip(*turns[1:], strict=True)], [our_table, their_table]


async def measure(decoder: Decoder, peer: Peer, work: Workload, rounds: int) -> tuple[float, float, float]:
    """Each side's seconds, and their correlation.

    Only the first and the last stream get a real prompt and are compared. The others attend to whatever
    their pages hold, which takes the same time.
    """
    draw, vocabulary = random.Random(0), range(peer.shape.vocab_size)
    prompts = {stream: draw.choices(vocabulary, k=work.depth) for stream in {0, work.streams - 1}}
    steps = [[draw.choices(vocabulary) for _ in range(work.streams)] for _ in range(work.steps)]
    sequences = [await decoder.pages.reserve(work.context) for _ in range(work.streams)]
    cache = peer.new_cache(work.streams, work.context)
    peer_step = peer.program(cache, 1 if steps else work.depth)
    if steps and work.depth:
        for stream, prompt in prompts.items():
            await fill(decoder, sequences[stream], prompt)
            peer.fill(cache, stream, prompt)

    async def ours() -> Any:
        for sequence in sequences:
            sequence.num_computed = work.depth if steps else 0
        if not steps:
            return await fill(decoder, sequences[0], prompts[0])
        for tokens in steps:
            table = await decoder.step(
                [
                    Chunk(sequence, new, 1, "benchmark")
                    for sequence, new in zip(sequences, tokens, strict=True)
                ]
            )
        return table

    def theirs() -> Any:
        if not steps:
            return peer_step([prompts[0]], 0)
        for index, tokens in enumerate(steps):
            table = peer_step(tokens, work.depth + index)
        return table

    with decoder.program.attach(Profile()) if work.times_bricks else nullcontext():
        (our_s, peer_s), (our_table, their_table) = await in_turns(ours, theirs, rounds)
    for sequence in sequences:
        decoder.pages.release(sequence)
    correlations = [np.corrcoef(our_table[stream], their_table[stream])[0, 1] for stream in prompts]
    return our_s, peer_s, float(np.min(correlations))


async def compare(
    rt: hwrt.Runtime,
    shape: Llama,
    weights: str,
    workloads: Sequence[Workload],
    device: str = "cuda",
    peer_device: str = "cuda",
    rounds: int = 3,
) -> AsyncIterator[tuple[Workload, Figures]]:
    """Load one model on both sides, and measure each workload on it."""
    tensors, peer_weights = await random_weights(rt, shape, weights, device, peer_device)
    read_each_step = sum(tensor.spec.nbytes for name, tensor in tensors.items() if name != EMBEDDING)
    tensors |= {name: await rt.put(array, device=device) for name, array in shape.computed_weights().items()}
    context = max(work.context for work in workloads)
    cache_tokens = max(work.context * work.streams for work in workloads)
    layout = DecoderLayout(shape, context, cache_tokens, hwrt.DType.of("float16"))
    _, homes = await layout.place(rt, tensors, device)
    decoder = await Decoder.build(rt, layout, tensors, homes, fallback=False)
    await decoder.warm()
    peer = Peer(shape, peer_weights, peer_device)
    for work in workloads:
        our_s, peer_s, correlation = await measure(decoder, peer, work, rounds)
        tokens = work.streams * work.steps or work.depth
        yield work, Figures(tokens / our_s, tokens / peer_s, correlation, work.steps * read_each_step / our_s)
    for tensor in decoder.tensors:
        await rt.free(tensor)


def measured_bandwidth() -> float:
    """Bytes a second, for the faster of a sum and a copy."""
    source, rates = torch.ones(1 << 28, device="cuda"), []
    target = torch.empty_like(source)
    for passes, work in ((1, source.sum), (2, lambda: target.copy_(source))) * 2:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            work()
        torch.cuda.synchronize()
        rates.append(20 * passes * source.nbytes / (time.perf_counter() - start))
    return float(max(rates))


def fitted(shape: Llama, workloads: Sequence[Workload]) -> Llama:
    """The shape with as many layers as leave room for the weights and the caches of both sides."""
    torch.cuda.empty_cache()
    cache_tokens = max(work.context * work.streams for work in workloads)
    while shape.num_hidden_layers > 1:
        values = sum(int(np.prod(size)) for _, size in shape.weight_shapes())
        values += 2 * cache_tokens * shape.num_hidden_layers * shape.kv_heads * shape.head_size
        if 2 * 2.4 * values <= torch.cuda.mem_get_info()[0]:
            break
        shape = shape.model_copy(update={"num_hidden_layers": shape.num_hidden_layers // 2})
    return shape


async def main() -> bool:
    if not torch.cuda.is_available():
        raise SystemExit("This needs an NVIDIA GPU, and a PyTorch that is built for CUDA.")
    # A sampled check would put a float64 reference into the time of a step.
    async with hwrt.Runtime(hwrt.Config.load(checks={"assertions": "off", "shadow_rate": 0})) as rt:
        has, bandwidth, agree = rt.device("cuda:0").capabilities, measured_bandwidth(), True
        print(f"{has.name}, {bandwidth / 1e9:,.0f} GB/s measured; PyTorch {torch.__version__}")
        print(f"Features: {', '.join(sorted(has.features))}\n")
        print("| model | work | hwrt, tokens/s | PyTorch | ratio | share of the bandwidth | correlation |")
        print("|---|---|---|---|---|---|---|")
        for name, weights, workloads in RUNS:
            shape = fitted(SHAPES[name], workloads)
            async for work, (ours, peer, correlation, read) in compare(rt, shape, weights, workloads):
                rates = f"{ours:,.0f} | {peer:,.0f} | {ours / peer:.2f}"
                share = f"{read / bandwidth:.2f}" if read else ""
                model = f"{name}, {shape.num_hidden_layers} layers, {weights}"
                print(f"| {model} | {work} | {rates} | {share} | {correlation:.4f} |", flush=True)
                agree &= correlation >= LEAST_CORRELATION
    return agree


if __name__ == "__main__":
    sys.exit(not anyio.run(main))
