"""The default tolerance lets sound rounding through, and no fault that is as small in each element."""

import ml_dtypes
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.bricks.assertions import Evidence
from support import noise

PRODUCTS = ["Linear", "QkvProjection", "GatedLinear", "GatedFeedForward"]
FORMATS = ["q8_0", "q4_0", "bfloat16", "float16"]
DEPTH, WIDTH = 576, 512

each_product = pytest.mark.parametrize("name", PRODUCTS)
each_format = pytest.mark.parametrize("dtype", FORMATS)


def floats(x):
    return hwrt.convert(x, "float32")


def weights_of(name, dtype, size=0.05):
    shapes = [(WIDTH, DEPTH)] * {"Linear": 1, "QkvProjection": 3}.get(name, 2)
    shapes += [(DEPTH, WIDTH)] * (name == "GatedFeedForward")
    return [hwrt.convert(noise(*shape, seed=at + 1) * size, dtype) for at, shape in enumerate(shapes)]


def kernel(name, x, weights, depth=None):
    """What a sound kernel gives that rounds activations as coarsely as it may, if `depth` is all."""
    rounding = "q8_0" if (dtype := hwrt.Spec.of(weights[0]).dtype) == "q4_0" else dtype

    def project(rows, weight):
        return floats(hwrt.convert(rows, rounding))[:, :depth] @ floats(weight)[:, :depth].T

    if name in ("Linear", "QkvProjection"):
        return [project(x, weight) for weight in weights]
    gate = project(x, weights[0])
    hidden = gate * (1 + np.tanh(gate / 2)) / 2 * project(x, weights[1])
    return [hidden if name == "GatedLinear" else project(hidden, weights[2])]


def check(name, inputs, outputs, tolerance=None):
    bricks.equiv_scalar(tolerance).check(Evidence(getattr(bricks, name)(), tuple(inputs), tuple(outputs)))


def with_heads_swapped(output):
    heads = output.reshape(len(output), -1, 64).copy()
    heads[:, [1, 2]] = heads[:, [2, 1]]
    return heads.reshape(output.shape)


def without_tail(output):
    cut = output.copy()
    cut[-1, -3:] = 0
    return cut


FAULTS = {
    "5% high": lambda output: output * np.float32(1.05),
    "5% low": lambda output: output * np.float32(0.95),
    "heads swapped": with_heads_swapped,
    "tail unwritten": without_tail,
}


@pytest.mark.sample(4)
@each_product
@each_format
@pytest.mark.parametrize(("rows", "size"), [(1, 0.05), (5, 0.002), (5, 1)])
def test_a_fault_in_a_product_of_narrow_weights_is_caught(name, dtype, rows, size):
    x, weights = noise(rows, DEPTH), weights_of(name, dtype, size)
    *others, last = kernel(name, x, weights)
    check(name, [x, *weights], [*others, last])
    for fault in FAULTS.values():
        with pytest.raises(hwrt.AssertionFailedError):
            check(name, [x, *weights], [*others, fault(last)])


@each_product
@each_format
def test_a_product_that_drops_the_last_terms_of_each_sum_is_caught(name, dtype):
    x, weights = noise(4, DEPTH), weights_of(name, dtype)
    with pytest.raises(hwrt.AssertionFailedError):
        check(name, [x, *weights], kernel(name, x, weights, depth=-2))


def test_small_values_are_not_judged_by_the_size_of_the_queries():
    x, (query, key, _) = noise(2, DEPTH), weights_of("QkvProjection", "q8_0")
    weights = [query, key, *weights_of("Linear", "q8_0", size=0.001)]
    q, k, v = kernel("QkvProjection", x, weights)
    with pytest.raises(hwrt.AssertionFailedError):
        check("QkvProjection", [x, *weights], [q, k, v * np.float32(1.05)])


ACTIVATIONS = {
    "outliers": lambda x: x * np.where(np.arange(DEPTH) % 200 == 7, 60, 1),
    "heavy tails": lambda x: x**3,
    "positive": np.abs,
    "sparse": lambda x: x * (x > 2),
    "constant": lambda x: np.full_like(x, 1 + 0.99 * float(ml_dtypes.finfo(ml_dtypes.bfloat16).eps) / 2),
    "zeros": np.zeros_like,
}


