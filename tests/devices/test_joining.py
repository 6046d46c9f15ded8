"""Devices that join, leave, or lie across a network."""

from dataclasses import replace

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from support.simulation import SimulatedBackend, SimulatedDevice, on_virtual_clock, simulated

X = np.ones(20_000, np.float32)


class Fleet(SimulatedBackend):
    def __init__(self, device):
        super().__init__(device)
        self.devices, self.is_closed = {device.device_id: device}, False
        self.door, self._arrivals = anyio.create_memory_object_stream(8)

    async def wait_for_device(self):
        device = await self._arrivals.receive()
        self.devices[device.device_id] = device
        return device.device_id

    async def create_device(self, config):
        return self.devices[config.device_id]

    async def close(self):
        self.door.close()
        self._arrivals.close()
        self.is_closed = True


@on_virtual_clock
async def test_a_device_that_joins_takes_queued_work_and_what_a_lost_one_leaves(caplog):
    first, second, denied = (SimulatedDevice(f"fleet:{n}", 1000) for n in range(3))
    fleet = Fleet(first)
    async with simulated(backends=[fleet], device={"deny": ["fleet:2"]}) as rt:
        jobs = [await rt.start(bricks.Relu(), X, device="fleet") for _ in range(40)]
        await jobs[3]
        fleet.door.send_nowait(denied)
        fleet.door.send_nowait(second)
        await anyio.sleep(0.1)
        assert second.ran
        devices = [(await job).device_id for job in jobs]
        assert 10 < devices.count("fleet:1") == len(second.ran) == 40 - len(first.ran) < 30

        jobs = [await rt.start(bricks.Relu(), X, device="fleet") for _ in range(10)]
        assert {job.device_id for job in jobs} == {"fleet:0", "fleet:1"}
        first.before_run = first.die
        assert {(await job).device_id for job in jobs} == {"fleet:1"}
        assert [(row.id, row.available) for row in rt.inventory() if row.backend == "fleet"] == [
            ("fleet:0", False),
            ("fleet:1", True),
            ("fleet:2", False),
        ]
        second.before_run = second.die
        with pytest.raises(hwrt.DeviceLostError):
            await rt.run(bricks.Relu(), X, device="fleet")
    assert fleet.is_closed
    assert "is ignored" not in caplog.text


@pytest.mark.parametrize(("hop_us", "winner"), [(50_000, "near:0"), (500, "far:0")])
@on_virtual_clock
async def test_a_remote_gpu_gets_the_first_run_only_if_it_is_worth_the_way(hop_us, winner):
    class Remote(SimulatedDevice):
        async def measure(self, on_progress, again=False):
            return hwrt.hardware.Limits(1e13, 1e12, 1e12, 1e9, hop_us=hop_us, source="measured")

    far, square = Remote("far:0", 1, kind="gpu"), np.ones((256, 256), np.float32)
    far.capabilities = replace(far.capabilities, features=far.capabilities.features | {"remote"})
    async with simulated(SimulatedDevice("near:0", 1), far, scheduler={"measure": True}) as rt:
        assert (await rt.place(bricks.MatMul(), square, square)).device_id == winner
