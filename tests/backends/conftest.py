import functools
from contextlib import ExitStack, contextmanager

import pytest
from anyio.from_thread import start_blocking_portal

import hwrt
from hwrt_cpu import isa, library
from support import without

PATHS = [path for path in isa.PATHS if library.load().hwrt_kernels(path.encode())]
"""The vector paths that this processor has."""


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


@pytest.fixture(scope="module", params=["simd", *PATHS])
def device(request):
    name = request.param
    with opened("cpu", isa=name, threads=3) if name in PATHS else opened(name) as blocking:
        yield blocking


@pytest.fixture(scope="module", params=PATHS)
def path(request):
    """One vector path of `cpu`."""
    with opened("cpu", isa=request.param, threads=3) as blocking:
        yield blocking


@pytest.fixture(scope="module", params=PATHS)
def thread_counts(request):
    """One vector path, with 1, 2 and 7 threads."""
    with ExitStack() as stack:
        yield [stack.enter_context(opened("cpu", isa=request.param, threads=count)) for count in (1, 2, 7)]
