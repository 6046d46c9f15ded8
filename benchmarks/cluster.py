#!/usr/bin/env python3
"""What a remote call and a remote MB cost, and from which size of work a cluster pays.

It measures the cluster that the config names. With none, it starts two workers on loopback, and also times
one of Dask's own tasks, and its own transfers, which end in no device, and a model that is split over the
two. It then exits with status 1 if a call costs more than such a task, or the split changes the answer.
"""

import asyncio
import contextlib
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

import hwrt
from hwrt import bricks

MB = 1_000_000
MOVED_MB, IN_A_ROW = 16, 10
MODEL, TOKENS, ROOM = "HuggingFaceTB/SmolLM2-135M-Instruct", 24, "220 MB"
SIDES = (128, 256, 512, 1024)


async def medians(turns: int, *sides: Callable[[], Awaitable[Any]]) -> list[float]:
    """Microseconds. The first call of a turn is not counted, as Dask is still tidying up after the last."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(turns):
        for side, record in zip(sides, times, strict=True):
            await side()
            for _ in range(IN_A_ROW):
                start = time.perf_counter()
                await side()
                record.append(1e6 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


async def measure(rt: hwrt.Runtime, peer: Client | None) -> bool:
    far, few, many = rt.device("dask").device_id, np.ones(100, np.float32), np.ones(MOVED_MB * MB, np.uint8)
    tensor = await rt.put(many, device=far)
    print(f"{far} is {rt.device(far).capabilities.name}")

    async def there_and_back() -> None:
        await rt.write(tensor, many)
        await rt.get(tensor)

    calls: list[Any] = [partial(rt.run, bricks.Relu(), few, device=far)]
    moves: list[Any] = [there_and_back]
    if peer is not None:

        async def scatter_and_gather() -> None:
            await peer.gather(await peer.scatter(many, direct=True, hash=False), direct=True)

        calls.append(lambda: peer.gather(peer.submit(np.maximum, few, 0, pure=False)))
        moves.append(scatter_and_gather)
    call_us = await medians(10, *calls)
    mb_us = [us / (2 * MOVED_MB) for us in await medians(2, *moves)]
    for what, (ours, *theirs) in (("a remote call", call_us), ("a remote MB, one way", mb_us)):
        beside = [f"; Dask's own {us:,.0f} µs, ratio {ours / us:.2f}" for us in theirs]
        print(f"{what}: {ours:,.0f} µs", *beside, sep="")
    limits = await rt.limits(far, again=True)
    print(f"the scheduler counts {limits.hop_us:,.0f} µs a call and {limits.copy_us(MB):,.0f} µs a MB")

    print("side  run, µs  network, µs  share of the call")
    for side in SIDES:
        x = np.ones((side, side), np.float32)
        program = await rt.capture(partial(lambda w, x: x @ w, await rt.put(x, device=far)), x, device=far)
        results = [await rt.run(program, x) for _ in range(1 + IN_A_ROW)][1:]
        run_us, rest_us = (
            statistics.median(each) for each in zip(*((r.run_us, r.queued_us) for r in results), strict=True)
        )
        print(f"{side:4}  {run_us:7,.0f}  {rest_us:11,.0f}  {rest_us / (run_us + rest_us):17.0%}")
    return call_us[0] == min(call_us)


async def split(rt: hwrt.Runtime) -> bool:
    """Decoding on this machine, and on workers that each have room for a part of the model."""
    answers = []
    for device in ("cpu", "dask"):
        model = await hwrt.llm.load(rt, MODEL, device=device, context=256, progress=False)
        start = time.perf_counter()
        answers.append(await model.generate("Once upon a time", max_tokens=TOKENS, ignore_eos=True))
        print(f"{' + '.join(model.devices)}: {TOKENS / (time.perf_counter() - start):.1f} tokens/s")
    is_same = (answers[0].tokens, answers[0].logprobs) == (answers[1].tokens, answers[1].logprobs)
    print(f"the tokens and their log-probabilities {'are the same' if is_same else 'DIFFER'}")
    return is_same


async def main() -> bool:
    async with contextlib.AsyncExitStack() as stack:
        peer, section = None, {}
        if not hwrt.Config.load().backends.get("dask", {}).get("address"):
            loopback = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
            cluster = await stack.enter_async_context(
                LocalCluster(
                    n_workers=2, threads_per_worker=1, host="127.0.0.1", asynchronous=True, **loopback
                )
            )
            peer = await stack.enter_async_context(Client(cluster, asynchronous=True))
            section = {"address": cluster.scheduler_address, "devices": ["cpu"]}
        config = hwrt.Config.load(
            backends={"dask": section, "cpu": {"threads": 1}},
            device={"memory_limit": {"dask": ROOM}},
            checks={"assertions": "off", "shadow_rate": 0},
        )
        rt = await stack.enter_async_context(hwrt.Runtime(config))
        return all([await measure(rt, peer), peer is None or await split(rt)])


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
