"""Shapes and layouts that reach corners of `cpu`'s kernels, which the drawn cases seldom do."""

import functools
import random

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from hwrt.testing.cases import Case
from hwrt.testing.checking import WAYS, check
from support import noise

FAR = 1 << 20

CORNERS = {
    "patches that span blocks": (bricks.Conv2d(padding=1), (2, 40, 19, 23), (7, 40, 3, 3), (7,)),
    "more taps than a block is deep": (bricks.Conv2d(2, 5), (2, 30, 40), (3, 2, 17, 19)),
    "one tap, read in place": (bricks.Conv2d(), (1, 300, 17, 31), (13, 300, 1, 1)),
    "patches in bands and strips": (bricks.Conv2d(2, 1), (2, 40, 39, 23), (77, 40, 3, 3), (77,)),
    "one tap, turned from its place": (bricks.Conv2d(), (1, 300, 17, 31), (48, 300, 1, 1)),
    "groups of whole panels": (bricks.Conv2d(1, 2, 2, 3), (2, 15, 9, 5), (48, 5, 3, 2)),
    "more taps than a band gathers": (bricks.Conv2d(2, 5), (2, 30, 40), (16, 2, 17, 19)),
    "tiles of padding alone": (bricks.FusedConv2d(padding=9), (16, 2, 3), (16, 16, 3, 3), (16,)),
    "four tiles of many channels": (bricks.FusedConv2d(padding=1), (2, 150, 7, 8), (45, 150, 3, 3), (45,)),
    "bands that end within a row of tiles": (bricks.FusedConv2d(), (2, 70, 21, 90), (40, 70, 3, 3), (40,)),
    "pixels in the lanes, with no bias": (bricks.Conv2d(1, 1), (2, 70, 9, 7), (32, 70, 3, 3)),
    "taps far apart": (bricks.Conv2d(1, FAR, FAR, groups=2), (2, 5, 6), (2, 1, 3, 3), (2,)),
    "windows far apart": (bricks.Conv2d(FAR, FAR, groups=2), (2, 5, 6), (2, 1, 2, 2)),
    "a signal whose taps are far apart": (bricks.Conv1d(1, FAR, FAR), (2, 3, 32), (16, 3, 3)),
    "a signal of more padding than samples": (bricks.Conv1d(3, (700, 2000), 2), (5, 9), (7, 5, 4)),
    "a signal as an image of one row": (bricks.Conv2d(1, (0, 2)), (2, 70, 1, 640), (22, 70, 1, 5)),
    "a plane of several bands": (bricks.Conv2d(2, 1, groups=2), (2, 150, 131), (4, 1, 3, 3), (4,)),
    "depthwise rows in several bands": (bricks.Conv2d(2, 1, groups=3), (2, 3, 150, 131), (3, 1, 3, 3), (3,)),
    "depthwise bands of padding alone": (bricks.Conv2d(1, (90, 1), groups=2), (2, 3, 70), (2, 1, 3, 3)),
    "a channel's value along long rows": (bricks.Maximum(), (3, 5, 7001), (5, 1)),
    "a window beyond the scratch": (bricks.MaxPool2d(3, 1, 3, 600), (1, 1200, 1200)),
    "one window for a plane": (bricks.AvgPool2d(7), (3, 5, 7, 7)),
    "three passes": (bricks.Sum((0, 2, 4)), (130, 2, 3, 5, 131)),
    "a narrow matrix of many rows": (bricks.Max(0), (20_000, 3)),
    "a few rows by many columns": (bricks.MatMul(), (2, 3, 259), (2, 259, 2100)),
    "stacks of long dot products": (bricks.MatMul(), (2, 1, 3, 9000), (3, 9000, 1)),
    "four phases woven together": (bricks.Transpose((0, 2, 1)), (3, 4, 1301)),
    "two phases woven together": (bricks.Transpose((0, 2, 1)), (3, 2, 1301)),
    "a turn with axes between": (bricks.Transpose((3, 1, 0, 2)), (3, 2, 70, 41)),
    "a mask for whole queries": (bricks.ScaledDotProductAttention(), (200, 8), (300, 8), (300, 5), (200, 1)),
    "a mask of one value": (bricks.ScaledDotProductAttention(), (5, 8), (9, 8), (9, 5), ()),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_agrees_with_the_reference(path, name):
    brick, *shapes = CORNERS[name]
    drawn = Case(brick, [np.asarray(noise(*shape, seed=at)) for at, shape in enumerate(shapes)])
    path.portal.call(check, path.rt, "cpu", drawn)


def network_layer(seed):
    """Float32 filters that fill panels or read one channel, which the drawn cases seldom have."""
    one = random.Random(seed).choice
    taps, stride = one([(1, 1), (1, 1), (1, 2), (3, 1), (3, 1), (3, 2), (7, 2), (4, 4)])
    groups, inputs, outputs = one([1, 1, 2]), one([3, 16, 37, 300 // taps**2]), one([16, 24, 32, 45, 80])
    if seed % 3 == 2:
        groups, inputs, outputs = one([2, 37, 130]), 1, 1
    height, width = one([(4, 4), (7, 7), (7, 9), (8, 10), (14, 14), (5, 22), (16, 32), (17, 31), (3, 200)])
    activation = one([None, bricks.Relu(), bricks.Clip(-1, 2), bricks.Silu()])
    brick = bricks.FusedConv2d(stride, (taps - 1) // 2, 1, groups, activation)
    batch, filters = one([1, 2]), groups * outputs
    shapes = [(batch, groups * inputs, height * stride, width * stride), (filters, inputs, taps, taps)]
    shapes += [(filters,), *one([[], [(batch, filters, height, width)]])]
    return Case(brick, [noise(*shape, seed=seed + at) for at, shape in enumerate(shapes)])


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 150), marks=pytest.mark.slow)])
def test_a_layer_of_a_network_agrees_with_the_reference(path, seeds):
    for seed in seeds:
        path.portal.call(check, path.rt, "cpu", network_layer(seed), WAYS[seed % len(WAYS)])


