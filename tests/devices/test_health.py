"""Devices that fail, die, hang or go wrong."""

import gc
import itertools
import threading

import anyio
import numpy as np
import pytest
import trio

import hwrt
from hwrt import bricks
from hwrt.bricks.assertions import Evidence
from hwrt.checks import reproducer
from hwrt.testing.cases import CASES, case
from support import eventually, noise, used
from support.bricks import Cube, Gate, Increment
from support.faults import faulty_backend, only_at, scaled
from support.simulation import SimulatedDevice, on_virtual_clock, simulated

X = noise(1000)
FIRST = {"prefer": ["bad"]}


def pair():
    return SimulatedDevice("bad:0", 100), SimulatedDevice("good:0", 200)


def fail():
    raise hwrt.DeviceError("the link is down")


@on_virtual_clock
async def test_three_failures_take_a_device_out_and_two_good_probes_bring_it_back():
    bad, good = pair()
    async with simulated(bad, good, device=FIRST) as rt:
        resident = await rt.put(X)
        for failures in (2, 3):  # A success between them starts the count again.
            bad.before_run = lambda: None
            assert (await rt.run(bricks.Negative(), X)).device_id == "bad:0"
            bad.before_run = fail
            for _ in range(failures):
                assert rt.health()["bad:0"].state == "healthy"
                result = await rt.run(bricks.Negative(), resident)
                assert (result.device_id, result.placement.fell_back) == ("good:0", True)
                assert (result.output == -X).all()
        assert rt.health()["bad:0"].state == "out"
        with pytest.raises(hwrt.DeviceUnavailableError, match=r"3 times in a row.*the link is down"):
            await rt.run(bricks.Negative(), X, device="bad")
        assert (await rt.get(resident) == X).all()

        await anyio.sleep(61)
        assert rt.health()["bad:0"].state == "out"
        bad.before_run = lambda: None
        states = []
        for _ in range(2):
            await anyio.sleep(5)
            states.append(rt.health()["bad:0"].state)
        assert states == ["out", "healthy"]
        assert (await rt.run(bricks.Negative(), X)).device_id == "bad:0"


@pytest.mark.parametrize("bond", ["named", "required", "writes"])
@on_virtual_clock
async def test_work_that_is_bound_to_its_device_is_not_tried_elsewhere(bond):
    bad, good = pair()
    async with simulated(bad, good, device=FIRST | {"required": bond == "required"}) as rt:
        work = (Increment(), await rt.put(X)) if bond == "writes" else (bricks.Silu(), X)
        bad.before_run = fail
        with pytest.raises(hwrt.DeviceError, match="the link is down"):
            await rt.run(*work, device="bad" if bond == "named" else None)
    assert not good.ran


async def test_bad_input_never_counts_against_a_device():
    class Picky(Cube):
        def reference(self, x):
            raise ArithmeticError("no")

    def unguarded(node, kernel, inputs, outputs):
        outputs[0].values[...] = inputs[1].values[inputs[0].values]

    async with hwrt.Runtime(backends=[faulty_backend(only_at("Embedding", unguarded))]) as rt:
        for device in ("cpu", "simd", "faulty") * 4:
            with pytest.raises(hwrt.BrickError):
                await rt.run(bricks.Embedding(), [9], noise(2, 2), device=device)
            with pytest.raises(hwrt.BrickError):
                await rt.run(Picky(), X)
            with pytest.raises(hwrt.OutOfMemoryError):
                await rt.zeros([1 << 50], device=device)
        assert {(each.state, each.faults) for each in rt.health().values()} == {("healthy", 0)}


async def test_a_kernel_that_raises_counts_and_its_work_goes_elsewhere():
    def broken(*_):
        raise RuntimeError("illegal instruction")

    async with hwrt.Runtime(
        hwrt.Config(device={"prefer": "faulty"}), backends=[faulty_backend(broken)]
    ) as rt:
        for _ in range(5):
            assert ((await rt.run(bricks.Negative(), X)).output == -X).all()
        assert (rt.health()["faulty:0"].state, rt.health()["faulty:0"].faults) == ("out", 3)


