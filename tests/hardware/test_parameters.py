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
from hwrt_simd.driver import SimdDriver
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


ROWS = [np.zeros(3, int), np.zeros(3, int), np.zeros((1, 1), int)]
KEYS, VALUES, SHORT_VALUES = noise(1, 1, 8, 16), noise(1, 1, 16, 8), noise(1, 1, 16, 4)
WEIGHT, STACK, EXPERTS = noise(8, 8), noise(2, 8, 8), np.zeros((3, 1), int)
LATER_FEATURES = [
    (bricks.GatedLinear(), "biases", [X, WEIGHT, WEIGHT, X[0], X[0]]),
    (bricks.GatedFeedForward(), "biases", [X, *[WEIGHT] * 3, *X]),
    (bricks.QkvProjection(), "biases", [X, *[WEIGHT] * 3, *X]),
    (bricks.ExpertGatedLinear(), "biases", [X, EXPERTS, STACK, STACK, X[:2], X[:2]]),
    (bricks.ExpertLinear(), "biases", [X[:, None], EXPERTS, X[:, :1], STACK, X[:2]]),
    (bricks.ExpertFeedForward(), "biases", [X, EXPERTS, X[:, :1], *[STACK] * 3, *[X[:2]] * 3]),
    (bricks.TopKRouter(2), "scores", [X, X]),
    (bricks.StoreKv(), "value_dim", [X, X[:, :4], KEYS, SHORT_VALUES, *ROWS]),
    (bricks.PagedAttention(), "value_dim", [X, KEYS, SHORT_VALUES, *ROWS]),
    (bricks.PagedAttention(), "sinks", [X, KEYS, VALUES, *ROWS, noise(1)]),
    (bricks.RaggedAttention(2), "kv_heads", [X, X[:, :4], X[:, :4], ROWS[0]]),
]


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize(
    ("brick", "feature", "inputs"), LATER_FEATURES, ids=[f"{b.name}.{f}" for b, f, _ in LATER_FEATURES]
)
async def test_a_backend_gets_a_later_feature_only_if_it_declares_it(brick, feature, inputs, is_declared):
    class Eager(SimdDriver):
        """It says yes to any node of the brick, as a backend that was written before the feature does."""

        def __init__(self, config):
            super().__init__(config)
            declared = {brick.name: {feature, *vars(brick)}} if is_declared else {}
            self.capabilities = dataclasses.replace(
                self.capabilities, features=frozenset(), parameters=declared
            )

        def supports(self, node):
            return None if node.brick == brick else "it has one kernel"

    async with hwrt.Runtime(backends=[hardware.DriverBackend("eager", "1", Eager)]) as rt:
        tensors = [await rt.put(each, device="eager") for each in inputs]
        if is_declared:
            assert (await rt.run(brick, *tensors, device="eager")).devices == ("eager:0",)
        else:
            assert (
                parameters.unhandled_parameter(brick, {}, [x.spec for x in tensors])
                == f"{brick.name}.{feature}"
            )
            with pytest.raises(hwrt.UnsupportedError):
                await rt.run(brick, *tensors, device="eager")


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
