import sys
import textwrap
import threading

import pytest

import hwrt
from hwrt import bricks
from support import ROOT, noise, without
from support.backends import RemoteBackend

PREAMBLE = """
import threading
from hwrt import DeviceUnavailableError
from hwrt.hardware import DriverBackend, hookimpl
from support.backends import HalfDriver
HWRT_API_VERSION = 1
release = threading.Event()
class Driver(HalfDriver): pass
@hookimpl
def hwrt_backends(): return [DriverBackend("extra", "1", Driver)]
"""


@pytest.fixture
def install(install_plugin):
    """Install a distribution with the entry point `extra`, whose module ends with the given code."""
    yield lambda code: install_plugin("extra", "extra_plugin", PREAMBLE + textwrap.dedent(code))
    if plugin := sys.modules.get("extra_plugin"):
        plugin.release.set()
    for thread in threading.enumerate():
        if "extra" in thread.name:
            thread.join()


async def test_an_entry_point_is_all_that_a_backend_needs(install):
    install("HWRT_API_VERSION = (1, 2)\n@hookimpl(optionalhook=True)\ndef hwrt_of_the_future(): ...")
    async with hwrt.Runtime() as rt:
        assert hwrt.DeviceReport("extra:0", "extra", True) in rt.inventory()


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import a_missing_library", "No module named 'a_missing_library'"),
        ("raise SystemExit('goodbye')", "goodbye"),
        ("def (", "SyntaxError"),
        ("HWRT_API_VERSION = 2", "HWRT_API_VERSION is 2, but this hwrt has version 1. Upgrade hwrt"),
        ("HWRT_API_VERSION = (0,)", "Upgrade the plugin"),
        ("HWRT_API_VERSION = True", "must set HWRT_API_VERSION to a number"),
        ("@hookimpl\ndef hwrt_bricks(): return [Driver]", "not a subclass of Brick"),
        (
            "import hwrt\nclass Add(hwrt.bricks.Add): ...\n@hookimpl\ndef hwrt_bricks(): return [Add]",
            "a name that hwrt.bricks uses",
        ),
        ("@hookimpl\ndef hwrt_kernels(): return [print]", "not an instance of ExtraKernel"),
        ("@hookimpl\ndef hwrt_scheduler(): return print", "PlacementPolicy"),
        ("@hookimpl\ndef hwrt_settings(): return dict", "not a subclass of Section"),
        ("del HWRT_API_VERSION", "HWRT_API_VERSION is None"),
        ("release.wait()", "did not answer within 1 s"),
        ("@hookimpl\ndef hwrt_backends(): return 1 / 0", "ZeroDivisionError"),
        ("@hookimpl\ndef hwrt_backends(): return ['text']", "not a HardwareBackend"),
        ("@hookimpl\ndef hwrt_backends(unknown): ...", "unknown"),
        ("@hookimpl\ndef hwrt_backend(): ...", "unknown hook 'hwrt_backend'"),
        ("@hookimpl\ndef hwrt_backends(): return [DriverBackend('cpu', '1', Driver)]", "named 'cpu' already"),
        ("Driver.count = lambda options: release.wait()", "did not answer"),
        ("Driver.count = lambda options: 0", "found no device"),
        (
            "def count(options): raise DeviceUnavailableError('plug it in')\nDriver.count = count",
            "plug it in",
        ),
        ("Driver.__init__ = lambda self, config: {}['boom']", "KeyError: 'boom'"),
        ("Driver.__init__ = lambda self, config: release.wait() and None", "did not answer"),
    ],
)
async def test_a_broken_plugin_is_listed_with_its_cause_and_harms_no_other(install, code, cause):
    install(code)
    async with hwrt.Runtime(hwrt.Config(plugins={"timeout": 1 if "wait" in code else 60})) as rt:
        absent = ("cuda", "dask", "opencl", "ort")
        [broken] = [report for report in rt.inventory() if not report.available and report.id not in absent]
        assert broken.backend == "extra"
        assert cause in broken.reason
        assert (await rt.run(bricks.Silu(), noise(3))).device_id == "cpu:0"
        with pytest.raises(
            hwrt.DeviceUnavailableError, match=r"extra was asked for, but .* Available: cpu:0"
        ):
            await rt.run(bricks.Silu(), noise(3), device="extra")


async def test_a_plugin_for_another_version_is_told_so_even_if_it_cannot_be_imported(install_plugin):
    install_plugin(
        "newer", "newer_plugin", "from hwrt.hardware import Teleporter\r\n\r\nHWRT_API_VERSION = 2\r\n"
    )
    async with hwrt.Runtime() as rt:
        [reason] = [report.reason for report in rt.inventory() if report.id == "newer"]
    assert "HWRT_API_VERSION is 2" in reason


async def test_of_two_entry_points_with_one_name_one_is_left_out(install_plugin, install):
    install_plugin("Extra", "other_plugin", PREAMBLE)
    install("")
    async with hwrt.Runtime() as rt:
        first, second = [report for report in rt.inventory() if report.backend.lower() == "extra"]
    assert first.available
    assert "same entry point name" in second.reason


async def test_a_dropped_plugin_is_logged_once(install, caplog):
    install("raise RuntimeError('boom')")
    async with hwrt.Runtime() as rt:
        await rt.run(bricks.Silu(), noise(3))
    assert caplog.messages == ["extra is left out: RuntimeError: boom"]


async def test_a_disabled_plugin_is_never_imported(install):
    install("")
    async with hwrt.Runtime(hwrt.Config(plugins={"disable": without("extra", "cuda")})) as rt:
        assert hwrt.DeviceReport("extra", "extra", False, "disabled by config") in rt.inventory()
    assert "extra_plugin" not in sys.modules


async def test_a_backend_gets_its_own_section():
    async with hwrt.Runtime(
        hwrt.Config(backends={"remote": {"workers": 2}}), backends=[RemoteBackend()]
    ) as rt:
        assert [report.id for report in rt.inventory() if report.backend == "remote"] == [
            "remote:0",
            "remote:1",
        ]


async def test_the_minimal_plugin_computes_in_at_most_100_lines(rt):
    a, b = noise(3, 4), noise(4)
    result = await rt.run(lambda a: bricks.Add()(bricks.Multiply()(a, b), a), a, device="minimal")
    assert (result.output == a * b + a).all()
    assert (
        sum(len(path.read_text().splitlines()) for path in (ROOT / "plugins/hwrt-minimal").glob("*.py"))
        <= 100
    )