@on_virtual_clock
async def test_a_lost_device_is_never_probed_and_its_tensors_are_typed_errors():
    bad, good = pair()
    async with simulated(bad, good, device=FIRST) as rt:
        tensor, array, changed = await rt.put(X), X.copy(), X.copy()
        programs = [await rt.capture(lambda x, w=w: x + w, X) for w in (array, changed, tensor)]
        changed += 1
        bad.before_run = bad.die
        assert ((await rt.run(programs[0], X)).output == 2 * X).all()
        bad.before_run = lambda: None
        for use in (
            rt.get(tensor),
            rt.write(tensor, X),
            rt.run(bricks.Silu(), tensor),
            *(rt.run(p, X) for p in programs[1:]),
        ):
            with pytest.raises(hwrt.TensorLostError):
                await use
        await rt.free(tensor)
        await anyio.sleep(600)
        assert (rt.health()["bad:0"].state, bad.ran) == ("lost", [])
        assert [each.device_id for each in rt.live_tensors()] == ["good:0"]


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["dies", "hangs"])
@on_virtual_clock
async def test_each_of_1000_jobs_ends_right_or_with_a_typed_error(fate):
    bad, good = pair()
    count, outcomes = itertools.count(), {}

    def before_run():
        if next(count) == 200:
            bad.hangs = fate == "hangs" or bad.die()

    async def job(rt, number, resident):
        kind = ("plain", "kept", "named", "resident")[number % 4]
        try:
            given, device = resident if kind == "resident" else X, "bad" if kind == "named" else None
            result = await rt.run(bricks.Add(), given, np.float32(number), device=device, keep=kind == "kept")
            output = await rt.get(result.output) if kind == "kept" else result.output
            outcomes[number] = "right" if (output == X + np.float32(number)).all() else "wrong"
        except hwrt.DeviceError as error:
            outcomes[number] = type(error).__name__

    async with simulated(bad, good, health={"hang_timeout": 30}) as rt:
        resident = await rt.put(X, device="bad")
        for device in ("bad", "good"):
            await rt.run(bricks.Add(), X, np.float32(0), device=device)
        bad.before_run = before_run
        async with anyio.create_task_group() as tasks:
            for number in range(1000):
                tasks.start_soon(job, rt, number, resident)
        gc.collect()
        await anyio.sleep(1)
        health = rt.health()
        assert (health["bad:0"].state, health["good:0"].state) == (
            {"dies": "lost"}.get(fate, "hung"),
            "healthy",
        )
        assert (used(rt, "good"), health["good:0"].jobs, health["bad:0"].jobs, rt.live_tensors()) == (
            0,
            0,
            0,
            [],
        )

    found = list(outcomes.values())
    assert (len(found), found.count("wrong"), found.count("DeviceHungError")) == (1000, 0, fate == "hangs")
    assert sum(outcomes[number] != "right" for number in range(0, 1000, 4)) <= (fate == "hangs")
    assert "TensorLostError" in found


async def test_a_hung_thread_is_abandoned_and_reported_and_the_runtime_closes(caplog):
    gate = Gate()
    async with hwrt.Runtime(hwrt.Config(health={"hang_timeout": 0.3}, device={"prefer": "simd"})) as rt:
        held, idle = await rt.put(X), await rt.put(noise(5000))
        hung = await rt.start(gate, held)
        await eventually(gate.entered.is_set)
        queued = await rt.start(bricks.Negative(), X)
        with pytest.raises(hwrt.DeviceHungError, match="hang_timeout"):
            await hung
        assert ((await queued).output == -X).all()
        health = rt.health()["simd:0"]
        assert (health.state, health.abandoned_bytes) == ("hung", 2 * X.nbytes + idle.spec.nbytes)
        with pytest.raises(hwrt.TensorLostError):
            await rt.get(idle)
    assert "holds 28,000 bytes" in caplog.text
    gate.opened.set()
    await eventually(lambda: "hwrt simd:0" not in [each.name for each in threading.enumerate()])


