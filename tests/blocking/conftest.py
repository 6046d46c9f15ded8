import pytest

from support.checkpoints import write_checkpoint


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """No token ends its answers, so they are as long as is asked."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), eos_token_id=1000)
