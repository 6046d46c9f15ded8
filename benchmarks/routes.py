#!/usr/bin/env python3
"""What recording routes adds to decoding. It exits with status 1 if the target is missed.

One model decodes the same tokens armed and disarmed, in short turns, so that the machine's moods meet both
alike. A ratio is the median of the turns' ratios. Arming and reading are not timed.
"""

import asyncio
import contextlib
import statistics
import sys
import time

import hwrt

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TURNS, TOKENS, LIMIT = 120, 8, 1.02


async def main() -> bool:
    async with hwrt.Runtime(hwrt.Config(checks={"assertions": "off", "shadow_rate": 0})) as rt:
        model = await hwrt.llm.load(rt, MODEL, device="cpu", weights="q8_0", context=2048, progress=False)
        sides = {
            "disarmed": contextlib.nullcontext,
            "disarmed, again": contextlib.nullcontext,
            "counts": model.routes,
            "counts and trace": lambda: model.routes(trace=TOKENS),
        }
        names, seconds = list(sides), {name: list[float]() for name in sides}
        for turn in range(TURNS):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                async with sides[name]() as recorder:
                    start = time.perf_counter()
                    await model.next_logprobs(range(100 + turn, 100 + turn + TOKENS), decoded=TOKENS)
                    seconds[name].append(time.perf_counter() - start)
                if recorder and recorder.last.rows != TOKENS:
                    raise SystemExit(f"{recorder.last.rows} tokens were recorded, not {TOKENS}")

    ratios = {
        name: statistics.median(own / plain for own, plain in zip(times, seconds["disarmed"], strict=True))
        for name, times in seconds.items()
    }
    for name, ratio in ratios.items():
        rate = TOKENS / statistics.median(seconds[name])
        print(f"{name:20}{rate:7.1f} tokens/s, {ratio:.3f}× the time{'  MISSED' * (ratio > LIMIT)}")
    return max(ratios.values()) <= LIMIT


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
