#!/usr/bin/env python3
"""Compare the hit rates of residency policies on a model's own answers and on the test text.

Each text is recorded into FOLDER, unless it is there already. They are replayed one by one, and then joined,
which changes the topic every few hundred tokens.
"""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import hwrt
from hwrt.routes import POLICIES, Lrfu, RouteWindow, replay

PROMPTS = {
    "story": "Write a long story about a lighthouse keeper who finds a message in a bottle.",
    "code": "Write a Python class for an LRU cache with a doubly linked list, "
    "with docstrings and unit tests.",
    "explanation": "Explain in detail how vaccines train the immune system.",
    "german": "Erkläre ausführlich auf Deutsch die Geschichte der Stadt Berlin.",
    "math": "A train leaves at 9:00 at 80 km/h, and another at 10:30 at 120 km/h on the same track. "
    "When and where does the second catch up? Solve it step by step, then check the result in a second way.",
    "recipe": "Give me a detailed recipe for a vegetable lasagne, with a shopping list.",
    "spanish": "Escribe en español una carta larga a un amigo sobre un viaje a Perú.",
    "sql": "Design a SQL schema for a library, and write five example queries.",
}
TEXT = Path(__file__).parent.parent / "tests/support/text.txt"
VARIANTS = [
    type(f"Lrfu without bonus, half-life {tokens}", (Lrfu,), {"bonus": 0, "half_life": tokens})
    for tokens in (8, 40, 128)
]


async def record(source: str, paths: dict[str, Path]) -> None:
    async with hwrt.Runtime() as rt:
        model = await hwrt.llm.load(rt, source, device="cpu", context=4096)
        for name, path in paths.items():
            async with model.routes(trace=4096) as recorder:
                if name in PROMPTS:
                    chat = [{"role": "user", "content": PROMPTS[name]}]
                    await model.generate(chat, max_tokens=400, temperature=0.7, seed=1)
                else:
                    await model.score(TEXT.read_text())
            assert recorder.last is not None
            recorder.last.save(path)


def joined(windows: list[RouteWindow]) -> RouteWindow:
    traces = [each.trace for each in windows if each.trace]
    columns: dict[str, Any] = {
        name: np.concatenate([each.columns[name] for each in traces]) for name in traces[0].columns
    }
    return replace(windows[0], trace=replace(traces[0], **columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--slots", type=int, nargs="+", default=[8, 12, 13, 16, 24, 30])
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    paths = {name: options.folder / f"{name}.routes" for name in (*PROMPTS, "text")}
    if missing := {name: path for name, path in paths.items() if not path.exists()}:
        asyncio.run(record(options.model, missing))

    windows = list(map(RouteWindow.load, paths.values()))
    print("Hits in percent: the mean of the texts / the texts joined.\n")
    print("| slots |", *(f"{slots} |" for slots in options.slots))
    print("|---" * (1 + len(options.slots)) + "|")
    for policy in (*POLICIES, *VARIANTS):
        *single, whole = (
            [100 * each.hit_rate for each in replay(window, [policy], options.slots)]
            for window in (*windows, joined(windows))
        )
        cells = (f"{a:.1f} / {b:.1f} |" for a, b in zip(np.mean(single, 0), whole, strict=True))
        print(f"| {policy.__name__} |", *cells, flush=True)


if __name__ == "__main__":
    main()
