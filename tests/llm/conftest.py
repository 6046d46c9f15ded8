import pytest

import hwrt
from support.checkpoints import write_checkpoint


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "tiny")


@pytest.fixture
async def model(rt, folder):
    return await hwrt.llm.load(rt, folder)
