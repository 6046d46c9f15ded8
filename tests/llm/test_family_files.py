"""The forms in which the families' files are published, and the ones that are refused."""

import contextlib
import itertools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hwrt
from hwrt.llm.checkpoints.formats import open_checkpoint
from hwrt.llm.checkpoints.weights import expected_tensors
from support import families
from support.checkpoints import CONFIG, EOS
from support.families import layouts, longrope, recorded, write_family, write_family_gguf


def values_of(path):
    checkpoint = open_checkpoint(path)
    tensors = expected_tensors(checkpoint)
    return checkpoint.architecture, {
        name: each.read(range(each.shape[0])).tobytes() for name, each in tensors.items()
    }


def rewritten(folder, name, change, **settings):
    """The GGUF file of a family, with its dict of arrays changed in place by `change`."""
    layout = recorded()[name]["gguf"]
    arrays = {
        key: families.random_tensor(key, shape)
        for key, shape in layouts["expanded"](layout["shapes"]).items()
    }
    change(arrays)
    prefix = layout["settings"]["general.architecture"]
    own = layout["settings"] | {f"{prefix}.{key}": value for key, value in settings.items()}
    layout = {"settings": own, "shapes": {key: array.shape for key, array in arrays.items()}}
    return layouts["write"](folder / "other.gguf", layout, lambda key, shape: (arrays[key], None))


def join(arrays, name, parts, axis=0):
    for key in [key for key in arrays if f".{parts[0]}." in key]:
        pieces = [arrays.pop(key.replace(parts[0], part)) for part in parts]
        arrays[key.replace(parts[0], name)] = np.concatenate(pieces, axis)


def with_one_kv_b(arrays):
    for key in [key for key in arrays if ".attn_k_b." in key]:
        both = np.concatenate([arrays.pop(key).swapaxes(1, 2), arrays.pop(key.replace("k_b", "v_b"))], 1)
        arrays[key.replace("k_b", "kv_b")] = both.reshape(-1, both.shape[2])


def with_a_further_layer(arrays):
    arrays["blk.4.nextn.enorm.weight"] = arrays["blk.4.attn_norm.weight"] = arrays["output_norm.weight"]


UNCOMPRESSED = {
    "attention.key_length_mla": None,
    "attention.value_length_mla": None,
    "attention.key_length": 48,
    "attention.value_length": 48,
    "attention.head_count_kv": 4,
}
FURTHER = {
    "block_count": 5,
    "nextn_predict_layers": 1,
    "attention.recurrent_layers": [True] * 3 + [False] * 2,
}


@pytest.mark.parametrize(
    ("name", "change", "settings"),
    [
        ("qwen2", lambda arrays: join(arrays, "attn_qkv", ["attn_q", "attn_k", "attn_v"]), {}),
        ("qwen3_5", lambda arrays: join(arrays, "attn_qkv", ["attn_q", "attn_k", "attn_v"]), {}),
        ("qwen3_5", with_a_further_layer, FURTHER),
        (
            "qwen3_5_moe",
            lambda arrays: join(arrays, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1),
            {},
        ),
        ("qwen2_moe", len, {"expert_feed_forward_length": None, "expert_shared_feed_forward_length": None}),
        ("deepseek_v3", with_one_kv_b, UNCOMPRESSED),
    ],
)
def test_each_form_of_a_gguf_file_has_the_same_weights(tmp_path, name, change, settings):
    assert (
        values_of(rewritten(tmp_path, name, change, **settings))[1]
        == values_of(write_family_gguf(tmp_path, name))[1]
    )


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("deepseek_v3", "model.layers.3.eh_proj.weight"), ("qwen3_5 with images", "mtp.fc.weight")],
)
def test_layers_that_predict_further_tokens_are_left_out(tmp_path, name, tensor):
    expected, path = values_of(write_family(tmp_path, name)), tmp_path / "model.safetensors"
    save_file(load_file(path) | {tensor: np.ones((4, 4), np.float32)}, path)
    assert values_of(tmp_path) == expected


