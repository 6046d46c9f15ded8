"""Faults planted one at a time in a middle layer."""

from dataclasses import replace

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.observe import BrickTracer, parity, trace_model
from hwrt.observe.parity import DRIFT, WHOLE
from support import noise
from support.bricks import Increment
from support.checkpoints import IDS, write_checkpoint
from support.faults import faulty_backend, only_at, scaled, sound


def swap_heads(node, kernel, inputs, outputs):
    kernel()
    outputs[0].values[:, :32] = np.roll(outputs[0].values[:, :32], 16, axis=1)


def other_rope(node, kernel, inputs, outputs):
    outputs[0].values[...] = replace(node.brick, pairs="neighbours").reference(
        *(each.values for each in inputs)
    )


def drop_tail(node, kernel, inputs, outputs):
    kernel()
    outputs[0].values[-1, -3:] = 0


def one_nan(node, kernel, inputs, outputs):
    kernel()
    outputs[0].values[0, 7] = np.nan


def keep_stale_entry(node, kernel, inputs, outputs):
    keys = inputs[2].values
    before = keys[..., 5].copy()
    kernel()
    keys[..., 5] = before


def read_stale_entry(node, kernel, inputs, outputs):
    values = inputs[2].values
    fresh, values[:, :, 5] = values[:, :, 5].copy(), 0
    kernel()
    values[:, :, 5] = fresh


FAULTS = [
    ("layer1_attention", swap_heads),
    ("layer1_rope_k", other_rope),
    ("layer1_ffn_norm", scaled(1.05)),
    ("layer1_o_proj", scaled(1.05)),
    ("layer1_ffn", scaled(1.05)),
    ("layer1_ffn", drop_tail),
    ("layer1_qkv", one_nan),
    ("layer1_store_kv", keep_stale_entry),
    ("layer1_attention", read_stale_entry),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), num_hidden_layers=3)


async def compared(folder, plant, devices, weights):
    async with hwrt.Runtime(backends=[faulty_backend(plant)]) as rt:
        models = [
            await hwrt.llm.load(rt, folder, device=each, weights=weights, context=64) for each in devices
        ]
        return BrickTracer.compare(*[await trace_model(rt, model, IDS[:36], 1) for model in models], DRIFT)


@pytest.mark.sample(6)
@pytest.mark.parametrize("weights", ["float32", "q8_0"])
@pytest.mark.parametrize(("step", "plant"), FAULTS, ids=lambda each: getattr(each, "__name__", each))
async def test_parity_names_exactly_the_step(folder, step, plant, weights):
    comparison = await compared(folder, only_at(step, plant), ("cpu", "faulty"), weights)
    first = comparison.first_divergence()
    assert (first.name, first.position, first.verdict, first.wrong_on) == (step, 0, "wrong", ("faulty:0",))
    assert {diff.name for diff in comparison.diffs if diff.verdict == "wrong"} == {step}


@pytest.mark.sample(3)
@pytest.mark.parametrize("weights", ["float32", "bfloat16", "q8_0"])
async def test_two_sound_devices_match(folder, weights):
    comparison = await compared(folder, sound, ("cpu", "simd"), weights)
    assert (comparison.first_divergence(), comparison.steps) == (None, 2 * (3 * 11 + 6) + 1)
    assert comparison.min_cosine > 0.99


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
async def test_a_mask_does_not_hide_a_fault_in_the_other_values(masked):
    mask = np.where(np.eye(8), masked, 0).astype(np.float32)

    def off(node, kernel, inputs, outputs):
        kernel()
        outputs[0].values[mask == 0] *= 1.05

    async with hwrt.Runtime(backends=[faulty_backend(only_at("Add", off))]) as rt:
        comparison = await parity(
            rt, lambda x: bricks.Softmax()(x + mask), noise(8, 8), devices=["cpu", "faulty"]
        )
    assert (comparison.first_divergence().name, comparison.first_divergence().verdict) == ("Add", "wrong")


async def test_what_cannot_be_compared_is_refused_and_a_nan_is_no_drift(rt, folder):
    with pytest.raises(hwrt.InvalidInputError, match="writes in place"):
        await parity(rt, Increment(), await rt.zeros([1], device="simd"), devices=["simd", "simd"])
    model = await hwrt.llm.load(rt, folder, context=64)
    with pytest.raises(hwrt.InvalidInputError, match="different work"):
        BrickTracer.compare(await trace_model(rt, model, IDS[:3]), await trace_model(rt, model, IDS[1:4]))
    assert (await parity(rt, bricks.Log(), [-1.0], devices=["cpu", "simd"])).diffs[0].verdict == "unknown"


async def test_a_step_that_only_magnifies_rounding_inherits_drift():
    def function(x):
        return bricks.Sin()(bricks.Exp()(x, name="rounded") * 1e7, name="touchy")

    async with hwrt.Runtime(backends=[faulty_backend(only_at("rounded", scaled(1 + 3e-7)))]) as rt:
        first = (await parity(rt, function, noise(500), devices=["simd", "faulty"])).first_divergence()
    assert (first.name, first.verdict, first.wrong_on) == ("touchy", "drift", ())


async def test_a_fault_that_shows_only_when_the_program_runs_whole_is_found():
    backend = faulty_backend(sound)

    def link(self, graph, constants):
        is_fused = len(graph.nodes) > len(graph.outputs)
        nodes = [replace(node, brick=bricks.Tanh()) if is_fused else node for node in graph.nodes]
        return super(backend._driver, self).link(replace(graph, nodes=tuple(nodes)), constants)

    backend._driver.link = link
    async with hwrt.Runtime(hwrt.Config(fusion=False), backends=[backend]) as rt:
        comparison = await parity(rt, lambda x: bricks.Silu()(-x), noise(50), devices=["simd", "faulty"])
    assert [(diff.name, diff.wrong_on) for diff in comparison.diffs] == [(WHOLE, ("faulty:0",))]
