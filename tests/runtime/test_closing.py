import contextlib
import os
import re
import threading

import anyio
import pytest

import hwrt
from hwrt import bricks
from support import eventually, noise
from support.bricks import Gate
from support.checkpoints import write_checkpoint

on_each_loop = pytest.mark.parametrize(
    "loop",
    [{}, {"backend_options": {"use_uvloop": True}}, {"backend": "trio"}],
    ids=["asyncio", "uvloop", "trio"],
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No token ends this model's answers, so they are as long as is asked."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), eos_token_id=1000)


async def outcome_of(generation, outcomes):
    try:
        outcomes.append(len((await generation).tokens))
    except hwrt.HwrtError as error:
        outcomes.append(type(error))


@pytest.mark.sample(3)
@on_each_loop
@pytest.mark.parametrize(("drain_timeout", "outcome"), [(None, 60), (30, 60), (0, hwrt.RuntimeStateError)])
def test_closing_drains_or_cancels_generations_that_run_wait_or_tokenise(
    loop, folder, drain_timeout, outcome, monkeypatch
):
    monkeypatch.setattr("hwrt.runs.backlog.GRACE_S", 30)

    async def main():
        outcomes, before = [], set(threading.enumerate())
        async with anyio.create_task_group() as tasks:
            async with hwrt.Runtime(hwrt.Config(drain_timeout=drain_timeout)) as rt:
                model = await hwrt.llm.load(rt, folder, context=128)
                crowd = [model.generate(f"{index}", max_tokens=60) for index in range(5)]
                for generation in crowd[:-1]:
                    tasks.start_soon(outcome_of, generation, outcomes)
                while not any(generation.tokens for generation in crowd):
                    await anyio.sleep(0)
                tasks.start_soon(outcome_of, crowd[-1], outcomes)
                await anyio.sleep(0)
            assert set(threading.enumerate()) <= before
            tasks.cancel_scope.deadline = anyio.current_time() + 10
        assert outcomes == [outcome] * 5

    anyio.run(main, **loop)


async def test_draining_finishes_the_jobs_in_the_queue():
    gate = Gate()
    async with hwrt.Runtime(hwrt.Config(drain_timeout=30)) as rt:
        jobs = [await rt.start(brick, noise(3), device="simd") for brick in (gate, bricks.Silu())]
        assert not await rt.drain(0.02)
        threading.Timer(0.05, gate.opened.set).start()
    assert [job.status for job in jobs] == ["completed"] * 2


@on_each_loop
def test_by_default_every_job_finishes_however_long_that_takes(loop, monkeypatch, caplog):
    monkeypatch.setattr("hwrt.runs.backlog.GRACE_S", 0)

    async def main():
        gate, x = Gate(), noise(3)
        async with hwrt.Runtime() as rt:
            jobs = [await rt.start(brick, x, device="simd") for brick in (gate, *[bricks.Negative()] * 9)]
            threading.Timer(0.05, gate.opened.set).start()
        assert [job.status for job in jobs] == ["completed"] * 10
        assert ((await jobs[-1]).output == -x).all()

    anyio.run(main, **loop)
    assert not caplog.messages


@on_each_loop
def test_closing_ends_beside_tasks_that_never_do_and_names_them(loop, monkeypatch, caplog):
    monkeypatch.setattr("hwrt.runs.backlog.GRACE_S", 0.05)

    async def main():
        async def computes():
            while True:
                await rt.run(bricks.Silu(), noise(3))

        async with hwrt.Runtime() as rt:
            rt.start_soon(anyio.sleep_forever)
            rt.start_soon(computes)

    anyio.run(main, **loop)
    assert re.search(r"cancels .*2 unfinished background tasks \(sleep_forever, .*computes\)", caplog.text)


@pytest.mark.parametrize("ending", ["error", "cancellation"])
async def test_jobs_that_closing_cancels_are_logged_and_say_why(ending, caplog):
    gate = Gate()
    with contextlib.suppress(KeyError), anyio.CancelScope() as scope:
        async with hwrt.Runtime() as rt:
            jobs = [await rt.start(brick, noise(3), device="simd") for brick in (gate, bricks.Silu())]
            threading.Timer(0.1, gate.opened.set).start()
            if ending == "error":
                raise KeyError
            scope.cancel()
            await anyio.sleep_forever()
    assert "cancels 2 unfinished jobs (Gate, Silu)" in caplog.text
    with pytest.raises(hwrt.JobCancelledError, match="the runtime closed"):
        await jobs[1]


async def test_a_failed_job_is_logged_unless_it_is_awaited(caplog):
    async with hwrt.Runtime() as rt:
        awaited, unseen = [await rt.start(bricks.Embedding(), [9], noise(2, 2)) for _ in range(2)]
        with pytest.raises(hwrt.InvalidInputError):
            await awaited
    [message] = caplog.messages
    assert message.startswith(f"job {unseen.id} (Embedding) failed, and was not awaited")


async def test_what_outlasts_the_drain_is_cancelled():
    ended = []

    async def endless():
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    async with hwrt.Runtime(hwrt.Config(drain_timeout=0.05)) as rt:
        assert await rt.drain()
        rt.start_soon(endless)
        with pytest.raises(hwrt.InvalidInputError, match="seconds"):
            await rt.drain("5")
    assert ended


async def test_a_failure_or_a_cancellation_does_not_wait_for_the_drain():
    config, start = hwrt.Config(drain_timeout=600), anyio.current_time()
    with pytest.raises(KeyError):
        async with hwrt.Runtime(config) as rt:
            rt.start_soon(anyio.sleep_forever)
            raise KeyError
    with anyio.CancelScope() as scope:
        async with hwrt.Runtime(config) as rt:
            rt.start_soon(anyio.sleep_forever)
            devices, scope.deadline = rt.devices, anyio.current_time() + 0.02
    assert anyio.current_time() < start + 60
    assert not any(device.is_available() for device in devices)


async def test_the_kernels_own_threads_end_too(folder):

    async def use():
        async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"threads": 3}})) as rt:
            await (await hwrt.llm.load(rt, folder)).generate("Hi", max_tokens=2)
            return set(os.listdir("/proc/self/task"))

    await use()  # The libraries start their pools, which last as long as the process.
    before = set(os.listdir("/proc/self/task"))
    assert len(await use() - before) >= 3
    await eventually(lambda: set(os.listdir("/proc/self/task")) <= before)
