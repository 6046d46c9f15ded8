"""`rt.expert_cache`, as a program of a user's has it."""

import asyncio

import numpy as np
import pytest

import hwrt
from hwrt import ExpertLayer, ExpertStack, Spec, bricks
from support import eventually, noise, used
from support.experts import is_healthy, leftovers

EXPERTS, K, WIDTH, INNER = 6, 2, 24, 40
SHAPES = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
STACKS = [[noise(EXPERTS, *shape, seed=3 * at + n) / 5 for n, shape in enumerate(SHAPES)] for at in range(2)]
EXPERT_BYTES = 3 * WIDTH * INNER * 4
BRICK = bricks.ExpertFeedForward()


def layer_of(arrays):
    return ExpertLayer(BRICK, [ExpertStack(Spec.of(x), lambda at, x=x: x[at : at + 1]) for x in arrays])


LAYERS = list(map(layer_of, STACKS))


async def new_cache(rt, slots=3, layers=LAYERS, **options):
    defaults = {"memory": slots * EXPERT_BYTES, "device": "cpu", "sources": [], "title": "mine", "routes": 32}
    return await rt.expert_cache(layers, **defaults | options)


def network(stacks):
    def forward(x, experts, gates):
        for each in stacks:
            x = x + BRICK(x, experts, gates, *each)
        return x

    return forward


def inputs(rows, seed=0):
    experts = np.argsort(noise(rows, EXPERTS, seed=seed))[:, :K].astype(np.int32)
    return noise(rows, WIDTH, seed=seed), experts, noise(rows, K, seed=seed)


async def run(rt, stacks, *given, device="cpu"):
    return (await rt.run(network(stacks), *(given or inputs(5)), device=device)).output


async def assert_works(rt, cache, *given):
    np.testing.assert_array_equal(await run(rt, cache.tensors, *given), await run(rt, STACKS, *given))


@pytest.mark.parametrize("slots", [2, 7, 12])
async def test_a_program_has_the_bits_of_the_whole_stacks(rt, slots):
    cache = await new_cache(rt, slots)
    assert (cache.slots, cache.memory) == (slots, slots * EXPERT_BYTES)
    x, experts, gates = inputs(70)
    experts[3], experts[4, 0], experts[5] = -1, -1, 2
    await assert_works(rt, cache, x, experts, gates)
    await assert_works(rt, cache, x, experts.astype(np.int64), gates)
    await assert_works(rt, cache, *inputs(1))
    np.testing.assert_array_equal(await rt.get(cache.tensors[1][2]), STACKS[1][2])


async def test_a_layer_can_run_twice_in_a_row(rt):
    cache, given = await new_cache(rt, 2), inputs(20)
    found = await run(rt, [cache.tensors[at] for at in (0, 0, 1)], *given)
    np.testing.assert_array_equal(found, await run(rt, [STACKS[at] for at in (0, 0, 1)], *given))


async def test_learned_rows_that_a_run_lacks_fail_only_that_run(rt):
    cache = await new_cache(rt)
    cache.next_pass([7])
    with pytest.raises(hwrt.InvalidInputError, match="7"):
        await run(rt, cache.tensors)
    await assert_works(rt, cache)


async def test_runs_at_once_and_a_resize_among_them_keep_their_bits(rt):
    cache, given = await new_cache(rt), [inputs(9, seed) for seed in range(6)]
    program = await rt.capture(network(cache.tensors), *given[0], device="cpu")
    runs = [rt.run(program, *each) for each in given]
    *results, _ = await asyncio.gather(*runs[:3], *runs[3:], cache.resize(5 * EXPERT_BYTES))
    for result, each in zip(results, given, strict=True):
        np.testing.assert_array_equal(result.output, await run(rt, STACKS, *each))
    assert cache.slots == 5


async def test_the_most_worthy_are_preloaded_and_a_pass_reports_its_hits(rt):
    cache, (x, _, gates) = await new_cache(rt, 4), inputs(1)
    cache.set_worth(np.tile(np.arange(EXPERTS), (2, 1)))
    await cache.preload()
    for experts, hits in (([5, 4], 4), ([0, 1], 0)):
        report = cache.next_pass()
        await run(rt, cache.tensors, x, np.array([experts], np.int32), gates)
        assert (report.hits, report.misses, report.bytes_read) == (hits, 4 - hits, (4 - hits) * EXPERT_BYTES)
        assert report.routes[1].tolist() == [experts]


async def test_other_arrays_under_the_same_title_are_not_taken_for_packed_ones(monkeypatch, tmp_path):
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    async with hwrt.Runtime(hwrt.Config.load(cache_dir=tmp_path)) as rt:
        await new_cache(rt, layers=LAYERS[::-1], title="another")
        await new_cache(rt, layers=LAYERS[::-1], version="another")
        await assert_works(rt, await new_cache(rt))