@pytest.mark.parametrize("name", ["phi3", "gpt_oss in mxfp4", "deepseek_v3", "lfm2", "gemma3 with images"])
def test_an_index_is_checked_without_its_shards(tmp_path, name):
    names = list(load_file(write_family(tmp_path, name) / "model.safetensors"))
    (tmp_path / "model.safetensors").unlink()

    def check(names):
        index = {"weight_map": dict.fromkeys(names, "absent.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        open_checkpoint(tmp_path).check_index()

    check(names)
    with pytest.raises(hwrt.ModelError, match=r"has model\.layers\.0\.other\.weight"):
        check([*names, "model.layers.0.other.weight"])
    with pytest.raises(hwrt.ModelError, match=r"lacks the tensor model\.layers\.1\."):
        check([each for each in names if ".layers.1." not in each])


def test_yarn_that_is_added_to_a_config_lengthens_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert (
        open_checkpoint(
            write_family(tmp_path, "qwen2", rope_scaling=yarn)
        ).architecture.max_position_embeddings
        == 4096
    )


def test_yarns_attn_factor_has_no_effect_as_in_transformers_and_llama_cpp(tmp_path):
    def scale(path):
        return open_checkpoint(path).architecture.rope_parameters.scale

    table = families.FAMILIES["qwen2"]["rope_scaling"] | {"attn_factor": 0.8}
    file = rewritten(tmp_path, "qwen2", len, **{"rope.scaling.yarn_attn_factor": 0.8})
    expected = pytest.approx(1 + 0.1 * np.log(16))
    assert (scale(write_family(tmp_path, "qwen2", rope_scaling=table)), scale(file)) == (expected, expected)


def test_the_tokenizers_eos_ends_an_answer_unless_generation_config_names_others(tmp_path):
    assert open_checkpoint(write_family(tmp_path, "qwen2", eos_token_id=7)).read_vocabulary()[1] == {7, EOS}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert open_checkpoint(tmp_path).read_vocabulary()[1] == {7, 9}


@pytest.mark.parametrize("setting", [{"hidden_act": "gelu"}, {"rope_scaling": {"type": "yarn", "factor": 2}}])
def test_a_subclass_with_its_own_forward_pass_is_refused_what_it_would_pass_over(setting):
    class Own(hwrt.llm.Llama):
        def forward(self, weights, cache, batch):
            raise NotImplementedError

    assert Own.model_validate(CONFIG)
    with pytest.raises(ValueError, match="needs Llama's own forward"):
        Own.model_validate(CONFIG | setting)


def test_gguf_files_that_lack_a_setting_get_that_of_the_published_model(tmp_path):
    gemma = open_checkpoint(
        rewritten(tmp_path, "gemma2", len, **{"attention.sliding_window": None, "context_length": 8192})
    )
    assert [gemma.architecture.window_of(index) for index in range(2)] == [4096, None]
    published = {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    assert not open_checkpoint(
        rewritten(tmp_path, "gpt_oss", len, **published)
    ).architecture.rope_parameters.truncate


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("granite4", {"layer_types": ["mamba", "attention"]}, "layer_types has 'mamba'"),
        ("granite4", {"layer_types": None}, "layer_types has 'mamba'"),
        ("gemma2", {"layer_types": ["sliding_attention"]}, "layer_types has 1 entries for 2 layers"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "a table for full_attention"),
        ("gemma3 with images", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("gemma3 with images", {"text_config": {"model_type": "other"}}, "model_type is 'other'"),
        ("phi3", {"rope_scaling": longrope(5)}, "must each have 6 values"),
        ("phi3", {"partial_rotary_factor": 0.2}, "partial_rotary_factor leaves 3"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ("gpt_oss", {"quantization_config": {"quant_method": "gptq"}}, "only mxfp4"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"n_group": 3}, "n_group is 3"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group is 5"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "multiple of linear_num_key_heads"),
        ("qwen2", {"quantization": {"bits": 4}}, "quantization is"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
    ],
)
def test_a_setting_is_refused_by_name_from_the_config_alone(tmp_path, name, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps(families.FAMILIES[name] | settings))
    with pytest.raises(hwrt.ModelError, match=cause):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v3", "expert_gating_func", 3),
        ("deepseek_v3", "attention.temperature_scale", 0.5),
        ("gemma2", "rope.freq_base_swa", 77.0),
        ("gpt_oss", "attention.sliding_window_pattern", 3),
        ("lfm2", "attention.sliding_window", 8),
        ("qwen2", "rope.scaling.yarn_ext_factor", 0.5),
    ],
)
def test_a_gguf_setting_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(hwrt.ModelError, match=f"{key} is {value}"):
        open_checkpoint(rewritten(tmp_path, name, len, **{key: value}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", families.FAMILIES)
def test_any_value_of_any_setting_gives_a_model_or_a_model_error(tmp_path, name):
    def examine(path):
        with contextlib.suppress(hwrt.ModelError):
            checkpoint = open_checkpoint(path)
            expected_tensors(checkpoint)
            checkpoint.architecture.computed_weights()

    values, config = (None, 0, -1, 3, 2**31, 1e300, "a", [], [0], [1, "a"], True), families.FAMILIES[name]
    write_family(tmp_path, name)
    for key, value in itertools.product(config, (*values, {}, {"a": 1}, {"rope_type": []})):
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        examine(tmp_path)
    for key in recorded()[name].get("gguf", {}).get("settings", ()):
        for value in (None, 0, 3, 2**31, -1.5, 1e30, "a", [0], [1, 2], ["a"], True):
            if key != "general.architecture":
                examine(write_family_gguf(tmp_path, name, {key: value}))
