import numpy as np
import pytest

import hwrt
from hwrt.llm.hub import locate
from support import eventually, oracle, used
from support.checkpoints import BOS, IDS, LLAMA3, TEMPLATE, update_json, write_checkpoint

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "architectures"),
        ({"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"mlp_bias": True}, "lacks the tensor model.layers.0.mlp.gate_proj.bias"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "other", "factor": 2}}, "rope_scaling has the rope_type 'other'"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "needs short_factor"),
        ({"rope_scaling": LLAMA3 | {"long_mscale": 2}}, "long_mscale"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "needs low_freq_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"hidden_size": 128}, r"has the shape \(260, 64\)"),
        ({"num_hidden_layers": 10**9}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not account for"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
async def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(rt, folder, setting, cause):
    update_json(folder / "config.json", **setting)
    with pytest.raises(hwrt.ModelError, match=cause):
        await hwrt.llm.load(rt, folder)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors.index.json", "model-1.safetensors"]
)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) * 2 // 3], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"\xff" * 64, "damaged"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
    ],
)
async def test_a_damaged_file_is_named_with_the_cause(rt, tmp_path, name, damage, cause):
    path = write_checkpoint(tmp_path, shards=2) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(hwrt.ModelError, match=f"{name} .*{cause}"):
        await hwrt.llm.load(rt, tmp_path)


@pytest.mark.parametrize(
    ("edit", "options", "cause"),
    [
        (lambda weights: weights.pop(UP), {}, f"lacks the tensor {UP}"),
        (lambda weights: weights.pop("lm_head.weight"), {}, "lacks the tensor lm_head"),
        (lambda weights: weights.update({UP: weights[UP].astype(np.int8)}), {}, "stored as I8"),
        (lambda weights: weights[UP].fill(np.nan), {"weights": "q8_0"}, f"{UP}: q8_0 cannot hold NaN"),
        (lambda weights: weights[UP].fill(1e6), {"weights": "float16"}, "does not fit float16"),
        (None, {"weights": "q4"}, "weights must be one of"),
        (None, {"context": 5000}, "max_position_embeddings 1,024"),
        (None, {"context": 0}, "context must be above 0"),
        (None, {"device": "minimal"}, "minimal:0 was asked for, but cannot run"),
        (None, {"revision": "v2"}, "no revision"),
        (None, {"cache_tokens": 10**12}, r"set cache_tokens to \d+ or less"),
    ],
)
async def test_a_load_that_fails_names_the_cause_and_leaves_nothing(rt, tmp_path, edit, options, cause):
    with pytest.raises(hwrt.HwrtError, match=cause):
        await hwrt.llm.load(rt, write_checkpoint(tmp_path, edit=edit), **options)
    await eventually(lambda: used(rt, "cpu") == 0)


async def test_missing_shards_and_shards_outside_the_folder_are_refused(rt, tmp_path):
    (write_checkpoint(tmp_path, shards=2) / "model-0.safetensors").unlink()
    with pytest.raises(hwrt.ModelError, match=r"model-0\.safetensors: No such file"):
        await hwrt.llm.load(rt, tmp_path)
    update_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    with pytest.raises(hwrt.ModelError, match="own folder"):
        await hwrt.llm.load(rt, tmp_path)


async def test_weights_that_hold_nan_give_an_error_not_an_answer(rt, tmp_path):
    model = await hwrt.llm.load(rt, write_checkpoint(tmp_path, edit=lambda weights: weights[UP].fill(np.nan)))
    for use in (model.generate(IDS), model.generate(IDS, temperature=1), model.score(IDS)):
        with pytest.raises(hwrt.ComputeError, match="NaN"):
            await use


async def test_a_tied_head_is_held_once_under_either_name(rt, tmp_path):
    def only_head(weights):
        del weights["model.embed_tokens.weight"]

    outcomes = set()
    for index, kind in enumerate([{"head": None}, {"head": "copy"}, {"head": "copy", "edit": only_head}]):
        model = await hwrt.llm.load(
            rt, write_checkpoint(tmp_path / str(index), tie_word_embeddings=True, **kind)
        )
        outcomes.add((used(rt, "cpu"), *(await model.score(IDS)).logprobs))
        await model.close()
        del model
        await eventually(lambda: used(rt, "cpu") == 0)
    assert len(outcomes) == 1


async def test_weights_are_held_as_stored_unless_asked(rt, tmp_path, caplog):
    write_checkpoint(tmp_path, dtype="bfloat16", intermediate_size=40)
    for weights, held in ((None, {"bfloat16"}), ("Q8_0", {"q8_0", "bfloat16"})):
        model = await hwrt.llm.load(rt, tmp_path, weights=weights)
        assert {tensor.dtype.name for tensor in model.decoder.tensors if tensor.spec.ndim == 2} == held
    assert "2 matrices, such as model.layers.0.mlp.down_proj.weight, stay as stored" in caplog.text


async def test_the_template_may_be_a_file_and_windows_may_have_saved_them_all(rt, folder):
    update_json(folder / "tokenizer_config.json", chat_template="stale")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    prompt = await (await hwrt.llm.load(rt, folder)).tokenize(oracle.CHAT)
    assert prompt == oracle.recorded()["plain"]["prompt"]
    assert prompt.count(BOS) == 1


@pytest.mark.parametrize(
    ("file", "as_list"),
    [("config.json", True), ("generation_config.json", False), ("generation_config.json", True)],
)
async def test_each_eos_token_stops_generation(rt, folder, file, as_list):
    answer = oracle.recorded()["plain"]["answer"]
    update_json(folder / file, eos_token_id=[0, answer[3]] if as_list else answer[3])
    generation = await (await hwrt.llm.load(rt, folder)).generate(oracle.CHAT)
    assert (generation.tokens, generation.finish_reason) == (answer[: answer.index(answer[3]) + 1], "stop")


async def test_without_a_tokenizer_a_model_takes_ids(rt, folder):
    (folder / "tokenizer.json").unlink()
    model = await hwrt.llm.load(rt, folder)
    assert len((await model.generate(IDS, max_tokens=2)).tokens) == 2
    with pytest.raises(hwrt.ModelError, match="has no tokenizer"):
        await model.generate("text")


async def test_the_config_names_models(folder):
    named = {"Tiny": {"source": str(folder), "context": 64, "device": "simd", "weights": "q8_0"}}
    async with hwrt.Runtime(hwrt.Config(models=named)) as rt:
        model = await hwrt.llm.load(rt, "tiny")
        assert (model.context, model.device_id) == (64, "simd:0")
        assert (await hwrt.llm.load(rt, "Tiny", device="cpu")).device_id == "cpu:0"


async def test_a_load_shows_its_progress(rt, folder, capsys):
    folder = folder.rename(folder.with_name("long" * 30))
    await hwrt.llm.load(rt, folder)
    assert capsys.readouterr() == ("", "")
    await hwrt.llm.load(rt, folder, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["./missing", "/no/such/folder", "", "a/b/c"])
def test_a_path_that_is_missing_is_not_looked_up_on_the_hub(name):
    with pytest.raises(hwrt.ModelError, match="neither a folder nor a hub name"):
        locate(name, None, hwrt.Config(), False)
