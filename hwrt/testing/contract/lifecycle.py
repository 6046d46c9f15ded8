"""Opening, describing, resetting and closing a device."""

import threading

import anyio

from hwrt import ConfigError, HardwareDevice, HwrtError
from hwrt.bricks.base import known_bricks
from hwrt.hardware import HardwareType
from hwrt.hardware.discovery import backend_of
from hwrt.testing import capabilities
from hwrt.testing.contract.registry import check
from hwrt.testing.device_under_test import DeviceUnderTest, in_order
from hwrt.testing.results import expect, expect_error


@check()
async def the_backend_describes_itself(it: DeviceUnderTest) -> None:
    backend = it.rt.backends[backend_of(it.id)]
    expect(isinstance(backend.version, str) and backend.version, f"its version is {backend.version!r}")
    expect(backend.is_compatible(it.device.hardware_type), "it is not compatible with its own device's type")
    expect(not backend.is_compatible(HardwareType("abacus")), "it is compatible with any type of hardware")


@check()
async def an_unknown_option_is_refused(it: DeviceUnderTest) -> None:
    async def validate() -> None:
        it.rt.backends[backend_of(it.id)].validate_config({"no_such_option": 1})

    await expect_error(ConfigError, "an unknown key in its section of the config", validate())


@check()
async def an_open_device_describes_itself(it: DeviceUnderTest) -> None:
    has, status = it.has, it.device.status()
    expect(isinstance(it.device, HardwareDevice), "it lacks a member of HardwareDevice")
    expect(it.device.is_available() and status.online and not status.error, f"its status is {status}")
    expect(has.name and has.dtypes and has.compute_units >= 1, f"it lacks a name, dtypes or units: {has}")
    expect(has.precision.is_float and has.precision.block == 1, f"its precision is {has.precision}")
    figures = has.memory_size, has.bandwidth, has.throughput
    expect(all(each is None or each > 0 for each in figures), f"a figure that is unknown is None: {has}")
    expect(0 <= (status.utilization or 0) <= 1, f"its utilization is {status.utilization}, not a share")


@check()
async def it_claims_only_bricks_that_exist(it: DeviceUnderTest) -> None:
    known = {capabilities.ANY, *(kind.__name__ for kind in known_bricks())}
    unknown = sorted(capabilities.claimed_names(it.rt, it.device) - known, key=str)
    expect(not unknown, f"it claims {unknown}, but these are not the names of imported bricks")


@check()
async def metrics_count_runs_and_bytes(it: DeviceUnderTest) -> None:
    linked, before = await it.link(), await it.device.metrics()
    launches = [await it.launch(linked, it.workload.input(number)) for number in range(3)]
    after = await it.device.metrics()
    done, moved = after.operations_done - before.operations_done, after.bytes_moved - before.bytes_moved
    expect(done == 3, f"its metrics count {done} operations for 3 runs")
    expect(moved >= 3 * it.workload.first.nbytes, f"its metrics count only {moved:,} bytes for 3 runs")
    expect(all(0 < each.run_us < 1e6 * it.target.timeout for each in launches), "a launch has no true run_us")


@check()
async def a_reset_starts_afresh(it: DeviceUnderTest) -> None:
    usage = it.device.status().memory_usage
    await it.expect_working("before a reset")
    await it.device.reset()
    expect(it.device.is_available(), "it is not available after a reset")
    if usage is not None:
        await it.expect_used(usage.used, "after a reset")
    await it.expect_working("after a reset")


@check(queue_depth=4)
async def shutdown_finishes_queued_work(it: DeviceUnderTest) -> None:
    """Half of it is queued, and half waits for room."""
    linked = await it.link()
    runs = [it.launch(linked, it.workload.input(number)) for number in range(8)]
    *launches, _ = await in_order(*runs, it.device.shutdown())
    for number, launch in enumerate(launches):
        it.judge(number, launch.outputs, "a run that was queued before the shutdown")


@check()
async def shutdown_is_final_and_may_be_repeated(it: DeviceUnderTest) -> None:
    memory = await it.store_bytes(1)
    await it.device.shutdown()
    await it.device.shutdown()
    expect(not (it.device.is_available() or it.device.status().online), "it is online after its shutdown")
    await expect_error(HwrtError, "allocating after the shutdown", it.device.allocate_memory(16))
    await expect_error(HwrtError, "reading after the shutdown", it.device.read(memory))


@check()
async def closing_leaves_no_thread(it: DeviceUnderTest) -> None:
    """A library may start a pool that lasts as long as the process, so only steady growth counts."""
    for _ in range(3):
        before = set(threading.enumerate())
        async with it.target.open() as rt:
            await DeviceUnderTest(it.target, rt).expect_working("in a second runtime")
        with anyio.move_on_after(it.target.timeout / 60):
            while left := set(threading.enumerate()) - before:
                await anyio.sleep(0.01)
            return
    expect(False, f"each runtime leaves threads behind, such as {sorted(each.name for each in left)}")


@check(loop="trio")
async def it_works_under_trio(it: DeviceUnderTest) -> None:
    await it.expect_working("under trio")
