"""simd holds every float as float32, which must not show."""

from dataclasses import dataclass

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from support import noise


@dataclass(frozen=True)
class Overwrite(bricks.Brick):
    writes = (0,)

    def infer(self, target, x):
        return ()

    def reference(self, target, x):
        target[...] = x


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
async def test_later_kernels_see_what_was_written_in_place_rounded_to_its_dtype(rt, dtype):
    x, zero = noise(1, 8), np.zeros(1, int)
    plain, keys, values = [
        await rt.put(hwrt.convert(np.zeros(shape), dtype), device="simd")
        for shape in [(1, 8), (1, 1, 8, 1), (1, 1, 1, 8)]
    ]
    await rt.run(Overwrite(), plain, x)
    await rt.run(bricks.StoreKv(), x, x, keys, values, zero, zero, zero[None])
    for tensor in (plain, keys, values):
        seen = (await rt.run(bricks.Cast("float32"), tensor, device="simd")).output
        np.testing.assert_array_equal(seen.ravel(), hwrt.convert(x, dtype).astype(np.float32).ravel())
