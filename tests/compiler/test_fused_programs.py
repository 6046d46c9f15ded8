"""Fusion changes how fast a program is, and nothing else that its user can count on."""

from dataclasses import dataclass

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks, hardware
from hwrt.bricks.assertions import Evidence
from hwrt.checks import reproducer
from hwrt.observe import BrickTracer
from hwrt.testing.cases import case
from support import noise, used

X, W, B = noise(6, 16), noise(16, 8), noise(8)
EXPECTED = np.maximum(X @ W + B, 0)


def layer(x):
    return bricks.Relu()(x @ W + B)


async def steps_of(rt, function, *inputs, **placement):
    program = await rt.capture(function, *inputs, **placement)
    with program.attach(tracer := BrickTracer(check=True)):
        result = await rt.run(program, *inputs)
    assert not any(event.fault for event in tracer.events)
    return result, [event.name for event in tracer.events]


def backend_with(*names):
    class Few(hardware.Driver):
        operations = names
        capabilities = hardware.HardwareCapabilities("A few bricks")

        def supports(self, node):
            return None if node.brick.name in names else "it has no kernel for this brick"

        def allocate(self, spec):
            return np.zeros(spec.shape, spec.dtype.storage)

        def write(self, buffer, array, at):
            buffer[slice(at, at + len(array)) if array.ndim else ()] = array

        def read(self, buffer):
            return buffer.copy()

        def lower(self, node):
            return lambda *buffers: np.copyto(buffers[-1], node.brick.reference(*buffers[:-1]))

    return hardware.DriverBackend("few", "1", Few)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, ["Relu"]),
        ({"fusion": False}, ["MatMul", "Add", "Relu"]),
        ({"device": {"rules": [{"bricks": ["matmul"], "use": ["cpu"]}]}}, ["MatMul", "Relu"]),
    ],
)
async def test_config_decides_what_may_be_fused(settings, steps):
    async with hwrt.Runtime(hwrt.Config(**settings)) as rt:
        result, found = await steps_of(rt, layer, X, device="cpu")
    assert found == steps
    np.testing.assert_allclose(result.output, EXPECTED, atol=1e-5)


@pytest.mark.parametrize("names", [("MatMul", "Add", "Relu"), ("Linear", "Relu")])
async def test_a_device_without_the_fused_brick_runs_its_parts(names):
    async with hwrt.Runtime(backends=[backend_with(*names)]) as rt:
        program = await rt.capture(layer, X, device="few")
        np.testing.assert_allclose((await rt.run(program, X)).output, EXPECTED, atol=1e-5)
        assert sum(each.spec.size for each in rt.live_tensors()) == W.size + B.size
        assert (await steps_of(rt, layer, X, device="few"))[1] == ["Relu"]


async def test_a_device_keeps_the_pieces_that_it_can_run_and_the_rest_are_named_as_written():
    async with hwrt.Runtime(backends=[backend_with("MatMul", "Add")]) as rt:
        with pytest.raises(hwrt.UnsupportedError, match=r"Relu: Relu\(float32\[6, 8\]\)") as refusal:
            await rt.run(layer, X, device="few")
        assert "Linear" not in str(refusal.value)
        result = await rt.run(layer, X, device="few", fallback=True)
    assert "few:0" in result.devices
    np.testing.assert_allclose(result.output, EXPECTED, atol=1e-5)


async def test_all_shapes_share_one_copy_of_folded_weights(rt):
    filters, statistics = noise(64, 64, 3, 3), np.abs(noise(4, 64))

    def block(x):
        return bricks.BatchNorm()(bricks.Conv2d()(x, filters) * 2, *statistics)

    program = await rt.capture(block, noise(1, 64, 3, 3), device="simd")
    before = used(rt, "simd")
    for size in (4, 5, 6):
        await rt.run(program, noise(1, 64, size, size))
    assert used(rt, "simd") - before < filters.nbytes / 2


async def test_a_fused_program_takes_any_count_of_ragged_rows(rt):
    def function(x):
        return bricks.Tanh()(layer(x) * 2 - 1)

    program = await rt.capture(function, Spec((6, 16), ragged="rows"), device="cpu")
    for rows in (6, 1, 0):
        found = (await rt.run(program, X[:rows])).output
        np.testing.assert_allclose(found, np.tanh(EXPECTED[:rows] * 2 - 1), atol=1e-4)


@dataclass(frozen=True)
class Zero(bricks.Brick):
    writes = (0,)

    def infer(self, x):
        return ()

    def reference(self, x):
        x[...] = 0


async def test_no_read_is_moved_past_a_write(rt):
    def function(x):
        doubled = x * 2
        Zero()(x)
        return doubled + 1

    result = await rt.run(function, await rt.put(X, device="simd"), device="simd")
    np.testing.assert_array_equal(result.output, X * 2 + 1)


@pytest.mark.parametrize("name", ["FusedLinear", "FusedConv2d", "FusedProjection", "ElementwiseChain"])
def test_a_reproducer_holds_the_bricks_inside_a_fused_one(name, tmp_path):
    for number in range(10):
        brick = case(name, number).brick
        path = reproducer.save(tmp_path, "cpu:0", Evidence(brick, (X,), ()), "a test")
        assert reproducer.load(path).brick == brick
