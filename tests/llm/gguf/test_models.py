"""Tiny GGUF files, against llama.cpp, transformers and the gguf package."""

import itertools
import zlib

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import hwrt
from hwrt.llm.checkpoints import tensor as stored_tensor
from hwrt.llm.checkpoints.formats import open_checkpoint
from hwrt.llm.checkpoints.weights import match
from support import oracle, peer, stand_in
from support.checkpoints import GRANITE, IDS, KINDS
from support.gguf_files import make_gguf, random_blocks, write_gguf

KEPT = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")
BLOCK_TYPES = [kind for kind in gguf.quants._type_traits if kind != Type.BF16]
WIDE_DTYPES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", [kind for kind in peer.MODELS if kind != "nvfp4"])
async def test_each_architecture_gives_what_llama_cpp_and_transformers_give(rt, tmp_path, kind):
    model = await hwrt.llm.load(rt, write_gguf(tmp_path, **peer.MODELS[kind]), device="cpu")
    logprobs = (await model.score(IDS)).logprobs
    assert oracle.distance(logprobs, peer.recorded()[kind]) <= 3e-3  # Its KV cache is float16.
    if kind in KINDS:
        expected = oracle.recorded()[kind]
        assert oracle.distance(logprobs, expected) <= 1e-4
        answer = await model.generate(oracle.CHAT, max_tokens=len(expected["answer"]), ignore_eos=True)
        assert answer.prompt_tokens == expected["prompt"]
        assert answer.tokens == expected["answer"]


async def test_nvfp4_is_multiplied_by_the_factors_beside_it(rt, tmp_path):
    model = await hwrt.llm.load(rt, write_gguf(tmp_path, **peer.MODELS["nvfp4"]), weights="float32")
    distance = oracle.distance((await model.score(IDS)).logprobs, peer.recorded()["nvfp4"])
    assert distance <= 0.03  # llama.cpp rounds the activations to 8 bits.


def write_twins(folder, types, **settings):
    """A file with `types` in turn, and one with the values that the gguf package decodes from that."""

    def encoder(decoded):
        turns = itertools.cycle(types)

        def encode(name, values):
            kind = next(turns)
            if kind.name in KEPT:
                data = hwrt.convert(values, kind.name.lower()).view(np.uint8)
            elif kind.name in ("F16", "BF16", "Q4_1", "Q5_1"):
                data = gguf.quantize(values, kind)
            else:
                data = random_blocks(values.shape, kind, zlib.crc32(name.encode()))
            return (gguf.dequantize(data, kind), Type.F32) if decoded else (data, kind)

        return encode

    return [write_gguf(folder / str(decoded), encoder(decoded), **settings) for decoded in (False, True)]


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_each_type_is_read_as_the_gguf_package_decodes_it(tmp_path, kind):
    data = random_blocks((260, 256), kind, 0) if kind != Type.F16 else np.eye(260, 256, dtype=np.float16)

    def encode(name, values):
        return (data, kind) if name == "output.weight" else (values, Type.F32)

    path = write_gguf(tmp_path, encode, hidden_size=256, head_dim=2, intermediate_size=2, num_hidden_layers=1)
    head = open_checkpoint(path).list_tensors()["lm_head.weight"]
    held = {"F16": "float16", "BF16": "bfloat16"} | {name: name.lower() for name in KEPT}
    assert head.spec.dtype == held.get(kind.name, "q8_0")
    values = hwrt.convert(head.read(range(3, 200)), "float32")
    np.testing.assert_array_equal(values, gguf.dequantize(data, kind)[3:200])


@pytest.mark.parametrize("settings", [{}, GRANITE | {"num_local_experts": 3}], ids=["dense", "experts"])
@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("simd", marks=pytest.mark.slow),
        pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow]),
    ],
)
async def test_a_file_may_mix_types_within_each_product(monkeypatch, tmp_path, caplog, settings, device):
    if device == "cuda":
        stand_in.provide_driver()
        monkeypatch.setenv("HWRT_PLUGINS__TIMEOUT", "120")
        monkeypatch.setenv("HWRT_CACHE_DIR", str(stand_in.CACHE_DIR))
    types = [Type[name] for name in ("Q4_K", "Q6_K", "Q5_0", "F16", "Q5_K", "Q4_1", "Q4_0", "Q8_0", "BF16")]
    mixed, decoded = write_twins(tmp_path, types, **WIDE_DTYPES | settings)
    async with hwrt.Runtime() as rt:
        expected = vars(await (await hwrt.llm.load(rt, decoded, device="simd")).score(IDS[:24]))
        assert "no kernels" not in caplog.text
        model = await hwrt.llm.load(rt, mixed, device=device)
        assert "1 tensors in Q4_1. hwrt has no kernels" in caplog.text
        assert oracle.distance((await model.score(IDS[:24])).logprobs, expected) <= 0.04
        if device == "cpu":
            assert {tensor.dtype.name for tensor in model.decoder.tensors} >= {name.lower() for name in KEPT}
            exact = await hwrt.llm.load(rt, mixed, device=device, weights="float32")
            assert oracle.distance((await exact.score(IDS[:24])).logprobs, expected) <= 1e-4


