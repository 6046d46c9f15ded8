"""Graphs and models that span devices."""

import functools

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from hwrt.graph.segments import split
from hwrt.graph.tracing import trace
from hwrt.hardware import Limits
from hwrt.scheduling.partition import PartitionTarget, partition
from support import noise, used
from support.bricks import Cube
from support.checkpoints import IDS, write_checkpoint

GPU = PartitionTarget(
    "gpu", lambda node: "no" if node.brick.name == "Cube" else None, Limits(1e13, 1e12, 1e12, 1e10)
)
CPU = PartitionTarget("cpu", lambda node: None, Limits(1e11, 2e10, 1e10, borrows=True))


def segments(function, spec):
    graph = trace(function, [spec]).graph
    return [
        (id, [node.brick.name for node in part.nodes])
        for id, part in split(graph, partition(graph, [GPU, CPU], {}).placed)
    ]


def test_a_cheap_node_between_two_that_the_fast_device_lacks_is_not_worth_the_journey():
    def function(x):
        return Cube()(bricks.Relu()(Cube()(x @ x))) @ x

    assert segments(function, Spec((2048, 2048))) == [
        ("gpu", ["MatMul"]),
        ("cpu", ["Cube", "Relu", "Cube"]),
        ("gpu", ["MatMul"]),
    ]
    assert [id for id, _ in segments(function, Spec((16, 16)))] == ["cpu"]


def test_the_cut_falls_where_the_least_crosses():
    def function(x):
        return Cube()(bricks.Sum(axis=0)(bricks.Relu()(x @ x)))

    assert segments(function, Spec((2048, 2048))) == [("gpu", ["MatMul", "Relu", "Sum"]), ("cpu", ["Cube"])]


