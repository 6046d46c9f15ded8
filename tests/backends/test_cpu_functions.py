"""The elementary functions of `cpu`, held more tightly than their bricks ask, over all of float32."""

import numpy as np
import pytest

from hwrt import bricks, convert
from hwrt.testing.generators import BLOCK_FORMATS
from hwrt.values.arrays import widen
from support import noise

EVERY_SIZE = np.arange(0, 1 << 32, 40_009).astype(np.uint32).view(np.float32)
NEAR_ZEROS_OF_WAVES = (np.arange(0, 100_000, 7) * (np.pi / 2)).astype(np.float32)
EDGES = np.array([0, 1e-45, 0.5, 1, 2, 3, 88.72, 88.73, 103.9, 2**24 + 2, 3.4e38, np.inf, np.nan], np.float32)
EDGES = np.concatenate([EDGES, -EDGES])


def assert_within_ulps(device, brick, inputs, ulps):
    found = device.run(brick, *inputs)
    with np.errstate(all="ignore"):
        exact = brick.reference(*(each.astype(np.float64) for each in inputs))
        rounded = exact.astype(np.float32)
        close = np.abs(found - exact) <= ulps * np.spacing(np.abs(rounded)).astype(np.float64)
    wrong = ~(close | (found == rounded) | np.isnan(found) & np.isnan(exact))
    assert not wrong.any(), [each[wrong][:4] for each in (*np.broadcast_arrays(*inputs), found, exact)]


@pytest.mark.parametrize("name", ["Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Softplus", "Elu", "Rsqrt"])
def test_a_function_is_within_four_units_in_the_last_place(path, name):
    x = np.concatenate([EVERY_SIZE, NEAR_ZEROS_OF_WAVES, EDGES, 3 * noise(50_000)])
    assert_within_ulps(path, getattr(bricks, name)(), [x], 4)


@pytest.mark.parametrize("name", ["Power", "FloorDivide", "Remainder"])
def test_a_function_of_two_is_within_two_units_in_the_last_place(path, name):
    brick, sizes = getattr(bricks, name)(), EVERY_SIZE[::300]
    assert_within_ulps(path, brick, [EDGES[:, None], EDGES], 2)
    assert_within_ulps(path, brick, [sizes[:, None], sizes], 2)
    assert_within_ulps(path, brick, [1 + noise(30_000) / 4, 100 * noise(30_000, seed=1)], 2)


def test_quantize_rounds_as_gguf_does(path):
    x = noise(300, 64)
    x[0], x[1] = 0, np.append(np.arange(63) - 30.5, 127)
    assert path.run(bricks.Quantize(), x).tobytes() == convert(x, "q8_0").tobytes()


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("dtype", BLOCK_FORMATS)
def test_the_largest_sum_of_a_block_does_not_overflow(path, dtype, byte):
    weight = convert(np.zeros((16, 256), np.float32), dtype)
    for field in weight.dtype.names:
        weight[field] = np.uint8(byte if field in ("values", "high") else 1).astype(weight[field].dtype)
    signs = np.array([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [-1, -1, 1, 1]], np.float32)
    x = np.tile(127 * signs, (4, 64))
    for rows in (x, x[:2], x[2:4]):
        np.testing.assert_array_equal(
            path.run(bricks.Linear(), rows, weight), rows @ widen(weight, np.float64).T
        )


@pytest.mark.parametrize("dtype", BLOCK_FORMATS)
def test_every_bit_of_a_record_counts_in_a_product_and_a_lookup(path, dtype):
    """Whole activations that reach 127 in each block lose nothing by rounding."""
    random, weight = np.random.default_rng(0), convert(np.zeros((83, 768), np.float32), dtype)
    weight.view(np.uint8)[...] = random.integers(0, 256, weight.view(np.uint8).shape)
    for field in {"scale", "offset"}.intersection(weight.dtype.names):
        weight[field] = random.standard_normal(weight.shape)
    x = random.integers(-127, 128, (19, 768)).astype(np.float32)
    x[:, ::32] = 127
    if dtype == "q8_0":  # AVX2 has a scale for each half of a block, which also bounds the sums of pairs.
        x //= 2
        x[:, ::16], x[:, 1::16] = 127, 0
    values, tensor = widen(weight, np.float32), path.put(weight)
    expected = x.astype(np.float64) @ values.T

    found = path.run(lambda x: bricks.Linear()(x, tensor), x)
    np.testing.assert_allclose(found, expected, atol=1e-5 * expected.std())
    for count in (1, 7):
        np.testing.assert_array_equal(path.run(bricks.Linear(), x[:count], tensor), found[:count])
    np.testing.assert_array_equal(path.run(bricks.Embedding(), np.arange(83), tensor), values)
    assert path.get(tensor).tobytes() == weight.tobytes()


@pytest.mark.parametrize("tail", [0, 1], ids=["normal", "with outliers"])
def test_rounded_activations_err_about_as_q8_0_does_against_the_largest_weights(path, tail):
    random = np.random.default_rng(0)
    x = (random.standard_normal((200, 256)) * np.exp(tail * random.standard_normal(256))).astype(np.float32)
    weight = convert(random.choice([-1.0, 1.0], (64, 256)), "q8_0")
    values = widen(weight, np.float64).T
    own, usual = path.run(bricks.Linear(), x, weight), widen(convert(x, "q8_0"), np.float64) @ values
    assert (own - x @ values).std() <= (1.02 if tail else 1.2) * (usual - x @ values).std()


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
def test_clip_leaves_the_side_without_a_limit_alone(path, dtype):
    x = np.array([np.iinfo(dtype).min, 3, np.iinfo(dtype).max], dtype)
    np.testing.assert_array_equal(path.run(bricks.Clip(min=5), x), np.maximum(x, 5))
    np.testing.assert_array_equal(path.run(bricks.Clip(max=5), x), np.minimum(x, 5))
