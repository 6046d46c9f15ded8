import logging
import sys

import pytest

from hwrt import cli
from support.checkpoints import write_checkpoint


@pytest.fixture
def hwrt(monkeypatch, capsys, tmp_path):
    """Run the command in a folder that has the model `tiny`. Gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("hwrt"), "handlers", [])
    write_checkpoint(tmp_path / "tiny")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hwrt", *arguments])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    return run
