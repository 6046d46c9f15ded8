import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from support import noise
from support.bricks import Cube

ROWS = Spec((16, 8), ragged="rows")


async def test_one_plan_serves_every_count_of_live_rows(rt):
    weight, traced = noise(20, 8), []

    def function(x, picks):
        traced.append(x.spec.shape[0])
        h = bricks.Softmax(axis=0)(bricks.Linear()(x, weight))  # Padding would show in a sum over the rows.
        return h, bricks.Embedding()(picks, h)

    program = await rt.capture(function, ROWS, Spec((4,), "int64", "picks"))
    for device in ("cpu", "simd"):
        for rows, picks in ((16, [0, 15, 3, 3]), (5, [4]), (1, []), (0, []), (17, [16])):
            result = await rt.run(program, noise(rows, 8), np.array(picks, np.int64), device=device)
            expected = bricks.Softmax(axis=0).reference(noise(rows, 8) @ weight.T)
            np.testing.assert_allclose(result.output[0], expected, atol=1e-5)
            np.testing.assert_allclose(result.output[1], expected[picks], atol=1e-5)
            assert result.tokens_processed == rows
        with pytest.raises(hwrt.InvalidInputError, match="index 5 is out of range for size 5"):
            await rt.run(program, noise(5, 8), np.array([5]), device=device)
    assert traced == [16, 32]


async def test_ragged_rows_cross_devices_and_can_be_kept(rt):
    program = await rt.capture(
        lambda x: bricks.Add()(Cube()(bricks.Add()(x, x)), x), ROWS, device="cpu", fallback=True
    )
    x = noise(3, 8)
    kept = (await rt.run(program, await rt.put(x), keep=True)).output
    np.testing.assert_allclose(await rt.get(kept), (2 * x) ** 3 + x, rtol=1e-5)


async def test_ragged_rows_are_refused_where_they_have_no_meaning(rt):
    with pytest.raises(hwrt.InvalidInputError, match="every count of 'rows'"):
        await rt.capture(lambda x: bricks.Add()(x, noise(16, 8)), ROWS)
    with pytest.raises(hwrt.InvalidInputError, match="every count of 'rows'"):
        await rt.capture(lambda x: bricks.Add()(x, noise(2, 8)), Spec((1, 8), ragged="rows"))
    with pytest.raises(hwrt.InvalidInputError, match="only the first axis"):
        await rt.capture(lambda x: bricks.Add()(x, noise(2, 1, 8)), ROWS)
    with pytest.raises(hwrt.UnsupportedError, match="ragged"):
        await rt.capture(bricks.Add(), ROWS, ROWS, device="minimal")
    program = await rt.capture(bricks.Add(), ROWS, ROWS)
    with pytest.raises(hwrt.InvalidInputError, match="have 3 and 1 rows"):
        await rt.run(program, noise(3, 8), noise(1, 8))


async def test_a_slice_that_changes_its_length_with_fewer_rows_refuses_them(rt):
    for part in (slice(2), slice(-2, None), slice(-4, 3)):
        program = await rt.capture(lambda x, part=part: x[part], hwrt.Spec((8, 3), ragged="rows"))
        assert (await rt.run(program, noise(7, 3))).output.tolist() == noise(7, 3)[part].tolist()
        with pytest.raises(hwrt.InvalidInputError, match=r"with the rows {.rows.: 1}"):
            await rt.run(program, noise(1, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(0) / x.shape[0],
        lambda x: x * (1 / x.shape[0]),
        lambda x: x / np.prod(x.shape),
        lambda x: x[x.shape[0] - 1],
        lambda x: x[: x.shape[0]],
        lambda x: x[list(range(x.shape[0]))],
        lambda x: x + np.ones(x.shape, np.float32),
        lambda x: x if x.shape == (16, 8) else -x,
        lambda x: x if (2 * x).shape[0] > 4 else -x,
        lambda x: x / len(x),
        lambda x: x / x.size,
    ],
)
async def test_a_ragged_axis_cannot_be_read_as_a_number(rt, function):
    with pytest.raises(hwrt.TraceError, match="no fixed count of rows"):
        await rt.capture(function, ROWS)


async def test_the_shape_of_ragged_rows_can_be_unpacked_compared_and_kept_in_a_reshape(rt):
    def split(x):
        rows, width = x.shape
        assert (x + x).shape == x.shape
        return x.reshape(rows, width // 2, -1), x.mean(0), x[-1]

    x = noise(3, 8)
    for found, expected in zip(
        (await rt.run(await rt.capture(split, ROWS), x)).output, split(x), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


async def test_no_live_rows_have_no_extreme(rt):
    for kind in (bricks.Max, bricks.Min, bricks.Argmax, bricks.Argmin):
        program = await rt.capture(kind(0), ROWS)
        with pytest.raises(hwrt.InvalidInputError, match="at least one value"):
            await rt.run(program, noise(0, 8))
