import pytest

from support.adapters import write_adapter


@pytest.fixture
def adapter(tmp_path, folder):
    return write_adapter(tmp_path / "adapter", folder)
