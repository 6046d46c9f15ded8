import pytest

import hwrt
from hwrt_cuda.tile_check import working_tile_formats
from support import stand_in


@pytest.fixture(autouse=True)
def _cache(monkeypatch, _no_settings_from_the_shell):
    monkeypatch.setenv("HWRT_CACHE_DIR", str(stand_in.CACHE_DIR))


@pytest.fixture(scope="session")
def _tile_check():
    """The check of the tensor cores, made only once. On the stand-in it is most of opening a GPU."""
    found = []

    def remembered(machine):
        if not found:
            found.append(working_tile_formats(machine))
        return found[0]

    return remembered


@pytest.fixture
async def rt(monkeypatch, _tile_check):
    """A runtime with a GPU: a real one if there is one, and else the stand-in."""
    stand_in.provide_driver()
    monkeypatch.setattr("hwrt_cuda.driver.working_tile_formats", _tile_check)
    async with hwrt.Runtime(hwrt.Config(device={"prefer": "cuda", "required": True})) as runtime:
        yield runtime


@pytest.fixture
def driver():
    """The stand-in's controls, for what a real GPU cannot be made to do."""
    if stand_in.has_real_gpu():
        pytest.skip(
            "needs the stand-in driver, which cannot share a process with a real one: pass --stand-in"
        )
    return stand_in.load()
