"""Simulated devices on a virtual clock. They compute real results, and take as long as they are told to."""

import contextlib
import functools
from dataclasses import replace

import anyio
import trio
import trio.testing

import hwrt
from hwrt import hardware
from support import without
from support.backends import RemoteBackend, RemoteDevice


class SimulatedDevice(RemoteDevice):
    """It runs one job at a time, for `ns_per_value` of the first input, after `latency_us` on the wire."""

    def __init__(self, device_id, ns_per_value=1.0, latency_us=0.0, kind="cpu"):
        super().__init__(device_id)
        self.ns_per_value, self.latency_us = ns_per_value, latency_us
        self.hardware_type = hardware.HardwareType(kind)
        self.before_run = lambda: None
        """Called as each job starts. It may raise, or set `hangs`."""
        self.hangs, self.error, self.ran = False, 0.0, []
        self._busy = anyio.Lock()

    def die(self):
        self.online = False
        self.memory.clear()
        raise hwrt.DeviceLostError(f"{self.device_id} fell off the bus")

    async def launch(self, linked, inputs, *, rows, keep, on_start):
        await anyio.sleep(self.latency_us / 1e6)
        async with self._busy:
            if not self.online:
                self.die()
            on_start()
            self.before_run()
            if self.hangs:
                await anyio.sleep_forever()
            self.ran.append(inputs[0])
            run_us = self.memory.get(linked)[0].inputs[0].spec.size * self.ns_per_value / 1000
            await anyio.sleep(run_us / 1e6)
            launch = await super().launch(linked, inputs, rows=rows, keep=keep, on_start=lambda: None)
        outputs = tuple(each * (1 + self.error) for each in launch.outputs) if self.error else launch.outputs
        return replace(launch, outputs=outputs, run_us=run_us)


class SimulatedBackend(RemoteBackend):
    def __init__(self, device):
        self.name, self.device = device.device_id.partition(":")[0], device

    async def discover_devices(self):
        return [self.device.device_id]

    async def create_device(self, config):
        return self.device


def on_virtual_clock(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        trio.run(functools.partial(test, *args, **kwargs), clock=trio.testing.MockClock())

    return run


async def _call_here(function, source=None):
    await anyio.lowlevel.checkpoint()
    return function()


@contextlib.asynccontextmanager
async def simulated(*devices, backends=(), **settings):
    """A runtime with these devices alone. While it is open, the clock jumps over all waiting."""
    settings["checks"] = {"assertions": "off", "shadow_rate": 0} | settings.get("checks", {})
    settings["drain_timeout"] = 0  # The clock stands still while the runtime closes.
    config = hwrt.Config(plugins={"disable": without("cpu", "cuda", "minimal", "simd")}, **settings)
    clock = trio.lowlevel.current_clock()
    async with hwrt.Runtime(config, backends=[*map(SimulatedBackend, devices), *backends]) as rt:
        # The clock would jump while a thread works.
        rt._session.internal_pool.call = rt._session.compiler.user_code.call = _call_here
        clock.autojump_threshold = 0
        try:
            yield rt
        finally:
            clock.autojump_threshold = float("inf")
