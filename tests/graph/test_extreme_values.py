"""Fusion and the kernels' shortcuts change no result beyond rounding, whatever the values.

The oracle is the same formula in NumPy, step by step.
"""

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.bricks import Softmax
from support import noise
from support.attention import ATTENTIONS, assert_hidden_keys_have_no_effect, assert_is_as_written

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NO_DATA = [-9999, 1e9, 1e20, -3.4e38, np.inf, np.nan]


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_fused_attention_gives_what_was_written(rt, device):
    for name in ATTENTIONS:
        await assert_is_as_written(rt, device, name)


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_a_key_that_the_attention_brick_hides_has_no_effect(rt, device):
    await assert_hidden_keys_have_no_effect(rt, device)


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_a_later_token_does_not_reach_an_earlier_one_through_the_cache(rt, device):
    keys, values = noise(1, 1, 16, 16), noise(1, 1, 16, 16, seed=1)
    inputs = noise(4, 16), keys, values, np.arange(4), np.zeros(4, int), np.array([[0]])
    clean = (await rt.run(bricks.PagedAttention(), *inputs, device=device)).output
    keys[..., 3], values[:, :, 3] = np.inf, np.nan
    found = (await rt.run(bricks.PagedAttention(), *inputs, device=device)).output
    np.testing.assert_array_equal(found[:3], clean[:3])


async def test_a_device_is_not_given_options_of_attention_that_it_does_not_declare(rt, monkeypatch):
    q, k, v = noise(3, 4, 8)
    monkeypatch.delitem(rt.device("cpu").capabilities.parameters, "ScaledDotProductAttention")
    with pytest.raises(hwrt.UnsupportedError, match=r"parameter ScaledDotProductAttention\.softmax"):
        await rt.run(bricks.ScaledDotProductAttention(softmax="plain"), q, k, v, device="cpu")
    found = (await rt.run(lambda q, k, v: Softmax()(q @ k.T) @ v, q, k, v, device="cpu")).output
    np.testing.assert_allclose(found, Softmax().reference(q @ k.T) @ v, atol=1e-5)


async def test_a_scale_that_keeps_scores_in_range_is_applied_first(rt):
    q, k, v = noise(3, 4, 8)
    run = await rt.run(
        lambda q, k, v: Softmax()((q / 1e20) @ (k / 1e20).T) @ v, q * 1e20, k * 1e20, v, device="simd"
    )
    np.testing.assert_allclose(run.output, Softmax().reference(q @ k.T) @ v, atol=1e-5)


@pytest.mark.parametrize(("padding", "groups"), [(1, 1), (0, 2), (3, 1)])
async def test_a_no_data_value_stays_within_its_window(rt, padding, groups):
    clean, weight = noise(2, 16 * groups, 21, 18), noise(32, 16, 3, 3) / 12
    clean[1, :, 14:] = 0
    convolution = bricks.Conv2d(padding=padding, groups=groups)
    program = await rt.capture(lambda x: bricks.Relu()(convolution(x, weight)), clean, device="cpu")
    expected = np.maximum(convolution.reference(clean.astype(float), weight.astype(float)), 0)
    is_missing = np.zeros(clean.shape, bool)
    is_missing[0, 3, 10, 10] = is_missing[0, :, 0, 17] = is_missing[1, :, :5, :7] = True
    is_missing[1, -1, 18, 4] = True
    is_outside = convolution.reference(is_missing.astype(float), np.ones(weight.shape)) == 0
    for value in NO_DATA:
        found = (await rt.run(program, np.where(is_missing, np.float32(value), clean))).output
        np.testing.assert_allclose(found[is_outside], expected[is_outside], atol=2e-5, err_msg=str(value))


@pytest.mark.parametrize(("band", "scale"), [(1e8, 1e-8), (1e20, 0)])
async def test_a_channel_in_large_units_does_not_hide_a_no_data_value(rt, band, scale):
    x, weight, bias = noise(1, 32, 22, 21), noise(32, 32, 3, 3) / 17, np.zeros(32, np.float32)
    x[0, 1], weight[:, 1] = band, weight[:, 1] * scale
    brick, is_outside = bricks.FusedConv2d(padding=1), np.ones((22, 21), bool)
    expected = brick.reference(x.astype(float), weight.astype(float), bias.astype(float))
    for row, column in ((10, 10), (3, 4), (21, 16)):
        x[0, 0, row, column], is_outside[row - 1 : row + 2, column - 1 : column + 2] = 10 * band, False
    found = (await rt.run(brick, x, weight, bias, device="cpu")).output
    np.testing.assert_allclose(found[..., is_outside], expected[..., is_outside], atol=2e-5)


async def test_an_ordinary_image_is_still_convolved_by_winograd(rt):
    """Its rounding differs from that of the direct sums in every row."""
    inputs = np.maximum(noise(1, 16, 24, 24), 0), noise(16, 16, 3, 3), noise(16)
    inputs[0][..., 12:] *= 10
    fused, direct = [
        (await rt.run(kind(padding=1), *inputs, device="cpu")).output
        for kind in (bricks.FusedConv2d, bricks.Conv2d)
    ]
    assert (fused != direct).any((0, 1, 3)).all()
