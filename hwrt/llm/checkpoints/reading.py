"""Read the bytes of a tensor from a model's file, through the page cache or past it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from hwrt import Array, DirectFile, ModelError
from hwrt.llm.checkpoints.files import damaged

_is_bypassing = ContextVar("hwrt bypasses the page cache", default=False)


@contextmanager
def bypassing_page_cache() -> Iterator[None]:
    """Leave nothing in the page cache of the tensors that are read inside. Enter it on the reading thread."""
    token = _is_bypassing.set(True)
    try:
        yield
    finally:
        _is_bypassing.reset(token)


def read_bytes(path: Path, offset: int, count: int, name: str) -> Array:
    """Return `count` bytes of the tensor `name`, from `offset` in its file, or raise `ModelError`.

    The file is not mapped: mapped pages count as the process's memory, and touching one that the file has
    lost kills the process.
    """
    data = np.empty(count, np.uint8)
    try:
        if _is_bypassing.get():
            with DirectFile(path) as direct:
                direct.read_into(data, offset)
        else:
            with path.open("rb") as file:
                file.seek(offset)
                if file.readinto(data.data) < count:
                    raise EOFError
    except EOFError:
        raise damaged(path, f"it shrank while {name} was read") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    return data
