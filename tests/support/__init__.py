"""What several test files share."""

import gc
import inspect
from pathlib import Path

import anyio
import numpy as np

ROOT = Path(__file__).parents[2]


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


async def eventually(condition):
    """Wait for something that another thread or the garbage collector brings about."""
    with anyio.fail_after(20):
        for tries in range(1, 10**9):
            outcome = condition()
            if await outcome if inspect.isawaitable(outcome) else outcome:
                return
            if tries % 20 == 0:
                gc.collect()
            await anyio.sleep(0.002)


def used(rt, device):
    return rt.device(device).status().memory_usage.used
