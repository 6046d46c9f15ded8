import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest

import hwrt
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


def test_q4_0_has_the_bytes_that_gguf_gives():
    values = noise(50, 96) * np.logspace(-9, 4, 50, dtype=np.float32)[:, None]
    values[7] = 0
    values[8, :32] = np.r_[-8, np.arange(31) / 2 - 7.5]  # exact halves
    values[9, :64] = np.r_[3, -3, np.ones(30), -3, 3, np.ones(30)]  # the first of two peaks gives the sign
    ours, theirs = hwrt.convert(values, "q4_0"), gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    assert ours.tobytes() == theirs.tobytes()
    assert hwrt.Spec.of(ours) == hwrt.Spec((50, 96), "q4_0")
    assert hwrt.Spec.of(ours).nbytes == theirs.nbytes


def test_any_bytes_of_q4_0_mean_what_they_mean_to_gguf():
    blocks = hwrt.convert(noise(8, 64), "q4_0")
    blocks["values"] = np.arange(256).reshape(8, 2, 16)
    theirs = gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType.Q4_0)
    np.testing.assert_array_equal(hwrt.convert(blocks, "float32"), theirs)


@pytest.mark.parametrize(
    ("given", "held"),
    [
        (np.float64, "float32"),
        (">f4", "float32"),
        (ml_dtypes.bfloat16, "bfloat16"),
        (np.int16, "int32"),
        (np.uint64, "int64"),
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
