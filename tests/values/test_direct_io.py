"""Reads and writes past the page cache, against ordinary ones."""

import errno
import os
from itertools import product

import numpy as np
import pytest

from hwrt import DirectFile
from hwrt.values.direct_io import ALIGNMENT, aligned_bytes
from support.page_cache import cached_pages, evict

CONTENT = np.random.default_rng(0).bytes((5 << 19) + 123)


@pytest.fixture(params=["direct", "buffered"])
def path(request, tmp_path, monkeypatch):
    """A file, once as on a file system that refuses direct I/O."""
    (tmp_path / "file").write_bytes(CONTENT)
    real_open = os.open

    def refusing_open(path, flags, *arguments, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *arguments, **options)

    if request.param == "buffered":
        monkeypatch.setattr(os, "open", refusing_open)
    return tmp_path / "file"


def test_any_range_is_read_to_any_address_and_nothing_around_it_is_written(path):
    lengths = [0, 1, ALIGNMENT - 1, ALIGNMENT, 2 * ALIGNMENT + 5, (2 << 20) + 7]
    with DirectFile(path) as file:
        for offset, length, address in product([0, 1, ALIGNMENT - 1, ALIGNMENT], lengths, [0, 3]):
            memory = aligned_bytes(address + length + ALIGNMENT)
            file.read_into(memory[address : address + length], offset)
            assert memory.tobytes() == bytes(address) + CONTENT[offset : offset + length] + bytes(ALIGNMENT)


@pytest.mark.parametrize("length", [1, 123, ALIGNMENT + 123, len(CONTENT)])
def test_a_read_may_reach_the_end_of_the_file_but_not_pass_it(path, length):
    offset, target = len(CONTENT) - length, aligned_bytes(length)
    with DirectFile(path) as file:
        file.read_into(target, offset)
        assert target.tobytes() == CONTENT[offset:]
        for more, later in [(1, 0), (ALIGNMENT, 0), (0, 1), (0, 9 * ALIGNMENT)]:
            with pytest.raises(EOFError):
                file.read_into(aligned_bytes(length + more), offset + later)


def test_reads_leave_nothing_in_the_page_cache(path):
    staying = evict(path)
    with DirectFile(path) as file:
        for offset in (0, 50 * ALIGNMENT + 1, 100 * ALIGNMENT):
            file.read_into(aligned_bytes(20 * ALIGNMENT + 9), offset)
    assert cached_pages(path) == staying
    path.read_bytes()
    assert cached_pages(path) > 0


def test_a_write_changes_only_its_range(path):
    data = aligned_bytes(2 * ALIGNMENT)
    data[:] = 7
    with DirectFile(path, writable=True) as file:
        file.write(data, ALIGNMENT)
    assert path.read_bytes() == CONTENT[:ALIGNMENT] + data.tobytes() + CONTENT[3 * ALIGNMENT :]
