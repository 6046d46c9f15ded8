#!/usr/bin/env python3
"""Time llama.cpp on a GGUF file and print the figures that `hwrt bench --json` prints.

    peer_speed.py FILE.gguf [--prompt 512] [--generate 128] [--depth 0] [--streams 1]

Prefill is one prompt into an empty cache, with logits for its last token. Decode feeds random
tokens, one a stream a step, after `depth` cached tokens, and sums over the streams. Each figure is
the median of the repeats, for the faster of llama.cpp's two attention paths.
Needs llama-cpp-python, which pip compiles for this processor.
"""

import argparse
import json
import os
import random
import statistics
import time
from contextlib import closing
from typing import Any

import llama_cpp as llama

Row = tuple[int, int, bool]  # stream, position, wants logits
BATCH_ROWS = 2048


def timed(context: llama.llama_context_p, steps: list[list[Row]]) -> float:
    """Seconds that llama.cpp spends on the steps, without the Python that fills each batch."""
    batch = llama.llama_batch_init(BATCH_ROWS, 0, 1)
    seconds = 0.0
    for rows in steps:
        batch.n_tokens = len(rows)
        for i, (stream, position, wants_logits) in enumerate(rows):
            batch.token[i] = random.randrange(100, 32_000)
            batch.pos[i] = position
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = stream
            batch.logits[i] = wants_logits
        start = time.perf_counter()
        if status := llama.llama_decode(context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        llama.llama_synchronize(context)
        seconds += time.perf_counter() - start
    llama.llama_batch_free(batch)
    return seconds


def prompt_steps(stream: int, length: int) -> list[list[Row]]:
    rows = [(stream, position, position == length - 1) for position in range(length)]
    return [rows[start : start + BATCH_ROWS] for start in range(0, length, BATCH_ROWS)]


def load(file: str) -> llama.llama_model_p:
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
    if not model:
        raise SystemExit(f"llama.cpp cannot load {file}")
    return model


class Timer:
    """One context of a model. `prefill` and `decode` do their work once, and return tokens a second."""

    def __init__(self, model: llama.llama_model_p, work: Any, threads: int, flash: int) -> None:
        """`work` has `prompt`, `generate`, `depth` and `streams`."""
        params = llama.llama_context_default_params()
        params.n_ctx = max(work.prompt, work.depth + work.generate) * work.streams
        params.n_seq_max = work.streams
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = flash
        self._work, self._context = work, llama.llama_init_from_model(model, params)
        self._memory, self._is_filled = llama.llama_get_memory(self._context), False
        timed(self._context, prompt_steps(0, 8))

    def prefill(self) -> float:
        llama.llama_memory_clear(self._memory, False)
        self._is_filled = False
        count: int = self._work.prompt
        return count / timed(self._context, prompt_steps(0, count))

    def decode(self) -> float:
        work, streams = self._work, range(self._work.streams)
        # A recurrent state cannot be taken back to an earlier token.
        if not (
            work.depth and self._is_filled and llama.llama_memory_seq_rm(self._memory, -1, work.depth, -1)
        ):
            llama.llama_memory_clear(self._memory, False)
            for stream in streams:
                timed(self._context, prompt_steps(stream, work.depth))
            self._is_filled = True
        steps = [[(stream, work.depth + i, True) for stream in streams] for i in range(work.generate)]
        return len(steps) * len(streams) / timed(self._context, steps)

    def close(self) -> None:
        llama.llama_free(self._context)


def measure(model: llama.llama_model_p, args: argparse.Namespace, flash: int) -> tuple[float, ...]:
    with closing(Timer(model, args, args.threads, flash)) as timer:
        return tuple(
            statistics.median(work() for _ in range(args.repeat)) for work in (timer.prefill, timer.decode)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    threads = len(os.sched_getaffinity(0))
    defaults = {"prompt": 512, "generate": 128, "depth": 0, "streams": 1, "repeat": 3, "threads": threads}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    model = load(args.file)
    prefill, decode = zip(*(measure(model, args, flash) for flash in (0, 1)), strict=True)
    figures = {
        "prefill_tokens_per_s": round(max(prefill), 1),
        "decode_tokens_per_s": round(max(decode), 1),
        "build": llama.llama_print_system_info().decode().strip(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
