"""Each test has a cluster of its own, to which it does harm."""

import os
import signal
from collections import Counter

import anyio
import numpy as np
import pytest
import trustme

import hwrt
from hwrt import bricks
from support import eventually
from support.bricks import Increment
from support.clusters import LOOPBACK, Nap, config_for, local_cluster, pid_of

pytestmark = pytest.mark.slow


def is_online(rt, device_id):
    return any(row.id == device_id and row.available for row in rt.inventory())


async def outcome_of(job):
    try:
        return await job
    except hwrt.HwrtError as error:
        return error


async def test_a_worker_is_killed_amid_200_jobs_and_another_joins():
    offset = np.arange(4, dtype=np.float32)

    def pure(x):
        return Nap(0.02)(x + offset)

    def counting(x, counter):
        Increment()(counter)
        return Nap(0.02)(x)

    with local_cluster() as cluster, anyio.fail_after(240):
        async with hwrt.Runtime(config_for(cluster, ["simd"])) as rt:
            counters = [await rt.zeros([1], "int32", device=f"dask:{n}") for n in range(2)]
            inputs = [np.full(4, n, np.float32) for n in range(200)]
            program = await rt.capture(pure, inputs[0], device="dask")
            writer = await rt.capture(counting, inputs[0], counters[0], device="dask")
            for device in ("dask:0", "dask:1") * 6:  # With their times known, jobs spread evenly.
                await rt.run(program, inputs[0], device=device)
            jobs = [
                await (rt.start(program, x) if n % 5 else rt.start(writer, x, counters[n % 2]))
                for n, x in enumerate(inputs)
            ]
            await jobs[10]
            waiting = [job for n, job in enumerate(jobs) if n % 5 and job.status == "queued"]
            assert Counter(job.device_id for job in waiting)["dask:0"] > 10
            os.kill(pid_of(cluster, rt.device("dask:0")), signal.SIGKILL)

            outcomes = [await outcome_of(job) for job in jobs]
            failed = [n for n, each in enumerate(outcomes) if isinstance(each, hwrt.HwrtError)]
            assert failed
            assert failed == list(range(failed[0], 200, 10))  # The writers of the lost counter, and no other.
            assert all(isinstance(outcomes[n], hwrt.DeviceError) for n in failed)
            for n in set(range(200)).difference(failed):
                np.testing.assert_array_equal(outcomes[n].output, inputs[n] + 1 + (offset if n % 5 else 0))
            assert await rt.get(counters[1]) == [20]
            with pytest.raises(hwrt.TensorLostError, match="has closed its connection"):
                await rt.get(counters[0])
            assert rt.health()["dask:0"].state == "lost"

            while not is_online(rt, "dask:2"):  # Its nanny starts another worker.
                await anyio.sleep(0.05)
            later = [await rt.start(program, x) for x in inputs[:20]]
            assert "dask:2" in {(await job).device_id for job in later}


async def test_a_cluster_may_start_empty_and_a_worker_that_freezes_is_lost_until_it_thaws():
    with local_cluster(workers=0) as cluster, anyio.fail_after(120):
        async with hwrt.Runtime(config_for(cluster, ["simd"])) as rt:
            with pytest.raises(hwrt.DeviceUnavailableError, match="has no worker yet"):
                await rt.run(Nap(0), [1.0], device="dask")
            cluster.scale(1)
            while not is_online(rt, "dask:0"):
                await anyio.sleep(0.05)
            assert "dask" not in [row.id for row in rt.inventory()]

        async with hwrt.Runtime(config_for(cluster, ["simd"], {"silence_timeout": 2})) as rt:
            assert (await rt.run(Nap(2.5), [1.0], device="dask")).output == [2]  # A long job is no silence.
            job, pid = await rt.start(Nap(0.5), [1.0], device="dask"), pid_of(cluster, rt.device("dask:0"))
            await eventually(lambda: job.status == "running")
            os.kill(pid, signal.SIGSTOP)
            try:
                with pytest.raises(hwrt.DeviceLostError, match="has not answered for 2 s"):
                    await job
            finally:
                os.kill(pid, signal.SIGCONT)
            await eventually(lambda: is_online(rt, "dask:1"))
            assert (await rt.run(Nap(0), [1.0], device="dask")).device_id == "dask:1"


def issue(folder):
    folder.mkdir()
    authority = trustme.CA()
    leaf = authority.issue_cert(LOOPBACK)
    files = {
        "ca_file": authority.cert_pem,
        "cert_file": leaf.cert_chain_pems[0],
        "key_file": leaf.private_key_pem,
    }
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in files}


async def test_tls_admits_the_clusters_own_certificates_only(tmp_path):
    from distributed import Security

    ours, theirs = issue(tmp_path / "ours"), issue(tmp_path / "theirs")
    roles = {
        f"tls_{role}_{part}": ours[f"{part}_file"]
        for role in ("client", "scheduler", "worker")
        for part in ("cert", "key")
    }
    security = Security(require_encryption=True, tls_ca_file=ours["ca_file"], **roles)
    with local_cluster(workers=1, security=security, protocol="tls") as cluster:
        async with hwrt.Runtime(config_for(cluster, ["cpu"], {"tls": ours})) as rt:
            assert "tls://" in rt.device("dask").capabilities.name
            assert (await rt.run(bricks.Relu(), [-1.0], device="dask")).output == [0]
        for files in (ours | {"ca_file": theirs["ca_file"]}, theirs | {"ca_file": ours["ca_file"]}):
            async with hwrt.Runtime(config_for(cluster, ["cpu"], {"tls": files, "connect_timeout": 1})) as rt:
                with pytest.raises(hwrt.DeviceUnavailableError, match="cannot be reached"):
                    rt.device("dask")
