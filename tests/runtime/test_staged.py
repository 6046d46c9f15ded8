"""A staged program is one job, whatever its conductor does between its parts."""

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import JobStatus, bricks
from hwrt.observe import BrickTracer
from support import eventually, noise
from support.bricks import Gate

WEIGHT = noise(40, 40)


def scores(x):
    return bricks.MatMul()(x, WEIGHT, name="scores")


def finish(x):
    return {"y": bricks.MatMul()(x, WEIGHT, name="finish")}


async def positive_rows(run, x):
    found = await run.part(scores, x)
    return await run.part(finish, found[found[:, 0] > 0], is_last=True)


def expected(x):
    found = x @ WEIGHT
    return found[found[:, 0] > 0] @ WEIGHT


@pytest.fixture
def program(rt):
    return hwrt.Program.staged(rt, positive_rows, ["x"])


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_the_result_is_that_of_the_whole_call(rt, program, device):
    x = noise(9, 40)
    for _ in range(30):  # The later ones take the fast path.
        result = await rt.run(program, {"x": x}, device=device)
        np.testing.assert_allclose(result.output["y"], expected(x), atol=1e-3)
        assert result.devices == (f"{device}:0",) and result.run_us > 0 and result.deadline_met is None
    assert program.is_staged and program.name == "positive_rows" and len(program.graphs) == 2
    assert sum(each.spec.size == WEIGHT.size for each in rt.live_tensors()) == 1


async def test_tensors_go_in_and_stay(rt, program):
    x = noise(9, 40)
    result = await rt.run(program, await rt.put(x, device="cpu"), keep=True)
    np.testing.assert_allclose(await rt.get(result.output["y"]), expected(x), atol=1e-3)


async def test_what_the_conductor_makes_itself_stays_too(rt):
    async def conductor(run, x):
        return (await run.to_thread(np.sort, await run.read(x)),)

    result = await rt.run(hwrt.Program.staged(rt, conductor, ["x"]), np.float32([2, 1]), keep=True)
    assert (await rt.get(result.output[0])).tolist() == [1, 2]


async def test_a_deadline_and_a_budget_are_for_all_parts(rt, program):
    x = noise(9, 40)
    assert (await rt.run(program, x, deadline=60, budget=hwrt.TokenBudget(1e9))).deadline_met
    late = await rt.run(program, x, deadline=1e-9, budget=hwrt.TokenBudget(1e-6))
    assert late.deadline_met is False and not late.budget_met


async def test_its_parts_need_no_job_slot_of_their_own():
    async with hwrt.Runtime(hwrt.Config(scheduler={"max_jobs": 1})) as rt:
        program = hwrt.Program.staged(rt, positive_rows, ["x"])
        with anyio.fail_after(20):
            for job in [await rt.start(program, noise(rows, 40)) for rows in (3, 4, 5)]:
                await job


async def test_a_cancelled_job_starts_no_further_part(rt):
    gate, reached = Gate(), []

    async def conductor(run, x):
        reached.append(await run.part(gate, x))
        return await run.part(scores, x)

    job = await rt.start(hwrt.Program.staged(rt, conductor, ["x"]), noise(2, 40))
    await eventually(lambda: gate.entered.is_set() and job.status is JobStatus.RUNNING)
    assert job.cancel()
    gate.opened.set()
    with pytest.raises(hwrt.JobCancelledError):
        await job
    await rt.run(bricks.Silu(), noise(3), device="simd")
    assert not reached


async def test_a_write_waits_for_all_parts_of_an_earlier_call(rt):
    between = anyio.Event()

    async def conductor(run, x):
        first = await run.part(scores, x)
        await between.wait()
        return first, await run.part(scores, x)

    tensor = await rt.put(noise(2, 40))
    job = await rt.start(hwrt.Program.staged(rt, conductor, ["x"]), tensor)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rt.write, tensor, np.zeros((2, 40), np.float32))
        await anyio.sleep(0.02)
        between.set()
    first, second = (await job).output
    assert first.any() and (first == second).all()


async def test_an_observer_sees_the_parts_as_one_run(rt, program):
    a, b = BrickTracer(), BrickTracer()
    for tracer, device in ((a, "cpu"), (b, "simd")):
        with program.attach(tracer):
            await rt.run(program, noise(9, 40), device=device)
    comparison = BrickTracer.compare(a, b)
    assert comparison.is_equivalent() and comparison.steps == 2


async def test_it_is_warmed_and_placed_as_far_as_its_inputs_have_values(rt, program):
    assert (await program.warm(hwrt.Spec((9, 40)), device="simd")).device_id == "simd:0"
    assert len(program.graphs) == 1
    assert (await rt.place(program, noise(9, 40), device="cpu")).device_id == "cpu:0"
    assert len(program.graphs) == 2
    assert (await rt.memory_needs(program, noise(9, 40), device="cpu")).total["cpu:0"] >= WEIGHT.nbytes


async def test_a_check_refuses_a_call_before_it_is_a_job(rt):
    def check(x):
        raise hwrt.InvalidInputError(f"not {x}")

    with pytest.raises(hwrt.InvalidInputError, match=r"not float32\[3\]"):
        await rt.start(hwrt.Program.staged(rt, positive_rows, ["x"], check=check), noise(3))


async def test_a_part_may_not_close_over_a_tensor(rt):
    tensor = await rt.put(noise(3))

    async def conductor(run, x):
        return await run.part(lambda x: x + tensor, x)

    with pytest.raises(hwrt.InvalidInputError, match="Pass the tensor as an input"):
        await rt.run(hwrt.Program.staged(rt, conductor, ["x"]), noise(3))


async def test_it_runs_after_clear_and_not_after_close(rt, program):
    await rt.run(program, noise(9, 40))
    await program.clear()
    assert not program.graphs
    await rt.run(program, noise(9, 40))
    await program.close()
    with pytest.raises(hwrt.UseAfterFreeError, match="closed"):
        await rt.run(program, noise(9, 40))
