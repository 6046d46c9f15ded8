#!/usr/bin/env python3
"""Embed single sentences for many concurrent callers, against ONNX Runtime behind `asyncio.to_thread`.

    embedding.py [--callers 32] [--rounds 5] [--seconds 2] [--threads N] [--long 4000]

Both sides run all-MiniLM-L6-v2 in float32 on the same number of threads, and both tokenise, pool and
normalise. ONNX Runtime is tried in each way of dividing the threads, and the fastest counts. Then it times
a short call beside a call of thousands of texts, and beside a long prompt of a language model.
It exits with status 1 if the ratio misses its target.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
from concurrency import question, timer
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

import hwrt
from hwrt.hardware import host_cores, processor_name
from hwrt.llm import Model

MODEL, PEER = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 1.2
PROSE = (
    "the ferry left the harbour before dawn, and nobody on the quay could say when it would return. "
    "A late invoice, an unusual timetable and three misplaced parcels kept the clerks busy until noon"
)

Embed = Callable[[str], Awaitable[hwrt.Array]]


def sentences(count: int) -> list[str]:
    """From 3 to 60 words, and most of them near 15."""
    draw, words = random.Random(0), PROSE.split()
    lengths = (min(max(round(draw.lognormvariate(2.7, 0.6)), 3), 60) for _ in range(count))
    return [" ".join(draw.choices(words, k=length)) for length in lengths]


def peer(path: str, intra: int, workers: int) -> Embed:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = intra, 1
    options.add_session_config_entry("session.force_spinning_stop", "1")  # An idle session takes no core.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(PEER, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    executor, dtypes = ThreadPoolExecutor(workers), {each.name: each.type for each in session.get_inputs()}

    def embed(text: str) -> hwrt.Array:
        ids = np.array([tokenizer.encode_batch_fast([text])[0].ids], dtypes["input_ids"][7:-1])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        pooled = session.run(None, inputs)[0].mean(1)
        unit: hwrt.Array = pooled / np.linalg.norm(pooled)
        return unit

    async def behind_a_thread(text: str) -> hwrt.Array:
        asyncio.get_running_loop().set_default_executor(executor)
        return await asyncio.to_thread(embed, text)

    return behind_a_thread


def peers(threads: int, callers: int, scratch: Path) -> dict[str, Embed]:
    """The published file and what the optimiser for transformers makes of it, in three ways each."""
    files = {
        "as published": hf_hub_download(PEER, "onnx/model.onnx"),
        "optimised": str(scratch / "fused.onnx"),
    }
    optimize_model(files["as published"], "bert", opt_level=0).save_model_to_file(files["optimised"])
    ways = dict.fromkeys([(1, threads), (threads, 1), (1, callers)])
    return {
        f"{title}, {workers} calls at once × {intra} threads": peer(path, intra, workers)
        for (title, path), (intra, workers) in itertools.product(files.items(), ways)
    }


async def rate(embed: Embed, texts: Sequence[str], callers: int) -> float:
    """Sentences a second. Each caller sends its next when it has the answer to its last."""
    unsent = iter(texts)

    async def call() -> None:
        for text in unsent:
            await embed(text)

    start = time.perf_counter()
    await asyncio.gather(*(call() for _ in range(callers)))
    return len(texts) / (time.perf_counter() - start)


async def compare(model: Model, args: argparse.Namespace, scratch: Path) -> float:
    async def ours(text: str) -> hwrt.Array:
        return await model.embed([text])

    tries, found = sentences(200), peers(args.threads, args.callers, scratch)
    rates = {}
    for title, embed in found.items():
        for text in tries[:8]:
            np.testing.assert_allclose(await embed(text), await ours(text), atol=1e-4)
        rates[title] = max([await rate(embed, tries, args.callers) for _ in range(2)])
        print(f"ONNX Runtime, {title:48} {rates[title]:6.0f} sentences/s", flush=True)
    best = max(rates, key=rates.__getitem__)
    texts = sentences(int(rates[best] * args.seconds))
    counts = (await model.encode(texts)).token_counts
    print(
        f"{len(texts):,} sentences of {min(counts)} to {max(counts)} tokens, {np.mean(counts):.1f} on average"
    )

    rounds, lateness = [], {"hwrt": list[float](), "ONNX Runtime": list[float]()}
    for _ in range(args.rounds):
        pair = []
        for side, embed in zip(lateness, (ours, found[best]), strict=True):
            async with timer() as delays:
                pair.append(await rate(embed, texts, args.callers))
            lateness[side] += delays
        rounds.append(pair)
    ratios = [first / second for first, second in rounds]
    ratio = statistics.median_low(ratios)
    first, second = rounds[ratios.index(ratio)]
    print(
        f"{args.callers} callers, hwrt ÷ ONNX Runtime at its best: {first:.0f} ÷ {second:.0f} sentences/s = "
        f"{ratio:.2f}  (rounds {min(ratios):.2f} to {max(ratios):.2f}; target {TARGET})"
    )
    for side, delays in lateness.items():
        print(
            f"The loop's timer beside {side}: "
            f"{np.percentile(delays, 99):.1f} ms late at p99, {max(delays):.1f} at worst"
        )
    return ratio


async def beside(title: str, model: Model, work: Awaitable[object]) -> None:
    """Time one short call after another until the work is done."""
    task, waits, start = asyncio.ensure_future(work), list[float](), time.perf_counter()
    while not task.done():
        await asyncio.wait([task], timeout=random.uniform(0.05, 0.15))
        sent = time.perf_counter()
        await model.embed(["How long is the wait?"])
        waits.append(1000 * (time.perf_counter() - sent))
    await task
    print(
        f"A short call {title}, over {time.perf_counter() - start:.1f} s: "
        f"{statistics.median(waits):.1f} ms at the median, {max(waits):.1f} at worst",
        flush=True,
    )


async def measure(args: argparse.Namespace, scratch: Path) -> float:
    config = hwrt.Config.load(backends={"cpu": {"threads": args.threads}})
    async with hwrt.Runtime(config) as rt:
        model = await hwrt.llm.load(rt, MODEL, device="cpu")
        ratio = await compare(model, args, scratch)
        await beside("alone", model, asyncio.sleep(1))
        await beside("beside a call of 2,000 texts", model, model.embed(sentences(2000)))
        if args.long:
            writer = await hwrt.llm.load(rt, WRITER, device="cpu", weights="q8_0")
            prompt = writer.generate(question(args.long), max_tokens=1)
            await beside(f"beside a prompt of {args.long:,} tokens for SmolLM2-135M", model, prompt)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of each side in each round")
    parser.add_argument("--threads", type=int, default=host_cores())
    parser.add_argument("--long", type=int, default=4000, help="tokens of the long prompt; 0 for none")
    args = parser.parse_args()
    print(
        f"{MODEL}, float32, {args.threads} threads of {processor_name()}, "
        f"ONNX Runtime {onnxruntime.__version__}"
    )
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(asyncio.run(measure(args, Path(scratch))) < TARGET)


if __name__ == "__main__":
    main()
