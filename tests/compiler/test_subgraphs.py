"""What a device that compiles whole subgraphs is given, and how it is checked."""

import subprocess
import sys

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from hwrt.graph import fingerprint, trace
from hwrt.hardware import Accuracy, Claim
from hwrt.observe import parity
from support import eventually, noise
from support.subgraphs import Sdk

X, W = noise(4, 16), noise(16, 16) / 4


def layers(x):
    hidden = bricks.Tanh()(x @ W, name="first")
    hidden = bricks.Sin()(hidden @ W, name="middle")
    return bricks.Sigmoid()(hidden @ W, name="last")


EXPECTED = 1 / (1 + np.exp(-np.sin(np.tanh(X @ W) @ W) @ W))


def has(name):
    return lambda graph: any(node.brick.name == name for node in graph.nodes)


async def test_a_named_device_gets_all_that_it_can_run_however_slow_it_has_been():
    sdk = Sdk(lacks={"Sin"})
    async with sdk.runtime() as rt:
        for _ in range(12):
            sdk.compiled.clear()
            result = await rt.run(layers, X, device="sdk", fallback=True)
            assert sdk.bricks == [["MatMul", "Tanh", "MatMul"], ["MatMul", "Sigmoid"]]
    np.testing.assert_allclose(result.output, EXPECTED, atol=1e-6)


async def test_nodes_are_reordered_into_as_few_subgraphs_as_possible():
    def branches(x):
        return [bricks.Tanh()(bricks.Sin()(bricks.Exp()(x * n))) for n in (1.0, 2.0, 3.0)]

    sdk = Sdk(lacks={"Sin"})
    async with sdk.runtime() as rt:
        outputs = (await rt.run(branches, X, device="sdk", fallback=True)).output
    assert sdk.bricks == [["Multiply", "Exp"] * 3, ["Tanh"] * 3]
    np.testing.assert_allclose(outputs[0], np.tanh(np.sin(np.exp(X))), atol=1e-5)


async def test_a_claim_makes_groups_and_its_reasons_are_shown():
    def claim(graph, runnable):
        return Claim([runnable[:2], runnable[2:5]], {runnable[5]: "it is too small to be worth it"})

    sdk = Sdk(claim=claim)
    async with sdk.runtime() as rt:
        result = await rt.run(layers, X, device="sdk", fallback=True)
        assert sdk.bricks == [["MatMul", "Tanh"], ["MatMul", "Sin", "MatMul"]]
        assert "last: Sigmoid" in str(result.placement) and "too small to be worth" in str(result.placement)
        with pytest.raises(hwrt.UnsupportedError, match="too small to be worth it"):
            await rt.run(layers, X, device="sdk")
    np.testing.assert_allclose(result.output, EXPECTED, atol=1e-6)


async def test_a_claim_holds_for_the_pieces_of_a_fused_node():
    sdk = Sdk(lacks={"ElementwiseChain", "Sin"}, claim=lambda graph, runnable: Claim([runnable]))
    async with sdk.runtime(fusion=True) as rt:
        result = await rt.run(
            lambda x: bricks.Sin()(bricks.Tanh()(x * x) + x), X, device="sdk", fallback=True
        )
    assert sdk.bricks == [["Multiply", "Tanh", "Add"]]
    np.testing.assert_allclose(result.output, np.sin(np.tanh(X * X) + X), atol=1e-6)


async def test_a_claim_that_raises_declines_everything():
    async with Sdk(claim=lambda graph, runnable: 1 / 0).runtime() as rt:
        assert "sdk:0" not in (await rt.run(layers, X, device="sdk", fallback=True)).devices
        with pytest.raises(hwrt.UnsupportedError, match="`claim` failed with ZeroDivisionError"):
            await rt.run(layers, X, device="sdk")


