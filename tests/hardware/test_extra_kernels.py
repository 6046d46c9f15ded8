"""Kernels that a plugin adds to a backend, between that backend's own."""

import sys

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.observe import Profile
from hwrt.testing import Target
from hwrt.testing.verifying import verify
from support import eventually, noise, stand_in, used, without
from support.backends import RemoteBackend, half_backend
from support.bricks import Cube, Increment
from support.checkpoints import IDS, KINDS, write_checkpoint

PLUGIN = """
from hwrt import bricks
from hwrt.hardware import ExtraKernel, hookimpl
from support.bricks import Cube, Increment

HWRT_API_VERSION = 1
seen = []


class FromReference(ExtraKernel):
    def __init__(self, backend, brick):
        self.backend, self.brick = backend, brick

    def lower(self, node, driver):
        def kernel(*arrays):
            inputs, outputs = arrays[: len(node.inputs)], arrays[len(node.inputs) :]
            seen.append(inputs)
            for output, result in zip(outputs, node.brick.evaluate(*inputs)):
                output[...] = result

        return kernel


class CubeInBanks(ExtraKernel):
    backend, brick, takes_arrays = "half", Cube, False

    def lower(self, node, driver):
        def kernel(x, out):
            seen.append(driver.banks)
            if driver.banks[x].min() < 0:
                raise ArithmeticError("it is negative")
            driver.banks[out][...] = driver.banks[x] ** 3

        return kernel


@hookimpl
def hwrt_kernels():
    backends = "cpu", "simd", "minimal", "cuda", "remote"
    kinds = Cube, Increment, bricks.RmsNorm
    return [CubeInBanks(), *(FromReference(backend, kind) for backend in backends for kind in kinds)]
"""


@pytest.fixture
async def rt(install_plugin, request):
    install_plugin("kernels", "kernels_plugin", PLUGIN)
    if request.node.get_closest_marker("cuda"):
        stand_in.provide_driver()
    async with hwrt.Runtime(hwrt.Config(cache_dir=stand_in.CACHE_DIR), backends=[half_backend()]) as runtime:
        yield runtime


@pytest.fixture
def seen(rt):
    return sys.modules["kernels_plugin"].seen


@pytest.fixture(
    params=["cpu", "simd", "minimal", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])]
)
def device(request):
    return request.param


def mixed(cube, x, w):
    first = cube(x)
    second = cube(cube(first + w))
    return first, second * first + x, second


@pytest.mark.parametrize("keep", [False, True])
async def test_values_cross_between_both_kinds_of_kernel_and_nothing_is_left(rt, device, seen, keep):
    x, w = noise(5, 8) / 4, noise(8) / 4
    program = await rt.capture(lambda x: mixed(Cube(), x, w), x, device=device)
    before = used(rt, device)
    async with rt.scope():
        result = await rt.run(program, await rt.put(x, device=device) if keep else x, keep=keep)
        found = [await rt.get(each) for each in result.output] if keep else result.output
    np.testing.assert_allclose(found, mixed(lambda x: x**3, x, w), rtol=1e-4, atol=1e-9)
    assert (result.devices, len(seen), used(rt, device)) == ((f"{device}:0",), 3, before)


async def test_only_what_the_brick_writes_can_be_written_and_the_device_sees_that(rt, device, seen):
    counter = await rt.zeros((3,), device=device)

    def count(x):
        Increment()(counter)
        return Cube()(x + counter)

    program = await rt.capture(count, noise(3), device=device)
    assert [(await rt.run(program, np.zeros(3))).output[0] for _ in range(3)] == [1, 8, 27]
    assert [inputs[0].flags.writeable for inputs in seen[:2]] == [True, False]


async def test_on_cpu_it_reads_the_callers_array_and_a_tensor_where_they_lie(rt, seen):
    x, weight = noise(4, 8), await rt.put(noise(8), device="cpu")
    for _ in range(2):
        await rt.run(bricks.RmsNorm(), x, weight, device="cpu")
    assert np.shares_memory(seen[0][0], x)
    assert np.shares_memory(seen[0][1], seen[1][1])


async def test_it_reads_a_weight_that_the_device_has_repacked(rt):
    x, w = noise(2, 64), await rt.put(noise(48, 64), device="cpu")
    result = await rt.run(lambda x: (bricks.Linear()(x, w), Cube()(w)), x, device="cpu")
    np.testing.assert_allclose(result.output[1], noise(48, 64) ** 3, rtol=1e-6)


async def test_one_on_the_drivers_own_buffers_frees_them_even_if_it_fails(rt, seen):
    x = np.full((8, 8), 2, np.float32)
    assert ((await rt.run(lambda x: Cube()(Cube()(x)), x, device="half")).output == 512).all()
    with pytest.raises(hwrt.ComputeError, match=r"Cube.*it is negative"):
        await rt.run(Cube(), -x, device="half")
    assert seen[0] == {}


async def test_a_model_with_its_norms_replaced_gives_the_same_answer_and_routes_under_a_profile(
    rt, seen, tmp_path
):
    folder = write_checkpoint(tmp_path / "tiny", **KINDS["granitemoe"])

    async def observe(rt):
        model, profile = await hwrt.llm.load(rt, folder, device="cpu"), Profile()
        async with model.routes() as routes:
            with model.program.attach(profile):
                logprobs = await model.next_logprobs(IDS, decoded=2)
        return logprobs, routes.last.counts

    spliced = await observe(rt)
    async with hwrt.Runtime(hwrt.Config(plugins={"disable": without("cuda", "kernels")})) as other:
        plain = await observe(other)
    np.testing.assert_allclose(spliced[0], plain[0], atol=1e-4)
    np.testing.assert_array_equal(spliced[1], plain[1])
    assert len(seen) == 3 * 5
    assert plain[1].sum()


async def test_a_backend_without_a_driver_cannot_take_one_and_that_is_said(install_plugin, caplog):
    install_plugin("kernels", "kernels_plugin", PLUGIN)
    async with hwrt.Runtime(backends=[RemoteBackend()]):
        assert caplog.messages == [
            "remote has no driver, so the kernels that kernels has for it are left out"
        ]


async def test_one_that_is_wrong_fails_the_kit_and_is_quarantined(install_plugin, tmp_path):
    install_plugin("kernels", "kernels_plugin", PLUGIN.replace("] = result", "] = result * 1.01"))
    config = hwrt.Config(cache_dir=tmp_path, checks={"assertions": "off", "shadow_rate": 1})
    async with Target("cpu").open() as rt:
        assert (await verify(rt, "cpu", Cube, cases=2)).failures
    async with hwrt.Runtime(config) as rt:
        await rt.run(Cube(), noise(8), device="cpu")
        await eventually(lambda: rt.health()["cpu:0"].quarantined)
        assert (await rt.run(Cube(), noise(8))).device_id != "cpu:0"
