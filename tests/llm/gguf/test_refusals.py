"""GGUF files that are damaged, or that hold what hwrt does not implement."""

import os
import random
import struct
import tracemalloc

import numpy as np
import pytest

import hwrt
from hwrt.llm.checkpoints.formats import open_checkpoint
from hwrt.llm.checkpoints.weights import match
from support.gguf_files import write_gguf

UP = "blk.1.ffn_up.weight"
TOKENS = "tokenizer.ggml.tokens"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("whole")).read_bytes()


def examine(path):
    """All that `load` does before it allocates the weights."""
    checkpoint = open_checkpoint(path)
    match(checkpoint, None)
    checkpoint.read_vocabulary()


def patched(data, after, skip, format, value):
    """`data` with a number replaced, `skip` bytes behind the text `after`."""
    data = bytearray(data)
    struct.pack_into(format, data, data.index(after.encode()) + len(after) + skip, value)
    return data


def test_a_file_cut_anywhere_is_refused(whole, tmp_path):
    path = tmp_path / "cut.gguf"
    path.write_bytes(whole)
    for size in reversed([*range(60), *range(60, 7000, 41), len(whole) // 2, len(whole) - 1]):
        os.truncate(path, size)
        with pytest.raises(hwrt.ModelError, match=r"cut\.gguf is damaged or was cut short .*past its end"):
            examine(path)


@pytest.mark.parametrize("padding", [0, 1 << 33], ids=["small", "8 GB"])
@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (("GGUF", 0, "<I"), 1, "GGUF version 1"),
        (("GGUF", 0, ">I"), 3, "big-endian"),
        (("GGUF", 4, "<Q"), 2**63, "counts 9,223,372,036,854,775,808 tensors"),
        (("GGUF", 4, "<Q"), 10**7, "counts 10,000,000 tensors"),
        (("GGUF", 12, "<Q"), 10**7, "counts 10,000,000 settings"),
        (("GGUF", 20, "<Q"), 10**9, "name of setting 0 counts 1,000,000,000 bytes"),
        (("general.architecture", 0, "<I"), 13, "general.architecture has values of the type 13"),
        (("general.architecture", 4, "<Q"), 10**9, "general.architecture reaches past"),
        ((TOKENS, 4, "<I"), 9, f"{TOKENS} has values of the type 9"),
        ((TOKENS, 8, "<Q"), 10**8, f"{TOKENS} counts 100,000,000 strings"),
        ((TOKENS, 16, "<Q"), 2**64 - 1, f"{TOKENS} reaches past"),
        (("token_type", 8, "<Q"), 10**9, "token_type counts 1,000,000,000 numbers"),
        ((UP, 0, "<I"), 2**31, f"{UP} has 2,147,483,648 axes"),
        ((UP, 4, "<Q"), 2**62, f"{UP} reaches to byte"),
        ((UP, 4, "<Q"), 0, f"{UP} has the shape"),
        ((UP, 4, "<Q"), 32, rf"{UP} has the shape \(96, 32\), but"),
        ((UP, 20, "<I"), 12, "not rows of q4_k"),
        ((UP, 20, "<I"), 26, f"{UP} is stored as I32"),
        ((UP, 20, "<I"), 4, f"{UP} is stored as type 4"),
        ((UP, 24, "<Q"), 2**64 - 32, f"{UP} reaches to byte"),
        ((UP, 24, "<Q"), 32, f"overlaps {UP}"),
        ((UP, 24, "<Q"), 1, f"{UP} starts at 1, which is no multiple"),
        (("llama.block_count", 4, "<I"), 2**32 - 1, r"lacks the tensor blk\.2\.attn_norm"),
    ],
)
def test_a_wrong_number_is_refused_by_name_in_little_memory(whole, tmp_path, padding, place, value, cause):
    path = tmp_path / "wrong.gguf"
    path.write_bytes(patched(whole, *place, value))
    os.truncate(path, len(whole) + padding)
    tracemalloc.start()
    try:
        with pytest.raises(hwrt.ModelError, match=rf"wrong\.gguf.*{cause}"):
            examine(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_any_damage_to_the_header_gives_a_model_or_a_model_error(whole, tmp_path):
    path, dice, refused = tmp_path / "fuzzed.gguf", random.Random(0), 0
    for _ in range(200):
        data = bytearray(whole)
        data[dice.randrange(whole.index(UP.encode()))] = dice.choice([0, 1, 27, 255, dice.randrange(256)])
        path.write_bytes(data)
        try:
            examine(path)
        except hwrt.ModelError as error:
            assert "fuzzed.gguf" in str(error) and str(error).isprintable()
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba"}, "general.architecture is 'mamba'.*granitemoe, lfm2, llama"),
        ({"general.architecture": None}, "lacks the setting general.architecture"),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"general.alignment": 0}, "general.alignment is 0"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer.ggml.model is 'rwkv'"),
        ({"tokenizer.ggml.pre": "chameleon"}, "tokenizer.ggml.pre is 'chameleon'"),
        ({TOKENS: None}, f"lacks the setting {TOKENS}"),
        ({TOKENS: [1, 2]}, f"{TOKENS} must be a list of texts"),
        ({TOKENS: ["a", "b", "a"]}, "'a' twice"),
        ({TOKENS: list(map(str, range(261)))}, "261 tokens, and an embedding for 260"),
        ({TOKENS: list(map(str, range(260)))}, "lacks the setting tokenizer.ggml.merges"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type has 1 values for 260 tokens"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merges has 'a b'"),
        ({"tokenizer.ggml.bos_token_id": 999}, "has no tokenizer.ggml.bos_token_id"),
        ({"llama.block_count": None}, "lacks the setting llama.block_count"),
        ({"llama.block_count": 1}, r"has blk\.1\..*does not account for"),
        ({"llama.embedding_length": "wide"}, "llama.embedding_length is 'wide'"),
        ({"llama.attention.head_count_kv": [2, 1]}, r"head_count_kv is \[2, 1\]"),
        (
            {"llama.attention.head_count_kv": 3},
            "head_count must be a multiple of llama.attention.head_count_kv",
        ),
        ({"llama.expert_count": 8}, "llama.expert_count is 8"),
        ({"llama.attention.sliding_window": 16}, "sliding_window is 16"),
        ({"llama.rope.dimension_count": 18}, "dimension_count is 18"),
        ({"llama.rope.freq_base": float("nan")}, "llama.rope.freq_base is nan"),
        ({"llama.rope.scaling.type": "other"}, "scaling.type is 'other'"),
        ({"llama.rope.scaling.factor": -1.0}, "must be above 0"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(tmp_path, metadata, cause):
    with pytest.raises(hwrt.ModelError, match=rf"tiny\.gguf.*{cause}"):
        examine(write_gguf(tmp_path, metadata=metadata))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("blk.0.attn_q.bias", r"has blk\.0\.attn_q\.bias"), ("rope_freqs.weight", r"not \(8,\)")],
)
def test_a_tensor_that_would_change_the_result_is_never_ignored(tmp_path, name, cause):
    with pytest.raises(hwrt.ModelError, match=cause):
        examine(write_gguf(tmp_path, change=lambda writer: writer.add_tensor(name, np.ones(64, np.float32))))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"), (b"<html>", "not a GGUF file")],
)
async def test_what_a_failed_download_leaves_is_named(rt, tmp_path, content, cause):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(hwrt.ModelError, match=rf"model\.gguf is {cause}"):
        await hwrt.llm.load(rt, tmp_path / "model.gguf")


def test_a_part_that_is_missing_misplaced_or_renamed_is_named(tmp_path):
    write_gguf(tmp_path, part_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    third.replace(second)
    with pytest.raises(hwrt.ModelError, match=f"{second.name} is part 3 of 3"):
        examine(first)
    second.unlink()
    with pytest.raises(hwrt.ModelError, match=f"{second.name}: No such file"):
        examine(first)
    with pytest.raises(hwrt.ModelError, match=r"must end in -00001-of-00003\.gguf"):
        examine(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_that_shrinks_after_its_header_was_read_is_refused(tmp_path):
    path = write_gguf(tmp_path)
    head = open_checkpoint(path).list_tensors()["lm_head.weight"]
    os.truncate(path, 8000)
    with pytest.raises(hwrt.ModelError, match=r"shrank while output\.weight was read"):
        head.read(range(260))
