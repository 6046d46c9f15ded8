"""A less precise device gets work only if it is named."""

import numpy as np
import pytest

import hwrt
from hwrt import bricks, hardware
from support.bricks import Cube, Increment

LATER, EARLIER = np.array([1798563175.25]), np.array([1798563170.0])


class Single(hardware.Driver):
    """A fast float32 device, which subtracts and increments."""

    hardware_type = hardware.HardwareType.GPU
    capabilities = hardware.HardwareCapabilities("A fast device", throughput=1e15, bandwidth=1e14)

    def supports(self, node):
        return None if type(node.brick) in (bricks.Subtract, Increment) else "it has no kernel"

    def allocate(self, spec):
        return np.zeros(spec.shape, spec.dtype.storage)

    def write(self, buffer, array, at):
        buffer[...] = array

    def read(self, buffer):
        return buffer.copy()

    def lower(self, node):
        def kernel(*arrays):
            count = len(node.inputs)
            for output, result in zip(arrays[count:], node.brick.evaluate(*arrays[:count]), strict=True):
                output[...] = result

        return kernel


class Half(Single):
    capabilities = hardware.HardwareCapabilities("A float16 device", precision=hwrt.DType.of("float16"))


def runtime(driver=Single, **device):
    return hwrt.Runtime(
        hwrt.Config.load(device=device), backends=[hardware.DriverBackend("fast", "1", driver)]
    )


@pytest.mark.parametrize(("driver", "dtype"), [(Single, "float64"), (Half, "float32")])
async def test_no_trial_cut_fallback_or_tensor_goes_to_a_less_precise_device(driver, dtype):
    a, b = LATER.astype(dtype), EARLIER.astype(dtype)
    async with runtime(driver, priority={"fast": 5}) as rt:
        results = [await rt.run(bricks.Subtract(), a, b) for _ in range(12)]
        results.append(await rt.run(lambda a, b: Cube()(a - b) - b, a, b, device="cpu", fallback=True))
        assert not any("fast:0" in result.devices for result in results)
        assert any(line.startswith("fast:0") and dtype in line for line in results[0].placement.reasons)
        assert (await rt.put(a)).device_id != "fast:0"
        assert (await rt.run(bricks.Subtract(), [2], [1])).device_id == "fast:0"


@pytest.mark.parametrize("driver", [Single, Half])
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"device": "fast"}),
        ({}, {"device": "fast:0", "fallback": True}),
        ({}, {"device": ["fast", "cpu"]}),
        ({"prefer": "fast"}, {}),
        ({"prefer": "fast", "required": True}, {}),
        ({"allow": "fast"}, {}),
        ({"rules": [{"bricks": "Subtract", "use": "fast"}]}, {}),
    ],
    ids=str,
)
async def test_naming_a_device_accepts_its_precision(driver, config, options):
    async with runtime(driver, **config) as rt:
        result = await rt.run(lambda a: a - EARLIER, LATER, **options)
        assert result.devices == ("fast:0",)
        np.testing.assert_array_equal(result.output, np.float32([0]), strict=True)


async def test_work_that_a_preferred_device_does_not_get_stays_float64():
    async with runtime(prefer="fast") as rt:
        assert (await rt.run(bricks.Add(), LATER, -EARLIER)).output == 5.25
        assert (await rt.run(bricks.Add(), LATER, -EARLIER, device="fast", fallback=True)).output == 5.25
        assert (await rt.run(bricks.Subtract(), LATER, EARLIER, device=["cpu", "fast"])).output == 5.25


async def test_one_program_serves_both_precisions_and_sees_writes():
    async with runtime() as rt:
        start = await rt.put(np.zeros(1))
        assert (await rt.put(EARLIER, device="fast")).dtype == "float32"
        program = await rt.capture(lambda t: t - start, LATER)
        for values, single, double in ((np.zeros(1), np.float32(LATER), LATER), (EARLIER, 0, 5.25)):
            await rt.write(start, values)
            assert (await rt.run(program, await rt.put(LATER), device="fast")).output == single
            assert (await rt.run(program, LATER)).output == double


async def test_a_write_is_never_made_to_a_rounded_copy():
    async with runtime(prefer="fast") as rt:
        count = await rt.put(LATER, device="cpu")
        with pytest.raises(hwrt.InvalidInputError, match="in place, but computes in float32"):
            await rt.run(Increment(), count, device="fast")


async def test_a_tensor_that_is_written_in_place_names_its_device():
    async with runtime(Half) as rt:
        count = await rt.zeros((1,), device="fast")
        assert (await rt.run(Increment(), count)).device_id == "fast:0"


PLUGIN = """
import numpy as np
from hwrt.hardware import ExtraKernel, hookimpl
from support.bricks import Cube

HWRT_API_VERSION = 1


class InFloat32(ExtraKernel):
    backend, brick = "cpu", Cube

    def lower(self, node, driver):
        return lambda x, out: np.power(x, 3, out=out, dtype=np.float32)


@hookimpl
def hwrt_kernels():
    return [InFloat32()]
"""


async def test_a_plugins_kernel_gets_no_float64_unless_it_declares_it(install_plugin):
    install_plugin("single", "hwrt_single", PLUGIN)
    async with hwrt.Runtime() as rt:
        assert (await rt.run(Cube(), LATER, device="cpu")).output == LATER**3
