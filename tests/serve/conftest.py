import pytest

from support import servers
from support.checkpoints import write_checkpoint
from support.encoders import write_encoder


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("served") / "embedder")


@pytest.fixture(scope="session")
def ranker(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("served") / "ranker", "reranking")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="package")
def server(tiny):
    with servers.command(tiny, "--name", "org/tiny", "--device", "cpu", "--cache-tokens", 4096) as running:
        yield running
