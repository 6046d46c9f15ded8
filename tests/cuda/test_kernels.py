"""Every kernel against its brick's reference. A case that the device declines fails too."""

from contextlib import nullcontext

import numpy as np
import pytest
import pytest_asyncio

import hwrt
from hwrt import bricks, convert
from hwrt.testing.cases import CASES, Case, case
from hwrt.testing.checking import WAYS, check
from support import noise, stand_in
from support.integer_faults import assert_undefined_integers_are_refused

pytestmark = [pytest.mark.cuda, pytest.mark.asyncio(loop_scope="module")]

# For each seed, what the stand-in is like. A small GPU strides over its items, and a large one splits them.
STAND_INS = [{"multiprocessors": 2}, {"multiprocessors": 132, "backwards": 1}]


@pytest.fixture(scope="module", params=range(len(STAND_INS)))
def seed(request):
    return request.param


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rt(seed):
    stand_in.provide_driver()
    config = hwrt.Config(
        cache_dir=stand_in.CACHE_DIR,
        device={"prefer": "cuda", "required": True},
        scheduler={"persist": False, "measure": False},
        checks={"assertions": "off", "shadow_rate": 0},
    )
    with nullcontext() if stand_in.has_real_gpu() else stand_in.load().changed(STAND_INS[seed]):
        async with hwrt.Runtime(config) as runtime:
            yield runtime


