"""An expert cache on a device with memory of its own, whose slow tier is the host."""

import contextlib
import gc
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks, routes
from hwrt.hardware.experts.offloading import OffloadingExpertCache
from support import eventually, noise, used
from support.offloading import (
    EXPERT_BYTES,
    ROUTES,
    Gate,
    K,
    Mixture,
    admissions_ended,
    card_backend,
    expert_threads,
)

BOTH_KINDS = pytest.mark.parametrize("in_background", [False, True], ids=["device's thread", "background"])


@pytest.fixture
def gates(monkeypatch):
    """In the card's kernel of experts, in its writes, and where the host computes misses."""
    found = SimpleNamespace(kernel=Gate(), write=Gate(), host=Gate(), host_layers=[])
    compute = OffloadingExpertCache._compute_on_host

    def gated(self, *given):
        found.host.pass_through()
        result = compute(self, *given)
        found.host_layers.append(given[1])
        return result

    monkeypatch.setattr(OffloadingExpertCache, "_compute_on_host", gated)
    return found


@contextlib.asynccontextmanager
async def opened(gates, in_background=False, **config):
    """The card starts with the first three experts of each of two layers."""
    config = hwrt.Config(checks={"shadow_rate": 0}, **config)
    async with hwrt.Runtime(config, backends=[card_backend(gates.kernel, gates.write, in_background)]) as rt:
        yield await Mixture.open(rt, "card", 6 / 16)


def favouring(*experts):
    worth = np.zeros((2, 8))
    worth[:, experts] = 10
    return worth


def counts(report):
    return report.hits, report.misses, report.bytes_read // EXPERT_BYTES


async def test_any_routes_give_the_references_result_and_no_file_is_read_twice(gates):
    async with opened(gates) as mixture:
        assert mixture.cache.host_id == "cpu:0"
        random = np.random.default_rng(0)
        for rows in (1, 1, 3, 32, 1):
            await mixture.run(random.integers(-1, 8, (rows, 2, K)))
        await mixture.run([-1, -1])
        assert sorted(mixture.reads) == [(layer, expert) for layer in range(2) for expert in range(8)]
        with pytest.raises(hwrt.InvalidInputError, match="index 8 is out of range"):
            await mixture.run([7, 8])


async def test_hits_and_misses_are_computed_at_once(gates):
    async with opened(gates) as mixture, anyio.create_task_group() as tasks:
        with gates.kernel.held(), gates.host.held():
            tasks.start_soon(mixture.run, [0, 7])
            await gates.kernel.reached()
            await gates.host.reached()
    assert set(gates.host.threads) == {"hwrt cpu:0"}


async def test_a_layer_without_misses_does_not_use_the_host_and_one_without_hits_no_kernel(gates):
    async with opened(gates) as mixture:
        assert (counts(await mixture.run([0, 1])), gates.host_layers) == ((4, 0, 0), [])
        gates.kernel.threads.clear()
        assert (counts(await mixture.run([6, 7])), gates.host_layers) == ((0, 4, 0), [0, 1])
        assert not gates.kernel.threads


async def test_runs_go_on_while_an_expert_is_written_in_the_background(gates):
    async with opened(gates, in_background=True) as mixture:
        await mixture.run([0, 7])
        with gates.write.held():
            mixture.cache.set_worth(favouring(0, 7))
            await gates.write.reached()
            assert counts(await mixture.run([0, 7], learned_rows=[])) == (2, 2, 0)
        await admissions_ended(mixture.rt, mixture.cache)
        assert counts(await mixture.run([0, 7])) == (4, 0, 2)


async def test_without_background_writes_a_run_goes_ahead_of_all_but_the_copy_under_way(gates):
    async with opened(gates) as mixture, anyio.create_task_group() as tasks:
        await mixture.run([6, 7])
        gates.write.threads.clear()
        with gates.kernel.held():
            with gates.write.held():
                mixture.cache.set_worth(favouring(0, 6, 7))
                await gates.write.reached()
                tasks.start_soon(mixture.run, [0, 0])
                await eventually(lambda: len(mixture.rt.device("card").worker.calls) > 1)
            await gates.kernel.reached()
            assert gates.write.threads == ["hwrt card:0"] * 3
        await admissions_ended(mixture.rt, mixture.cache)
        assert len(gates.write.threads) == 4 * 3


