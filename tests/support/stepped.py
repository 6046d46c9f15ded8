"""A device whose kernels and links wait for the test, so that their order does not depend on timing."""

import contextlib
import dataclasses
import threading
import time

from hwrt_minimal import MinimalDriver

import hwrt
from hwrt import bricks, hardware


class Controls:
    """What the test shares with the driver. `Multiply` waits for `step` or `finish`, and `Add` does not."""

    def __init__(self):
        self.kernels, self.links, self.threads = [], [], set()
        self.may_link = threading.Event()
        self.may_link.set()
        self.link_s = 0
        self.add = None
        """Replaces the kernel of `Add`."""
        self._steps = threading.Semaphore(0)

    def step(self, count=1):
        self._steps.release(count)

    def finish(self):
        self.step(10_000)
        self.may_link.set()

    def kernel(self, node, compute):
        def run(*buffers):
            self.threads.add(threading.current_thread())
            self.kernels.append(type(node.brick).__name__)
            if type(node.brick) is bricks.Multiply:
                assert self._steps.acquire(timeout=20)
            (self.add if self.add and type(node.brick) is bricks.Add else compute)(*buffers)

        return run

    def wait_to_link(self, graph):
        self.threads.add(threading.current_thread())
        self.links.append(graph)
        time.sleep(self.link_s)
        assert self.may_link.wait(20)


def backend(controls, links=False, features=()):
    """With `links` its driver implements `link`, and otherwise only `lower`."""

    class Lowers(MinimalDriver):
        capabilities = dataclasses.replace(MinimalDriver.capabilities, features=frozenset(features))

        def lower(self, node):
            return controls.kernel(node, super().lower(node))

    class Links(Lowers):
        def link(self, graph, constants):
            controls.wait_to_link(graph)
            return super().link(graph, constants)

    return hardware.DriverBackend("stepped", "1", Links if links else Lowers)


@contextlib.asynccontextmanager
async def runtime(links=False, features=(), **config):
    controls = Controls()
    config.setdefault("checks", {"assertions": "off", "shadow_rate": 0})
    async with hwrt.Runtime(hwrt.Config(**config), backends=[backend(controls, links, features)]) as rt:
        try:
            yield rt, controls
        finally:
            controls.finish()


def powers(count):
    """Return a function of `count` multiplications."""

    def power(x):
        y = x
        for _ in range(count):
            y = bricks.Multiply()(y, x)
        return y

    return power
