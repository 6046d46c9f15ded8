"""Linking holds up no run, and has a timeout of its own."""

import importlib

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import Feature, bricks, hardware
from hwrt.devices.supervisor import QUICK_LINK_S
from hwrt.memory.tensors import Tensors
from support import eventually, noise, stepped, used
from support.bricks import Cube

X = noise(64)
ON = {"device": "stepped"}
BESIDE = {"links": True, "features": [Feature.CONCURRENT_LINK]}
SAMPLING = {"assertions": "sampled", "sample_share": 1, "shadow_rate": 1}


def additions(x):
    return bricks.Add()(bricks.Add()(bricks.Add()(x, x), x), x)


async def blocked_link(rt, controls, *inputs):
    controls.may_link.clear()
    links, job = len(controls.links), await rt.start(additions, *inputs, **ON)
    await eventually(lambda: len(controls.links) > links)
    return job


async def test_a_device_runs_other_programs_while_it_links():
    async with stepped.runtime(**BESIDE) as (rt, controls):
        await rt.run(bricks.Add(), X, X, **ON)
        job = await blocked_link(rt, controls, X)
        with anyio.fail_after(10):
            np.testing.assert_array_equal((await rt.run(bricks.Add(), X, X, **ON)).output, X + X)
        controls.finish()
        np.testing.assert_array_equal((await job).output, X + X + X + X)


async def test_a_driver_that_declares_nothing_gets_every_call_on_one_thread():
    async with stepped.runtime(links=True) as (rt, controls):
        await rt.run(additions, X, **ON)
        assert len(controls.threads) == 1


@pytest.mark.parametrize("features", [[], [Feature.CONCURRENT_LINK]])
async def test_a_link_does_not_count_toward_the_hang_timeout(features):
    async with stepped.runtime(True, features, health={"hang_timeout": 0.1}) as (rt, controls):
        await rt.run(bricks.Add(), X, X, **ON)
        linking = await blocked_link(rt, controls, X)
        behind = await rt.start(bricks.Add(), X, X, **ON)
        await anyio.sleep(0.4)
        controls.finish()
        await linking, await behind
        assert rt.health()["stepped:0"].state == "healthy"


@pytest.mark.parametrize("features", [[], [Feature.CONCURRENT_LINK]])
async def test_a_link_that_never_returns_is_a_hang_after_its_own_timeout(features):
    health = {"hang_timeout": 0.1, "link_timeout": 0.2}
    async with stepped.runtime(True, features, health=health) as (rt, controls):
        job = await blocked_link(rt, controls, X)
        with pytest.raises(hwrt.DeviceHungError, match=r"health\.link_timeout"):
            await job


async def test_a_run_that_hangs_is_noticed_during_a_link():
    async with stepped.runtime(**BESIDE, health={"hang_timeout": 0.2}) as (rt, controls):
        program = await rt.capture(stepped.powers(1), X, **ON)
        job = await blocked_link(rt, controls, X)
        with pytest.raises(hwrt.DeviceHungError, match=r"health\.hang_timeout"):
            await rt.run(program, X)
        job.cancel()


async def test_a_cancelled_link_leaves_no_memory_behind():
    async with stepped.runtime(**BESIDE) as (rt, controls):
        controls.may_link.clear()
        job = await rt.start(lambda x: bricks.Add()(x, X), X, **ON)
        await eventually(lambda: controls.links)
        assert job.cancel()
        del job
        controls.finish()
        await eventually(lambda: not used(rt, "stepped"))


async def test_no_request_waits_for_the_link_of_a_sample():
    async with stepped.runtime(**BESIDE, checks=SAMPLING) as (rt, controls):
        program = await rt.capture(additions, X, **ON)
        controls.may_link.clear()
        controls.links.clear()
        with anyio.fail_after(10):
            while not controls.links:
                await rt.run(program, X)
            for _ in range(5):
                await rt.run(program, X)


async def test_a_driver_that_links_on_its_thread_is_linked_again_only_to_find_a_fault():
    async with stepped.runtime(links=True, checks=SAMPLING) as (rt, controls):
        controls.link_s = 2 * QUICK_LINK_S
        program = await rt.capture(additions, X, **ON, fallback=True)
        for _ in range(30):
            await rt.run(program, X)
            await anyio.sleep(0.001)
        assert len(controls.links) == 1

        async def is_quarantined():
            await rt.run(program, X)
            return rt.health()["stepped:0"].quarantined

        controls.add = lambda a, b, out: np.add(a.view(), 1.5 * b.view(), out.view())
        await eventually(is_quarantined)
        np.testing.assert_allclose((await rt.run(program, X)).output, 4 * X, 1e-6)


async def test_no_request_waits_for_the_link_of_a_trial():
    x = noise(1 << 16)
    async with stepped.runtime(**BESIDE, plugins={"disable": "cuda,opencl,minimal"}) as (rt, controls):
        program = await rt.capture(additions, x)
        assert not controls.links
        controls.may_link.clear()
        with anyio.fail_after(20):
            while not controls.links:
                await rt.run(program, x)
            for _ in range(5):
                assert (await rt.run(program, x)).device_id != "stepped:0"
            controls.finish()
            while (await rt.run(program, x)).device_id != "stepped:0":
                pass


async def test_the_time_that_a_link_waits_in_the_queue_does_not_make_it_slow():
    async with stepped.runtime(links=True) as (rt, controls):
        job = await rt.start(stepped.powers(1), X, **ON)
        await eventually(lambda: controls.kernels)
        behind = await rt.start(additions, X, **ON)
        await anyio.sleep(0.3)
        controls.finish()
        await job, await behind
        assert rt._session.devices["stepped:0"].last_link_s < 0.3


async def test_a_cancellation_during_an_output_check_does_not_end_the_checks(monkeypatch):
    copies, host_copy = [], Tensors.host_copy

    async def copy(tensors, value):
        copies.append(value)
        if len(copies) == 1:
            scope.cancel()
            await anyio.sleep(1)
        return await host_copy(tensors, value)

    monkeypatch.setattr(Tensors, "host_copy", copy)
    async with stepped.runtime(links=True, checks=SAMPLING) as (rt, controls):
        controls.link_s = 2 * QUICK_LINK_S
        program = await rt.capture(additions, X, **ON)
        for _ in range(20):
            with anyio.CancelScope() as scope:
                await rt.run(program, X)
    assert len(copies) > 1


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_a_sample_does_not_lower_a_plugins_kernel_again(device, install_plugin):
    install_plugin("cubes", "cubes_plugin", "HWRT_API_VERSION = 1")
    lowered = []

    class Kernel(hardware.ExtraKernel):
        backend, brick = device, Cube

        def lower(self, node, driver):
            lowered.append(node)
            return lambda x, out: np.power(x, 3, out)

    importlib.import_module("cubes_plugin").hwrt_kernels = hardware.hookimpl(lambda: [Kernel()])
    async with hwrt.Runtime(hwrt.Config(checks=SAMPLING)) as rt:
        program = await rt.capture(lambda x: bricks.Softmax()(Cube()(bricks.Softmax()(x))), X, device=device)
        for _ in range(30):
            await rt.run(program, X)
            await anyio.sleep(0.001)
    assert len(lowered) == 1