@pytest.mark.sample(4)
@each_product
@pytest.mark.parametrize("dtype", ["q8_0", "bfloat16"])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_sound_rounding_raises_no_alarm(name, dtype, kind):
    weights = weights_of(name, dtype)
    for seed, rows in enumerate([1, 1, 9]):
        x = floats(ACTIVATIONS[kind](noise(rows, DEPTH, seed=seed)))
        check(name, [x, *weights], kernel(name, x, weights))


@pytest.mark.parametrize(("name", "count"), [("Linear", 1), ("GatedLinear", 2), ("GatedFeedForward", 3)])
@pytest.mark.parametrize("spread", [0, 0.5])
def test_outputs_that_share_one_rounding_error_raise_no_alarm(name, count, spread):
    weights = [hwrt.convert((1 + spread * noise(128, 128, seed=at)) / 20, "q8_0") for at in range(count)]
    for seed in range(50):
        x = noise(1, 128, seed=seed)
        check(name, [x, *weights], kernel(name, x, weights))


@each_product
def test_a_wrong_scale_is_caught_where_every_value_is_positive(name):
    x = np.abs(noise(1, DEPTH))
    weights = [hwrt.convert(np.abs(floats(each)), "q8_0") for each in weights_of(name, "float32")]
    with pytest.raises(hwrt.AssertionFailedError):
        check(name, [x, *weights], map(FAULTS["5% high"], kernel(name, x, weights)))


def test_a_failure_gives_the_scale_that_was_found():
    x, weights = noise(4, DEPTH), weights_of("Linear", "q8_0")
    scaled = [x @ floats(weights[0]).T * np.float32(1.05)]
    with pytest.raises(hwrt.AssertionFailedError, match=r"times 1 ± 0\.02\d overall, found 1\.05 times"):
        check("Linear", [x, *weights], scaled)
    check("Linear", [x, *weights], scaled, tolerance=0.06)


def test_errors_that_all_come_near_the_tolerance_are_not_rounding():
    x, weights = noise(4, DEPTH), weights_of("Linear", "q8_0")
    exact = x @ floats(weights[0]).T
    noisy = exact + np.sign(noise(4, WIDTH)) * exact.std() / 20
    with pytest.raises(hwrt.AssertionFailedError, match="root mean square"):
        check("Linear", [x, *weights], [noisy])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_attention_over_a_narrow_cache_is_caught(dtype, fault):
    q, k, v = noise(1, 6, 1, 64), noise(1, 2, 500, 64, seed=1), noise(1, 2, 500, 64, seed=2)
    keys, values = noise(64, 2, 64, 32, seed=1), noise(64, 2, 32, 64, seed=2)
    narrow = [hwrt.convert(each, dtype) for each in (k, v, keys, values)]
    where = np.array([2000]), np.array([0]), np.arange(64)[None]
    for name, inputs in (
        ("ScaledDotProductAttention", [q, *narrow[:2]]),
        ("PagedAttention", [q.reshape(1, -1), *narrow[2:], *where]),
    ):
        sound = getattr(bricks, name)().reference(*(x if x.dtype.kind == "i" else floats(x) for x in inputs))
        check(name, inputs, [sound])
        with pytest.raises(hwrt.AssertionFailedError):
            check(name, inputs, [FAULTS[fault](sound.reshape(1, -1)).reshape(sound.shape)])


def test_attention_that_drops_the_last_key_of_a_float16_cache_is_caught():
    q, table = noise(1, 384), np.arange(64)[None]
    cache = [noise(*shape).astype(np.float16) for shape in [(64, 2, 64, 32), (64, 2, 32, 64)]]
    short = bricks.PagedAttention().reference(q, *map(floats, cache), np.array([1999]), np.array([0]), table)
    check("PagedAttention", [q, *cache, np.array([1999]), np.array([0]), table], [short])
    with pytest.raises(hwrt.AssertionFailedError):
        check("PagedAttention", [q, *cache, np.array([2000]), np.array([0]), table], [short])
