"""A model with adapters equals the model whose files have them merged in."""

import json
import shutil

import gguf
import numpy as np
import pytest

import hwrt
from hwrt.llm.adapters.adapter import Adapter
from hwrt.llm.checkpoints import tensor
from hwrt.llm.checkpoints.formats import open_checkpoint
from hwrt.llm.checkpoints.weights import match
from support.adapters import PREFIX, merging, weights_in, write_adapter
from support.checkpoints import EOS, IDS, IM_END, KINDS, update_json, write_checkpoint, write_tokenizer
from support.gguf_files import write_gguf
from support.oracle import CHAT

QUERIES = "model.layers.0.self_attn.q_proj"


async def scores(rt, model, **options):
    return np.array((await (await hwrt.llm.load(rt, model, context=128, **options)).score(IDS)).logprobs)


def weights_of(path, *adapters, format=None):
    """The values that each weight is held in, and its dtype."""
    weights = match(open_checkpoint(path, (), list(map(Adapter, adapters))), format)
    return {
        name: (hwrt.convert(np.concatenate(list(map(each.read, each.chunks()))), "float32"), each.spec.dtype)
        for name, each in weights.items()
    }


def assert_same_weights(ours, expected):
    assert ours.keys() == expected.keys()
    for name, (values, dtype) in ours.items():
        assert dtype == expected[name][1]
        np.testing.assert_allclose(values, expected[name][0], atol=1e-6, err_msg=name)


async def test_an_adapter_is_merged_by_argument_by_config_by_its_own_name_and_beside_the_weights(
    tmp_path, folder, adapter
):
    both = shutil.copytree(adapter, shutil.copytree(folder, tmp_path / "both"), dirs_exist_ok=True)
    update_json(both / "adapter_config.json", base_model_name_or_path="owner/elsewhere")
    (config := tmp_path / "hwrt.toml").write_text('[models.tuned]\nsource = "tiny"\nadapter = "adapter"\n')
    async with hwrt.Runtime(hwrt.Config.load(config, offline=True)) as rt:
        expected = await scores(rt, write_checkpoint(tmp_path / "merged", edit=merging(adapter)))
        for model, given in ((folder, adapter), ("tuned", None), (adapter, None), (both, both)):
            np.testing.assert_allclose(await scores(rt, model, adapter=given), expected, atol=1e-4)
        assert np.abs(await scores(rt, "tuned", adapter=[]) - expected).max() > 0.1
        assert (await hwrt.llm.place(rt, folder, adapter=str(adapter))).devices
    assert_same_weights(weights_of(both), weights_of(folder, adapter))


@pytest.mark.slow
async def test_packed_weights_are_not_reused_for_another_adapter(tmp_path, folder, adapter):
    async def packed(**options):
        async with hwrt.Runtime(hwrt.Config.load(cache_dir=tmp_path, packed_cache_size="1 GiB")) as rt:
            return (await hwrt.llm.load(rt, folder, device="cpu", context=16, **options)).packed_file

    files = [await packed(), await packed(adapter=adapter)]
    assert await packed(adapter=adapter) == files[-1]
    update_json(adapter / "adapter_config.json", lora_alpha=9)
    files.append(await packed(adapter=adapter))
    files.append(await packed(adapter=write_adapter(adapter, folder, seed=1, lora_alpha=9)))
    assert len(set(files)) == 4


@pytest.mark.parametrize("kind", ["tied", "qwen3_moe"])
def test_several_adapters_add_up_in_chunks_of_any_size(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tensor, "_CHUNK_VALUES", 500)
    base = write_checkpoint(tmp_path / "base", **KINDS[kind])
    first = write_adapter(tmp_path / "first", base)
    second = write_adapter(tmp_path / "second", base, ["q_proj", "up_proj"], seed=1)
    merged = write_checkpoint(tmp_path / "merged", edit=merging(first, second), **KINDS[kind])
    assert_same_weights(weights_of(base, first, second), weights_of(merged))


