import pytest

import hwrt
from support.encoders import write_encoder


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("HWRT_BACKENDS__CPU__THREADS", "1")  # A tiny model gains nothing by more.


@pytest.fixture
def folder(tmp_path):
    return write_encoder(tmp_path / "embedder")


@pytest.fixture
async def model(rt, folder):
    return await hwrt.llm.load(rt, folder, device="cpu")


@pytest.fixture
async def ranker(rt, tmp_path):
    return await hwrt.llm.load(rt, write_encoder(tmp_path / "ranker", "reranking"), device="cpu")
