"""The device contract, on every backend and on one that has no driver."""

import numpy as np
import pytest

import hwrt
from hwrt import bricks, hardware
from support import noise, used
from support.backends import HalfDriver, RemoteBackend, half_backend
from support.bricks import Cube

NAMES = ["cpu", "simd", "minimal", "half", "remote"]


@pytest.fixture
async def rt():
    async with hwrt.Runtime(backends=[half_backend(), RemoteBackend()]) as runtime:
        yield runtime


@pytest.fixture(params=NAMES)
async def device(rt, request):
    return rt.device(request.param)


async def test_the_five_protocols_are_met(rt):
    program = await rt.capture(bricks.Silu(), noise(3))
    assert [device.device_id for device in rt.devices] == [f"{name}:0" for name in sorted(NAMES)]
    assert all(isinstance(device, hwrt.HardwareDevice) for device in rt.devices)
    assert isinstance(rt.scheduler, hwrt.HardwareScheduler)
    assert isinstance(program, hwrt.HardwareOperation)
    assert isinstance(program, hwrt.AsyncHardwareOperation)
    backend = half_backend()
    assert isinstance(backend, hwrt.HardwareBackend)
    assert [backend.is_compatible(hardware.HardwareType(name)) for name in ("npu", "cpu")] == [True, False]
    assert backend.supported_operations == {"MatMul"}


async def test_memory_is_zero_then_what_was_written_and_is_counted(device):
    memory = await device.allocate_tensor(hwrt.Spec((5, 3)))
    assert (memory.size, memory.device_id, device.status().memory_usage.used) == (60, device.device_id, 60)
    await device.write(memory, noise(2, 3), at=2)
    np.testing.assert_array_equal(await device.read(memory), np.pad(noise(2, 3), [(2, 1), (0, 0)]))
    await device.free_memory(memory)
    await device.synchronize()
    assert device.status().memory_usage.used == 0


async def test_each_misuse_of_a_handle_has_its_own_error(rt, device):
    freed, stale = await device.allocate_memory(16), await device.allocate_memory(16)
    await device.free_memory(freed)
    with pytest.raises(hwrt.DoubleFreeError):
        await device.free_memory(freed)
    with pytest.raises(hwrt.UseAfterFreeError):
        await device.read(freed)
    with pytest.raises(hwrt.WrongDeviceError):
        await next(other for other in rt.devices if other is not device).free_memory(stale)
    await device.reset()
    fresh = await device.allocate_memory(16)
    for misuse in (device.read, device.free_memory):
        with pytest.raises(hwrt.UseAfterResetError):
            await misuse(stale)
    assert not (await device.read(fresh)).any()


async def test_a_handle_of_another_runtime_is_refused(rt):
    async with hwrt.Runtime() as other:
        foreign, program = await other.put(noise(3)), await other.capture(bricks.Silu(), noise(3))
        for misuse in (
            lambda: rt.device("cpu").read(foreign.memory),
            lambda: rt.run(bricks.Silu(), foreign),
            lambda: rt.capture(lambda x: bricks.Add()(x, foreign), noise(3)),
        ):
            with pytest.raises(hwrt.WrongDeviceError, match="another runtime"):
                await misuse()
        with pytest.raises(hwrt.RuntimeStateError, match="another runtime"):
            await rt.run(program, noise(3))


async def test_metrics_count_what_a_device_did(rt):
    await rt.run(bricks.Embedding(), [1], noise(2, 4), device="cpu")
    with pytest.raises(hwrt.InvalidInputError):
        await rt.run(bricks.Embedding(), [2], noise(2, 4), device="cpu")
    metrics, status = await rt.device("cpu").metrics(), rt.device("cpu").status()
    assert (metrics.operations_done, metrics.operations_failed, metrics.bytes_moved) == (1, 1, 2 * 40 + 16)
    assert min(metrics.latency_us, metrics.operations_per_s) > 0 < metrics.utilization <= 1
    assert (status.online, status.busy, status.error, status.temperature) == (True, False, None, None)


