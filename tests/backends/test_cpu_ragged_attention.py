"""Attention within sequences that are longer than a kernel's bands and spans."""

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.testing.cases import Case
from hwrt.testing.checking import check
from support import noise

SEQUENCES = np.repeat([0, 1, 2], [7, 600, 30])
Q, (K, V) = noise(len(SEQUENCES), 40), noise(2, len(SEQUENCES), 20, seed=1)
MASKED = [
    bricks.RaggedAttention(2, is_causal=True),
    bricks.RaggedAttention(2, is_causal=True, window=40),
    bricks.RaggedAttention(2, window=3),
    bricks.RaggedAttention(2, window=270),
]
DISTANCES = [*noise(2, 40, 40, seed=2), np.arange(201) // 6 + 3]


def assert_right(device, brick, *inputs):
    device.portal.call(check, device.rt, device.device, Case(brick, list(inputs)))


@pytest.mark.parametrize("brick", MASKED, ids=repr)
def test_a_masked_sequence_agrees_with_the_reference_and_has_the_same_bits_alone(path, brick):
    bias, own = noise(2, 21), SEQUENCES == 1
    assert_right(path, brick, Q, K, V, SEQUENCES, bias)
    alone = path.run(brick, Q[own], K[own], V[own], SEQUENCES[own], bias)
    assert alone.tobytes() == path.run(brick, Q, K, V, SEQUENCES, bias)[own].tobytes()


@pytest.mark.parametrize("brick", MASKED, ids=repr)
def test_a_nan_spoils_only_the_rows_that_see_it(device, brick):
    k, v = K.copy(), V.copy()
    k[300] = v[300] = np.nan
    after = np.arange(len(Q)) - 300
    sees = (SEQUENCES == 1) & (np.abs(after) < (brick.window or 600)) & ((after >= 0) | (not brick.is_causal))
    clean, output = (device.run(brick, Q, *each, SEQUENCES) for each in ((K, V), (k, v)))
    assert np.isnan(output[sees]).all()
    np.testing.assert_array_equal(output[~sees], clean[~sees])


def test_a_sequence_too_long_for_the_cache_agrees_with_the_reference(path):
    assert_right(path, bricks.RaggedAttention(1), *noise(3, 270, 256), np.zeros(270, int))


def test_disentangled_attention_agrees_with_the_reference_and_has_the_same_bits_alone(path):
    brick, rows, own = bricks.DisentangledAttention(2), noise(3, len(Q), 40), SEQUENCES == 2
    assert_right(path, brick, *rows, SEQUENCES, *DISTANCES)
    alone = path.run(brick, *rows[:, own], SEQUENCES[own], *DISTANCES)
    assert alone.tobytes() == path.run(brick, *rows, SEQUENCES, *DISTANCES)[own].tobytes()


@pytest.mark.parametrize("wrong", [-1, 40])
def test_a_bucket_out_of_range_is_an_error(device, wrong):
    with pytest.raises(hwrt.InvalidInputError, match=f"index {wrong} is out of range for size 40"):
        device.run(
            bricks.DisentangledAttention(2), *[Q[:3]] * 3, SEQUENCES[:3], *DISTANCES[:2], [0, 1, wrong]
        )
