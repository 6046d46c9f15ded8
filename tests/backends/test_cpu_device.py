import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import anyio
import pytest

import hwrt
from hwrt import bricks
from hwrt.hardware import host
from hwrt_cpu import isa, library
from support import eventually, noise


async def capabilities(**settings):
    async with hwrt.Runtime(hwrt.Config(**settings)) as rt:
        return rt.device("cpu").capabilities


async def test_the_environment_caps_the_vector_path_and_sets_the_threads(monkeypatch):
    monkeypatch.setenv("HWRT_BACKENDS__CPU__ISA", "Scalar")
    monkeypatch.setenv("HWRT_BACKENDS__CPU__THREADS", "5")
    found = await capabilities()
    assert "scalar" in found.features
    assert found.compute_units == 5


async def test_a_cap_above_the_processor_gives_its_best_path():
    assert (await capabilities(backends={"cpu": {"isa": "avx512"}})).name == (await capabilities()).name


@pytest.mark.parametrize(
    ("quotas", "processes", "threads"), [([2.0], 1, 2), ([], 4, 16), ([8.0, 2.5], 1, 3), ([], 100, 1)]
)
async def test_threads_follow_the_containers_quota_and_the_processes(monkeypatch, quotas, processes, threads):
    monkeypatch.setattr(host, "cpu_quotas", lambda: quotas)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert (await capabilities(processes=processes)).compute_units == threads


async def test_a_vector_path_that_gives_wrong_answers_is_dropped_with_a_warning(monkeypatch, caplog):
    scalar, probe = library.load().hwrt_kernels(b"scalar"), isa.probe
    if "scalar" in (await capabilities()).features:
        pytest.skip("this processor has no vector path")
    monkeypatch.setattr(isa, "probe", lambda m: [x * (1 if m.kernels == scalar else 1.001) for x in probe(m)])
    assert "scalar" in (await capabilities()).features
    assert "disagree with its scalar ones" in caplog.text


async def test_idle_threads_sleep_and_closing_ends_them():
    tasks = Path("/proc/self/task")
    if not tasks.exists():
        pytest.skip("needs Linux's /proc")
    before = set(tasks.iterdir())
    async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"threads": 4}})) as rt:
        await rt.run(bricks.MatMul(), noise(300, 300), noise(300, 300), device="cpu")
        await anyio.sleep(0.05)
        ours = set(tasks.iterdir()) - before
        assert len(ours) >= 4
        await eventually(
            lambda: all((task / "stat").read_text().rpartition(") ")[2][0] == "S" for task in ours)
        )
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("hwrt cpu")]
    await eventually(lambda: not ours & set(tasks.iterdir()))


@pytest.mark.slow
def test_a_program_runs_without_the_gil():
    # With switching off, the main thread runs again only if the device's thread lets go of the GIL.
    script = """
        import sys, anyio, numpy as np, hwrt
        from hwrt_cpu import library
        ticks, seen, run = 0, [], library.load().hwrt_run
        def counted(*arguments):
            before = ticks
            run(*arguments)
            seen.append(ticks - before)
        async def main():
            global ticks
            async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"threads": 1}})) as rt:
                library.load().hwrt_run = counted
                sys.setswitchinterval(100)
                x = np.ones((1500, 1500), np.float32)
                work = lambda x: hwrt.bricks.Silu()(hwrt.bricks.MatMul()(x, x))
                job = await rt.start(work, x, device="cpu")
                while not seen:
                    ticks += 1
                    await anyio.sleep(0.001)
                await job
        anyio.run(main)
        assert len(seen) == 1 and seen[0] > 0, seen
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
