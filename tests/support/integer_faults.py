"""Values that have no integer result, for the tests of each device."""

import numpy as np
import pytest

import hwrt
from hwrt import bricks


def _among_ones(value, dtype):
    values = np.ones(1100, dtype)
    values[1077] = value
    return values


async def assert_undefined_integers_are_refused(rt, device):
    for dtype in ("int8", "int32", "int64"):
        lowest = _among_ones(np.iinfo(dtype).min, dtype)
        for brick, b, cause in (
            (bricks.FloorDivide(), 0, "divided by zero"),
            (bricks.FloorDivide(), -1, "the lowest of its dtype by -1"),
            (bricks.Remainder(), 0, "divided by zero"),
            (bricks.Power(), -1, "negative power"),
        ):
            with pytest.raises(hwrt.InvalidInputError, match=cause):
                await rt.run(brick, lowest, _among_ones(b, dtype), device=device)
        result = await rt.run(bricks.FloorDivide(), lowest + 1, np.full(1, -1, dtype), device=device)
        np.testing.assert_array_equal(result.output, -(lowest + 1), strict=True)

    for dtype, refused, held in (
        ("int64", (2.0**63, -np.inf), (-(2.0**63), 2.0**63 - 2.0**39)),
        ("int32", (2.0**31, -(2.0**31) - 256), (-(2.0**31), 2.0**31 - 128)),
        ("uint32", (2.0**32, -1), (-0.9, 2.0**32 - 256)),
        ("uint8", (np.inf, 1e10), (0.9, 255.9)),
    ):
        for value in (np.nan, *refused):
            with pytest.raises(hwrt.InvalidInputError, match="NaN or beyond the range"):
                await rt.run(bricks.Cast(dtype), _among_ones(value, np.float32), device=device)
        result = await rt.run(bricks.Cast(dtype), np.float32(held), device=device)
        assert result.output.tolist() == [int(value) for value in held]
    pixels = await rt.run(bricks.Cast("uint8"), np.float32([-3, 300]), device=device)
    assert pixels.output.tolist() == [0, 255]
