"""The cache manager alone. In place of keys and values, a page holds the tokens that they follow from."""

import random
from collections import Counter

import anyio
import pytest

from hwrt import DType
from hwrt.llm.architectures.inputs import KvCache, RecurrentState
from hwrt.llm.engine.cache_layout import CacheLayout
from hwrt.llm.engine.cache_manager import CacheManager
from hwrt.llm.engine.decoder import MAX_ROWS, MAX_SEQUENCES
from hwrt.llm.engine.pages import PAGE_SIZE, CachedSequence

FULL, STATE, LARGE_STATE = KvCache(1, 2, 2), RecurrentState(((4,),)), RecurrentState(((10 << 20,),))


def windowed(window):
    return KvCache(1, 2, 2, window)


def layout_of(*layers, tokens=1024, is_named=False, affordable=MAX_SEQUENCES):
    dtype = DType.of("float16")
    return CacheLayout(layers, dtype, tokens, tokens, is_named, MAX_ROWS, MAX_SEQUENCES, affordable)


def ids(count, seed=0):
    return random.Random(seed).choices(range(1000), k=count)


class Simulation:
    """Runs passes as the decoder does, and checks that each row reads what its own tokens wrote."""

    def __init__(self, layout):
        self.manager, self.pages, self.states = CacheManager(layout), {}, {}

    def sequence(self, tokens, root=b""):
        sequence = CachedSequence(0, root, has_state=bool(self.manager.layout.state_bytes))
        sequence.update_tokens(list(tokens))
        return sequence

    def step(self, sequence, rows):
        start, tokens = sequence.num_computed, sequence.tokens
        for pool, table in zip(self.manager.pools, sequence.tables, strict=True):
            first_seen = max(start + 1 - pool.window, 0) if pool.window else 0
            assert table.first <= first_seen // PAGE_SIZE
            for entry in range(first_seen // PAGE_SIZE, (start + rows - 1) // PAGE_SIZE + 1):
                page, end = (pool.window, table.pages[entry - table.first]), (entry + 1) * PAGE_SIZE
                if entry * PAGE_SIZE < start:
                    assert self.pages[page] == tokens[: min(start, end)]
                if start < end:
                    assert pool._refcounts[page[1]] == 1
                    self.pages[page] = tokens[: min(start + rows, end)]
        if sequence.has_state:
            assert start == 0 or self.states[sequence.slot] == tokens[:start]
            self.states[sequence.slot] = tokens[: start + rows]
        self.manager.advance(sequence, rows)

    async def run(self, tokens, answer=()):
        """Run a request alone, and return how many of its tokens were cached."""
        await self.manager.enter(sequence := self.sequence(tokens))
        cached = sequence.num_computed
        for token in (*answer, None):
            while rows := min(sequence.num_tokens - sequence.num_computed, MAX_ROWS):
                assert self.manager.grow(sequence)
                self.step(sequence, rows)
            if token is not None:
                sequence.update_tokens([*sequence.tokens, token])
        self.manager.finish(sequence)
        return cached

    def check_pools(self, running):
        manager, holders = self.manager, [*running, *self.manager._finished]
        slots = [sequence.slot for sequence in holders] + manager._free_slots
        assert sorted(slots) == list(range(manager.layout.slots))
        for at, pool in enumerate(manager.pools):
            assert pool._refcounts == Counter(page for each in holders for page in each.tables[at].pages)
            assert sorted([*pool._refcounts, *pool._free, *pool._kept, *pool._passed]) == [*range(pool.size)]
            assert {page: digest for digest, page in pool.by_digest.items()} == pool._digest_of


MIXTURES = {
    "full": (FULL,),
    "windowed": (windowed(65),),
    "a window of one": (windowed(1), FULL),
    "two windows": (windowed(20), FULL, windowed(100)),
    "recurrent": (LARGE_STATE,),
    "all kinds": (STATE, windowed(33), FULL),
}


@pytest.mark.parametrize("affordable", [1, 4])
@pytest.mark.parametrize("layers", MIXTURES.values(), ids=MIXTURES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 20))])
def test_random_traffic_reads_only_its_own_tokens_keeps_the_pools_whole_and_drains(layers, affordable, seed):
    simulation, draw = Simulation(layout_of(*layers, affordable=affordable)), random.Random(seed)
    manager, known, ends, left = simulation.manager, [ids(700)], {}, 40
    for _ in range(10_000):
        if left and draw.random() < 0.3:
            start = draw.choice(known)[: draw.choice([draw.randrange(700), 900])]
            prompt, is_private = start + ids(draw.randint(1, 80), draw.randrange(3)), draw.random() < 0.15
            sequence = simulation.sequence(prompt, None if is_private else b"")
            ends[sequence], left = len(prompt) + (0 if is_private else draw.randrange(40)), left - 1
            manager._waiting.append(sequence)
        for sequence in ends:
            if sequence.slot is not None:
                manager.catch_up(sequence)
            while sequence.slot is not None and not manager.grow(sequence):
                assert sequence.prefix_root is not None, "a sequence that cannot be preempted lacks pages"
                manager.preempt(
                    [each for each in ends if each.slot is not None and each.prefix_root == b""][-1]
                )
        manager.schedule()
        simulation.check_pools(running := [each for each in ends if each.slot is not None])
        assert running or not ends
        for sequence in running:
            rows = draw.choice([1, draw.randint(1, MAX_ROWS), MAX_ROWS])
            simulation.step(sequence, min(rows, sequence.num_tokens - sequence.num_computed))
            if sequence.num_computed == ends[sequence]:
                known.append(sequence.tokens)
                manager.finish(sequence)
                del ends[sequence]
            elif sequence.num_computed == sequence.num_tokens:
                sequence.update_tokens([*sequence.tokens, draw.randrange(2)])
        if ends and draw.random() < 0.02:
            del ends[cancelled := draw.choice(list(ends))]
            manager.release(cancelled)
        if not (ends or left):
            break
    assert not (ends or left or manager.used_slots or any(usage.used for usage in manager.usage()))


