import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.hardware import HardwareCapabilities, HardwareType, OperationRequirements, Survey
from hwrt.scheduling.placement import place
from hwrt.scheduling.scheduler import device_request
from hwrt.scheduling.settings import DeviceSettings
from hwrt.scheduling.state import Candidate, SchedulerState
from support import noise
from support.bricks import Cube, MultiplyAdd

DEVICES = [
    Candidate("slow:0", HardwareType.CPU, HardwareCapabilities("", compute_units=64)),
    Candidate("fast:0", HardwareType.CPU, HardwareCapabilities("", features=frozenset({"compiled"}))),
    Candidate("gpu:0", HardwareType.GPU, HardwareCapabilities("")),
    Candidate("gpu:1", HardwareType.GPU, HardwareCapabilities("")),
]
NO_GPU = {"gpu:0": ("a node",), "gpu:1": ("a node",)}


def decide(settings=None, refusals=None, resident=None, needs=None, device=None, fallback=False):
    survey = Survey("work", refusals or {}, resident or {}, needs or OperationRequirements())
    return place(
        survey,
        SchedulerState(DEVICES, DeviceSettings(**settings or {}), {"npu": "its driver is missing"}, "a.toml"),
        device_request(device, fallback),
    )


@pytest.mark.parametrize(
    ("case", "devices", "reason", "fell_back"),
    [
        ({}, ["gpu:0"], "comes first among equals", False),
        ({"refusals": NO_GPU}, ["fast:0"], "fastest kind", False),
        ({"resident": {"slow:0": 9, "gpu:1": 8}}, ["slow:0"], "most of the data", False),
        ({"resident": {"gpu:1": 8}, "device": "gpu"}, ["gpu:1"], "asked for", False),
        ({"needs": OperationRequirements(compute_units=8)}, ["slow:0"], "alone", False),
        (
            {"settings": {"prefer": ["npu", "slow"]}, "resident": {"gpu:0": 1}},
            ["slow:0"],
            "preferred by a.toml",
            False,
        ),
        ({"settings": {"prefer": ["gpu"]}, "refusals": NO_GPU}, ["fast:0"], "fastest kind", True),
        (
            {"settings": {"prefer": ["gpu", "slow"], "required": True}, "refusals": NO_GPU},
            ["slow:0"],
            "required",
            True,
        ),
        (
            {"settings": {"prefer": ["gpu"], "required": True}, "device": "slow:0"},
            ["slow:0"],
            "asked for",
            False,
        ),
        ({"device": "npu", "fallback": True}, ["gpu:0"], "among equals", True),
        (
            {"device": "gpu:1", "fallback": True, "refusals": NO_GPU},
            ["gpu:1", "gpu:0", "fast:0", "slow:0"],
            "takes all that it can",
            True,
        ),
    ],
)
def test_placement_gives_its_choice_with_a_reason(case, devices, reason, fell_back):
    placement = decide(**case)
    assert (list(placement.devices), placement.fell_back) == (devices, fell_back)
    assert reason in placement.reasons[0]


def test_each_loser_is_told_why():
    assert decide(refusals={"gpu:0": ("x", "y")}).reasons[1:] == (
        "fast:0: it is a slower kind of device",
        "slow:0: it is a slower kind of device",
        "gpu:0: it cannot run x (and 1 more)",
    )


def test_a_required_device_is_strict():
    with pytest.raises(hwrt.DeviceUnavailableError) as caught:
        decide({"prefer": ["npu"], "required": True})
    assert (
        str(caught.value)
        == "npu was required by a.toml, but its driver is missing. Available: slow:0, fast:0, gpu:0, gpu:1."
    )
    with pytest.raises(hwrt.UnsupportedError, match="a node"):
        decide({"prefer": ["gpu:0"], "required": True}, NO_GPU)


async def test_work_goes_whole_to_the_fastest_device_that_can_run_it(rt):
    x = noise(4)
    assert (await rt.run(MultiplyAdd(), x, x, x)).devices == ("cpu:0",)
    assert (await rt.run(lambda x: Cube()(bricks.Silu()(x)), x)).devices == ("simd:0",)
    assert (await rt.run(bricks.Silu(), await rt.put(x, device="simd"))).devices == ("simd:0",)


async def test_a_fallback_is_logged_once(rt, caplog):
    for size in (3, 3, 4):
        assert (await rt.run(Cube(), noise(size), device="cpu", fallback=True)).device_id == "simd:0"
    [message] = caplog.messages
    assert "Cube falls back" in message
    assert "no kernel" in message


async def test_a_missing_device_is_an_error_if_required_and_else_one_warning(tmp_path, caplog):
    path = tmp_path / "gpu.toml"
    path.write_text('[device]\nprefer = ["npu", "simd"]\n')
    async with hwrt.Runtime(hwrt.Config.load(path)) as rt:
        assert (
            (await rt.run(bricks.Silu(), noise(3))).device_id
            == (await rt.put(noise(3))).device_id
            == "simd:0"
        )
    assert len(caplog.messages) == 1
    assert f"npu was preferred by {path}" in caplog.text

    path.write_text('[device]\nprefer = ["npu"]\nrequired = true\n')
    with pytest.raises(hwrt.DeviceUnavailableError, match=f"npu was required by {path}"):
        await hwrt.Runtime(hwrt.Config.load(path)).__aenter__()


async def test_priorities_and_statistics(rt):
    await rt.run(bricks.Silu(), noise(3))
    rt.scheduler.update_priorities({"simd": 2})
    assert "highest priority" in (await rt.run(bricks.Silu(), noise(3))).placement.reasons[0]
    for failing in (
        lambda: rt.run(bricks.Embedding(), [9], noise(2, 2)),
        lambda: rt.run(Cube(), noise(3), device="cpu"),
    ):
        with pytest.raises(hwrt.HwrtError):
            await failing()
    statistics = rt.scheduler.statistics()
    assert (statistics.total_operations, statistics.failed_operations) == (4, 2)
    assert {id: count for id, count in statistics.operations_per_device.items() if count} == {
        "cpu:0": 1,
        "simd:0": 2,
    }
    assert statistics.mean_scheduling_us > 0 < statistics.utilization["cpu:0"]
    for bad in ({"gpu": 1}, {"cpu": np.nan}):
        with pytest.raises(hwrt.ConfigError):
            rt.scheduler.update_priorities(bad)