@pytest.mark.slow
async def test_a_hang_is_noticed_though_every_caller_gives_up_sooner():
    gate = Gate()
    async with hwrt.Runtime(hwrt.Config(health={"hang_timeout": 0.2})) as rt:
        job = await rt.start(gate, X, device="simd")
        await eventually(gate.entered.is_set)
        job.cancel()
        await eventually(lambda: rt.health()["simd:0"].state == "hung")
    gate.opened.set()


@on_virtual_clock
async def test_work_avoids_a_device_that_always_fails_it_though_it_runs_other_work():
    bad, good = pair()
    async with simulated(bad, good, device=FIRST) as rt:
        for _ in range(30):
            bad.before_run = fail
            assert (await rt.run(bricks.Silu(), X)).device_id == "good:0"
            bad.before_run = lambda: None
            assert (await rt.run(bricks.Relu(), X)).device_id == "bad:0"
        assert rt.health()["bad:0"].faults == 6


@on_virtual_clock
async def test_failures_to_copy_count_only_in_a_row_and_a_constant_is_uploaded_elsewhere():
    bad, good = pair()
    write = bad.write

    async def failing(*_):
        fail()

    async with simulated(bad, good, device=FIRST) as rt:
        for _ in range(5):
            bad.write = failing
            with pytest.raises(hwrt.DeviceError):
                await rt.put(X)
            bad.write = write
            await rt.put(X)
        assert rt.health()["bad:0"].state == "healthy"

        async def dying(*_):
            bad.die()

        bad.write = dying
        assert (await rt.run(lambda x: x + X, X)).device_id == "good:0"


@on_virtual_clock
async def test_jobs_that_are_queued_leave_a_kernel_that_is_quarantined(tmp_path):
    bad, good = pair()
    bad.error = 0.01
    async with simulated(bad, good, device=FIRST, checks={"shadow_rate": 0.2}, cache_dir=tmp_path) as rt:
        results = [await job for job in [await rt.start(bricks.Negative(), X) for _ in range(300)]]
    assert sum((result.output != -X).any() for result in results) < 40


@pytest.mark.parametrize("extreme", [np.inf, np.nan, 1e19])
async def test_inputs_that_overflow_get_no_kernel_quarantined(extreme):
    x = noise(4, 64)
    x[1] *= np.float32(extreme)
    async with hwrt.Runtime(hwrt.Config(checks={"assertions": "always"})) as rt:
        weight = await rt.put(noise(32, 64), device="cpu", dtype="q8_0")
        for brick, count in ((bricks.Linear(), 1), (bricks.GatedLinear(), 2)):
            assert np.isfinite((await rt.run(brick, x, *[weight] * count, device="cpu")).output[0]).all()


async def test_a_runtime_closes_over_a_hung_job_that_nobody_waits_for():
    gate = Gate()
    async with hwrt.Runtime(hwrt.Config(health={"hang_timeout": 0.2})) as rt:
        job = await rt.start(gate, X, device="simd")
        await eventually(gate.entered.is_set)
    assert isinstance(job.error, hwrt.DeviceHungError)
    gate.opened.set()


async def test_a_device_whose_slow_call_returns_comes_back_with_its_tensors():
    async with hwrt.Runtime(hwrt.Config(health={"hang_timeout": 0.2})) as rt:
        kept = await rt.put(X, device="simd")
        program = await rt.capture(lambda x: x + kept, X, device="simd")
        for _ in range(2):
            gate, freed = Gate(), await rt.put(X, device="simd")
            with pytest.raises(hwrt.DeviceHungError):
                await rt.run(gate, X, device="simd", keep=True)
            assert rt.health()["simd:0"].state == "hung"
            await rt.free(freed)
            gate.opened.set()
            await eventually(lambda: rt.health()["simd:0"].state == "healthy")
            assert ((await rt.run(program, X)).output == 2 * X).all()
        await eventually(lambda: used(rt, "simd") == X.nbytes)


