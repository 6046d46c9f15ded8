#!/usr/bin/env python3
"""Time a mixture with half of its experts on `cuda`, beside all of them on `cpu` and all on `cuda`.

It prints a Markdown table. Without a model it writes one of random weights, with OLMoE's widths and a few
layers. Random weights and tokens route almost uniformly, so about half of the routes hit. Text hits more.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import anyio
import numpy as np
import random_gguf

import hwrt
from hwrt.llm import ExpertTraffic, Model, load


class Figures(NamedTuple):
    """Tokens a second, and what tells that each setting computed the same."""

    prefill: float
    decode: float
    logprobs: list[float]
    """Of the prompt."""
    traffic: ExpertTraffic | None


async def measure(model: Model, prompt_tokens: int, steps: int) -> Figures:
    """The better of two rounds, each with a prompt of its own."""
    prefill = decode = 0.0
    for seed in range(2):
        prompt = np.random.default_rng(seed).integers(4, 256, prompt_tokens).tolist()
        start = time.perf_counter()
        await model.generate(prompt, max_tokens=1, ignore_eos=True)
        middle = time.perf_counter()
        await model.generate(prompt[-1:], max_tokens=steps, ignore_eos=True, temperature=1, seed=seed)
        prefill = max(prefill, prompt_tokens / (middle - start))
        decode = max(decode, steps / (time.perf_counter() - middle))
    experts, scored = model.activity().experts, await model.score(prompt[:32])
    return Figures(prefill, decode, list(scored.logprobs), experts.decode if experts else None)


async def compare(rt: hwrt.Runtime, path: Path, prompt_tokens: int, steps: int) -> dict[str, Figures]:
    found, context = {}, max(prompt_tokens, steps) + 16

    async def run(title: str, device: str, expert_memory: int | None = None) -> int:
        model = await load(rt, path, device=device, context=context, expert_memory=expert_memory)
        async with model.routes() as recorder:
            await model.score([4, 5])
        found[title] = await measure(model, prompt_tokens, steps)
        await model.close()
        assert recorder.last is not None
        return sum(router.experts * router.expert_bytes for router in recorder.last.routers.values())

    total = await run("all on `cpu`", "cpu")
    await run("half on `cuda`", "cuda", total // 2)
    await run("all on `cuda`", "cuda")
    return found


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a mixture of experts that fits the GPU")
    path = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        path = path or random_gguf.write("olmoe-q8_0", Path(folder))
        async with hwrt.Runtime(hwrt.Config(packed_cache_size=0)) as rt:
            found = await compare(rt, path, 512, 128)
    print("| experts | prefill, tokens/s | decode, tokens/s | hits | MB admitted a token | correlation |")
    print("|---|---|---|---|---|---|")
    correlations = np.corrcoef([each.logprobs for each in found.values()])[0]
    for (title, (prefill, decode, _, traffic)), correlation in zip(found.items(), correlations, strict=True):
        cached = (
            f"{traffic.hit_rate:.0%} | {traffic.bytes_read / traffic.tokens / 1e6:.1f}" if traffic else "|"
        )
        print(f"| {title} | {prefill:,.0f} | {decode:,.1f} | {cached} | {correlation:.4f} |")
    return bool(correlations.min() > 0.98)


if __name__ == "__main__":
    raise SystemExit(not anyio.run(main))