async def test_types_without_kernels_are_held_as_their_values_in_q8_0(rt, tmp_path):
    types = [Type[name] for name in ("Q2_K", "Q3_K", "IQ4_XS", "IQ2_S", "MXFP4", "Q5_1", "IQ4_NL")]
    foreign, decoded = write_twins(tmp_path, types, **WIDE_DTYPES)
    model, twin = await hwrt.llm.load(rt, foreign), await hwrt.llm.load(rt, decoded, weights="q8_0")
    assert await model.score(IDS) == await twin.score(IDS)


async def test_parts_load_from_any_of_them_or_from_their_folder(rt, tmp_path):
    write_gguf(tmp_path, part_tensors=8)
    first, _, last = sorted(tmp_path.glob("*.gguf"))
    for path in (first, last, tmp_path):
        score = await (await hwrt.llm.load(rt, path)).score(IDS)
        assert oracle.distance(score.logprobs, oracle.recorded()["plain"]) <= 1e-4


async def test_parts_may_be_in_upper_case_and_beside_the_attribute_files_of_macos(rt, tmp_path):
    write_gguf(tmp_path, part_tensors=8)
    for part in list(tmp_path.glob("*.gguf")):
        part.rename(tmp_path / part.name.upper())
        (tmp_path / f"._{part.name.upper()}").write_bytes(b"\0\5\26\7")
    score = await (await hwrt.llm.load(rt, tmp_path)).score(IDS)
    assert oracle.distance(score.logprobs, oracle.recorded()["plain"]) <= 1e-4


async def test_fused_projections_another_alignment_and_chunks_that_cut_heads(rt, tmp_path, monkeypatch):
    def change(writer):
        writer.add_custom_alignment(256)
        parts = [writer.tensors[0].pop(f"blk.1.attn_{letter}.weight").tensor for letter in "qkv"]
        writer.add_tensor("blk.1.attn_qkv.weight", np.concatenate(parts))

    path = write_gguf(tmp_path, change=change, metadata={"llama.attention.head_count_kv": [2, 2]})
    monkeypatch.setattr(stored_tensor, "_CHUNK_VALUES", 64 * 21)
    score = await (await hwrt.llm.load(rt, path.rename(tmp_path / "no suffix"))).score(IDS)
    assert oracle.distance(score.logprobs, oracle.recorded()["plain"]) <= 1e-4


def test_blocks_that_are_only_copied_go_in_larger_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_tensor, "_CHUNK_VALUES", 64 * 10)
    file = open_checkpoint(
        write_gguf(tmp_path, lambda _, values: (gguf.quantize(values, Type.Q8_0), Type.Q8_0))
    )
    for weights, rows in ((None, 40), ("q4_0", 10)):
        chunks = match(file, weights)["lm_head.weight"].chunks()
        assert (len(chunks[0]), list(itertools.chain(*chunks))) == (rows, list(range(260)))


async def test_weights_that_several_threads_pack_give_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr("hwrt_cpu.buffers._BYTES_WORTH_A_THREAD", 1)
    async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"threads": 3}})) as rt:
        score = await (await hwrt.llm.load(rt, write_gguf(tmp_path), device="cpu")).score(IDS)
    assert oracle.distance(score.logprobs, oracle.recorded()["plain"]) <= 1e-4


async def test_the_packed_cache_tells_a_mixed_file_from_its_conversion(tmp_path):
    def encode(name, values):
        kind = Type.Q8_0 if name == "token_embd.weight" else Type.Q4_0
        return gguf.quantize(values, kind), kind

    path, seen = write_gguf(tmp_path, encode), []
    async with hwrt.Runtime(hwrt.Config(cache_dir=tmp_path / "cache", packed_cache_size=10**8)) as rt:
        for weights in (None, "q8_0", None):
            model = await hwrt.llm.load(rt, path, device="cpu", weights=weights)
            seen.append((model.weights, model.packed_file, (await model.score(IDS)).logprobs))
    assert [weights for weights, *_ in seen] == ["q4_0", "q8_0", "q4_0"]
    assert seen[0] == seen[2]
    assert all(entry.exists() for _, entry, _ in seen)


@pytest.mark.slow
async def test_the_135m_model_in_q8_0_agrees_with_transformers(rt, tmp_path):
    make_gguf["convert"](oracle.folder_of(oracle.SMALL), tmp_path / "small.gguf", "Q8_0")
    model, expected = await hwrt.llm.load(rt, tmp_path / "small.gguf"), oracle.recorded()[oracle.SMALL]
    score = await model.score(oracle.TEXT)
    assert (score.tokens, await model.tokenize(oracle.CHAT)) == (expected["tokens"], expected["prompt"])
    assert oracle.distance(score.logprobs, expected) <= 0.09
