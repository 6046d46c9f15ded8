import json
import os
import subprocess
import sys

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.testing import DeviceConformance, Target
from support import noise, oracle
from support.checkpoints import IDS, KINDS, write_checkpoint
from support.integer_faults import assert_undefined_integers_are_refused

pytestmark = pytest.mark.usefixtures("opencl")


def command(*arguments, **variables):
    line = [sys.executable, "-m", "hwrt", *arguments, "--json"]
    return json.loads(subprocess.check_output(line, env=os.environ | variables))


async def test_it_holds_tensors_in_memory_of_its_own(rt):
    device, rows = rt.device("opencl"), hwrt.convert(noise(4, 64), "q4_0")
    tensor = await rt.zeros((6, 64), "q4_0", device="opencl")
    await rt.write(tensor, rows, at=1)
    assert (await rt.get(tensor)).tobytes() == bytes(36) + rows.tobytes() + bytes(36)
    assert (tensor.memory.memory_type, device.status().memory_usage.used) == ("local", 6 * 36)
    with pytest.raises(hwrt.OutOfMemoryError):
        await rt.zeros([device.capabilities.memory_size + 1], "uint8", device="opencl")


async def test_config_chooses_among_platforms_and_kinds(rt):
    found = rt.device("opencl")
    platform = found.capabilities.name.rpartition("(")[2][:5].swapcase()
    chosen = {"platform": platform, "kind": str(found.hardware_type)}
    async with hwrt.Runtime(hwrt.Config(backends={"opencl": chosen})) as same:
        assert same.device("opencl").hardware_type == found.hardware_type
    async with hwrt.Runtime(hwrt.Config(backends={"opencl": {"platform": "abacus"}})) as none:
        with pytest.raises(hwrt.DeviceUnavailableError, match=r"left out by backends\.opencl\.platform"):
            none.device("opencl")


@pytest.mark.parametrize(
    ("code", "kind", "state"),
    [
        ("MEM_OBJECT_ALLOCATION_FAILURE", hwrt.OutOfMemoryError, "healthy"),
        ("INVALID_COMMAND_QUEUE", hwrt.DeviceLostError, "lost"),
    ],
)
async def test_a_drivers_failures_get_hwrts_types(rt, monkeypatch, code, kind, state):
    from hwrt_opencl.device import cl

    def fail(*arguments):
        raise cl.RuntimeError(cl._cl._ErrorRecord("clEnqueueFillBuffer", getattr(cl.status_code, code), ""))

    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_fill_buffer", fail)
        with pytest.raises(kind):
            await rt.zeros([4], device="opencl")
    assert rt.health()["opencl:0"].state == state
    await rt.device("opencl:0").reset()
    assert await rt.get(await rt.put([3], device="opencl")) == [3]


@pytest.mark.slow
def test_without_a_driver_it_says_what_to_install(tmp_path):
    rows = command("devices", OCL_ICD_VENDORS=str(tmp_path), HOME=os.devnull)
    assert "no OpenCL driver was found" in {row["id"]: row["reason"] for row in rows}["opencl"]


@pytest.mark.slow
class TestOpenCl(DeviceConformance):
    @pytest.fixture
    def hwrt_target(self):
        return Target("opencl", cases=12)


@pytest.mark.slow
async def test_an_index_out_of_range_is_refused_and_the_next_run_is_sound(rt):
    table = noise(3, 4)
    keys, values = [await rt.zeros((2, 1, 4, 4), device="opencl") for _ in range(2)]
    program = await rt.capture(lambda at: bricks.Embedding()(at, table, name="rows"), [0], device="opencl")
    for index in (3, -1, 2**40):
        with pytest.raises(hwrt.InvalidInputError, match=f"rows: index {index} is out of range for size 3"):
            await rt.run(program, [index])
    np.testing.assert_array_equal((await rt.run(program, [2])).output, table[2:])
    row = table[:1]
    for position, sequence, page in ((4, 0, 0), (-1, 0, 0), (0, 1, 0), (0, 0, 2), (0, 0, -1)):
        for brick, rows in ((bricks.StoreKv(), [row, row]), (bricks.PagedAttention(), [row])):
            with pytest.raises(hwrt.InvalidInputError, match="out of range"):
                await rt.run(brick, *rows, keys, values, [position], [sequence], [[page]], device="opencl")
    assert not (await rt.get(keys)).any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "odd widths", "granitemoe", "qwen3_moe"])
async def test_each_architecture_gives_what_transformers_gives(rt, tmp_path, kind):
    model = await hwrt.llm.load(rt, write_checkpoint(tmp_path, **KINDS[kind]), device="opencl")
    assert oracle.distance((await model.score(IDS)).logprobs, oracle.recorded()[kind]) <= 2e-3


@pytest.mark.slow
async def test_the_135m_model_runs_wholly_on_the_device_and_agrees_with_transformers(rt):
    model = await hwrt.llm.load(rt, oracle.folder_of(oracle.SMALL), device="opencl", context=256)
    answer = await model.generate(oracle.CHAT, max_tokens=8)
    assert answer.tokens == oracle.recorded()[oracle.SMALL]["answer"][:8]
    assert {tensor.device_id for tensor in rt.live_tensors()} == {"opencl:0"}
    assert [each.device_id for each in rt.devices if (await each.metrics()).operations_done] == ["opencl:0"]


@pytest.mark.exhaustive
def test_parity_finds_it_equivalent_to_simd_on_the_135m_model():
    folder = str(oracle.folder_of(oracle.SMALL))
    report = command("parity", folder, "The capital of France is", "--device=opencl", "--against=simd")
    assert report["equivalent"]
    assert report["min_cosine"] > 0.9999


@pytest.mark.slow
async def test_values_without_an_integer_result_are_refused(rt):
    await assert_undefined_integers_are_refused(rt, "opencl")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "slow_tier"), [("gpu", "cpu:0"), pytest.param("cpu", "disk", marks=pytest.mark.exhaustive)]
)
async def test_a_mixture_runs_with_some_of_its_experts_within_a_limit(tmp_path, monkeypatch, kind, slow_tier):
    monkeypatch.setattr("hwrt_opencl.driver._type_of", lambda device: hwrt.hardware.HardwareType(kind))
    folder = write_checkpoint(
        tmp_path, **KINDS["granitemoe"] | {"num_local_experts": 24, "num_hidden_layers": 4}
    )
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"opencl": 4 << 20}})) as rt:
        answers = []
        for device in ("cpu", "opencl"):
            model = await hwrt.llm.load(rt, folder, device=device, context=256)
            answers.append(await model.generate(IDS[:20], max_tokens=6, ignore_eos=True))
        np.testing.assert_allclose(answers[1].logprobs, answers[0].logprobs, atol=0.002)
        experts = model.activity().experts
        assert experts.slow_tier == slow_tier and experts.decode.hits and experts.decode.misses