async def test_a_node_that_does_not_compile_is_found_and_runs_elsewhere(caplog):
    sdk = Sdk(rejects=has("Sin"))
    async with sdk.runtime() as rt:
        program = await rt.capture(layers, X, device="sdk", fallback=True)
        result = await rt.run(program, X)
        assert sdk.bricks[-2:] == [["MatMul", "Tanh", "MatMul"], ["MatMul", "Sigmoid"]]
        attempts = sdk.attempts
        await rt.run(program, X)
        assert sdk.attempts == attempts and rt.health()["sdk:0"].state == "healthy"
        with pytest.raises(hwrt.UnsupportedError, match=r"(?s)middle: Sin.*error 42.*fallback=True"):
            await rt.run(layers, X, device="sdk")
    np.testing.assert_allclose(result.output, EXPECTED, atol=1e-6)
    assert "middle: Sin" in caplog.text


async def test_a_subgraph_that_is_too_large_runs_in_parts():
    sdk = Sdk(rejects=lambda graph: len(graph.nodes) > 3)
    async with sdk.runtime() as rt:
        result = await rt.run(layers, X, device="sdk")
    assert result.devices == ("sdk:0",)
    np.testing.assert_allclose(result.output, EXPECTED, atol=1e-6)


async def test_only_constants_that_cannot_change_are_frozen():
    sdk = Sdk()
    async with sdk.runtime() as rt:
        fixed, changing = await rt.put(W, device="sdk"), await rt.put(W, device="sdk")
        await rt.freeze(fixed)
        program = await rt.capture(lambda x: x @ W @ fixed @ changing, X, device="sdk")
        assert (await rt.run(program, X)).output.any()
        assert [value.is_frozen for value in sdk.compiled[0].constants] == [True, True, False]
        await rt.write(changing, np.zeros_like(W))
        assert not (await rt.run(program, X)).output.any()
        with pytest.raises(hwrt.InvalidInputError, match="is frozen"):
            await rt.write(fixed, np.zeros_like(W))
        np.testing.assert_array_equal(await rt.get(fixed), W)


FINGERPRINT = """
from hwrt import Spec, bricks, graph
print(graph.fingerprint(graph.trace(lambda x: bricks.Gelu("tanh")(x * x), [Spec((2, 3))]).graph))
"""


def test_a_fingerprint_follows_from_what_a_graph_computes():
    def of(function, spec=Spec((2, 3)), baked=None):  # noqa: B008
        graph = trace(function, [spec]).graph
        return fingerprint(graph, baked and dict.fromkeys(graph.constants, np.float32(baked)))

    def work(x, approximate="tanh"):
        return bricks.Gelu(approximate)(x * x, name="any name")

    assert of(work) == subprocess.check_output([sys.executable, "-c", FINGERPRINT], text=True).strip()
    assert of(work, Spec((2, 3), ragged="rows")) == of(work, Spec((9, 3), ragged="rows"))
    others = [
        of(work),
        of(lambda x: work(x, "none")),
        of(work, Spec((3, 2))),
        of(work, Spec((2, 3), "float16")),
    ]
    others += [of(lambda x: x * 2.0, baked=each) for each in (None, [2], [3])]
    assert len(set(others)) == len(others)


EVERY_RUN = {"checks": {"shadow_rate": 1.0, "sample_share": 1.0}}


async def run_until_checked(rt, program, monkeypatch, count=2):
    from hwrt.checks.boundary_check import BoundaryCheck

    done, check = [], BoundaryCheck._check

    async def noting(self, *arguments):
        await check(self, *arguments)
        done.append(self)

    async def is_checked():
        await rt.run(program, X)
        return len(done) >= count or rt.health()["sdk:0"].quarantined

    monkeypatch.setattr(BoundaryCheck, "_check", noting)
    await eventually(is_checked)


async def test_a_sound_subgraph_is_checked_without_compiling_again(monkeypatch):
    sdk = Sdk()
    async with sdk.runtime(**EVERY_RUN) as rt:
        await run_until_checked(rt, await rt.capture(layers, X, device="sdk"), monkeypatch)
        assert (sdk.attempts, rt.health()["sdk:0"].quarantined) == (1, ())


