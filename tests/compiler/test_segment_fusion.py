"""A device that declares `fuses` links fused nodes, while users go on seeing the nodes that they named."""

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks, hardware, observe
from support import noise

NORM, GATE, UP, DOWN, X = noise(16) + 1, noise(24, 16), noise(24, 16, seed=1), noise(16, 24), noise(3, 16)
NAMES = ["norm", "gate", "down", "residual"]
FUSED = [("gate", "FusedProjection"), ("down", "FusedProjection")]
APART = list(zip(NAMES, ["RmsNorm", "GatedLinear", "Linear", "Add"], strict=True))
CONFIG = {"checks": {"assertions": "off", "shadow_rate": 0}, "scheduler": {"measure": False}}


def block(x):
    inner = bricks.GatedLinear()(bricks.RmsNorm()(x, NORM, name="norm"), GATE, UP, name="gate")
    return bricks.Add()(x, bricks.Linear()(inner, DOWN, name="down"), name="residual")


def expected():
    normed = X / np.sqrt(np.mean(X * X, -1, keepdims=True) + 1e-5) * NORM
    gates = normed @ GATE.T
    return X + gates / (1 + np.exp(-gates)) * (normed @ UP.T) @ DOWN.T


def backend(ran, features=("fuses",), declines=lambda node: False, wrong=None):
    """A backend with a kernel for every brick, which notes in `ran` each node that it runs."""

    class Fusing(hardware.Driver):
        operations = ("RmsNorm", "GatedLinear", "Linear", "Add", "FusedProjection")
        capabilities = hardware.HardwareCapabilities(
            "It fuses",
            features=frozenset(features),
            parameters={"FusedProjection": frozenset({"projection", "eps", "adds_residual"})},
        )

        def supports(self, node):
            return "it declines" if declines(node) else None

        def allocate(self, spec):
            return np.zeros(spec.shape, spec.dtype.storage)

        def write(self, buffer, array, at):
            buffer[at : at + len(array)] = array

        def read(self, buffer):
            return buffer.copy()

        def lower(self, node):
            def kernel(*buffers):
                ran.append((node.name, node.brick.name))
                inputs, outputs = buffers[: len(node.inputs)], buffers[len(node.inputs) :]
                is_wrong = wrong in (node.brick.name, *(piece.brick.name for piece in node.pieces))
                for output, result in zip(outputs, node.brick.evaluate(*inputs), strict=True):
                    output[...] = result * (1 + is_wrong)

            return kernel

    return hardware.DriverBackend("fusing", "1", Fusing)


async def nodes_run(function, *inputs, settings=(), **options):
    ran = []
    async with hwrt.Runtime(
        hwrt.Config(**CONFIG, **dict(settings)), backends=[backend(ran, **options)]
    ) as rt:
        output = (await rt.run(function, *inputs, device="fusing")).output
    return ran, output


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({}, FUSED),
        ({"features": ()}, APART),
        ({"settings": {"fusion": False}}, APART),
        ({"declines": lambda node: getattr(node.brick, "adds_residual", False)}, [FUSED[0], *APART[2:]]),
    ],
)
async def test_a_device_gets_the_fused_nodes_that_it_claims(options, nodes):
    ran, output = await nodes_run(block, X, **options)
    assert ran == nodes
    np.testing.assert_allclose(output, expected(), rtol=1e-4, atol=1e-4)


async def test_one_product_takes_in_both_its_norm_and_its_residual_but_no_second_sum():
    def function(x):
        projected = bricks.Linear()(bricks.RmsNorm()(x, NORM), GATE[:16], name="product")
        return bricks.Add()(bricks.Add()(projected, x, name="first"), x, name="second")

    assert (await nodes_run(function, X))[0] == [("product", "FusedProjection"), ("second", "Add")]


async def test_several_outputs_share_a_norm_and_take_no_residual():
    def function(x):
        q, k, v = bricks.QkvProjection()(bricks.RmsNorm()(x, NORM), GATE[:16], GATE, UP, name="qkv")
        return bricks.Add()(q, x, name="sum"), k, v

    assert (await nodes_run(function, X))[0] == [("qkv", "FusedProjection"), ("sum", "Add")]


async def test_a_value_that_something_else_needs_and_a_sum_that_broadcasts_stay():
    def function(x):
        normed = bricks.RmsNorm()(x, NORM, name="norm")
        return normed, bricks.Add()(bricks.Linear()(normed, GATE, name="product"), UP[:, 0], name="sum")

    assert [name for name, _ in (await nodes_run(function, X))[0]] == ["norm", "product", "sum"]


async def test_traces_and_profiles_have_every_named_node():
    ran = []
    async with hwrt.Runtime(hwrt.Config(**CONFIG), backends=[backend(ran)]) as rt:
        program = await rt.capture(block, X, device="fusing")
        with program.attach(tracer := observe.BrickTracer(check=True)):
            await rt.run(program, X)
        assert [(event.name, event.fault) for event in tracer.events] == [(name, None) for name in NAMES]
        assert ran == APART

        ran.clear()
        with program.attach(profile := observe.Profile()):
            await rt.run(program, X)
        timed = [(step.name, step.measured_us > 0) for step in profile.steps]
        assert timed == list(zip(NAMES, [False, True, True, False], strict=True))
        assert ran == FUSED


async def test_a_node_with_an_assertion_is_checked_by_itself():
    def function(x):
        product = bricks.Linear().with_assertions(bricks.bounds(0, 1))(x, GATE[:16], name="product")
        return bricks.Add()(x, product, name="sum")

    async with hwrt.Runtime(backends=[backend([])]) as rt:
        with pytest.raises(hwrt.AssertionFailedError, match="product"):
            await rt.run(function, X, device="fusing")


async def test_a_quarantined_brick_is_not_run_inside_a_fused_one(tmp_path):
    ran, config = [], hwrt.Config(cache_dir=tmp_path, checks={"assertions": "off", "shadow_rate": 1})
    async with hwrt.Runtime(config, backends=[backend(ran, wrong="RmsNorm")]) as rt:
        program = await rt.capture(block, X, device="fusing", fallback=True)
        with anyio.fail_after(30):
            while not (quarantined := rt.health()["fusing:0"].quarantined):
                await rt.run(program, X)
                await anyio.sleep(0.001)
        ran.clear()
        output = (await rt.run(program, X)).output
    assert [each.brick for each in quarantined] == ["RmsNorm"]
    np.testing.assert_allclose(output, expected(), rtol=1e-4, atol=1e-4)
    assert not {FUSED[0], APART[0]} & set(ran)