@pytest.mark.parametrize("count", [2, 3, 6])
def test_devices_that_are_alike_are_filled_in_turn(count):
    weights = [Spec((256, 256)) for _ in range(6)]
    graph = trace(lambda x: functools.reduce(bricks.MatMul(), weights, x), [Spec((1, 256))]).graph
    room = 6 // count * weights[0].nbytes + 10_000
    shares = [CPU._replace(id=str(n), free=room) for n in range(count)]
    assert [id for id, _ in partition(graph, shares, {}).placed] == [str(n * count // 6) for n in range(6)]
    with pytest.raises(hwrt.OutOfMemoryError):
        partition(graph, [*shares[1:], CPU._replace(free=10_000)], {})


@pytest.mark.parametrize("mode", ["adaptive", "fixed"])
async def test_a_program_too_large_for_the_preferred_device_spills_to_the_next(mode):
    weights, x = [noise(256, 256, seed=seed) / 16 for seed in range(6)], noise(2, 256)
    limit = 4 * weights[0].nbytes

    def layers(x):
        for weight in weights:
            x = x @ weight
        return x

    async with hwrt.Runtime(
        hwrt.Config(
            device={"prefer": ["cpu", "simd"], "memory_limit": {"cpu": limit}}, scheduler={"mode": mode}
        )
    ) as rt:
        program = await rt.capture(layers, x)
        for rows in (2, 1, 2):
            result = await rt.run(program, x[:rows])
            assert result.devices == ("cpu:0", "simd:0")
        assert limit / 2 < used(rt, "cpu") <= limit
        assert sum(each.size for each in rt.live_tensors()) == sum(each.nbytes for each in weights)
    np.testing.assert_allclose(result.output, layers(x), atol=1e-4)


async def test_a_new_shape_does_not_count_the_weights_again():
    weight = noise(256, 256)
    async with hwrt.Runtime(
        hwrt.Config(device={"prefer": "cpu", "memory_limit": {"cpu": weight.nbytes * 3 // 2}})
    ) as rt:
        program = await rt.capture(lambda x: x @ weight + x, noise(1, 256))
        assert (await rt.run(program, noise(2, 256))).devices == ("cpu:0",)


@pytest.mark.sample(2)
@pytest.mark.parametrize("options", ["config", "call"])
async def test_a_model_too_large_for_the_preferred_device_puts_the_layers_that_fit_there(tmp_path, options):
    folder = write_checkpoint(tmp_path, num_hidden_layers=12, hidden_size=128, intermediate_size=512)
    async with hwrt.Runtime() as rt:
        whole = await hwrt.llm.load(rt, folder, context=128)
        expected, limit = await whole.score(IDS), used(rt, "cpu") * 6 // 10

    order = ["cpu", "simd"]
    config = hwrt.Config(device={"memory_limit": {"cpu": limit}, "prefer": order * (options == "config")})
    async with hwrt.Runtime(config) as rt:
        with pytest.raises(hwrt.OutOfMemoryError):
            await hwrt.llm.load(rt, folder, context=128, device="cpu")
        model = await hwrt.llm.load(rt, folder, context=128, device=order if options == "call" else None)
        assert model.devices == ("cpu:0", "simd:0")
        assert "it takes what fits" in model.placement.reasons[0]
        with model.program.attach(profile := hwrt.observe.Profile()):
            assert (await model.score(IDS)).logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        homes = [step.device_id for step in profile.steps]
        assert homes == sorted(homes)
        assert 0.2 < homes.count("cpu:0") / len(homes) < 0.7
        assert not [
            each for each in rt.live_tensors() if each.made_at.startswith("a copy") and each.size > 1000
        ]


async def test_a_named_device_is_not_chosen_anew_for_each_call_while_another_is_short_of_room():
    weight, x = noise(256, 256), noise(1, 256)
    config = hwrt.Config(device={"memory_limit": {"simd": 2 * weight.nbytes}}, scheduler={"learn": False})
    async with hwrt.Runtime(config) as rt:
        tensor = await rt.put(weight, device="cpu")
        program = await rt.capture(lambda x: x @ tensor, x, device="cpu")
        *_, earlier, later = [(await rt.run(program, x)).placement for _ in range(4)]
    assert later is earlier


async def test_a_call_that_names_its_device_does_not_wait_for_what_the_others_could_do(rt, monkeypatch):
    def function(x):
        for _ in range(20):
            x = Cube()(x + x)
        return x

    asked, x = [], np.zeros(4, np.float32)
    cpu = rt.device("cpu")
    monkeypatch.setattr(cpu, "supports", lambda node, ask=cpu.supports: asked.append(node) or ask(node))
    program = await rt.capture(function, x, device="simd")
    assert (await rt.run(program, x)).devices == ("simd:0",)
    assert [node.brick.name for node in asked] == ["Add", "Cube"]
    assert "(and 19 more)" in str(await rt.place(program, x, device=["simd", "cpu"]))


def test_a_recurrent_layer_is_unrolled_only_if_no_device_has_it():
    lacking = GPU._replace(supports=lambda node: "no kernel" if node.brick.name == "Rnn" else None)
    graph = trace(bricks.Rnn(), [Spec((9, 512, 512)), Spec((1, 512, 512)), Spec((1, 512, 512))]).graph
    assert [(id, node.brick.name) for id, node in partition(graph, [lacking, CPU], {}).placed] == [
        ("cpu", "Rnn")
    ]
    assert [node.brick.name for _, node in partition(graph, [lacking], {}).placed].count("Tanh") == 9


async def test_placing_a_recurrent_layer_does_not_unroll_it_for_a_device_that_nobody_named(rt, monkeypatch):
    monkeypatch.setattr(bricks.Gru, "expand", lambda *inputs: pytest.fail("it was unrolled"))
    refuse = lambda node: "no kernel" if node.brick.name == "Gru" else None  # noqa: E731
    monkeypatch.setattr(rt.device("simd"), "supports", refuse)
    result = await rt.run(
        lambda x, w, r: bricks.Gru()(x, w, r)[0] + 1, noise(9, 1, 4), *[noise(1, 12, 4)] * 2
    )
    assert result.output.shape == (9, 1, 4)