@pytest.mark.sample(2)
@pytest.mark.parametrize("layers", [(windowed(128),), (windowed(128), FULL)], ids=["windowed", "mixed"])
async def test_a_long_sequence_leaves_the_ends_of_other_chats_and_of_its_own_prompt_cached(layers):
    simulation = Simulation(layout_of(*layers, tokens=16_384))
    assert simulation.manager.pools[-1].size * PAGE_SIZE < 3000
    chat, answer, other = ids(1000), ids(200, 1), ids(2000, 2)
    await simulation.run(chat, answer)
    await simulation.run(other, ids(170, 3))
    await simulation.run(ids(4000, 4))
    assert await simulation.run(chat + answer + [1, 2]) == 1200 // PAGE_SIZE * PAGE_SIZE
    # A template may write the start of the answer in another way once it is history.
    assert await simulation.run(other[:-3] + ids(50, 5)) == 1997 // PAGE_SIZE * PAGE_SIZE


async def test_a_system_prompt_is_reused_at_once_before_short_questions_and_learned_before_long_ones():
    simulation, system = Simulation(layout_of(windowed(128), FULL, tokens=16_384)), ids(640)
    assert [await simulation.run(system + ids(500, seed)) for seed in (1, 2)] == [0, 640]
    system = ids(640, 9)
    assert [await simulation.run(system + ids(3000, seed)) for seed in (1, 2, 3, 4)] == [0, 0, 640, 640]


async def test_only_a_few_large_states_are_kept_and_each_serves_one_prompt_that_continues_it_exactly():
    simulation = Simulation(layout_of(LARGE_STATE, FULL, tokens=4096))
    chats = [ids(50, seed) for seed in range(8)]
    for chat in chats:
        await simulation.run(chat)
    assert len(simulation.states) == 5 < simulation.manager.layout.slots
    prompts = [[*chats[7], 1], [*chats[7], 2], chats[6], [*chats[6][:-1], 1, 2], [*chats[0], 1]]
    assert [await simulation.run(prompt) for prompt in prompts] == [50, 0, 0, 0, 0]


async def test_a_cache_is_replaced_only_when_no_sequence_has_a_slot():
    manager = CacheManager(layout_of(windowed(33), STATE))
    held, order = await manager.reserve(1), []

    async def replace():
        await manager.reserve_all()
        await anyio.lowlevel.checkpoint()
        order.append("replaced")
        manager.restart(layout_of(windowed(33), STATE, tokens=256))

    async def reserve():
        await manager.reserve(1)
        order.append("admitted")

    async with anyio.create_task_group() as tasks:
        for task in (replace, reserve):
            tasks.start_soon(task)
            await anyio.wait_all_tasks_blocked()
        order.append("released")
        manager.release(held)
    assert (order, manager.usage()[0].size) == (["released", "replaced", "admitted"], 256)


@pytest.mark.parametrize("window", [1, 32, 33, 128, 1024, 4096])
def test_a_named_cache_holds_as_many_sequences_with_windows_and_states_as_without(window):
    for streams in (1, 7, 64):
        for tokens in (32, 320, 9600):
            layout = layout_of(windowed(window), FULL, STATE, tokens=streams * tokens, is_named=True)
            assert layout.fits(streams, tokens)
            assert not layout.fits(streams + 1, tokens)


def test_a_window_that_covers_the_context_needs_no_pool_of_its_own():
    assert layout_of(windowed(1024), windowed(8), FULL).pools == {None: 1024 // PAGE_SIZE}
