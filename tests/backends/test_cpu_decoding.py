"""Windows and recurrent state: what a kernel may read, and that chunks of a prompt change no bit."""

from itertools import pairwise

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.testing.cases import Case
from hwrt.testing.checking import check
from support import noise

PAGE = 48
"""It does not divide the kernel's spans."""


def chunks(*bounds):
    return [slice(*pair) for pair in pairwise(bounds)]


def filled_cache(length, kv_heads, head_dim, value_dim):
    """Return keys, values, and the page table of one sequence, whose pages lie in reverse."""
    pages = -(-length // PAGE)
    keys, values = noise(pages, kv_heads, head_dim, PAGE), noise(pages, kv_heads, PAGE, value_dim, seed=1)
    return keys, values, np.arange(pages)[None, ::-1].copy()


def attend(device, brick, q, positions, keys, values, table, *sinks):
    return device.run(brick, q, keys, values, positions, np.zeros_like(positions), table, *sinks)


@pytest.mark.parametrize(
    ("window", "heads", "kv_heads", "value_dim"), [(5, 2, 2, 16), (70, 6, 2, 20), (270, 50, 1, 16)]
)
def test_a_window_gives_the_same_bits_in_any_chunks_and_threads(
    thread_counts, window, heads, kv_heads, value_dim
):
    brick, positions = bricks.PagedAttention(window=window, softcap=3.0), np.arange(500, 530)
    q, cache = noise(30, heads * 24, seed=2), (*filled_cache(530, kv_heads, 24, value_dim), noise(heads))
    whole = attend(thread_counts[0], brick, q, positions, *cache)
    for device in thread_counts[1:]:
        for part in chunks(0, 1, 11, 12, 13, 16, 17, 26, 27, 30):
            assert attend(device, brick, q[part], positions[part], *cache).tobytes() == whole[part].tobytes()


@pytest.mark.parametrize("positions", [[700], range(690, 730), [729, 200, 201, 500]], ids=str)
def test_what_lies_outside_every_window_has_no_effect(device, positions):
    brick, positions = bricks.PagedAttention(window=100), np.array(positions)
    q, (keys, values, table) = noise(len(positions), 32), filled_cache(768, 1, 16, 16)
    clean = attend(device, brick, q, positions, keys, values, table)
    distances = positions[:, None] - np.arange(768)
    unseen = ~((distances >= 0) & (distances < 100)).any(0).reshape(-1, PAGE)
    entries, slots = np.nonzero(unseen)
    keys[table[0, entries], :, :, slots] = values[table[0, entries], :, slots] = np.nan
    table[0, unseen.all(1)] = -1
    np.testing.assert_array_equal(attend(device, brick, q, positions, keys, values, table), clean)

    table[0, (positions[-1] - 99) // PAGE] = 16
    with pytest.raises(hwrt.InvalidInputError, match="index 16 is out of range"):
        attend(device, brick, q, positions, keys, values, table)


def test_a_nan_in_the_cache_spoils_only_the_rows_whose_window_holds_it(device):
    keys, values, table = filled_cache(96, 1, 16, 16)
    values[table[0, 0], :, 30] = np.nan
    output = attend(
        device, bricks.PagedAttention(window=9), noise(60, 16), np.arange(60), keys, values, table
    )
    assert np.flatnonzero(np.isnan(output).any(1)).tolist() == list(range(30, 39))


def test_a_window_beyond_int64_hides_nothing(device):
    inputs = noise(2, 16), np.array([3, 90]), *filled_cache(96, 1, 16, 16)
    windowed, plain = (attend(device, bricks.PagedAttention(window=each), *inputs) for each in (2**70, None))
    np.testing.assert_array_equal(windowed, plain)


ROWS = 150
RECURRENT = {
    "convolution": (bricks.CausalConv1d("silu"), [noise(ROWS, 1100)], [noise(4, 1100)], (3, 3, 1100)),
    "delta rule": (
        bricks.GatedDeltaRule(),
        [
            noise(ROWS, 2 * 2 * 24 + 4 * 52),
            -np.abs(noise(ROWS, 4)) / 50,
            np.abs(np.tanh(noise(ROWS, 4, seed=1))),
        ],
        [],
        (3, 4, 24, 52),
    ),
}


def advance(device, kind, state, rows, positions, slots):
    brick, by_row, weights, _ = RECURRENT[kind]
    return device.run(brick, *(each[rows] for each in by_row), *weights, state, positions, slots)


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_recurrent_layer_gives_the_same_bits_in_any_chunks_and_threads(thread_counts, kind):
    positions, slots, found = np.arange(ROWS), np.ones(ROWS, int), set()
    cuts = (0, ROWS), (*range(12), 14, 17, 83, 149, ROWS), (0, 2, 64, 129, ROWS)
    for device, bounds in zip(thread_counts, cuts, strict=True):
        state = device.put(np.full(RECURRENT[kind][3], np.nan, np.float32))
        outputs = [
            advance(device, kind, state, part, positions[part], slots[part]) for part in chunks(*bounds)
        ]
        output, after = np.concatenate(outputs), device.get(state)
        assert np.isfinite(output).all() and np.isnan(after[::2]).all()
        found.add((output.tobytes(), after.tobytes()))
    assert len(found) == 1


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_recurrent_sequence_has_the_same_bits_alone_and_among_others(path, kind):
    slots = np.array([2, 2, 0, 2, 1, 1, 1, 2, 2, 0])
    own, positions, before = np.flatnonzero(slots == 2), np.arange(5, 15), noise(*RECURRENT[kind][3])
    together, alone = path.put(before), path.put(before)
    output = advance(path, kind, together, slice(10), positions, slots)
    assert advance(path, kind, alone, own, positions[own], slots[own]).tobytes() == output[own].tobytes()
    assert path.get(alone)[2].tobytes() == path.get(together)[2].tobytes()


@pytest.mark.parametrize("wrong", [-1, 3, 2**40])
@pytest.mark.parametrize("kind", RECURRENT)
def test_a_slot_out_of_range_is_an_error_and_writes_nothing(device, kind, wrong):
    state = device.put(before := noise(*RECURRENT[kind][3]))
    with pytest.raises(hwrt.InvalidInputError, match=f"index {wrong} is out of range for size 3"):
        advance(device, kind, state, slice(2), np.arange(2), np.array([0, wrong]))
    np.testing.assert_array_equal(device.get(state), before)


@pytest.mark.parametrize("rows", [1, 400])
def test_heads_of_unlike_sizes_and_decays_are_within_the_tolerance(device, rows):
    """A trained model has such heads, and a false alarm would quarantine the kernel."""
    sizes, qkv = np.float32([1e-3, 1, 1, 1e3]), noise(rows, 2 * 32 + 4 * 16)
    qkv[:, :64] = np.abs(qkv[:, :64]) + 3  # Keys that are alike keep overwriting one another.
    qkv[:, 64:] *= np.repeat(sizes, 16)
    log_decay, beta = (
        np.tile(np.float32(each), (rows, 1)) for each in ([-3e-8, -80, -1e-4, 0], [1e-6, 0, 0.5, 1])
    )
    state = np.zeros((64, 4, 32, 16), np.float32)
    state[5] = noise(4, 32, 16) * sizes[:, None, None]
    inputs = [qkv, log_decay, beta, state, np.arange(rows) + 7, np.full(rows, 5)]
    device.portal.call(check, device.rt, device.device, Case(bricks.GatedDeltaRule(), inputs))
