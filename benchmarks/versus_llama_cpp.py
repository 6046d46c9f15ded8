#!/usr/bin/env python3
"""Time hwrt and llama.cpp in turns, on the same Q8_0 weights and threads, and print the ratios.

    versus_llama_cpp.py [MODEL] [--rounds 5] [--prompt 512] [--generate 128] [--depth 0] [--streams 1]

Each turn is a fresh process. A ratio is taken within each round, and the median round is shown, so a
machine whose speed drifts favours neither. It exits with status 1 if a ratio is below its target.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import hwrt
from hwrt.hardware import host_cores, processor_name
from hwrt.llm.hub import locate

HERE = Path(__file__).parent

# What is compared: its title, hwrt's figure, whose figure it is divided by, and the least ratio.
ROWS = (
    ("prefill ÷ llama.cpp", "prefill", ("peer", "prefill"), 1.0),
    ("decode ÷ llama.cpp", "decode", ("peer", "decode"), 1.0),
    ("generate ÷ decode", "generate", ("hwrt", "decode"), 0.85),
)


def figures(*command: object, **environment: str) -> dict[str, Any]:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise SystemExit(done.stderr)
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=host_cores())
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has llama-cpp-python")
    work = {"prompt": 512, "generate": 128, "depth": 0, "streams": 1}
    for name, default in work.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    flags = [f"--{name}={getattr(args, name)}" for name in work]

    folder = locate(args.model, None, hwrt.Config.load(), progress=True)
    ours = (sys.executable, "-m", "hwrt", "bench", folder, "--device=cpu", "--weights=q8_0", "--json", *flags)
    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        subprocess.run([sys.executable, HERE / "make_gguf.py", folder, gguf, "q8_0"], check=True)
        theirs = (args.peer_python, HERE / "peer_speed.py", gguf, f"--threads={args.threads}", *flags)
        rounds = [
            {"hwrt": figures(*ours, HWRT_BACKENDS__CPU__THREADS=str(args.threads)), "peer": figures(*theirs)}
            for _ in range(args.rounds)
        ]

    print(f"{args.model}, Q8_0, {args.threads} threads of {processor_name()}")
    print(f"llama.cpp: {rounds[0]['peer']['build']}")
    missed = False
    for title, figure, (side, other), target in ROWS:
        pairs = sorted(
            (
                (turn["hwrt"][f"{figure}_tokens_per_s"], turn[side][f"{other}_tokens_per_s"])
                for turn in rounds
            ),
            key=lambda p: p[0] / p[1],
        )
        ratios = [a / b for a, b in pairs]
        ratio, (a, b) = statistics.median_low(ratios), pairs[(len(pairs) - 1) // 2]
        missed |= ratio < target
        spread = f"rounds {ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{title:20} {a:7.1f} ÷ {b:7.1f} tokens/s = {ratio:.2f}  ({spread}; target {target:.2f})")
    sys.exit(missed)


if __name__ == "__main__":
    main()