def off_in_the_middle(error):
    return lambda node, result: result + error * (node.brick.name == "Sin")


async def test_a_wrong_subgraph_is_quarantined_and_parity_names_its_node(monkeypatch):
    sdk = Sdk(distort=off_in_the_middle(0.01))
    async with sdk.runtime(**EVERY_RUN) as rt:
        program = await rt.capture(layers, X, device="sdk", fallback=True)
        await run_until_checked(rt, program, monkeypatch)
        [quarantine] = rt.health()["sdk:0"].quarantined
        assert "the output of last is off by" in quarantine.reason and sdk.attempts == 1
        result = await rt.run(program, X)
        assert "sdk:0" not in result.devices

        def other(x):
            return bricks.Tanh()(x @ W, name="first")

        other.__name__ = layers.__name__
        assert (await rt.run(other, X, device="sdk")).devices == ("sdk:0",)
        np.testing.assert_allclose(result.output, EXPECTED, atol=1e-6)
    async with sdk.runtime() as rt:
        found = (await parity(rt, layers, X, devices=("sdk", "simd"))).first_divergence()
        assert (found.name, found.verdict) == ("middle", "wrong")


async def test_a_declared_error_is_allowed_and_a_large_one_needs_the_device_to_be_named(monkeypatch):
    sdk = Sdk(distort=off_in_the_middle(0.01), accuracy={"Sin": Accuracy(absolute=0.011)})
    async with sdk.runtime(device={"priority": {"sdk": 5}}, **EVERY_RUN) as rt:
        await run_until_checked(rt, await rt.capture(layers, X, device="sdk"), monkeypatch)
        assert rt.health()["sdk:0"].quarantined == ()
        await rt.run(bricks.Sin().with_assertions(bricks.equiv_scalar()), X, device="sdk")
        assert (await rt.run(bricks.Cos(), X)).device_id == "sdk:0"
        result = await rt.run(bricks.Sin(), X)
        assert result.device_id != "sdk:0" and "declares a lower accuracy" in str(result.placement)


async def test_a_kernel_is_not_held_to_inputs_beyond_what_it_declares():
    sdk = Sdk(
        distort=lambda node, x: np.nan_to_num(x).clip(-10, 10), accuracy={"Abs": Accuracy(largest_input=20)}
    )
    checked = bricks.Abs().with_assertions(bricks.equiv_scalar())
    async with sdk.runtime() as rt:
        for x in ([21.0], [np.nan]):
            await rt.run(checked, x, device="sdk")
        with pytest.raises(hwrt.AssertionFailedError):
            await rt.run(checked, [20.0], device="sdk")


async def test_parity_with_fallback_needs_the_device_to_run_something():
    async with Sdk(lacks={"Tanh", "Cos"}, distort=off_in_the_middle(0.01)).runtime() as rt:
        found = (await parity(rt, layers, X, devices=("sdk", "cpu"), fallback=True)).first_divergence()
        assert (found.name, found.verdict) == ("middle", "wrong")
        with pytest.raises(hwrt.InvalidInputError, match="sdk:0 runs no step"):
            await parity(rt, bricks.Cos(), X, devices=("sdk", "cpu"), fallback=True)


async def test_a_device_on_the_same_processor_stands_by():
    sdk = Sdk()
    async with sdk.runtime("cpu") as rt:
        program = await rt.capture(layers, X)
        for _ in range(50):
            result = await rt.run(program, X)
        assert sdk.attempts == 0 and "stands by" in str(result.placement)


async def test_it_gets_a_trial_once_the_work_has_run_for_long_enough(monkeypatch):
    monkeypatch.setattr("hwrt.scheduling.standby.compile_us", lambda *figures: 100.0)
    sdk = Sdk()
    async with sdk.runtime("cpu") as rt:
        program = await rt.capture(layers, X)

        async def is_tried():
            return "sdk:0" in [(await rt.run(program, X)).device_id for _ in range(200)]

        await eventually(is_tried)
