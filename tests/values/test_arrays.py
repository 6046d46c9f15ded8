import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest

import hwrt
from hwrt.testing.generators import BLOCK_FORMATS
from support import noise


def test_q8_0_has_the_bytes_that_gguf_gives():
    values = noise(50, 96) * np.logspace(-6, 3, 50, dtype=np.float32)[:, None]
    values[7] = 0
    values[8, :32] = np.r_[127, np.arange(31) - 15.5]  # exact halves
    ours, theirs = hwrt.convert(values, "q8_0"), gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    assert ours.tobytes() == theirs.tobytes()
    np.testing.assert_array_equal(
        hwrt.convert(ours, "float32"), gguf.dequantize(theirs, gguf.GGMLQuantizationType.Q8_0)
    )
    assert hwrt.Spec.of(ours) == hwrt.Spec((50, 96), "q8_0")
    assert hwrt.Spec.of(ours).nbytes == theirs.nbytes


def gguf_type(dtype):
    return gguf.GGMLQuantizationType[dtype.upper()]


@pytest.mark.parametrize(("dtype", "half"), [("q4_0", 8), ("q5_0", 16)])
def test_a_centred_format_has_the_bytes_that_gguf_gives(dtype, half):
    values = noise(50, 96) * np.logspace(-9, 4, 50, dtype=np.float32)[:, None]
    values[7] = 0
    values[8, :32] = np.r_[-half, np.arange(31) / 2 - 7.5]  # exact halves
    values[9, :64] = np.r_[3, -3, np.ones(30), -3, 3, np.ones(30)]  # the first of two peaks gives the sign
    ours, theirs = hwrt.convert(values, dtype), gguf.quantize(values, gguf_type(dtype))
    assert ours.tobytes() == theirs.tobytes()
    assert hwrt.Spec.of(ours) == hwrt.Spec((50, 96), dtype)
    assert hwrt.Spec.of(ours).nbytes == theirs.nbytes


@pytest.mark.parametrize("dtype", BLOCK_FORMATS)
def test_any_bytes_mean_what_they_mean_to_gguf(dtype):
    held = hwrt.DType.of(dtype)
    assert (held.block, held.storage.itemsize) == gguf.GGML_QUANT_SIZES[gguf_type(dtype)]
    data = np.random.default_rng(0).integers(0, 256, (3, 40, 5 * held.storage.itemsize), np.uint8)
    with np.errstate(invalid="ignore"):  # Some of the scales are infinite.
        ours, theirs = (
            hwrt.convert(data.view(held.storage), "float32"),
            gguf.dequantize(data, gguf_type(dtype)),
        )
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype", BLOCK_FORMATS)
def test_rounding_to_blocks_moves_no_value_by_more_than_a_step(dtype):
    held = hwrt.DType.of(dtype)
    values = noise(50, 512) * np.logspace(-2, 4, 50, dtype=np.float32)[:, None]
    values[0], values[1], values[2], values[3] = 0, abs(values[1]) + 1, -abs(values[2]) - 1, -3
    values[4], values[5, 40] = np.resize([held.largest, -held.largest, 0], 512), 1000
    errors = abs(gguf.dequantize(hwrt.convert(values, dtype).view(np.uint8), gguf_type(dtype)) - values)
    steps = abs(values).reshape(-1, held.block).max(-1, keepdims=True) * held.epsilon
    assert (errors.reshape(-1, held.block) <= 1.01 * steps).all()
    assert errors[6:].mean() < 0.3 * steps[6 * 512 // held.block :].mean()


@pytest.mark.parametrize("dtype", BLOCK_FORMATS)
@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (256,)])
def test_blocks_may_be_few_or_none(dtype, shape):
    assert hwrt.convert(hwrt.convert(np.ones(shape), dtype), "float32").shape == shape


@pytest.mark.parametrize(
    ("given", "held"),
    [
        (np.float64, "float64"),
        (">f4", "float32"),
        (ml_dtypes.bfloat16, "bfloat16"),
        (np.int16, "int32"),
        (np.uint64, "uint64"),
        (bool, "bool"),
    ],
)
def test_each_numpy_dtype_has_a_home(given, held):
    assert hwrt.DType.of(given).name == held


@pytest.mark.parametrize(
    ("values", "dtype", "cause"),
    [
        (np.ones(33), "q8_0", "divisible by 32"),
        (np.full(32, np.nan), "q8_0", "NaN"),
        (np.ones(48), "q4_0", "divisible by 32"),
        (np.ones(288), "q4_k", "divisible by 256"),
        (np.full(32, 6e5), "q4_0", "beyond ±5.2e[+]05"),
        (np.array([1e300]), "float32", "1e[+]300 does not fit float32"),
        (np.array([1e5], np.float32), "float16", "does not fit float16"),
        (np.array([2**63], np.uint64), "int64", "does not fit int64"),
        (np.array([-1]), "uint8", "does not fit uint8"),
        (np.array([1.5]), "int32", "cannot be held as int32"),
        (np.ones(2, complex), "float32", "complex128 is not supported"),
        (np.ones(2), "q3_9", "q3_9 is not supported"),
        ("text", "float32", "array of numbers"),
        ([[1], [1, 2]], "float32", "cannot read a list"),
        (np.ma.masked_equal([1, 2], 1), "float32", "mask"),
    ],
)
def test_a_conversion_that_would_lose_values_is_refused(values, dtype, cause):
    with pytest.raises(hwrt.InvalidInputError, match=cause):
        hwrt.convert(values, dtype)


@pytest.mark.parametrize("shape", [(-1,), (1.5,), 3, None])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(hwrt.InvalidInputError, match="shape"):
        hwrt.Spec(shape)


def test_a_spec_can_be_sent_to_another_process():
    spec = hwrt.Spec((4, 64), "q8_0", "rows")
    assert pickle.loads(pickle.dumps(spec)) == spec
