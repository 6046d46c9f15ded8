"""One caller's inputs, bricks, assertions and functions cannot hurt another caller."""

import asyncio
import itertools
import threading
from dataclasses import dataclass, field

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks, hardware
from hwrt.checks.shadow import Sample
from hwrt.devices import user_code
from hwrt.devices.probing import run_alone
from support import eventually, noise, used
from support.bricks import Cube
from support.faults import faulty_backend, only_at, scaled

X = noise(8)
ALWAYS_SHADOWED = {"shadow_rate": 1, "sample_share": 1}


def runtime(*backends, hang_timeout=300, **checks):
    config = hwrt.Config(health={"hang_timeout": hang_timeout}, checks=checks)
    return hwrt.Runtime(config, backends=backends)


async def assert_unharmed(rt):
    await eventually(lambda: not rt._session.shadows._pending.total())
    assert {(each.state, each.faults, each.quarantined) for each in rt.health().values()} == {
        ("healthy", 0, ())
    }
    for device in ("cpu", "simd"):
        assert ((await rt.run(lambda x: x + x, X, device=device)).output == 2 * X).all()
    assert ((await rt.run(Cube(), X, device="simd")).output == X**3).all()


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture(autouse=True)
def _reproducers_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path))


@dataclass(frozen=True)
class Does(hwrt.Brick):
    action: object

    def infer(self, x):
        return x

    def reference(self, x):
        return self.action(x)


def raising(error):
    def action(*_):
        raise error

    return action


def overwrite(x):
    x[...] = 0
    return x


ERRORS = [
    hwrt.DeviceLostError("mine"),
    hwrt.DeviceError("mine"),
    hwrt.ComputeError("mine"),
    hwrt.UseAfterResetError("mine"),
    SystemExit(3),
    KeyboardInterrupt(),
    StopIteration(),
    asyncio.CancelledError(),
]


async def test_a_broken_reference_fails_its_own_calls():
    wrong = [np.full(8, "a"), np.full(8, "1"), np.full(8, 1j), np.full(8, None), np.zeros(3), None, (X, X)]
    actions = [*map(raising, ERRORS), *(lambda x, y=y: y for y in wrong), overwrite]
    async with runtime(**ALWAYS_SHADOWED) as rt:
        tensor = await rt.put(X, device="simd")
        for action in actions:
            with pytest.raises(hwrt.BrokenReferenceError):
                await rt.run(Does(action), tensor)
        assert (await rt.get(tensor) == X).all()
        await assert_unharmed(rt)


async def test_a_broken_assertion_fails_its_own_calls():
    given = X.copy()
    meddles = bricks.Assertion("meddles", lambda run: overwrite(run.inputs[0]), needs_inputs=True)
    async with runtime(**ALWAYS_SHADOWED) as rt:
        for assertion in (
            *(bricks.custom("raises", raising(error)) for error in ERRORS),
            *(bricks.Assertion("raises", raising(error)) for error in ERRORS),
            meddles,
        ):
            with pytest.raises(hwrt.HwrtError):
                await rt.run(bricks.Relu().with_assertions(assertion), given, device="cpu")
        assert (given == X).all()
        await assert_unharmed(rt)


async def test_a_reference_that_is_not_deterministic_is_not_quarantined():
    calls = itertools.count()
    async with runtime(**ALWAYS_SHADOWED) as rt:
        brick = Does(lambda x: x + (next(calls) == 0))
        for _ in range(3):
            await rt.run(brick, X)
        await assert_unharmed(rt)


async def test_a_tolerance_that_is_too_tight_quarantines_no_kernel():
    def one_step_up(node, kernel, inputs, outputs):
        kernel()
        outputs[0].values[...] = np.nextafter(outputs[0].values, np.inf)

    strict = bricks.Negative().with_assertions(bricks.equiv_scalar(0, sampled=True))
    async with runtime(faulty_backend(one_step_up), **ALWAYS_SHADOWED) as rt:
        await rt.run(strict, X, device="faulty")
        await assert_unharmed(rt)


def hanging_work(place, wait):
    class HangsInInfer(Cube):
        def infer(self, x):
            return wait() and x

    timed = bricks.Assertion("waits", lambda run: wait() and None, needs_time=True)
    return {
        "reference": lambda: Does(lambda x: wait() and x),
        "predicate": lambda: bricks.Relu().with_assertions(bricks.custom("waits", lambda y: wait())),
        "timing": lambda: bricks.Relu().with_assertions(timed).with_budget(hwrt.TokenBudget(1e-9)),
        "function": lambda: lambda x: wait() and x,
        "infer": HangsInInfer,
    }[place]


@pytest.mark.sample(3)
@pytest.mark.parametrize("place", ["reference", "predicate", "timing", "function", "infer"])
async def test_code_that_hangs_fails_its_own_calls_and_takes_a_bounded_number_of_threads(
    place, release, monkeypatch
):
    monkeypatch.setattr(user_code, "MAX_INSTANCES", 4)
    threads, errors = set(), []
    make = hanging_work(place, lambda: threads.add(threading.get_ident()) or release.wait(60))

    async def call(work):
        with pytest.raises(hwrt.UserCodeTimeoutError, match="hang_timeout") as caught:
            await rt.run(work, X)
        errors.append(caught.value)

    async with runtime(hang_timeout=0.3) as rt:
        async with anyio.create_task_group() as tasks:
            for _ in range(30):
                tasks.start_soon(call, make())
        await assert_unharmed(rt)
        assert len(errors) == 30
        assert len(threads) <= user_code.SLOTS * (user_code.MAX_INSTANCES + 1)
        release.set()
        await eventually(lambda: not rt._session.compiler.user_code._sources)
        await rt.run(make(), X, budget=hwrt.TokenBudget(1e9))


