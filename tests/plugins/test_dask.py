import importlib
import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass

import anyio
import ml_dtypes
import numpy as np
import psutil
import pytest

import hwrt
from hwrt import bricks
from hwrt.values import dtypes
from support import eventually, noise, oracle
from support.bricks import Cube, Gate
from support.clusters import LOOPBACK, config_for

UNCHECKED = {"assertions": "off", "shadow_rate": 0}


@pytest.fixture
async def rt(cluster):
    async with hwrt.Runtime(config_for(cluster)) as runtime:
        yield runtime


def remote(rt):
    return [device for device in rt.devices if device.device_id.startswith("dask:")]


def environment_for(cluster):
    section = config_for(cluster, "cpu").backends["dask"]
    variables = {f"HWRT_BACKENDS__DASK__{key.upper()}": str(value) for key, value in section.items()}
    return os.environ | variables | {"HWRT_PLUGINS__TIMEOUT": "120"}


def on_workers(cluster, function):
    with cluster.get_client() as client:
        return list(client.run(function).values())


@pytest.mark.slow
async def test_the_workers_devices_appear_and_tensors_and_programs_stay_there(rt, cluster):
    names = [device.capabilities.name.split(": ")[0] for device in remote(rt)]
    addresses = sorted(nanny.worker_address for nanny in cluster.workers.values())
    assert names == [f"{kind} of {address}" for kind in ("cpu:0", "simd:0") for address in addresses]

    x, weights = noise(2, 512), noise(512, 512) / 20
    held = await rt.put(weights, device="dask:1")
    program = await rt.capture(lambda x: bricks.Tanh()(bricks.Linear()(x, held)), x)
    before = (await rt.device("dask:1").metrics()).bytes_moved
    first = await rt.run(program, x, keep=True)
    second = await rt.run(program, first.output)
    assert (first.output.device_id, second.devices) == ("dask:1", ("dask:1",))
    np.testing.assert_allclose(second.output, np.tanh(np.tanh(x @ weights.T) @ weights.T), atol=1e-4)
    assert second.output.flags.writeable
    assert (await rt.device("dask:1").metrics()).bytes_moved - before < weights.nbytes / 10
    for x in (noise(rows, 512) for rows in (3, 4, 5)):
        result = await rt.run(program, x, device="dask:1")
        np.testing.assert_allclose(result.output, np.tanh(x @ weights.T), atol=1e-4)


@pytest.mark.slow
def test_the_test_cluster_listens_on_loopback_only(cluster):
    workers = [psutil.Process(nanny.pid) for nanny in cluster.workers.values()]
    sockets = [each for process in workers for each in process.net_connections()]
    # This process has the scheduler, and may still have a connection from another test's download.
    sockets += [each for each in psutil.Process().net_connections() if not each.raddr]
    assert {each.laddr.ip for each in sockets} == {LOOPBACK}


@pytest.mark.slow
def test_it_passes_the_conformance_kit(cluster):
    """By the command, whose checks of kernels share one runtime."""
    command = [sys.executable, "-m", "hwrt", "verify", "--device=dask:0", "--cases=4", "--json"]
    report = json.loads(subprocess.run(command, env=environment_for(cluster), stdout=subprocess.PIPE).stdout)
    assert [each for each in report["checks"] if each["outcome"] == "failed"] == []
    assert [each for each in report["results"] if each["failures"] or not each["passed"]] == []
    assert report["passed"] > 300


@pytest.mark.slow
async def test_a_brick_of_ones_own_runs_on_a_worker_or_is_declined_with_the_reason(rt):
    @dataclass(frozen=True)
    class Shift(hwrt.Brick):
        by: float

        def infer(self, x):
            return x

        def reference(self, x):
            return x + self.by

    lock = threading.Lock()
    checked = Cube().with_assertions(bricks.custom("is checked here", lambda y: lock and y > 0))
    for brick, expected in ((checked, 8), (Shift(1), 3), (Shift(5), 7)):
        assert (await rt.run(brick, [2.0], device="dask")).output == [expected]
    with pytest.raises(hwrt.UnsupportedError, match="cannot be sent to a worker"):
        await rt.run(Gate(), [2.0], device="dask")