@BOTH_KINDS
@pytest.mark.parametrize("kind", [pytest.param(routes.Lru, marks=pytest.mark.exhaustive), routes.Lrfu])
@pytest.mark.slow
async def test_a_cache_that_keeps_up_has_the_hits_of_a_replay(gates, kind, in_background):
    random, odds = np.random.default_rng(1), np.array([1, 1, 1, 2, 3, 5, 8, 13]) / 34
    trace = np.array([[random.choice(8, K, False, odds) for _ in range(2)] for _ in range(20)], np.int32)
    trace[:2] = [[[0, 1]], [[1, 2]]]  # Until the slots are full, one layer may take another's.
    async with opened(gates, in_background) as mixture:
        await mixture.cache.resize(mixture.cache.memory)  # A replay starts with no experts.
        policy, misses = routes.LivePolicy(kind, 2, 8, K, 3), 0
        for token in trace[:, None]:
            misses += (await mixture.run(token)).misses
            mixture.cache.set_worth(policy.learn(token))
            await admissions_ended(mixture.rt, mixture.cache)
    assert misses == routes.residency._misses(kind, trace, 8, 3).sum() < trace.size / 1.5


@BOTH_KINDS
async def test_only_experts_of_learned_rows_that_the_policy_values_are_admitted(gates, in_background):
    async with opened(gates, in_background) as mixture:
        await mixture.run([[[4, 5]] * 2, [[6, 7]] * 2], learned_rows=[1])
        worth = favouring(4, 5, 6)
        worth[:, 7] = -np.inf
        mixture.cache.set_worth(worth)
        await admissions_ended(mixture.rt, mixture.cache)
        assert counts(await mixture.run([[[4, 5]] * 2, [[6, 7]] * 2], learned_rows=[])) == (2, 6, 2)


@BOTH_KINDS
@pytest.mark.slow
async def test_without_a_policy_the_most_used_experts_come_to_stay(gates, in_background):
    async with opened(gates, in_background) as mixture:

        async def has_no_miss():
            return not (await mixture.run([6, 7])).misses

        await eventually(has_no_miss)


@BOTH_KINDS
@pytest.mark.slow
async def test_an_expert_whose_write_fails_is_not_used_and_its_slot_is_not_lost(gates, in_background):
    async with opened(gates, in_background) as mixture:
        for gates.write.error, expected in ((OSError("bus"), (2, 2, 0)), (None, (4, 0, 2))):
            await mixture.run([0, 7])
            mixture.cache.set_worth(favouring(0, 1, 7))
            await admissions_ended(mixture.rt, mixture.cache)
            assert counts(await mixture.run([0, 7], learned_rows=[])) == expected
        assert counts(await mixture.run([0, 1]))[:2] == (4, 0)


@pytest.mark.slow
async def test_a_host_with_too_little_memory_reads_from_disk_and_keeps_what_the_card_lacks(gates):
    async with opened(gates) as roomy:
        layers = roomy.cache._tier.cache.layers
        working = roomy.rt.expert_needs(layers, device="cpu", routes=ROUTES).working
    limit = {"cpu": working + int(6.5 * EXPERT_BYTES / 0.8)}
    async with opened(gates, device={"memory_limit": limit}) as mixture:
        assert (mixture.cache.host_id, mixture.cache._host.slots) == ("cpu:0", 6)
        worth = np.tile([0, 0, 1, 2, 3, 7, 8, 9], (2, 1))
        for _ in range(3):
            mixture.reads.clear()
            for chosen in ([6, 7], [5, 4], [3, 2]):
                await mixture.run(chosen)
                mixture.cache.set_worth(worth, per_use=0)
                await admissions_ended(mixture.rt, mixture.cache)
        assert mixture.reads == []


@pytest.mark.parametrize("device", [{"deny": "cpu"}, {"memory_limit": {"cpu": EXPERT_BYTES}}])
async def test_without_a_host_the_card_reads_its_misses_from_disk(gates, device):
    async with opened(gates, device=device) as mixture:
        assert mixture.cache.host_id is None
        assert counts(await mixture.run([6, 7])) == (0, 4, 4)
        await mixture.run(np.random.default_rng(0).integers(8, size=(32, 2, K)))


