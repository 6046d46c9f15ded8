"""The runtime's own tests again under trio and uvloop, and what is particular to asyncio or to processes."""

import asyncio
import inspect
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import anyio
import pytest

import hwrt
from hwrt import bricks
from support import eventually, noise, used
from support.bricks import Gate

TESTS = {
    name: test
    for module in ("test_jobs.py", "test_ragged.py", "test_running.py")
    for name, test in runpy.run_path(str(Path(__file__).with_name(module))).items()
    if name.startswith("test_") and inspect.signature(test).parameters.keys() <= {"rt"}
}


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", TESTS)
@pytest.mark.parametrize(
    ("backend", "options"), [("trio", {}), ("asyncio", {"use_uvloop": True})], ids=["trio", "uvloop"]
)
def test_on_another_loop(backend, options, name):
    async def main():
        if "rt" not in inspect.signature(TESTS[name]).parameters:
            return await TESTS[name]()
        async with hwrt.Runtime() as rt:
            return await TESTS[name](rt)

    anyio.run(main, backend=backend, backend_options=options)


async def test_asyncios_own_cancellation_returns_at_once_and_leaks_nothing(rt):
    gate = Gate()
    task = asyncio.create_task(rt.run(gate, await rt.put(noise(1000), device="simd"), keep=True))
    await eventually(gate.entered.is_set)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(task, 0.01)
    del task
    assert used(rt, "simd") == 4000
    gate.opened.set()
    await eventually(lambda: used(rt, "simd") == 0)


async def test_another_threads_loop_is_refused(rt):
    with pytest.raises(hwrt.RuntimeStateError, match="event loop that opened it"):
        await asyncio.to_thread(asyncio.run, rt.run(bricks.Silu(), noise(3)))


@pytest.mark.slow
def test_a_fork_works_before_opening_and_is_explained_after():
    script = """
        import asyncio, os, hwrt
        async def use():
            async with hwrt.Runtime() as rt:
                await rt.run(hwrt.bricks.Silu(), [1.0])
        async def fork_inside():
            async with hwrt.Runtime() as rt:
                if not os.fork():
                    try:
                        await rt.run(hwrt.bricks.Silu(), [1.0])
                    except hwrt.RuntimeStateError as error:
                        print(error, flush=True)
                    os._exit(0)
                os.wait()
        if not os.fork():
            asyncio.run(use())
            os._exit(0)
        assert os.wait()[1] == 0
        asyncio.run(fork_inside())
    """
    assert "after the fork" in subprocess.check_output(
        [sys.executable, "-c", textwrap.dedent(script)], text=True, timeout=60
    )