@on_virtual_clock
async def test_a_pause_of_the_process_is_no_hang():
    async with simulated(device := SimulatedDevice("a:0"), health={"hang_timeout": 10}) as rt:
        launch = device.launch

        async def paused_meanwhile(*arguments, **options):
            for _ in range(3):
                await anyio.sleep(1)
                trio.lowlevel.current_clock().jump(3600)
            await anyio.sleep(1)
            return await launch(*arguments, **options)

        device.launch = paused_meanwhile
        assert ((await rt.run(bricks.Negative(), X)).output == -X).all()
        assert (rt.health()["a:0"].state, rt.health()["a:0"].faults) == ("healthy", 0)


@on_virtual_clock
async def test_a_long_queue_is_no_hang():
    async with simulated(SimulatedDevice("a:0", 8e5), health={"hang_timeout": 1}) as rt:
        for job in [await rt.start(bricks.Silu(), X) for _ in range(20)]:
            await job
        assert rt.health()["a:0"].state == "healthy"


@on_virtual_clock
async def test_a_kernel_that_starts_to_be_slightly_wrong_is_quarantined(tmp_path):
    bad, good = pair()
    async with simulated(bad, good, device=FIRST, checks={"shadow_rate": 0.1}, cache_dir=tmp_path) as rt:
        for _ in range(100):
            assert (await rt.run(bricks.Silu(), X)).device_id == "bad:0"
        bad.error = 1e-3
        for _ in range(100_000):
            if (await rt.run(bricks.Silu(), X)).device_id == "good:0":
                break
        [found] = rt.health()["bad:0"].quarantined
        assert (found.brick, found.dtypes) == ("Silu", ("float32",))
        with pytest.raises(hwrt.UnsupportedError, match="quarantined"):
            await rt.run(bricks.Silu(), X, device="bad")
        assert (await rt.run(bricks.Relu(), X)).device_id == "bad:0"


async def test_a_shadow_check_finds_the_kernel_inside_a_program_and_saves_a_small_reproducer(tmp_path):
    config = hwrt.Config(
        device={"prefer": "faulty"}, checks={"shadow_rate": 1, "assertions": "off"}, cache_dir=tmp_path
    )
    x, w = noise(512, 64), noise(64, 64)
    async with hwrt.Runtime(config, backends=[faulty_backend(only_at("Tanh", scaled(1.001)))]) as rt:
        program = await rt.capture(lambda x: bricks.Tanh()(x @ w, name="tanh") + 1, x)

        async def has_reproducer():
            (await rt.run(program, x)).output[:] = 0  # What the caller does with its arrays is not checked.
            return any(each.reproducer for each in rt.health()["faulty:0"].quarantined)

        await eventually(has_reproducer)
        [found] = rt.health()["faulty:0"].quarantined
        np.testing.assert_allclose((await rt.run(program, x)).output, np.tanh(x @ w) + 1, atol=2e-5)
    saved = reproducer.load(found.reproducer)
    assert (saved.brick, saved.device_id) == (bricks.Tanh(), "faulty:0")
    assert saved.inputs[0].nbytes <= 4096


def test_a_reproducer_holds_any_brick_of_the_catalogue(tmp_path):
    for name, number in itertools.product(CASES, range(2)):
        brick, inputs = case(name, number)
        inputs = [hwrt.convert(each, hwrt.Spec.of(each).dtype) for each in inputs]
        saved = reproducer.load(reproducer.save(tmp_path, "a:0", Evidence(brick, inputs, ()), "why"))
        specs = [hwrt.Spec.of(each) for each in inputs]
        assert (type(saved.brick), saved.brick.output_specs(*specs)) == (
            type(brick),
            brick.output_specs(*specs),
        )
        assert [each.tobytes() for each in saved.inputs] == [each.tobytes() for each in inputs]
    assert len(list(tmp_path.iterdir())) <= reproducer.MAX_FILES
