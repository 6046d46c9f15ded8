import functools
from contextlib import ExitStack, contextmanager

import pytest
from anyio.from_thread import start_blocking_portal

import hwrt
from hwrt_cpu import isa, library
from support import without


def pytest_generate_tests(metafunc):
    """The vector paths that this processor has. This file may be imported before `--cpu-library` is read."""
    paths = [path for path in isa.PATHS if library.load().hwrt_kernels(path.encode())]
    usual = [path for path in paths if path != "avxvnni"]  # It differs from avx2 only for 8-bit integers.
    for name, values in (("path_name", usual), ("path_or_simd", ["simd", *usual]), ("any_path_name", paths)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, values, scope="module")


class Blocking:
    """A runtime behind plain calls, so that many tests can share it. Work goes to one device."""

    def __init__(self, portal, rt, device):
        self.portal, self.rt, self.device = portal, rt, device

    def run(self, work, *inputs, keep=False):
        return self.portal.call(
            functools.partial(self.rt.run, work, *inputs, device=self.device, keep=keep)
        ).output

    def holds(self, arrays):
        dtypes = self.portal.call(self.rt.device, self.device).capabilities.dtypes
        return all(hwrt.DType.of(each.dtype) in dtypes for each in arrays)

    def put(self, array):
        return self.portal.call(functools.partial(self.rt.put, array, device=self.device))

    def get(self, tensor):
        return self.portal.call(self.rt.get, tensor)

    def write(self, tensor, rows, at):
        self.portal.call(functools.partial(self.rt.write, tensor, rows, at=at))


@contextmanager
def opened(device, **options):
    runtime = hwrt.Runtime(
        hwrt.Config(
            backends={"cpu": options},
            plugins={"disable": without("cuda")},
            scheduler={"persist": False, "measure": False},
        )
    )
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(runtime) as rt:
        if path := options.get("isa"):
            assert path in portal.call(rt.device, "cpu").capabilities.features, "it stepped down"
        yield Blocking(portal, rt, device)


@pytest.fixture(scope="module")
def device(path_or_simd):
    with opened("simd") if path_or_simd == "simd" else opened("cpu", isa=path_or_simd, threads=3) as blocking:
        yield blocking


@pytest.fixture(scope="module")
def path(path_name):
    """One vector path of `cpu`."""
    with opened("cpu", isa=path_name, threads=3) as blocking:
        yield blocking


@pytest.fixture(scope="module")
def thread_counts(path_name):
    """One vector path, with 1, 2 and 7 threads."""
    with ExitStack() as stack:
        yield [stack.enter_context(opened("cpu", isa=path_name, threads=count)) for count in (1, 2, 7)]


@pytest.fixture(scope="module")
def any_path(any_path_name):
    with opened("cpu", isa=any_path_name, threads=3) as blocking:
        yield blocking
