import pytest

import hwrt
from support import stand_in
from support.routing import ROWS, layer


@pytest.fixture
async def rt(request, monkeypatch):
    if request.node.get_closest_marker("cuda"):
        stand_in.provide_driver()
        monkeypatch.setenv("HWRT_CACHE_DIR", str(stand_in.CACHE_DIR))
        # These kernels use no tensor cores, and checking those is most of opening the stand-in.
        monkeypatch.setattr("hwrt_cuda.driver.working_tile_formats", lambda machine: frozenset())
    async with hwrt.Runtime() as runtime:
        yield runtime


@pytest.fixture(params=["simd", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
async def program(rt):
    return await rt.capture(layer, *ROWS, device="cpu")