def test_dora_gives_each_output_its_length_in_chunks_of_any_size(tmp_path, monkeypatch, folder):
    monkeypatch.setattr(tensor, "_CHUNK_VALUES", 500)
    random, stored, words = np.random.default_rng(0), weights_in(folder), "model.embed_tokens"
    lengths = random.uniform(1, 2, 64).astype("f")

    def edit(tensors):
        for name in [name for name in tensors if ".lora_A" in name]:
            tensors[name.replace("A.weight", "magnitude_vector")] = lengths
        shapes = {"embedding_A": (4, len(stored[f"{words}.weight"])), "embedding_B": (64, 4)}
        tensors |= {f"{PREFIX}{words}.lora_{n}": random.normal(size=s).astype("f") for n, s in shapes.items()}
        tensors[f"{PREFIX}{words}.lora_magnitude_vector"] = lengths

    adapter = write_adapter(tmp_path / "a", folder, ["q_proj"], edit=edit, use_dora=True, target_modules=None)
    weights = weights_of(folder, adapter)
    np.testing.assert_allclose(np.linalg.norm(weights[f"{QUERIES}.weight"][0], axis=1), lengths, 1e-5)
    np.testing.assert_allclose(np.linalg.norm(weights[f"{words}.weight"][0], axis=0), lengths, 1e-5)


def test_a_tied_head_gets_the_trained_tokens_that_are_listed_only_for_the_embedding(tmp_path):
    base, rows = (
        write_checkpoint(tmp_path / "base", **KINDS["tied"]),
        np.arange(128, dtype="f").reshape(2, 64),
    )
    modules = ("model.embed_tokens", "lm_head")
    trained = {f"{PREFIX}{module}.token_adapter.trainable_tokens_delta": rows for module in modules}
    indices = {"trainable_token_indices": {"embed_tokens": [7, 3]}}
    adapter = write_adapter(
        tmp_path / "adapter", base, edit=lambda tensors: tensors.update(trained), **indices
    )
    weights = weights_of(base, adapter)
    for module in modules:
        np.testing.assert_array_equal(weights[f"{module}.weight"][0][[7, 3]], rows)


@pytest.mark.parametrize("format", [None, "float32", "q8_0"])
def test_a_small_delta_on_bfloat16_is_rounded_only_once(tmp_path, format):
    base = write_checkpoint(tmp_path / "base", "bfloat16")
    adapter = write_adapter(tmp_path / "adapter", base, size=1e-4)
    merging(adapter)(exact := weights_in(base))
    values, dtype = weights_of(base, adapter, format=format)[f"{QUERIES}.weight"]
    rounded = hwrt.convert(hwrt.convert(exact[f"{QUERIES}.weight"], format or "bfloat16"), "float32")
    assert dtype == (format or "bfloat16") and np.mean(np.abs(values - rounded) > 1e-6) < 0.001


def test_an_adapter_fits_the_gguf_file_of_its_base_model(tmp_path):
    path = write_gguf(tmp_path / "gguf")
    adapter = write_adapter(
        tmp_path / "adapter", path.parent / "source", ["_proj"], target_modules="all-linear"
    )
    assert_same_weights(weights_of(path, adapter), weights_of(path.parent / "source", adapter))


def test_an_adapted_matrix_of_four_bits_is_held_in_eight(tmp_path):
    def encode(name, values):
        kind = gguf.GGMLQuantizationType["Q4_0" if values.ndim > 1 else "F32"]
        return gguf.quantize(values, kind), kind

    path = write_gguf(tmp_path / "gguf", encode)
    adapter = write_adapter(tmp_path / "adapter", path.parent / "source", ["q_proj"], size=0.01)
    exact = {name: values for name, (values, _) in weights_of(path).items()}
    merging(adapter)(exact)
    weights = weights_of(path, adapter)
    assert [weights[f"{QUERIES.replace('q_', x)}.weight"][1] for x in ("q_", "k_")] == ["q8_0", "q4_0"]
    np.testing.assert_allclose(weights[f"{QUERIES}.weight"][0], exact[f"{QUERIES}.weight"], atol=0.004)


@pytest.mark.parametrize("in_gguf", [False, True])
def test_an_adapters_tokenizer_template_and_generation_config_count(tmp_path, folder, adapter, in_gguf):
    def read():
        checkpoint = open_checkpoint(base, (), [Adapter(adapter)])
        tokenizer, endings = checkpoint.read_vocabulary()
        return tokenizer.decode(tokenizer.encode_chat(CHAT)), endings, checkpoint.generation.stop_strings

    base = write_gguf(tmp_path / "gguf") if in_gguf else folder
    usual, endings, _ = read()
    write_tokenizer(adapter)
    update_json(adapter / "tokenizer_config.json", eos_token="<|im_end|>", chat_template=None)
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": 9, "stop_strings": "x"}))
    assert read()[1:] == (endings | {EOS, IM_END, 9}, ("x",)) and read()[0] == usual
    (adapter / "chat_template.jinja").write_text("own")
    assert read()[0] == "own"
    (adapter / "tokenizer.json").unlink()
    assert read()[0] == "own"
