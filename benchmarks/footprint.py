#!/usr/bin/env python3
"""Measure peak memory and start-up time against their limits, each in fresh processes. Linux only.

Memory: the peak resident size while a model loads, answers a prompt of 512 tokens and scores it.
The limit is 1.3 × the weights as held, plus the pages of the KV cache that were used, plus 250 MB.
Start-up: importing hwrt and opening a runtime, less importing the core dependencies.
It exits with status 1 if a figure is over its limit.
"""

import compileall
import importlib
import json
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import anyio

import hwrt

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
SETUPS = (("cpu", "q8_0"), ("cpu", "bfloat16"), ("cpu", "float32"), ("simd", "bfloat16"))
PROMPT, ANSWER = 512, 32

TIMED = "import time; start = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"
DEPENDENCIES = (
    "import anyio, ml_dtypes, numpy, platformdirs, pluggy, rich, typer; from pydantic import BaseModel, Field"
)
OPENING = """
import anyio, hwrt
async def main():
    async with hwrt.Runtime():
        pass
anyio.run(main)
"""


async def exercise(name: str, device: str, weights: str) -> dict[str, float]:
    async with hwrt.Runtime() as rt:
        model = await hwrt.llm.load(rt, name, device=device, weights=weights, progress=False)
        prompt = list(range(100, 100 + PROMPT))
        await model.generate(prompt, max_tokens=ANSWER, ignore_eos=True)
        await model.score(prompt)
        tensors = model.decoder.tensors
        cache = sum(tensor.memory.size for tensor in tensors if tensor.spec.ndim == 4)
        return {
            "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "weights": sum(tensor.memory.size for tensor in tensors) - cache,
            "cache": cache * (2 * PROMPT + ANSWER) / model.context,  # The answer's pages are kept.
        }


def output_of(*arguments: str) -> str:
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    missed = False
    for name in MODELS:
        for device, weights in SETUPS:
            mb = {
                key: size / 1e6
                for key, size in json.loads(output_of(__file__, name, device, weights)).items()
            }
            limit = 1.3 * mb["weights"] + mb["cache"] + 250
            missed |= mb["peak"] > limit
            print(
                f"{name} {device:4} {weights:8} weights {mb['weights']:5.0f} MB, "
                f"peak {mb['peak']:5.0f} MB, limit {limit:5.0f} MB: {mb['peak'] / limit:.2f} of it"
            )

    # pip compiles what it installs to bytecode, but not a checkout that it installs as editable.
    for package in ("hwrt", "hwrt_cpu", "hwrt_cuda", "hwrt_simd"):
        compileall.compile_dir(Path(str(importlib.import_module(package).__file__)).parent, quiet=1)
    turns = [
        [float(output_of("-c", TIMED.format(code))) for code in (OPENING, DEPENDENCIES)] for _ in range(11)
    ]
    extra = statistics.median(opening - dependencies for opening, dependencies in turns)
    base = statistics.median(dependencies for _, dependencies in turns)
    print(f"start-up: {extra:.2f} s more than the {base:.2f} s of the core dependencies; limit 0.30 s")
    sys.exit(missed or extra > 0.3)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(anyio.run(lambda: exercise(*sys.argv[1:]))))
    else:
        main()