@pytest.mark.sample(4)
@pytest.mark.parametrize("dtype", ["float32", "float16", "q8_0", "q4_0"])
def test_any_kernel_reads_a_packed_weight(path, dtype):
    weight = hwrt.convert(noise(37, 288), dtype)
    packed = path.put(weight)
    path.run(lambda x: bricks.Linear()(x, packed), noise(2, 288))
    for work in (
        bricks.Exp(),
        bricks.Cast("int8"),
        bricks.Quantize(),
        bricks.Transpose(),
        bricks.Sum(0),
        bricks.Max(),
        bricks.Argmin(1),
        bricks.LayerNorm(),
        lambda w: w + noise(2, 1, 1),
        lambda w: bricks.Take(1)(w, np.array([287, 0, 33])),
        lambda w: bricks.Concatenate(1)(w, w),
        lambda w: bricks.MatMul()(noise(2, 37), w),
        lambda w: bricks.ScaledDotProductAttention()(w, w, w),
    ):
        assert path.run(work, packed).tobytes() == path.run(work, weight).tobytes(), work


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packed_filters_keep_their_values(path, dtype):
    weight, x, bias = hwrt.convert(noise(45, 20, 3, 3), dtype), noise(1, 20, 12, 12), noise(45)
    packed = path.put(weight)
    path.run(lambda x: bricks.Conv2d()(x, packed), x)
    weight[13:35] = hwrt.convert(noise(22, 20, 3, 3, seed=1), dtype)
    path.write(packed, weight[13:35], 13)
    assert path.get(packed).tobytes() == weight.tobytes()
    for work in (
        bricks.Transpose(),
        bricks.Sum(1),
        lambda w: bricks.Take(0)(w, np.array([44, 0, 17])),
        lambda w: bricks.FusedConv2d()(x, w, bias),
        lambda w: bricks.Conv2d(groups=3)(noise(60, 4, 4), w),
        lambda w: bricks.ScaledDotProductAttention()(w, w, w),
    ):
        assert path.run(work, packed).tobytes() == path.run(work, weight).tobytes(), work


def ragged(path, brick, dtype="float32"):
    return path.portal.call(
        functools.partial(path.rt.capture, brick, Spec((8, 5), dtype, "rows"), device="cpu")
    )


@pytest.mark.parametrize("key", [np.s_[-1], np.s_[::-1], np.s_[-2:, ::2], np.s_[:, 1], np.s_[2]], ids=str)
def test_a_slice_of_ragged_rows_counts_the_live_ones(path, key):
    program = ragged(path, bricks.Slice(key))
    for x in (noise(3, 5), noise(8, 5)):
        np.testing.assert_array_equal(path.run(program, x), x[key])


@pytest.mark.parametrize(("index", "rows"), [(3, 3), (-4, 3), (0, 0), (-1, 0)])
def test_a_row_that_is_not_live_is_out_of_range(path, index, rows):
    with pytest.raises(hwrt.InvalidInputError, match=f"index {index} is out of bounds .* size {rows}"):
        path.run(ragged(path, bricks.Slice(index)), noise(rows, 5))


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint32", "bool"])
def test_no_live_rows_reduce_as_the_reference_says(path, dtype):
    totals = [kind(axis) for kind in (bricks.Sum, bricks.Mean) for axis in (None, 0, 1)]
    for brick in (*totals, bricks.Max(1), bricks.Min(1), bricks.Argmax(1)):
        with np.errstate(invalid="ignore"):
            expected = brick.reference(nothing := np.zeros((0, 5), dtype))
        np.testing.assert_array_equal(path.run(ragged(path, brick, dtype), nothing), expected)


@pytest.mark.parametrize("shape", [(3, 7, 50, 41), (1100, 37)])
def test_a_batch_norm_is_cut_among_threads_at_any_place(path, shape):
    mean, spread, weight, bias = noise(4, shape[1])
    drawn = Case(bricks.BatchNorm(), [noise(*shape), mean, np.abs(spread), weight, bias])
    path.portal.call(check, path.rt, "cpu", drawn)
