import gc
import hashlib
import math
import os
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import pytest_asyncio
from hypothesis import HealthCheck, settings

import hwrt
from hwrt.hardware import cgroups, discovery, host
from hwrt_cpu import isa, library
from support import stand_in, without, write_plugin

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the tests that would skip, as CI does")
    parser.addoption("--stand-in", action="store_true", help="use the stand-in CUDA driver even beside a GPU")
    parser.addoption("--cpu-library", type=Path, help="test another build of the cpu kernels")
    parser.addoption("--emulate", metavar="PROCESSOR", help="run that build on this ARM processor of qemu's")
    parser.addoption("--failures-at-once", action="store_true", help="print each failure when it happens")


class FailurePrinter:
    """Prints failures as they happen, so that a run which has to be killed still shows them."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed and not hasattr(self.config, "workerinput"):
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)


def pytest_configure(config):
    if config.getoption("--failures-at-once"):
        config.pluginmanager.register(FailurePrinter(config))
    stand_in.forced = config.getoption("--stand-in")
    if path := config.getoption("--cpu-library"):
        assert not library.load.cache_info().currsize, "the usual library is loaded already"
        library.find = lambda: path
        if processor := config.getoption("--emulate"):
            from support import emulated

            guest = emulated.Library(path, processor)
            config.add_cleanup(guest.close)
            library.load = lambda: guest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long"))
    samples = defaultdict(list)
    for item in items:
        if "module_rt" in item.fixturenames:
            item.add_marker(pytest.mark.asyncio(loop_scope="module"), append=False)
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)
        elif sample := item.get_closest_marker("sample"):
            rest = "exhaustive" if item.get_closest_marker("slow") else "slow"
            samples[item.parent, item.originalname, sample.args[0], rest].append(item)
    for (_, _, one_in, rest), group in samples.items():
        # Every nth would pick the same value of a parameter each time.
        group.sort(key=lambda item: hashlib.sha256(item.name.encode()).digest())
        for item in group[math.ceil(len(group) / one_in) :]:
            item.add_marker(rest)


@pytest.fixture(scope="module", autouse=True)
def _collections_are_quick():
    """Many tests collect garbage, and need not walk the test items and what earlier files have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _runtimes_open_quickly():
    """Remember the search for plugins, the check of a vector path, and that no cgroup limits the memory."""
    entry_points, probe, probed = discovery.entry_points, isa.probe, {}
    usual_path, found = list(sys.path), cache(entry_points)
    usual_root, is_limited = cgroups._ROOT, any(cgroups.memory_limits())

    def search(group):
        return (found if sys.path == usual_path else entry_points)(group=group)

    def probe_once(machine):
        key = library.load(), machine.kernels
        return probed.get(key) or probed.setdefault(key, probe(machine))

    def memory_limits():
        return cgroups.memory_limits() if is_limited or usual_root != cgroups._ROOT else ()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "memory_limits", memory_limits)
        patch.setattr(discovery, "entry_points", search)
        patch.setattr(isa, "probe", probe_once)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # The conformance kit skips what a device does not claim, which is nothing that this machine lacks.
    if report.skipped and item.config.getoption("--no-skips") and "not claimed: " not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr[-1]}"
    return report


def replace_settings(monkeypatch, wants_gpu=False):
    for name in list(os.environ):
        if name.startswith("HWRT_") or name == "WEB_CONCURRENCY":
            monkeypatch.delenv(name)
    # What one test measured must not steer the next, and most have no use for measurements.
    monkeypatch.setenv("HWRT_SCHEDULER__PERSIST", "false")
    monkeypatch.setenv("HWRT_SCHEDULER__MEASURE", "false")
    monkeypatch.setenv("HWRT_PACKED_CACHE_SIZE", "0")
    # A GPU would win every automatic placement, so only the tests that are about it get one.
    monkeypatch.setenv("HWRT_PLUGINS__DISABLE", without() if wants_gpu else without("cuda"))


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(request, monkeypatch):
    replace_settings(monkeypatch, request.node.get_closest_marker("cuda"))


@pytest.fixture
async def rt():
    async with hwrt.Runtime() as runtime:
        yield runtime


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def module_rt():
    """One runtime for a file of small computations. It learns nothing, so it places as a new one does."""
    with pytest.MonkeyPatch.context() as patch:
        replace_settings(patch)
        patch.setenv("HWRT_SCHEDULER__LEARN", "false")
        async with hwrt.Runtime() as runtime:
            patch.undo()
            yield runtime


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Install a distribution of one module, with one entry point, for this test."""
    modules = []

    def install(name, module, source):
        modules.append(module)
        monkeypatch.syspath_prepend(write_plugin(tmp_path / "site", name, module, source))

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def ort(monkeypatch, _no_settings_from_the_shell):
    """Turn the backend `ort` on, and give the library."""
    monkeypatch.setenv("HWRT_PLUGINS__DISABLE", "cuda,opencl")
    return pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")


@pytest.fixture
def opencl(monkeypatch):
    from hwrt_opencl.driver import OpenClOptions, find_devices

    try:
        find_devices(OpenClOptions())
    except hwrt.DeviceUnavailableError as error:
        pytest.skip(f"needs an OpenCL driver, such as Debian's pocl-opencl-icd: {error}")
    monkeypatch.setenv("HWRT_PLUGINS__DISABLE", "cuda")