async def check_cases(rt, name, numbers, seed):
    for number in numbers:
        drawn, way = case(name, number, seed), WAYS[(number + number // len(WAYS)) % len(WAYS)]
        try:
            await check(rt, "cuda", drawn, way)
        except hwrt.HwrtError as error:
            pytest.fail(f"case {number} of seed {seed}, as {way}: {drawn}: {error}")


@pytest.mark.parametrize("name", CASES)
async def test_a_kernel_agrees_with_its_reference(rt, seed, name):
    await check_cases(rt, name, range(4), seed)


@pytest.mark.sample(4)
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
async def test_a_kernel_agrees_with_its_reference_at_more_sizes(rt, seed, name):
    await check_cases(rt, name, range(4, 16), seed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
async def test_a_kernel_agrees_with_its_reference_at_every_size(rt, seed, name):
    await check_cases(rt, name, range(16, 104), seed)


def attention(queries, keys, dim, width, **options):
    q, k, v = noise(4, queries, dim), noise(2, keys, dim), noise(2, keys, width, seed=1)
    return Case(bricks.ScaledDotProductAttention(**options), [q, k, v])


def paged_attention(head_dim, dtype):
    keys, values = (convert(noise(10, 2, *page), dtype) for page in ((head_dim, 8), (8, head_dim)))
    indices = np.array([79, 0, 33]), np.zeros(3, int), np.arange(10)[None, ::-1]
    return Case(bricks.PagedAttention(), [noise(3, 10 * head_dim), keys, values, *indices])


def latent_attention(heads, dtype, *sinks, **options):
    keys, values = convert(noise(19, 1, 576, 16), dtype), convert(noise(19, 1, 16, 512), dtype)
    table = np.arange(19)[None, ::-1].copy()
    table[0, : 7 if options else 0] = -1
    inputs = noise(2, heads * 576), keys, values, np.array([300, 255]), np.zeros(2, int), table
    return Case(bricks.PagedAttention(0.07, **options), [*inputs, *sinks])


def delta_rule(key_dim, slots=(1, 0, 1)):
    rows, state = len(slots), noise(2, 2, key_dim, 40) / 16
    inputs = (
        noise(rows, 2 * key_dim + 80),
        -np.abs(noise(rows, 2)),
        np.full((rows, 2), 0.5, np.float32),
        state,
    )
    return Case(bricks.GatedDeltaRule(), [*inputs, np.arange(rows), np.array(slots)])


def convolution(positions, slots):
    inputs = noise(len(slots), 5), noise(4, 5), noise(2, 3, 5), np.array(positions), np.array(slots)
    return Case(bricks.CausalConv1d(), list(inputs))


def grouped_linear(rows, dtype):
    return Case(bricks.GroupedLinear(), [noise(rows, 3 * 64), convert(noise(3, 70, 64), dtype)])


def disentangled_attention(buckets):
    rows, tables = [noise(70, 16, seed=i) for i in range(3)], [noise(40, 16, seed=i) for i in (3, 4)]
    return Case(bricks.DisentangledAttention(2), [*rows, np.zeros(70, int), *tables, buckets])


def biased(brick, rows, dtype, count):
    weights = [convert(noise(70, 64, seed=i) / 4, dtype) for i in range(count)]
    return Case(brick, [noise(rows, 64), *weights, *(noise(70, seed=i) for i in range(count))])


def linear(rows, dtype):
    return Case(bricks.Linear(), [noise(rows, 2080), convert(noise(9, 2080), dtype)])


BEYOND_THE_DRAWS = {
    "values wider than a block's strips": lambda: attention(5, 200, 128, 150),
    "a causal band that spans heads": lambda: attention(70, 140, 16, 16, is_causal=True),
    "heads of 128": lambda: paged_attention(128, "float16"),
    "heads of 256": lambda: paged_attention(256, "bfloat16"),
    "128 heads on one latent head": lambda: latent_attention(128, "float16"),
    "latent heads in a window": lambda: latent_attention(17, "float32", noise(17), window=140, softcap=2.0),
    "a state with keys of 256": lambda: delta_rule(256),
    "sequences that restart within a run": lambda: convolution([7, 0, 3, 1, 4, 2, 0], [0, 0, 1, 0, 1, 0, 0]),
    "groups in tiles": lambda: grouped_linear(9, "q8_0"),
    "distances across squares": lambda: disentangled_attention(np.arange(131) % 40),
    "biases in tiles": lambda: biased(bricks.QkvProjection(), 9, "float16", 3),
    "a clipped gate in tiles": lambda: biased(bricks.GatedLinear("swiglu_oai", 1.0), 9, "q8_0", 2),
    "q4_0 rows that a warp laps": lambda: linear(2, "q4_0"),
    "q4_0 tiles with half a stage left": lambda: linear(17, "q4_0"),
    "more units than a block has threads": lambda: Case(
        bricks.Gru(linear_before_reset=False), [noise(2, 1, 3), noise(1, 1560, 3), noise(1, 1560, 520) / 32]
    ),
    "a row that a block laps": lambda: Case(bricks.LogSoftmax(), [noise(2, 8196)]),
    "a few long columns": lambda: Case(bricks.Softmax(1), [noise(2, 5000, 3)]),
    "a stack of deep products": lambda: Case(bricks.MatMul(), [noise(2, 1, 3, 1001), noise(2, 1001, 70)]),
    "a few deep dots": lambda: Case(bricks.Linear(), [noise(2, 13_001), noise(3, 13_001)]),
    "a window of a whole image": lambda: Case(bricks.AvgPool2d((37, 41)), [noise(2, 3, 37, 41)]),
    "filters in two bands": lambda: Case(bricks.Conv2d(), [noise(2, 30, 9, 9), noise(70, 30, 3, 3)]),
    "eight axes": lambda: Case(bricks.Transpose((7, 0, 5, 2, 4, 3, 6, 1)), [noise(2, 9, 2, 3, 2, 2, 3, 8)]),
    "every other of eight axes": lambda: Case(bricks.Sum((0, 2, 4, 6)), [noise(2, 9, 2, 3, 2, 2, 3, 8)]),
}


@pytest.mark.parametrize("name", BEYOND_THE_DRAWS)
async def test_so_does_a_path_that_the_seeded_sizes_miss(rt, name):
    for way in ("tensors", "ragged"):
        await check(rt, "cuda", BEYOND_THE_DRAWS[name](), way)


async def test_offsets_do_not_wrap_at_32_bits(rt):
    rows, last = 2**24 + 2, noise(1, 256).view(np.uint8)[:, :256]
    table = await rt.zeros((rows, 256), "uint8")
    await rt.write(table, last, at=rows - 1)
    for brick, *indices in ((bricks.Take(0), [rows - 1]), (bricks.Slice(np.s_[-1:]),)):
        assert ((await rt.run(brick, table, *indices)).output == last).all()
    await rt.free(table)

    pages, v = 2**23 + 1, convert(noise(1, 16), "float16")
    pool = await rt.zeros((pages, 1, 16, 16), "float16")
    await rt.write(pool, np.tile(v, (1, 1, 16, 1)), at=pages - 1)
    attended = await rt.run(bricks.PagedAttention(), noise(1, 16), pool, pool, [0], [0], [[pages - 1]])
    assert (attended.output == v).all()
    await rt.free(pool)


async def test_long_sums_do_not_stall(rt):
    tenths = np.full(3_000_000, 0.1, np.float32)
    for work in (bricks.Sum(), lambda x: x @ np.ones_like(tenths)):
        assert (await rt.run(work, tenths)).output == pytest.approx(300_000, rel=1e-4)
    shares = (await rt.run(bricks.Softmax(0), noise(2_000_000, 2))).output
    assert shares.sum(0, np.float64) == pytest.approx([1, 1], rel=1e-5)


async def test_every_float16_is_read_and_rounded_as_numpy_does(rt):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        np.testing.assert_array_equal((await rt.run(bricks.Cast("float32"), halves)).output, exact)
        ties = np.append(exact[:-1] / 2 + exact[1:] / 2, np.float32(65520))
        values = np.stack([exact, ties, np.nextafter(ties, np.float32(0)), exact * 3])
        for dtype in ("float16", "bfloat16"):
            found = (await rt.run(bricks.Cast(dtype), values)).output
            np.testing.assert_array_equal(
                found.astype(np.float32), values.astype(found.dtype).astype(np.float32)
            )


@pytest.mark.parametrize("brick", [bricks.Softmax(), bricks.Softmax(0), bricks.LogSoftmax()], ids=repr)
async def test_infinities_and_nan_go_where_the_reference_puts_them(rt, brick):
    x = noise(6, 20)
    x[0, 3], x[1, 19], x[2, 0], x[3], x[4, :4] = np.nan, np.inf, -np.inf, -np.inf, [-88, 88, -104, 3e38]
    await check(rt, "cuda", Case(brick, [x]))


@pytest.mark.parametrize("axis", [0, 1])
async def test_a_log_probability_near_zero_keeps_its_digits(rt, axis):
    x = np.where(np.eye(19), 0, -20).astype(np.float32)
    found = (await rt.run(bricks.LogSoftmax(axis), x, device="cuda")).output
    np.testing.assert_allclose(found.diagonal(), -18 * np.exp(-20.0), 1e-5)


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "q4_k", "q6_k"])
@pytest.mark.parametrize("rows", [3, 9])
async def test_a_bad_activation_spoils_only_its_own_row_of_a_quantized_product(rt, rows, dtype):
    x = noise(rows, 256)
    x[0, 40], x[2, 1] = np.nan, np.inf
    output = (await rt.run(bricks.Linear(), x, convert(noise(20, 256), dtype))).output
    assert np.isfinite(output).sum(axis=1).tolist() == [0, 20, 0] + [20] * (rows - 3)


async def test_rows_written_into_a_weight_reach_its_kernels(rt):
    weight = convert(noise(53, 96), "float16")
    tensor = await rt.put(weight)
    weight[13:50] = convert(noise(37, 96, seed=1), "float16")
    await rt.write(tensor, weight[13:50], at=13)
    assert (await rt.get(tensor)).tobytes() == weight.tobytes()
    assert (
        (await rt.run(bricks.Embedding(), np.arange(53), tensor)).output == convert(weight, "float32")
    ).all()


@pytest.mark.parametrize("index", [-6, 5, 2**32, -(2**63), 2**63 - 1])
async def test_an_index_out_of_range_is_an_error(rt, index):
    indices, table = np.array([0, index]), noise(5, 3)
    for brick, *inputs in ((bricks.Embedding(), indices, table), (bricks.Take(0), table, indices)):
        with pytest.raises(hwrt.InvalidInputError, match=f"index {index} is out of range for size 5"):
            await rt.run(brick, *inputs)


@pytest.mark.parametrize("index", [-6, 5, 2**32])
async def test_so_is_one_along_an_axis_and_a_length_beyond_the_steps(rt, index):
    indices, weight = np.array([0, index]), noise(1, 3, 3)
    for brick, *inputs in (
        (bricks.TakeAlongAxis(), noise(5), indices),
        (bricks.Scatter(), noise(5), indices, noise(2)),
        (bricks.Rnn(), noise(4, 2, 3), weight, weight, noise(1, 6), noise(1, 2, 3), indices),
    ):
        with pytest.raises(hwrt.InvalidInputError, match=f"index {index} is out of range for size 5"):
            await rt.run(brick, *inputs)


@pytest.mark.parametrize("wrong", [-1, 64, 2**40])
@pytest.mark.parametrize("where", ["position", "sequence", "page"])
async def test_cache_indices_out_of_range_are_errors_and_write_nothing(rt, where, wrong):
    given = {"position": [3, 17], "sequence": [0, 0], "page": [1, 0]}
    given[where][1] = wrong
    cache, x = [await rt.zeros((2, 1, 16, 16)) for _ in range(2)], noise(2, 16)
    for brick, *rows in ((bricks.StoreKv(), x, x), (bricks.PagedAttention(), x)):
        with pytest.raises(hwrt.InvalidInputError, match=f"index {wrong} is out of range"):
            await rt.run(brick, *rows, *cache, given["position"], given["sequence"], [given["page"]])
    assert not any([(await rt.get(tensor)).any() for tensor in cache])


@pytest.mark.parametrize("wrong", [-1, 2, 2**32])
async def test_a_slot_out_of_range_is_an_error_and_writes_no_state(rt, wrong):
    for brick, inputs in (delta_rule(8, [0, wrong]), convolution([1, 1], [0, wrong])):
        [at] = brick.writes
        state = await rt.put(inputs[at])
        with pytest.raises(hwrt.InvalidInputError, match=f"index {wrong} is out of range for size 2"):
            await rt.run(brick, *inputs[:at], state, *inputs[at + 1 :])
        np.testing.assert_array_equal(await rt.get(state), inputs[at])


async def test_a_bucket_out_of_range_is_an_error(rt):
    brick, inputs = disentangled_attention(np.array([0, 40, 1]))
    with pytest.raises(hwrt.InvalidInputError, match="index 40 is out of range for size 40"):
        await rt.run(brick, *inputs)


async def test_a_sequence_starts_from_zeros_whatever_its_slot_holds(rt):
    for drawn in (delta_rule(8, [1, 1]), convolution([0, 1], [1, 1])):
        drawn.inputs[drawn.brick.writes[0]][1] = np.nan
        await check(rt, "cuda", drawn)


@pytest.mark.parametrize("options", [{"window": 3}, {"is_causal": True}], ids=str)
async def test_a_row_that_ragged_attention_does_not_see_has_no_effect(rt, options):
    q, k, v = (noise(70, 8, seed=i) for i in range(3))
    k[66], v[60], v[63, 2] = np.nan, np.inf, np.nan
    await check(rt, "cuda", Case(bricks.RaggedAttention(2, **options), [q, k, v, np.zeros(70, int)]))


@pytest.mark.parametrize("head_dim", [16, 264])
async def test_attention_ignores_what_is_before_its_window(rt, head_dim):
    keys, values = noise(2, 1, head_dim, 16), noise(2, 1, 16, 16)
    inputs = noise(1, head_dim), keys, values, [148], [0], [[2**40] * 8 + [0, 1]]
    clean = (await rt.run(bricks.PagedAttention(window=10), *inputs)).output
    keys[0, ..., :11], values[0, :, :11], keys[1, ..., 5:], values[1, :, 5:] = np.nan, np.inf, np.nan, np.nan
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal((await rt.run(bricks.PagedAttention(window=10), *inputs)).output, clean)


async def test_attention_ignores_what_earlier_users_left_in_a_page(rt):
    keys, values = noise(2, 1, 16, 32), noise(2, 1, 32, 16)
    inputs = noise(3, 32), keys, values, [33, 34, 35], [0, 0, 0], [[0, 1, -1]]
    clean = (await rt.run(bricks.PagedAttention(), *inputs)).output
    keys[1, ..., 4:], values[1, :, 4:] = np.nan, np.inf
    np.testing.assert_array_equal((await rt.run(bricks.PagedAttention(), *inputs)).output, clean)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Case(bricks.Relu(), [noise(*[1] * 9)]), "at most 8 axes"),
        (lambda: paged_attention(584, "float32"), "head_dim of at most 576"),
        (lambda: delta_rule(264), "key_dim of at most 256"),
    ],
)
async def test_what_has_no_kernel_is_declined_with_the_reason(rt, make, reason):
    with pytest.raises(hwrt.UnsupportedError, match=reason):
        await check(rt, "cuda", make())


async def test_values_without_an_integer_result_are_refused(rt):
    await assert_undefined_integers_are_refused(rt, "cuda")
