import pytest

from support.checkpoints import write_checkpoint


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path, _no_settings_from_the_shell):
    """The folder of packed weights, which the other tests turn off."""
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "packed"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "tiny", num_hidden_layers=1)
