"""Measuring a disk."""

import os
import time

import pytest

import hwrt
from hwrt.routes import disk_rate, measure_disk_rate
from support.page_cache import cached_pages, evict


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_rate, "LARGE_BYTES", 1 << 20)
    (tmp_path / "large").write_bytes(os.urandom(1 << 20))
    return tmp_path / "large"


def test_the_rate_is_that_of_expert_sized_reads_past_the_page_cache(large, monkeypatch):
    reads, read_into, staying = [], hwrt.DirectFile.read_into, evict(large)

    def counted(file, target, offset):
        reads.append((len(target), offset))
        read_into(file, target, offset)

    monkeypatch.setattr(hwrt.DirectFile, "read_into", counted)
    start = time.perf_counter()
    rate = measure_disk_rate(large, 40960, seconds=0.05)
    lengths, offsets = zip(*reads, strict=True)
    assert 0.05 <= sum(lengths) / rate <= time.perf_counter() - start
    assert set(lengths) == {40960}
    assert len(set(offsets)) > 1
    assert cached_pages(large) == staying


def test_a_folder_is_measured_with_a_file_that_does_not_stay(large, tmp_path):
    assert measure_disk_rate(tmp_path, 10**9, seconds=0.001) > 0
    assert list(tmp_path.iterdir()) == [large]


def test_small_missing_and_sparse_files_are_passed_over(large, tmp_path):
    for name, size in (("small", 100), ("sparse", 1 << 24)):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    assert disk_rate.largest_file([*tmp_path.iterdir(), tmp_path / "missing", tmp_path]) == large
    for name, cause in (("small", "too short"), ("missing", "No such file")):
        with pytest.raises(hwrt.InvalidInputError, match=f"cannot measure the disk at .*{name}: .*{cause}"):
            measure_disk_rate(tmp_path / name, 4096)
