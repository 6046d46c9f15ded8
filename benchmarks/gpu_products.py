#!/usr/bin/env python3
"""Time a dense feed-forward layer and one of experts on `cuda`, in each format of weights.

It prints a Markdown table. Times are the GPU's own, with each brick timed. The rates count the weights
that a run has to read, and the operations that it has to do.
"""

from typing import Any, NamedTuple

import anyio
import numpy as np

import hwrt
from hwrt import bricks
from hwrt.observe import Profile

FORMATS = ("float16", "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k")


class Shape(NamedTuple):
    width: int
    inner: int
    experts: int = 1
    k: int = 1


SHAPES = {"Llama-3-8B": Shape(4096, 14336), "Qwen3-30B-A3B": Shape(2048, 768, experts=128, k=8)}


async def measure(rt: hwrt.Runtime, shape: Shape, dtype: str, rows: int, runs: int = 20) -> list[float]:
    """Microseconds, bytes a second and operations a second. Each run has routes of its own."""
    random, is_dense = np.random.default_rng(0), shape.experts == 1

    async def weight(outputs: int, inputs: int) -> hwrt.Tensor:
        row = hwrt.convert(random.standard_normal(inputs) * inputs**-0.5, dtype)
        leading = (outputs,) if is_dense else (shape.experts, outputs)
        return await rt.put(np.tile(row, (*leading, 1)), device="cuda")

    sizes = (shape.inner, shape.width)
    weights = [await weight(*each) for each in (sizes, sizes, sizes[::-1])]

    def layer(x: Any, logits: Any) -> Any:
        if is_dense:
            return bricks.GatedFeedForward()(x, *weights)
        return bricks.ExpertFeedForward()(x, *bricks.TopKRouter(shape.k)(logits), *weights)

    x = random.standard_normal((rows, shape.width), np.float32)
    logits = random.standard_normal((runs, rows, shape.experts), np.float32)
    program, profile = await rt.capture(layer, x, logits[0], device="cuda"), Profile()
    with program.attach(profile):
        for each in logits:
            await rt.run(program, x, each)
    microseconds = sum(step.measured_us for step in profile.steps)
    chosen = np.mean([len(np.unique(np.argsort(-each)[:, : shape.k])) for each in logits])
    read = sum(each.spec.nbytes for each in weights) * float(chosen) / shape.experts
    for tensor in weights:
        await rt.free(tensor)
    operations = 6 * rows * shape.k * shape.width * shape.inner
    return [microseconds, 1e6 * read / microseconds, 1e6 * operations / microseconds]


async def main() -> None:
    async with hwrt.Runtime() as rt:
        print("| layer | weights | rows | µs | GB/s | TFLOP/s |\n|---|---|---|---|---|---|")
        for name, shape in SHAPES.items():
            for dtype in FORMATS:
                for rows in (1, 256):
                    us, read, operations = await measure(rt, shape, dtype, rows)
                    rates = f"{read / 1e9:,.0f} | {operations / 1e12:.1f}"
                    print(f"| {name} | {dtype} | {rows} | {us:,.1f} | {rates} |", flush=True)


if __name__ == "__main__":
    anyio.run(main)
