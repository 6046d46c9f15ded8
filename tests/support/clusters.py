"""Dask clusters on loopback, and what tests do to them."""

import contextlib
import os
import time
from dataclasses import dataclass
from unittest import mock

import hwrt
from support import without

LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def local_cluster(workers=2, **options):
    import dask
    from distributed import LocalCluster

    variables = {
        "HWRT_PLUGINS__DISABLE": without("cuda", "minimal"),
        "HWRT_SCHEDULER__PERSIST": "false",
    }
    # A nanny sets variables for its worker in this very process.
    with (
        mock.patch.dict(os.environ),
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10 minutes"}),  # for a slow restart
        dask.config.set({"distributed.diagnostics.nvml": False}),  # It would find the stand-in CUDA driver.
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",
            worker_dashboard_address=f"{LOOPBACK}:0",
            env=variables,
            **{"memory_limit": "4 GiB"} | options,
        ) as cluster,
    ):
        yield cluster


def config_for(cluster, devices=(), options=(), **settings):
    section = {"address": cluster.scheduler_address, "devices": devices, "poll_interval": 0.2}
    section |= {"connect_timeout": 60, "silence_timeout": 60, **dict(options)}  # For a busy machine.
    return hwrt.Config(backends={"dask": section}, plugins={"timeout": 120}, **settings)


def pid_of(cluster, device):
    """Of the worker that has the device."""
    [nanny] = [
        each for each in cluster.workers.values() if f"{each.worker_address}:" in device.capabilities.name
    ]
    return nanny.pid


@dataclass(frozen=True)
class Nap(hwrt.Brick):
    """Adds one, slowly."""

    seconds: float

    def infer(self, x):
        return x

    def reference(self, x):
        time.sleep(self.seconds)
        return x + 1
