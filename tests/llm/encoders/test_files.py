"""Checkpoints that are damaged, or that ask for what hwrt does not implement."""

import codecs
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hwrt
from support.encoder_oracle import TEXTS, merge, to_vocab_txt
from support.encoders import write_encoder, write_json

CONFIG, SETTINGS, POOLING = "config.json", "config_sentence_transformers.json", "1_Pooling/config.json"


def module(at, **content):
    def change(folder):
        modules = json.loads((folder / "modules.json").read_text())
        modules[at] |= content
        write_json(folder / "modules.json", modules)

    return change


async def test_each_file_is_named_when_it_is_cut_short_or_missing(rt, tmp_path):
    folder = write_encoder(tmp_path, dense=8)
    optional = {"modules.json", "sentence_bert_config.json", "tokenizer_config.json"}
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        with pytest.raises(hwrt.ModelError, match=str(path)):
            await hwrt.llm.load(rt, folder, device="cpu")
        path.unlink()
        if path.name not in optional:
            with pytest.raises(hwrt.ModelError, match=f"{path.parent}.*{path.name}"):
                await hwrt.llm.load(rt, folder, device="cpu")
        path.write_bytes(content)


async def test_what_is_not_implemented_is_refused_by_name(rt, tmp_path):
    for index, (kind, change, cause) in enumerate(
        (
            ("embedding", merge(CONFIG, model_type="albert"), "model_type is 'albert'"),
            (
                "embedding",
                merge(CONFIG, position_embedding_type="alibi"),
                "position_embedding_type is 'alibi'",
            ),
            ("embedding", merge(CONFIG, hidden_act="mish"), "hidden_act is 'mish'"),
            ("embedding", merge(CONFIG, is_decoder=True), "is_decoder is True"),
            ("embedding", merge(CONFIG, num_attention_heads=5), "a multiple of num_attention_heads"),
            ("embedding", merge(CONFIG, num_hidden_layers=1), "has encoder.layer.1"),
            ("embedding", merge(CONFIG, num_hidden_layers=10**9), "lacks the tensor encoder.layer.2"),
            ("embedding", merge(CONFIG, intermediate_size=8), r"has the shape \(64, 32\)"),
            ("embedding", merge(POOLING, pooling_mode="median"), "pooling_mode.* is 'median'"),
            ("embedding", merge(POOLING, layers=[1]), "layers is .* does not implement"),
            ("embedding", merge("2_Dense/config.json", in_features=3), "in_features is 3"),
            ("embedding", merge("2_Dense/config.json", activation_function="own.Act"), "'own.Act'"),
            ("embedding", merge(SETTINGS, default_prompt_name="query"), "'query' is not in prompts"),
            ("embedding", merge(SETTINGS, model_type="SparseEncoder"), "'SparseEncoder'"),
            ("embedding", module(2, type="own_code.Dense"), "the module 'own_code.Dense'"),
            ("embedding", module(2, path="../other"), "not in the model's own folder"),
            ("embedding", module(1, type="sentence_transformers.models.Dense"), "must be a Pooling"),
            ("reranking", merge(CONFIG, id2label={"0": "no", "2": "yes"}), "each label from 0 to 1"),
            ("reranking", merge(CONFIG, architectures=["BertForQuestionAnswering"]), "ForQuestionAnswering"),
        )
    ):
        change(folder := write_encoder(tmp_path / str(index), kind, dense=8))
        with pytest.raises(hwrt.ModelError, match=cause):
            await hwrt.llm.load(rt, folder, device="cpu")


@pytest.mark.slow
async def test_files_from_windows_give_the_same(rt, model, tmp_path):
    to_vocab_txt(folder := write_encoder(tmp_path / "windows"))
    for path in (*folder.rglob("*.json"), folder / "vocab.txt"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    loaded = await hwrt.llm.load(rt, folder, device="cpu")
    assert np.array_equal(await loaded.embed(TEXTS, truncate=True), await model.embed(TEXTS, truncate=True))


@pytest.mark.slow
async def test_a_vocabulary_that_does_not_match_the_weights_is_named(rt, folder):
    to_vocab_txt(folder)
    tokens = (folder / "vocab.txt").read_text()
    (folder / "vocab.txt").write_text(tokens + "zebra\n")
    model = await hwrt.llm.load(rt, folder, device="cpu")
    with pytest.raises(hwrt.ModelError, match=r"text 1 has the token .* does not match its weights"):
        await model.embed(["a cat", "a zebra"])
    (folder / "vocab.txt").write_text(tokens[:15])
    with pytest.raises(hwrt.ModelError, match=r"vocab\.txt lacks the token '\[CLS\]'"):
        await hwrt.llm.load(rt, folder, device="cpu")


@pytest.mark.slow
async def test_a_prepared_encoder_is_mapped_from_the_cache_until_a_module_changes(tmp_path, monkeypatch):
    monkeypatch.delenv("HWRT_PACKED_CACHE_SIZE")
    folder, outputs = write_encoder(tmp_path / "embedder", dense=8), []
    config = hwrt.Config(cache_dir=tmp_path / "cache")

    async def embed():
        async with hwrt.Runtime(config) as rt:
            model = await hwrt.llm.load(rt, folder, device="cpu")
            outputs.append(await model.embed(["a cat"]))
            return model.packed_file.stat().st_ino

    assert await embed() == await embed()
    weights = load_file(path := folder / "2_Dense/model.safetensors")
    save_file({name: -values for name, values in weights.items()}, path)
    await embed()
    assert np.array_equal(outputs[0], outputs[1])
    np.testing.assert_allclose(outputs[2], -outputs[0], 1e-5)
