#!/usr/bin/env python3
"""What assertions and per-brick timing add to decoding. It exits with status 1 if a target is missed.

Each side is its own runtime with its own copy of the model. They take turns of a few tokens, so that the
machine's moods meet all alike. A sample is rare and dear, so the ratio is of the total times, not medians.
"""

import asyncio
import sys
import time
from contextlib import AsyncExitStack

import hwrt
from hwrt.observe import Profile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, TOKENS = 600, 8
OFF = {"assertions": "off", "shadow_rate": 0}
SIDES = {
    "all off": (OFF, None),
    "all off, again": (OFF, None),
    "default assertions": ({"shadow_rate": 0}, 1.02),
    "default assertions and shadow checks": ({}, 1.02),
    "per-brick timing": (OFF, 1.05),
}


async def main() -> bool:
    async with AsyncExitStack() as stack:
        models, seconds = {}, dict.fromkeys(SIDES, 0.0)
        for name, (checks, _) in SIDES.items():
            rt = await stack.enter_async_context(hwrt.Runtime(hwrt.Config(checks=checks)))
            models[name] = await hwrt.llm.load(
                rt, MODEL, device="cpu", weights="q8_0", context=2048, progress=False
            )
        models["per-brick timing"].program.attach(Profile())
        names = list(SIDES)
        for turn in range(-1, TURNS):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                start = time.perf_counter()
                await models[name].next_logprobs(range(100, 100 + TOKENS), decoded=TOKENS)
                seconds[name] += (time.perf_counter() - start) * (turn >= 0)

    met = True
    for name, (_, limit) in SIDES.items():
        ratio = 2 * seconds[name] / (seconds["all off"] + seconds["all off, again"])
        met &= limit is None or ratio <= limit
        verdict = "" if limit is None else f", limit {limit}{'  MISSED' * (ratio > limit)}"
        print(f"{name:38}{TURNS * TOKENS / seconds[name]:7.1f} tokens/s, {ratio:.3f}× the time{verdict}")
    return met


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