async def test_a_device_with_no_driver_runs_programs_and_jobs(rt):
    weight = await rt.put(noise(4, 4), device="remote")
    job = await rt.start(lambda x: Cube()(bricks.MatMul()(x, weight)), noise(2, 4), keep=True)
    result = await job
    assert result.device_id == result.output.device_id == "remote:0"
    np.testing.assert_allclose(await rt.get(result.output), (noise(2, 4) @ noise(4, 4)) ** 3, rtol=1e-5)


async def test_a_narrow_device_takes_what_it_can_and_says_why_not_the_rest(rt):
    a, b = noise(8, 16).astype(np.float16), noise(16, 8).astype(np.float16)
    assert (await rt.run(bricks.MatMul(), a, b, device="half")).output.tolist() == (a @ b).tolist()
    for inputs, cause in (((a[:7], b), "multiples of 8"), ((noise(8, 16), b), "float16 matrices only")):
        with pytest.raises(hwrt.UnsupportedError, match=cause):
            await rt.run(bricks.MatMul(), *inputs, device="half")
    with pytest.raises(hwrt.UnsupportedError, match="cannot hold int64"):
        await rt.put([1], device="half")

    def layer(x):
        return bricks.Silu()(bricks.MatMul()(x, b), name="activation")

    with pytest.raises(hwrt.UnsupportedError, match=r"activation: Silu.*only multiplies"):
        await rt.run(layer, a, device="half")
    result = await rt.run(layer, a, device="half", fallback=True)
    assert result.devices == ("half:0", "cpu:0")
    np.testing.assert_allclose(result.output, bricks.Silu().reference((a @ b).astype(np.float32)), rtol=1e-5)


@pytest.mark.parametrize(
    ("raised", "seen", "survives"),
    [
        (ZeroDivisionError("oops"), hwrt.ComputeError, True),
        (MemoryError("oops"), hwrt.OutOfMemoryError, True),
        (SystemExit("oops"), hwrt.HwrtError, True),
        (hwrt.DeviceLostError("oops"), hwrt.DeviceLostError, False),
    ],
)
async def test_a_drivers_failure_gets_a_type_and_leaks_nothing(raised, seen, survives):
    drivers = []

    class Failing(HalfDriver):
        def lower(self, node):
            drivers.append(self)

            def kernel(*buffers):
                raise raised

            return kernel

    a = np.ones((8, 8), np.float16)
    async with hwrt.Runtime(backends=[hardware.DriverBackend("half", "1", Failing)]) as rt:
        device = rt.device("half")
        with pytest.raises(seen, match="oops"):
            await rt.run(bricks.MatMul(), a, a, device="half")
        assert drivers[0].banks == {}
        assert device.is_available() == survives
        if not survives:
            with pytest.raises(hwrt.DeviceUnavailableError, match="oops"):
                await rt.run(bricks.MatMul(), a, a, device="half")
            await device.reset()
        assert (await rt.put(a, device="half")).device_id == "half:0"


async def test_past_its_memory_limit_a_device_refuses_and_lives_on():
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": "1 MB"}})) as rt:
        kept = await rt.zeros((200_000,), device="cpu")
        with pytest.raises(hwrt.OutOfMemoryError, match="400,000 more bytes, but 800,000 of its 1,000,000"):
            await rt.zeros((100_000,), device="cpu")
        with pytest.raises(hwrt.OutOfMemoryError):
            await rt.run(bricks.Add(), noise(1000, 1), noise(1000), device="cpu")
        with pytest.raises(hwrt.OutOfMemoryError):
            await rt.run(bricks.Add(), noise(10**6, 1), noise(10**6), device="simd")
        await rt.free(kept)
        assert used(rt, "cpu") == 0
        assert (await rt.zeros((100_000,), device="cpu")).shape == (100_000,)