async def test_hung_closures_do_not_stop_a_sound_one_of_the_same_function(release):
    def checked(predicate):
        return bricks.Relu().with_assertions(bricks.custom("wrapped", lambda y: predicate(y)))

    async with runtime(hang_timeout=0.3) as rt:
        for job in [await rt.start(checked(lambda y: release.wait(60)), X) for _ in range(20)]:
            with pytest.raises(hwrt.UserCodeTimeoutError):
                await job
        await rt.run(checked(lambda y: True), X)
        release.set()


async def test_others_run_while_references_hang_even_with_the_same_class_of_brick(release):
    stuck = Does(lambda x: release.wait(60) and x)
    async with runtime() as rt:
        jobs = [await rt.start(stuck, X) for _ in range(10)]
        assert ((await rt.run(Does(np.negative), X)).output == -X).all()
        await assert_unharmed(rt)
        assert not any(job.status == "completed" for job in jobs)
        release.set()
        for job in jobs:
            assert ((await job).output == X).all()


async def test_a_slow_reference_that_is_cancelled_still_writes_in_order_and_frees_its_memory(release):
    @dataclass(frozen=True)
    class SlowIncrement(hwrt.Brick):
        entered: threading.Event = field(default_factory=threading.Event)
        writes = (0,)

        def infer(self, counter):
            return counter

        def reference(self, counter):
            self.entered.set()
            release.wait(60)
            counter += 1
            return counter

    async with runtime() as rt:
        counter, brick = await rt.zeros([1000], device="simd"), SlowIncrement()
        job = await rt.start(brick, counter, keep=True)
        await eventually(brick.entered.is_set)
        job.cancel()
        await rt.run(bricks.Relu(), X, device="simd")  # It ends once the reference has left the queue.
        threading.Timer(0.05, release.set).start()
        assert (await rt.get(counter) == 1).all()
        await eventually(lambda: used(rt, "simd") == 4000)


async def test_a_caller_that_waits_for_a_hung_reference_is_answered_when_the_runtime_closes(
    monkeypatch, release
):
    monkeypatch.setattr("hwrt.runtime.session._POOL_GRACE_S", 0.01)
    entered = threading.Event()

    async def call():
        with pytest.raises(hwrt.RuntimeStateError, match="closed before Does"):
            await rt.run(Does(lambda x: entered.set() or release.wait(60)), X)

    async with anyio.create_task_group() as tasks, hwrt.Runtime(hwrt.Config(drain_timeout=0)) as rt:
        tasks.start_soon(call)
        await eventually(entered.is_set)


async def test_an_operation_that_raises_a_devices_error_or_hangs_takes_no_device_out():
    class Broken:
        name = "broken"

        def __init__(self, action):
            self.execute = action

        def validate_params(self): ...
        def requirements(self): ...
        def estimate_cost(self, device, inputs): ...
        def survey(self, inputs):
            return hardware.Survey(self.name, {})

    async def claims_a_loss(device, inputs):
        raise hwrt.DeviceLostError("mine")

    async with runtime(hang_timeout=0.3) as rt:
        with pytest.raises(hwrt.DeviceLostError):
            await rt.run(Broken(claims_a_loss), device="cpu")
        with pytest.raises(hwrt.UserCodeTimeoutError, match="hang_timeout"):
            await rt.run(Broken(lambda *_: anyio.sleep_forever()), device="cpu")
        await assert_unharmed(rt)


async def test_an_array_that_changes_during_its_run_quarantines_no_kernel():
    x = noise(64)

    def changes_afterwards(node, kernel, inputs, outputs):
        kernel()
        x[...] += 1

    async with runtime(faulty_backend(changes_afterwards), **ALWAYS_SHADOWED) as rt:
        for _ in range(3):
            await rt.run(bricks.Negative(), x, device="faulty")
        await assert_unharmed(rt)


async def gets_quarantined(rt, device, brick, *inputs):
    supervisor = rt._session.devices[f"{device}:0"]
    evidence = await run_alone(supervisor.device, supervisor.watchdog, brick, inputs)
    [node] = (await rt.capture(brick, *inputs)).graphs[-1].nodes
    return bool(await rt._session.shadows.quarantine_if_wrong(Sample(supervisor, node, evidence)))


@pytest.mark.parametrize("scale", [1e-40, 1e-20, 1e19, 1e20, 1e37])
async def test_extreme_inputs_quarantine_a_faulty_kernel_and_no_sound_one(scale):
    x = noise(16, 64) * np.float32(scale)
    gate, up = (hwrt.convert(noise(256, 64, seed=seed), "q8_0") for seed in range(2))
    async with runtime(faulty_backend(only_at("Negative", scaled(1.5))), shadow_rate=0) as rt:
        assert not await gets_quarantined(rt, "cpu", bricks.GatedLinear(), x, gate, up)
        assert not await gets_quarantined(rt, "cpu", bricks.Linear(), x, gate)
        x[0] = 1
        assert await gets_quarantined(rt, "faulty", bricks.Negative(), x)
