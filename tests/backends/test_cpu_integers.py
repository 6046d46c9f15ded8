"""The integer kernels at the sizes where they change their way of working, on each vector path."""

import numpy as np
import pytest

from hwrt import bricks
from hwrt.testing.cases import case
from hwrt.testing.checking import check
from support import noise


def integers(dtype, *shape):
    held = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(held.min, held.max + 1, shape).astype(dtype)


def assert_exact(device, brick, x, *constants):
    """The weights are packed where they are constants, and are gathered where they are inputs."""
    [expected] = brick.evaluate(x, *constants)
    for found in (device.run(brick, x, *constants), device.run(lambda x: brick(x, *constants), x)):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("weight", [-128, 127])
def test_the_largest_products_do_not_saturate(any_path, weight):
    x, zeros = np.full((7, 300), 255, np.uint8), (np.uint8(0), np.int8(0))
    sums = any_path.run(bricks.QuantizedLinear(), x, np.full((70, 300), weight, np.int8), *zeros)
    np.testing.assert_array_equal(sums, 300 * 255 * weight)


@pytest.mark.parametrize(
    ("rows", "outputs", "depth"), [(1, 64, 8), (60, 37, 19), (110, 96, 256), (400, 16, 260)]
)
def test_a_product_is_exact_in_one_band_of_rows_or_in_many(any_path, rows, outputs, depth):
    dtype = np.uint8 if rows > 50 else np.int8
    operands = integers(np.uint8, rows, depth), integers(dtype, outputs, depth), np.array(9, np.uint8)
    rounding = np.array(1e-3, np.float32), integers(np.int16, outputs).astype(np.int32), np.array(-3, np.int8)
    assert_exact(any_path, bricks.QuantizedLinear(), *operands, integers(dtype, outputs), *rounding)


@pytest.mark.parametrize(
    ("channels", "groups", "last"), [(3, 1, False), (18, 1, True), (88, 88, True), (32, 2, False)]
)
def test_a_convolution_is_exact_in_either_order_of_its_channels(any_path, channels, groups, last):
    brick = bricks.QuantizedConv((1, 1 + last), ((1, 0), (2, 1)), (2, 1), groups, (last, not last))
    x = integers(np.uint8, *((2, 5, 23, channels) if last else (2, channels, 5, 23)))
    weight = integers(np.int8, channels if groups > 1 else 20, 2, 3, channels // groups)
    assert_exact(any_path, brick, x, weight, np.array(77, np.uint8), np.array(0, np.int8))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["QuantizedLinear", "QuantizedConv", "QuantizedLstm"])
def test_the_drawn_cases_agree_with_their_references(any_path, name):
    for number in range(104, 112):
        any_path.portal.call(check, any_path.rt, "cpu", case(name, number), "constants")


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_packed_weight_of_bytes_keeps_its_values_for_other_bricks(path, dtype):
    weight, zero = integers(dtype, 37, 263), np.zeros((), dtype)
    tensor = path.put(weight)
    path.run(lambda x: bricks.QuantizedLinear()(x, tensor, zero, zero), weight[:2])
    weight[13:20] = weight[:7]
    path.write(tensor, weight[13:20], 13)
    np.testing.assert_array_equal(path.get(tensor), weight)
    for brick, others in (
        (bricks.Take(0), [np.array([36, 0, 17])]),
        (bricks.Add(), [weight]),
        (bricks.Max(1), []),
        (bricks.Transpose(), []),
        (bricks.DequantizeLinear(), [np.array(2, np.float32), zero]),
    ):
        np.testing.assert_array_equal(path.run(brick, tensor, *others), *brick.evaluate(weight, *others))


@pytest.mark.parametrize("rounds", [False, True])
def test_a_row_against_packed_weights_has_the_same_bits_in_any_batch(path, rounds):
    brick, x = bricks.PackedLinear(4, 32, rounds), noise(7, 288)
    weights = integers(np.uint8, 70, 144), noise(70, 9), np.array(8, np.float32), noise(70)
    whole = path.run(brick, x, *weights)
    for rows in (np.s_[:1], np.s_[5:]):
        np.testing.assert_array_equal(path.run(brick, x[rows], *weights), whole[rows])
