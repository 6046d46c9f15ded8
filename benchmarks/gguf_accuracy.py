#!/usr/bin/env python3
"""Compare hwrt with llama.cpp on the same GGUF files: their token ids, and their distance from transformers.

    gguf_accuracy.py [MODEL-TYPE ...] [--folder build/gguf]

A distance is the mean absolute difference in log-probability from the original weights in float32, over
two texts. The ids are those of this repository's pages and Python files, and of random strings.
It exits with status 1 if an id differs, or if hwrt's distance is over 1.15 × llama.cpp's.
"""

import argparse
import functools
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics

import anyio
import make_gguf
import numpy as np
import torch
import transformers
from llama_cpp import Llama

import hwrt
from hwrt.hardware import host_cores, processor_name
from hwrt.llm import Score
from hwrt.llm.hub import locate

ROOT = Path(__file__).parents[1]
SCORED = ((ROOT / "tests/support/text.txt").read_text(encoding="utf-8"), topics["execmodel"][:2400])
CONTEXT, LIMIT = 1024, 1.15
FRAGMENTS = (
    *"aZ'sT 0123\t\r\n.,/<|>é\u0301潮한ж🌊\u00a0\x00\x04",
    "  ",
    "'ll",
    "<|im_end|>",
    "<|end_of_text|>",
)


def tokenised_texts() -> list[str]:
    files = [*ROOT.glob("docs/*.md"), *ROOT.glob("hwrt/llm/**/*.py")]
    dice = random.Random(0)
    drawn = ["".join(dice.choices(FRAGMENTS, k=40)) for _ in range(500)]
    return [*SCORED, *(file.read_text(encoding="utf-8") for file in files), *drawn]


def chosen(logits: np.ndarray, tokens: list[int]) -> np.ndarray:
    table = torch.from_numpy(logits[: len(tokens) - 1]).log_softmax(-1).numpy()
    return np.asarray(table[np.arange(len(table)), tokens[1:]])


@functools.cache
def by_transformers(model: str, *sequences: tuple[int, ...]) -> np.ndarray:
    folder = locate(model, None, hwrt.Config.load(), progress=True)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return np.concatenate(
            [chosen(original(torch.tensor([ids])).logits[0].numpy(), list(ids)) for ids in sequences]
        )


def by_llama_cpp(path: Path, scores: list[Score], texts: list[str]) -> tuple[np.ndarray, list[list[int]]]:
    threads, logprobs = host_cores(), []
    peer = Llama(
        str(path), n_ctx=CONTEXT, logits_all=True, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    for score in scores:
        peer.reset()
        peer.eval(score.tokens)
        logprobs.append(chosen(peer.scores, score.tokens))
    return np.concatenate(logprobs), [peer.tokenize(text.encode(), special=True) for text in texts]


async def by_hwrt(path: Path, texts: list[str]) -> tuple[list[Score], list[list[int]]]:
    async with hwrt.Runtime(hwrt.Config.load().model_copy(update={"packed_cache_size": 0})) as rt:
        model = await hwrt.llm.load(rt, path, device="cpu", context=CONTEXT, progress=False)
        return [await model.score(text) for text in SCORED], [await model.tokenize(text) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=make_gguf.COMPARED)
    parser.add_argument("--folder", type=Path, default=make_gguf.FOLDER, help="where the files are kept")
    args, texts, missed = parser.parse_args(), tokenised_texts(), False
    print(processor_name())
    for name in args.names:
        path = make_gguf.provide(name, args.folder)
        scores, our_ids = anyio.run(by_hwrt, path, texts)
        peer_logprobs, peer_ids = by_llama_cpp(path, scores, texts)
        exact = by_transformers(make_gguf.MODELS[name.split("-")[0]], *(tuple(s.tokens) for s in scores))
        ours = np.abs(np.concatenate([score.logprobs for score in scores]) - exact).mean()
        theirs = np.abs(peer_logprobs - exact).mean()
        differing = sum(a != b for a, b in zip(our_ids, peer_ids, strict=True))
        missed |= differing > 0 or not ours <= LIMIT * theirs
        print(
            f"{name:15} {ours:.4f} ÷ {theirs:.4f} nats = {ours / theirs:.2f} over {len(exact):,} tokens "
            f"(limit {LIMIT}); other ids in {differing} of {len(texts)} texts "
            f"of {sum(map(len, peer_ids)):,} tokens",
            flush=True,
        )
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