@pytest.mark.parametrize(
    "options",
    [
        {"layers": []},
        {"layers": STACKS},
        {"layers": [ExpertLayer(BRICK, STACKS[0])]},
        {"layers": [layer_of(STACKS[0][:2])]},
        {"layers": [layer_of(STACKS[0][::-1])]},
        {"layers": [LAYERS[0], layer_of([x[:4] for x in STACKS[1]])]},
        {"memory": "much"},
        {"memory": -1},
        {"routes": 0},
        {"sources": "a file"},
        {"sources": ["absent"]},
    ],
)
async def test_bad_arguments_are_refused_and_leave_nothing(rt, options):
    with pytest.raises(hwrt.InvalidInputError):
        await new_cache(rt, **options)
    assert not used(rt, "cpu")


async def test_too_little_or_too_much_memory_is_an_error_and_the_least_will_do():
    async with hwrt.Runtime(hwrt.Config.load(device={"memory_limit": {"cpu": 10 * EXPERT_BYTES}})) as rt:
        least = rt.expert_needs(LAYERS, device="cpu").least
        for memory, message in ((least - 1, f"minimum is {least:,}"), (12 * EXPERT_BYTES, "more bytes")):
            with pytest.raises(hwrt.OutOfMemoryError, match=message):
                await new_cache(rt, memory=memory)
            assert not used(rt, "cpu")
        cache = await new_cache(rt, memory=least)
        with pytest.raises(hwrt.OutOfMemoryError):
            await cache.resize(12 * EXPERT_BYTES)
        with pytest.raises(hwrt.UseAfterFreeError):
            await run(rt, cache.tensors)
        await cache.resize(least)
        assert (await run(rt, cache.tensors)).shape == (5, WIDTH)


MISUSE = {
    "stacks of two layers": lambda rt, t: run(rt, [(t[0][0], t[1][1], t[0][2])]),
    "stacks in another order": lambda rt, t: run(rt, [(t[0][1], t[0][0], t[0][2])]),
    "an array among them": lambda rt, t: run(rt, [(t[0][0], t[0][1], STACKS[0][2])]),
    "another brick": lambda rt, t: rt.run(lambda x: x + t[0][0], STACKS[0][0], device="cpu"),
    "stacks as inputs": lambda rt, t: rt.run(BRICK, *inputs(5), *t[0], device="cpu"),
    "an expert out of range": lambda rt, t: run(rt, t, inputs(5)[0], inputs(5)[1] + 9, inputs(5)[2]),
    "a negative expert": lambda rt, t: run(rt, t, inputs(5)[0], inputs(5)[1] - 9, inputs(5)[2]),
    "a write": lambda rt, t: rt.write(t[0][0], STACKS[1][0]),
}


@pytest.mark.parametrize("misuse", MISUSE)
async def test_misuse_fails_that_call_alone(rt, misuse):
    cache = await new_cache(rt)
    with pytest.raises((hwrt.InvalidInputError, hwrt.UnsupportedError)):
        await MISUSE[misuse](rt, cache.tensors)
    await assert_works(rt, cache)
    assert is_healthy(rt)


async def test_no_other_device_takes_a_copy_of_the_whole_stacks(rt):
    cache = await new_cache(rt)
    with pytest.raises(hwrt.UnsupportedError, match="in an expert cache on cpu:0"):
        await run(rt, cache.tensors, device="simd")
    report = cache.next_pass()
    await run(rt, cache.tensors, device=None)
    assert report.misses


@pytest.mark.parametrize("read", [lambda at: 1 / 0, lambda at: noise(1, 3), lambda at: None])
async def test_a_read_that_fails_or_gives_something_else_is_a_typed_error(rt, read):
    broken = ExpertLayer(BRICK, [*LAYERS[0].stacks[:2], LAYERS[0].stacks[2]._replace(read=read)])
    cache = await new_cache(rt, layers=[broken])
    for attempt in (run(rt, cache.tensors), cache.preload(), rt.get(cache.tensors[0][2])):
        with pytest.raises(hwrt.ExpertReadError, match="cannot read an expert of mine"):
            await attempt
    assert is_healthy(rt)


@pytest.mark.parametrize("ending", ["closed", "a tensor freed", "device reset"])
async def test_a_cache_that_has_ended_refuses_work_and_leaves_nothing(rt, tmp_path, ending):
    cache = await new_cache(rt)
    program = await rt.capture(network(cache.tensors), *inputs(5), device="cpu")
    await rt.run(program, *inputs(5))
    if ending == "closed":
        await cache.close()
    else:
        await (rt.device("cpu").reset() if ending == "device reset" else rt.free(cache.tensors[0][0]))
    for attempt in (lambda: rt.run(program, *inputs(5)), cache.preload, lambda: cache.resize(1 << 20)):
        with pytest.raises(hwrt.HandleError):
            await attempt()
    await cache.close()
    await program.close()
    await eventually(lambda: not (used(rt, "cpu") or leftovers(tmp_path)))
    await assert_works(rt, await new_cache(rt))