@pytest.mark.slow
async def test_a_brick_that_a_worker_cannot_import_harms_nothing(rt, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("from support.bricks import Cube\nclass Private(Cube): pass")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import Private

    with pytest.raises(hwrt.UnsupportedError, match="No module named 'only_here'"):
        await rt.run(Private(), [2.0], device="dask")
    assert (await rt.run(Private(), [2.0])).device_id == "simd:0"
    assert {health.state for health in rt.health().values()} == {"healthy"}


@pytest.mark.slow
async def test_a_workers_errors_keep_their_types_and_its_memory_limit_holds(rt):
    with pytest.raises(hwrt.InvalidInputError, match="index 7 is out of range"):
        await rt.run(bricks.Embedding(), [7], noise(3, 4), device="dask:0")
    assert rt.device("dask:0").status().memory_usage.total == int(0.7 * 2**32)
    with pytest.raises(hwrt.OutOfMemoryError, match="dask:0"):
        await rt.zeros([3 << 30], "uint8", device="dask:0")


@pytest.mark.slow
async def test_estimates_count_the_network(cluster):
    async with hwrt.Runtime(config_for(cluster, ["cpu"], scheduler={"measure": True})) as rt:
        near, far = await rt.limits("cpu", again=True), await rt.limits("dask:0", again=True)
        assert (far.source, far.borrows, near.borrows) == ("measured", False, True)
        for size in (100, 4_000_000):
            placement = await rt.place(bricks.Relu(), hwrt.Spec([size]))
            costs = {each.device_id: each.transfer_us for each in placement.candidates}
            assert costs["dask:0"] == pytest.approx(far.hop_us + 1e6 * 8 * size / far.transfer)
            assert costs["cpu:0"] == near.hop_us


@pytest.mark.slow
async def test_a_runtime_leaves_nothing_on_the_workers(cluster):
    def threads():
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("hwrt")]

    async with hwrt.Runtime(config_for(cluster)) as rt:
        await rt.put(noise(8), device="dask:0")
        assert all(on_workers(cluster, threads))
    await eventually(lambda: not any(on_workers(cluster, threads)))

    dies = "import asyncio, os, hwrt\nasync def main():\n async with hwrt.Runtime() as rt:\n"
    dies += "  await rt.put([1.0], device='dask')\n  os._exit(0)\nasyncio.run(main())"
    subprocess.run([sys.executable, "-c", dies], env=environment_for(cluster), check=True)
    await eventually(lambda: not any(on_workers(cluster, threads)))


@pytest.mark.slow
async def test_a_worker_with_another_version_is_left_out(cluster, monkeypatch):
    monkeypatch.setattr("hwrt_dask.wire.VERSIONS", "hwrt 99")
    async with hwrt.Runtime(config_for(cluster)) as rt:
        with pytest.raises(
            hwrt.DeviceUnavailableError, match=f"needs hwrt 99: it has hwrt {hwrt.__version__}"
        ):
            rt.device("dask")


@pytest.mark.slow
async def test_a_worker_without_the_plugin_is_told_from_one_with_a_bad_config(cluster, monkeypatch):
    async def reason():
        async with hwrt.Runtime(config_for(cluster)) as rt:
            return {row.id: row.reason for row in rt.inventory()}["dask"]

    on_workers(cluster, lambda: os.environ.update(HWRT_DEVICE__QUEUE_DEPTH="many"))
    try:
        assert "is left out: its runtime: HWRT_DEVICE__QUEUE_DEPTH" in await reason()
    finally:
        on_workers(cluster, lambda: os.environ.pop("HWRT_DEVICE__QUEUE_DEPTH"))
    monkeypatch.setattr("hwrt_dask.cluster.install", Absent())
    assert re.search("it needs hwrt .*No module named 'nowhere'", await reason())


class Absent:
    """It cannot be unpickled."""

    def __call__(self):
        pass

    def __reduce__(self):
        return importlib.import_module, ("nowhere",)


@pytest.mark.slow
async def test_a_request_that_a_worker_cannot_load_fails_alone(rt, monkeypatch):
    monkeypatch.setattr(dtypes, "_KNOWN", dict(dtypes._KNOWN))
    spec = hwrt.Spec([4], hwrt.DType("float8", np.dtype(ml_dtypes.float8_e5m2), 0.25))
    held = await rt.put([3.0], device="dask:0")
    with anyio.fail_after(30), pytest.raises(hwrt.UnsupportedError, match="dtype float8 is not supported"):
        await rt.device("dask:0").allocate_tensor(spec)
    assert await rt.get(held) == [3]


async def answer_of(rt, folder, device, **options):
    model = await hwrt.llm.load(rt, folder, device=device, **options)
    answer = await model.generate(oracle.CHAT, max_tokens=oracle.ANSWER_TOKENS)
    return model, answer


@pytest.mark.slow
async def test_a_model_split_over_two_workers_gives_the_tokens_of_one_machine(cluster):
    folder, room = oracle.folder_of(oracle.SMALL), {"memory_limit": {"dask": "220 MB"}}
    async with hwrt.Runtime(config_for(cluster, ["cpu"], device=room, checks=UNCHECKED)) as rt:
        _, expected = await answer_of(rt, folder, "cpu", context=256)
        model, answer = await answer_of(rt, folder, "dask", context=256)
        assert model.placement.devices == ("dask:0", "dask:1")
        runs = [(await device.metrics()).operations_done for device in remote(rt)]
        assert len(answer.tokens) <= min(runs) <= max(runs) <= 2 * len(answer.tokens) + 4
    assert answer.tokens == oracle.recorded()[oracle.SMALL]["answer"]
    assert (answer.tokens, answer.logprobs) == (expected.tokens, expected.logprobs)
