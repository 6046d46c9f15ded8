"""Every kernel against its brick's reference, on `simd` and each vector path of `cpu`."""

import ml_dtypes
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.bricks.assertions import Evidence
from hwrt.testing.cases import CASES, case
from hwrt.testing.checking import OTHER_SIZES, WAYS, check
from hwrt.testing.generators import SIZES
from hwrt.values.arrays import as_plain
from hwrt_cpu.lowering import LOWERINGS
from support import noise


def assert_agrees(brick, inputs, output):
    outputs = output if isinstance(output, tuple) else (output,)
    assert [hwrt.Spec.of(each) for each in outputs] == list(brick.output_specs(*map(hwrt.Spec.of, inputs)))
    bricks.equiv_scalar().check(Evidence(brick, tuple(map(as_plain, inputs)), outputs))


def test_every_brick_and_kernel_has_cases():
    catalogue = {name for name in bricks.__all__ if hasattr(getattr(bricks, name), "reference")} - {"Brick"}
    assert catalogue == set(CASES) >= {brick.__name__ for brick in LOWERINGS}


def check_cases(device, name, numbers, ways=WAYS):
    for number in numbers:
        drawn, way = case(name, number), ways[(number + number // 4) % len(ways)]
        if not device.holds(drawn.inputs):
            continue
        try:
            device.portal.call(check, device.rt, device.device, drawn, way)
        except hwrt.HwrtError as error:
            pytest.fail(f"case {number}, as {way}: {drawn}: {error}")


@pytest.fixture
def numbers(path_or_simd):
    """The quick, the slow and the exhaustive cases. The paths share their logic, so each starts on others."""
    turn = ["scalar", "avx2", "simd", "neon", "avx512", "avx512bw"].index(path_or_simd)
    first = [*range(turn % 3, len(SIZES), 3)]
    quick = first[turn // 3 :: 2][:3]
    return quick, [n for n in first if n not in quick], [n for n in range(104) if n not in first]


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_its_reference(device, name, numbers):
    check_cases(device, name, numbers[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_its_reference_at_more_sizes(device, name, numbers):
    check_cases(device, name, numbers[1])


@pytest.mark.slow
@pytest.mark.sample(4)
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_that_was_linked_for_other_sizes_agrees_with_its_reference(device, name, numbers):
    check_cases(device, name, numbers[1][:4], [OTHER_SIZES])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_its_reference_at_every_size(device, name, numbers):
    check_cases(device, name, numbers[2])


def test_every_float16_is_read_and_rounded_as_numpy_does(device):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        np.testing.assert_array_equal(device.run(bricks.Multiply(), halves, np.float32(1)), exact)
        ties = np.append(exact[:-1] / 2 + exact[1:] / 2, np.float32(65520))
        rows = np.stack([exact, ties, np.nextafter(ties, np.float32(0)), exact * 3])
        for dtype in (np.float16, ml_dtypes.bfloat16):
            cache = [
                device.put(np.zeros(shape, dtype)) for shape in ((1, 1, 1 << 16, 16), (1, 1, 16, 1 << 16))
            ]
            device.run(bricks.StoreKv(), rows, rows, *cache, np.arange(4), np.zeros(4, int), [[0]])
            found = device.get(cache[1])[0, 0, :4].astype(np.float32)
            np.testing.assert_array_equal(found, rows.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    "brick", [bricks.Silu(), bricks.Softmax(), bricks.Softmax(0), bricks.LogSoftmax()], ids=repr
)
def test_infinities_and_nan_go_where_the_reference_puts_them(device, brick):
    x = noise(6, 20)
    x[0, 3], x[1, 19], x[2, 0], x[3], x[4, :4] = np.nan, np.inf, -np.inf, -np.inf, [-88, 88, -104, 3e38]
    assert_agrees(brick, [x], device.run(brick, x))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_log_probability_near_zero_keeps_its_digits(device, axis):
    x = np.where(np.eye(19), 0, -20).astype(np.float32)
    found = device.run(bricks.LogSoftmax(axis), x)
    np.testing.assert_allclose(found.diagonal(), -18 * np.exp(-20.0), 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_a_bad_activation_spoils_its_own_row_of_a_quantized_product_only(device, bad, dtype):
    x = noise(3, 64)
    x[1, 40] = bad
    output = device.run(bricks.Linear(), x, hwrt.convert(noise(20, 64), dtype))
    assert np.isfinite(output).all(axis=1).tolist() == [True, False, True]
    assert not np.isfinite(output[1]).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_pixel_spoils_only_the_outputs_that_read_it(device, bad):
    brick, inputs = bricks.FusedConv2d(padding=1), [noise(3, 16, 12, 12), noise(16, 16, 3, 3), noise(16)]
    clean = device.run(brick, *inputs)
    inputs[0][1, 5, 6, 6] = bad
    output = device.run(brick, *inputs)
    assert np.count_nonzero(~np.isfinite(output)) == 16 * 9
    assert_agrees(brick, inputs, output)
    np.testing.assert_array_equal(output[::2], clean[::2])


@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_query_whose_keys_are_all_masked_gives_what_float32_gives_in_pieces(device, hidden):
    q, k, v = noise(2, 20, 32), *noise(2, 2, 300, 32, seed=1)
    mask = np.full((2, 1, 1, 300), hidden, np.float32)
    mask[0, ..., 280:] = 0
    scores = q @ k.swapaxes(1, 2) * np.float32(32**-0.5) + mask[:, 0]
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    output = device.run(brick := bricks.MultiHeadAttention(1), q, k, v, mask)
    np.testing.assert_allclose(output, weights / weights.sum(-1, keepdims=True) @ v, atol=2e-4)
    assert_agrees(brick, [q, k, v, mask], output)


def test_a_long_sum_does_not_stall(device):
    ones = np.full(3_000_000, 0.1, np.float32)
    assert device.run(bricks.MatMul(), ones, np.ones_like(ones)) == pytest.approx(300_000, rel=1e-3)


@pytest.mark.parametrize("index", [-1, 5, 2**31, -(2**63), 2**63 - 1])
def test_an_index_out_of_range_is_an_error(device, index):
    with pytest.raises(hwrt.InvalidInputError, match=f"index {index} is out of range for size 5"):
        device.run(bricks.Embedding(), np.array([0, index]), noise(5, 3))


@pytest.mark.parametrize("wrong", [-1, 64, 2**40])
@pytest.mark.parametrize("where", ["position", "sequence", "page"])
def test_cache_indices_out_of_range_are_errors_and_write_nothing(device, where, wrong):
    given = {"position": [3, 17], "sequence": [0, 0], "page": [1, 0]}
    given[where][1] = wrong
    cache = [device.put(np.zeros((2, 1, 16, 16), np.float32)) for _ in range(2)]
    indices = np.array(given["position"]), np.array(given["sequence"]), np.array([given["page"]])
    x = noise(2, 16)
    for brick, rows in ((bricks.StoreKv(), (x, x)), (bricks.PagedAttention(), (x,))):
        with pytest.raises(hwrt.InvalidInputError, match=f"index {wrong} is out of range"):
            device.run(brick, *rows, *cache, *indices)
    assert not any(device.get(tensor).any() for tensor in cache)


def test_attention_ignores_what_earlier_users_left_in_a_page(device):
    keys, values = noise(2, 1, 16, 32), noise(2, 1, 32, 16)
    inputs = noise(3, 32), keys, values, np.array([33, 34, 35]), np.zeros(3, int), np.array([[0, 1, -1]])
    clean = device.run(bricks.PagedAttention(), *inputs)
    keys[1, ..., 4:], values[1, :, 4:] = np.nan, np.inf
    np.testing.assert_array_equal(device.run(bricks.PagedAttention(), *inputs), clean)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "q8_0", "q4_0"])
def test_a_weight_keeps_its_values_whatever_layout_the_device_gives_it(device, dtype):
    weight, x = hwrt.convert(noise(53, 288), dtype), noise(2, 288)
    tensor = device.put(weight)
    earlier = device.portal.call(
        lambda: device.rt.capture(lambda y: bricks.Add()(y, tensor), x[0], device=device.device)
    )
    device.run(earlier, x[0])
    device.run(lambda x: bricks.Linear()(x, tensor), x)

    weight[13:50] = hwrt.convert(noise(37, 288, seed=1), dtype)
    device.write(tensor, weight[13:50], 13)
    assert device.get(tensor).tobytes() == weight.tobytes()
    assert_agrees(bricks.Add(), [x[0], weight], device.run(earlier, x[0]))
    for brick, first in (
        (bricks.Linear(), x),
        (bricks.Embedding(), np.arange(53)),
        (bricks.MatMul(), noise(4, 53)),
    ):
        assert_agrees(brick, [first, weight], device.run(brick, first, tensor))


def test_a_dilated_window_on_an_image_one_pixel_wide_stays_inside_it(device):
    column = np.arange(1, 5, dtype=np.float32).reshape(1, 4, 1)
    assert device.run(bricks.MaxPool2d((2, 1), dilation=(1, 2)), column).ravel().tolist() == [2, 4]
