"""A kernel is never offered a parameter that it would ignore."""

import dataclasses
import importlib
from dataclasses import dataclass

import numpy as np
import pytest
from hwrt_minimal import MinimalDriver

import hwrt
from hwrt import bricks, hardware
from hwrt.bricks import parameters
from support import noise

X = noise(3, 8)


@dataclass(frozen=True)
class Scale(bricks.Brick):
    """A plugin's brick, which gained `offset` after its first release."""

    factor: float = 1.0
    offset: float = 0.0

    original_parameters = ("factor",)

    def infer(self, x):
        return x

    def reference(self, x):
        return x * self.factor + self.offset


def backend(declared):
    class Scales(MinimalDriver):
        operations = ("Scale",)
        capabilities = dataclasses.replace(MinimalDriver.capabilities, parameters=declared)

        def supports(self, node):
            return None if type(node.brick) is Scale else "it only scales"

        def lower(self, node):
            offset = node.brick.offset if "offset" in declared.get("Scale", ()) else 0
            return lambda x, out: np.add(x.view() * node.brick.factor, offset, out.view())

    return hardware.DriverBackend("scales", "1", Scales)


@pytest.mark.parametrize(
    ("declared", "brick", "refused"),
    [
        ({}, Scale(2), None),
        ({}, Scale(2, 1), "offset"),
        ({"Scale": {"factor", "offset"}}, Scale(2, 1), None),
        ({"Scale": set()}, Scale(), None),
        ({"Scale": set()}, Scale(2), "factor"),
    ],
)
async def test_a_backend_gets_an_undeclared_parameter_only_at_its_default(declared, brick, refused):
    async with hwrt.Runtime(backends=[backend(declared)]) as rt:
        result = await rt.run(brick, X, device="scales", fallback=True)
        np.testing.assert_allclose(result.output, X * brick.factor + brick.offset)
        assert (result.device_id == "scales:0") == (refused is None)
        if refused:
            with pytest.raises(
                hwrt.UnsupportedError, match=f"does not declare the parameter Scale.{refused}"
            ):
                await rt.run(brick, X, device="scales", fallback=False)


@pytest.fixture
def gelu_gains_a_parameter(monkeypatch):
    """Make `Gelu.approximate` look as if it had been added after version 1 of the plugin API."""
    monkeypatch.setitem(parameters.API_1_PARAMETERS, "Gelu", ())
    parameters._assumed.cache_clear()
    yield
    parameters._assumed.cache_clear()


@pytest.mark.usefixtures("gelu_gains_a_parameter")
def test_a_parameter_is_found_inside_a_fused_brick():
    assert parameters.unhandled_parameter(bricks.FusedLinear(bricks.Gelu()), {}) is None
    fused = bricks.FusedLinear(bricks.Gelu("tanh"))
    assert parameters.unhandled_parameter(fused, {}) == "Gelu.approximate"
    assert parameters.unhandled_parameter(fused, {"Gelu": ["approximate"]}) is None


@pytest.mark.usefixtures("gelu_gains_a_parameter")
async def test_a_new_parameter_of_a_built_in_brick_runs_where_the_reference_does(rt):
    assert (await rt.run(bricks.Gelu(), X, device="cpu", fallback=False)).device_id == "cpu:0"
    result = await rt.run(bricks.Gelu("tanh"), X, device="cpu", fallback=True)
    assert result.device_id == "simd:0"


@pytest.mark.parametrize("declared", [None, ("factor", "offset")])
async def test_an_extra_kernel_declares_its_parameters_too(declared, install_plugin):
    install_plugin("scale", "scale_plugin", "HWRT_API_VERSION = 1")
    calls = []

    class Kernel(hardware.ExtraKernel):
        backend, brick, parameters = "simd", Scale, declared

        def lower(self, node, driver):
            return lambda x, out: calls.append(np.copyto(out, node.brick.reference(x)))

    importlib.import_module("scale_plugin").hwrt_kernels = hardware.hookimpl(lambda: [Kernel()])
    async with hwrt.Runtime() as rt:
        await rt.run(Scale(2, 1), X, device="simd")
    assert bool(calls) == bool(declared)


def test_the_table_of_version_1_names_only_parameters_that_exist():
    for name, known in parameters.API_1_PARAMETERS.items():
        assert set(known) <= {field.name for field in dataclasses.fields(getattr(bricks, name))}
