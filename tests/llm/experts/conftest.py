import anyio
import pytest

import hwrt
from support import without
from support.experts import answer, write_mixture


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("HWRT_BACKENDS__CPU__THREADS", "1")


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """A folder that no test changes."""
    return write_mixture(tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="session")
def expected(mixture):
    """Its `answer` with all experts resident."""

    async def resident():
        off = {"scheduler": {"persist": False, "measure": False}, "packed_cache_size": 0}
        async with hwrt.Runtime(hwrt.Config(plugins={"disable": without("cuda")}, **off)) as rt:
            return await answer(await hwrt.llm.load(rt, mixture, device="cpu"))

    return anyio.run(resident)
