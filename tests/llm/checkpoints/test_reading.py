"""Reading tensors, through the page cache and past it, against the libraries that wrote them."""

import os
from contextlib import nullcontext

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import hwrt
from hwrt.llm.checkpoints.checkpoint import tensors_in_file
from hwrt.llm.checkpoints.reading import bypassing_page_cache
from hwrt.llm.gguf.header import read_header
from hwrt.llm.gguf.tensors import tensors_of
from support.page_cache import cached_pages, evict

VALUES = np.random.default_rng(0).uniform(0, 200, (5, 33, 64))

either_way = pytest.mark.parametrize("way", [nullcontext, bypassing_page_cache])


@pytest.fixture(params=["safetensors", "gguf"])
def tensor(request, tmp_path):
    path, values = tmp_path / "weights", VALUES.astype(np.float32)
    if request.param == "safetensors":
        save_file({"stack": values}, path)
        return tensors_in_file(path)["stack"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("stack", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors_of(read_header(path))[0]


@either_way
def test_rows_of_each_safetensors_type_come_back_as_saved(tmp_path, way):
    types = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.uint8)
    saved = {np.dtype(each).name: VALUES.astype(each) for each in types} | {
        "vector": np.float32([1, 2, 3, 4, 5])
    }
    save_file(saved, tmp_path / "weights", metadata={"format": "pt"})
    tensors = tensors_in_file(tmp_path / "weights")
    assert tensors.keys() == saved.keys()
    with way():
        for name, values in saved.items():
            for rows in (range(5), range(1, 3), range(4, 9)):
                read, expected = tensors[name].read(rows), values[rows.start : rows.stop]
                assert (read.dtype, read.shape, read.tobytes()) == (
                    values.dtype,
                    expected.shape,
                    expected.tobytes(),
                )


def test_only_reads_inside_the_block_bypass_the_page_cache(tensor):
    staying = evict(tensor.path)
    with bypassing_page_cache():
        assert np.array_equal(tensor.read(range(1, 5)), VALUES[1:].astype(np.float32))
    assert cached_pages(tensor.path) == staying
    tensor.read(range(5))
    assert cached_pages(tensor.path) > 0


@either_way
def test_a_file_that_shrinks_or_vanishes_is_named(tensor, way):
    os.truncate(tensor.path, 20000)
    with way():
        assert np.array_equal(tensor.read(range(1)), VALUES[:1].astype(np.float32))
        with pytest.raises(hwrt.ModelError, match=r"weights is damaged .*shrank while stack was read"):
            tensor.read(range(5))
        tensor.path.unlink()
        with pytest.raises(hwrt.ModelError, match=r"cannot read .*weights: No such file"):
            tensor.read(range(1))
