import json
import os
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt_cuda import api, executable, lowering
from support import noise, stand_in

pytestmark = pytest.mark.cuda


async def reason():
    async with hwrt.Runtime() as rt:
        assert (await rt.run(bricks.Silu(), noise(3))).device_id == "cpu:0"
        [report] = [report for report in rt.inventory() if report.backend == "cuda"]
        assert not report.available
        return report.reason


def test_without_a_gpu_the_cli_gives_the_reason_and_refuses_the_device(tmp_path):
    def run(*arguments):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(
            [sys.executable, "-m", "hwrt", *arguments], env=environment, capture_output=True, text=True
        )

    [row] = [row for row in json.loads(run("devices", "--json").stdout) if row["backend"] == "cuda"]
    assert not row["available"]
    assert "NVIDIA driver" in row["reason"]
    refused = run("run", tmp_path, "hi", "--device", "cuda")
    assert refused.returncode == 2
    assert refused.stderr.startswith(f"error: cuda was asked for, but {row['reason']}")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gpus": 0}, "sees no GPU. Check nvidia-smi"),
        ({"version": 12040}, "is for CUDA 12.4, and hwrt needs 13. Install version 580"),
        ({"fail cuInit": 3}, "after the fork"),
        ({"fail cuInit": 803}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"architecture": 70}, "is sm_70, and CUDA 13 needs sm_75"),
        ({"fail cuDevicePrimaryCtxRetain": 46}, "CUDA_ERROR_DEVICE_UNAVAILABLE"),
        ({"memory": 1 << 20}, "CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
async def test_a_gpu_that_cannot_be_used_is_listed_with_the_cause(driver, settings, cause):
    live = driver["live"]
    with driver.changed(settings):
        assert cause in await reason()
    assert driver["live"] == live


async def test_without_the_extra_the_reason_has_the_line_that_installs_it(monkeypatch):
    def missing(package):
        raise PackageNotFoundError(package)

    stand_in.provide_driver()
    monkeypatch.setattr(api, "version", missing)
    assert (await reason()).endswith('pip install ".[cuda]"')


async def test_the_gpus_own_out_of_memory_is_survived():
    stand_in.provide_driver()
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cuda": 2**60}})) as rt:
        with pytest.raises(
            hwrt.OutOfMemoryError, match=r"cuda:0 needs 17,592,186,044,416 more bytes, but .* are free"
        ):
            await rt.zeros((2**42,), device="cuda")
        assert (await rt.run(bricks.Add(), 1.0, 2.0, device="cuda")).output == 3


async def test_the_pool_is_trimmed_before_an_allocation_fails(driver, rt):
    with driver.changed({"memory": driver["used"] + 1_000_000}):
        for _ in range(3):
            await rt.free(await rt.zeros((200_000,)))
    assert driver["cuMemPoolTrimTo"] >= 2


@pytest.mark.parametrize(
    "function", ["cuLaunchKernel", "cuGraphInstantiateWithFlags", "cuGraphLaunch", "cuModuleLoadData"]
)
async def test_an_error_that_is_not_sticky_fails_one_job(driver, rt, function):
    driver[f"fail_once {function}"] = 1
    with pytest.raises(hwrt.DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
        await rt.run(bricks.Add(), 1.0, 2.0)
    assert (await rt.run(bricks.Add(), 1.0, 2.0)).output == 3


async def test_a_sticky_error_takes_the_gpu_offline_and_fails_its_jobs_with_the_cause(driver):
    with driver.changed({}):
        async with hwrt.Runtime() as rt:
            tensor = await rt.put(noise(3))
            await rt.run(bricks.Silu(), tensor)
            driver["fail_once cuEventSynchronize"] = 700
            for job in [await rt.start(bricks.Silu(), tensor) for _ in range(5)]:
                with pytest.raises(hwrt.DeviceLostError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
                    await job
            status = next(d for d in rt.devices if d.device_id == "cuda:0").status()
            assert (status.online, "restart" in status.error) == (False, True)
            assert (await rt.run(bricks.Silu(), noise(3))).device_id == "cpu:0"
            with pytest.raises(hwrt.DeviceUnavailableError, match="ILLEGAL_ADDRESS"):
                await rt.run(bricks.Silu(), noise(3), device="cuda")


async def test_tensor_cores_that_disagree_are_dropped_with_a_warning(driver, caplog):
    x, weight = noise(20, 64), noise(8, 64).astype(np.float16)
    with driver.changed({"broken_tiles": 1}):
        async with hwrt.Runtime() as rt:
            assert not [name for name in rt.device("cuda").capabilities.features if "tensor-cores" in name]
            result = await rt.run(bricks.GatedLinear(), x, weight, weight, device="cuda")
    assert re.findall(r"on (\w+), so it steps down", caplog.text) == ["float16", "q8_0", "q4_0", "bfloat16"]
    np.testing.assert_allclose(
        result.output, bricks.GatedLinear().reference(x, weight, weight), rtol=1e-4, atol=1e-4
    )


async def test_the_oldest_gpus_use_no_bfloat16_tensor_cores(driver):
    with driver.changed({"architecture": 75}):
        async with hwrt.Runtime() as rt:
            assert "tensor-cores-bfloat16" not in rt.device("cuda").capabilities.features
            weight = hwrt.convert(np.eye(32), "bfloat16")
            assert (
                (await rt.run(bricks.Linear(), noise(9, 32), weight, device="cuda")).output == noise(9, 32)
            ).all()


@pytest.mark.parametrize(
    ("planted", "cause"),
    [
        (lambda spec, place: (spec.with_rows(72), place), "ILLEGAL_ADDRESS"),
        (
            lambda spec, place: (spec, place._replace(address=place.address and place.address - 4)),
            "MISALIGNED_ADDRESS",
        ),
    ],
)
async def test_the_stand_in_catches_a_kernel_that_overruns_or_is_misaligned(
    driver, monkeypatch, planted, cause
):
    with driver.changed({}):
        async with hwrt.Runtime() as rt:
            tensor, operand = await rt.put(noise(64)), executable.steps.operand
            monkeypatch.setattr(
                executable.steps, "operand", lambda spec, place, axis: operand(*planted(spec, place), axis)
            )
            with pytest.raises(hwrt.DeviceLostError, match=cause):
                await rt.run(lambda: bricks.Silu()(tensor))


async def test_the_stand_in_refuses_a_block_beyond_its_kernels_bounds(driver, rt, monkeypatch):
    sound = lowering.LOWERINGS[bricks.Silu].lower
    monkeypatch.setitem(
        lowering.LOWERINGS,
        bricks.Silu,
        hwrt.hardware.Lowering(lambda *given: [each._replace(threads=512) for each in sound(*given)]),
    )
    with pytest.raises(hwrt.DeviceError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"):
        await rt.run(bricks.Silu(), noise(3))