@pytest.mark.parametrize("fault", ["reset", "lost", "hung"])
@pytest.mark.slow
async def test_when_the_host_fails_the_card_goes_on_from_disk_and_is_not_blamed(gates, caplog, fault):
    health = {"hang_timeout": 0.2} if fault == "hung" else {}
    async with opened(gates, health=health) as mixture:
        rt, host = mixture.rt, mixture.rt.device("cpu")
        if fault == "reset":
            await host.reset()
        gates.host.error = hwrt.DeviceLostError("gone") if fault == "lost" else None
        with gates.host.held() if fault == "hung" else contextlib.nullcontext():
            assert counts(await mixture.run([6, 7])) == (0, 4, 4)
            await mixture.run([0, 5])
        assert mixture.cache.host_id is None
        assert "reads its missing experts from disk" in caplog.text
        assert (rt.health()["card:0"].state, rt.health()["card:0"].faults) == ("healthy", 0)
        await eventually(lambda: not host.held_bytes())


@BOTH_KINDS
@pytest.mark.parametrize("fault", ["reset", "lost"])
@pytest.mark.slow
async def test_a_card_that_fails_gives_a_typed_error_and_closing_frees_the_host(gates, fault, in_background):
    async with opened(gates, in_background) as mixture:
        await mixture.run([0, 7])
        if fault == "reset":
            await mixture.rt.device("card").reset()
        gates.kernel.error = hwrt.DeviceLostError("gone")
        with pytest.raises((hwrt.DeviceLostError, hwrt.UseAfterResetError)):
            await mixture.run([0, 6])
        await mixture.cache.close()
        assert (used(mixture.rt, "cpu"), expert_threads()) == (0, [])


async def test_a_run_can_be_cancelled_while_it_waits_for_the_host(gates):
    async with opened(gates) as mixture:
        with gates.host.held():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(mixture.run, [0, 7])
                await gates.host.reached()
                tasks.cancel_scope.cancel()
            with anyio.fail_after(20):
                await mixture.run([0, 1])
        await mixture.run([0, 7])
        await mixture.cache.close()
        await mixture.program.clear()
        await eventually(lambda: used(mixture.rt, "cpu") == used(mixture.rt, "card") == 0)


@BOTH_KINDS
async def test_a_runtime_that_closes_in_mid_pass_leaves_no_thread(gates, caplog, in_background):
    async def run_until_closed(mixture):
        with contextlib.suppress(hwrt.JobCancelledError, hwrt.RuntimeStateError):
            await mixture.run([0, 7])

    async def release_once_closing(devices, held):
        await eventually(lambda: not all(device.is_open for device in devices))
        held.close()

    with contextlib.ExitStack() as held:
        async with (
            anyio.create_task_group() as tasks,
            opened(gates, in_background, drain_timeout=0) as mixture,
        ):
            await mixture.run([5, 6])
            held.enter_context(gates.host.held())
            tasks.start_soon(run_until_closed, mixture)
            await gates.host.reached()
            tasks.start_soon(release_once_closing, list(map(mixture.rt.device, ("cpu", "card"))), held)
    assert not expert_threads()
    assert "from disk" not in caplog.text


async def test_a_pass_does_not_turn_to_the_disk_when_the_host_is_shut_down(gates):
    async with opened(gates) as mixture:
        await mixture.rt.device("cpu").shutdown()
        with pytest.raises(hwrt.RuntimeStateError, match="cpu:0 has been shut down"):
            await mixture.run([0, 7])


@pytest.mark.slow
async def test_a_cache_that_is_dropped_frees_both_tiers(gates):
    async with opened(gates) as first:
        rt = first.rt
        before = used(rt, "cpu"), used(rt, "card")
        await (await Mixture.open(rt, "card", 6 / 16)).run([0, 7])
        gc.collect()
        await eventually(lambda: (used(rt, "cpu"), used(rt, "card")) == before)


@pytest.mark.slow
async def test_one_job_at_a_time_and_full_queues_do_not_block_the_misses(gates):
    async with opened(gates, scheduler={"max_jobs": 1}, device={"queue_depth": 1}) as mixture:
        rt = mixture.rt
        with anyio.fail_after(20):
            async with anyio.create_task_group() as tasks:
                for expert in range(3, 8):
                    tasks.start_soon(mixture.run, [0, expert])
                    tasks.start_soon(lambda: rt.run(bricks.Silu(), noise(4), device="cpu"))
                    for device in ("cpu", "card"):
                        tasks.start_soon(lambda device=device: rt.put(noise(4), device=device))
        assert gates.host_layers
