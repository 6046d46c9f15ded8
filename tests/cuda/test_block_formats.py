"""Weights in blocks, with every bit random, against the `gguf` package's reading of the same bytes.

The activations lose nothing as int8 blocks, so the products are held to float32's error, not to a rounding's.
"""

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from support import noise
from support.launches import kernels_of

gguf = pytest.importorskip("gguf")

pytestmark = pytest.mark.cuda

FORMATS = ["q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"]


def random_blocks(dtype, *shape, seed=0):
    """The records, and the values that they stand for."""
    spec, random = Spec(shape, dtype), np.random.default_rng(seed)
    records = (
        random.integers(0, 256, spec.nbytes, np.uint8).view(spec.dtype.storage).reshape(spec.storage_shape)
    )
    for field in {"scale", "offset"} & set(records.dtype.names):
        records[field] = noise(*records.shape, seed=seed + len(field)) / 2000
    return records, gguf.dequantize(records.view(np.uint8), gguf.GGMLQuantizationType[dtype.upper()])


def exact_rows(*shape):
    """Each block is integers up to 127 times its own power of two. They lean one way, so minima count."""
    random = np.random.default_rng(0)
    blocks = random.integers(-60, 127, (np.prod(shape) // 32, 32)).astype(np.float32)
    blocks[:, 5] = -127
    return np.ldexp(blocks, random.integers(-9, -6, (len(blocks), 1))).reshape(shape)


def assert_close(found, brick, *inputs):
    expected = brick.reference(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs))
    for ours, right in zip(*[x if isinstance(x, tuple) else (x,) for x in (found, expected)], strict=True):
        np.testing.assert_allclose(ours, right, rtol=0, atol=1e-5 * np.abs(right).max())


@pytest.mark.parametrize("dtype", FORMATS)
async def test_a_weight_stays_its_size_and_rows_written_into_it_reach_its_kernels(rt, dtype):
    weight, values = random_blocks(dtype, 53, 768)
    tensor = await rt.put(weight)
    assert rt.device("cuda").status().memory_usage.used == pytest.approx(weight.nbytes, abs=512)
    weight[13:50], values[13:50] = random_blocks(dtype, 37, 768, seed=1)
    await rt.write(tensor, weight[13:50], at=13)
    assert (await rt.get(tensor)).tobytes() == weight.tobytes()
    for table in (tensor, weight):
        np.testing.assert_array_equal((await rt.run(bricks.Embedding(), np.arange(53), table)).output, values)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize(("rows", "groups"), [(2, 41), (9, 9)], ids=["a warp laps", "tiles"])
async def test_a_gated_product_is_exact(rt, dtype, rows, groups):
    block = hwrt.DType.of(dtype).block
    depth = -(-32 * groups // block) * block
    x, brick = exact_rows(rows, depth), bricks.GatedLinear()
    weights, values = zip(*(random_blocks(dtype, 35, depth, seed=seed) for seed in (1, 2)), strict=True)
    assert_close((await rt.run(brick, x, *weights)).output, brick, x, *values)


@pytest.mark.parametrize("dtype", FORMATS[2:])
@pytest.mark.parametrize("rows", [1, 6])
async def test_so_is_a_product_of_experts(rt, dtype, rows):
    stack, values = random_blocks(dtype, 3, 10, 256)
    experts = np.arange(2 * rows).reshape(rows, 2) % 3
    inputs, brick = (exact_rows(rows, 2, 256), experts, noise(rows, 2)), bricks.ExpertLinear()
    assert_close((await rt.run(brick, *inputs, stack)).output, brick, *inputs, values)


@pytest.mark.parametrize("dtype", FORMATS[2:])
async def test_so_are_wide_tiles(rt, monkeypatch, dtype):
    monkeypatch.setattr("hwrt_cuda.projections._fast_family", lambda given, target: "wide_tiles")
    x, (weight, values) = exact_rows(18, 256), random_blocks(dtype, 130, 256)
    assert_close((await rt.run(bricks.Linear(), x, weight)).output, bricks.Linear(), x, values)


@pytest.mark.parametrize(("rows", "family"), [(1, "project_rows"), (5, "narrow_tiles")])
async def test_q_k_and_v_in_two_formats_share_one_rounding(rt, rows, family):
    x, brick = exact_rows(rows, 256), bricks.QkvProjection()
    made = [random_blocks(dtype, size, 256) for dtype, size in (("q6_k", 20), ("q4_k", 9), ("q6_k", 7))]
    weights, values = zip(*made, strict=True)
    assert_close((await rt.run(brick, x, *weights)).output, brick, x, *values)
    kernels = kernels_of(brick, list(map(Spec.of, (x, *weights))), FORMATS)
    assert kernels == ["round_rows", f"{family}_q6_k", f"{family}_q4_k"]
