import pytest

import hwrt
from support import stand_in


@pytest.fixture(autouse=True)
def _cache(monkeypatch, _no_settings_from_the_shell):
    monkeypatch.setenv("HWRT_CACHE_DIR", str(stand_in.CACHE_DIR))


@pytest.fixture
async def rt():
    """A runtime with a GPU: a real one if there is one, and else the stand-in."""
    stand_in.provide_driver()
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
