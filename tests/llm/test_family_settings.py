"""Each family under settings that are drawn at random, against transformers."""

import random

import pytest

import hwrt
from support import families, family_oracle
from support.checkpoints import IDS
from support.families import FAMILIES, SIGLIP, longrope, with_images

CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "ministral": "Ministral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
    "phi3": "Phi3",
    "smollm3": "SmolLM3",
    "granite": "Granite",
    "granitemoe": "GraniteMoe",
    "granitemoeshared": "GraniteMoeShared",
    "granitemoehybrid": "GraniteMoeHybrid",
    "olmoe": "Olmoe",
    "gpt_oss": "GptOss",
    "deepseek_v3": "DeepseekV3",
    "lfm2": "Lfm2",
}
FLAG, LAYERS = [False, True], 3
MIXED = [None, ["sliding_attention", "full_attention", "sliding_attention"]]
CHOICES = {
    "num_key_value_heads": [1, 2, 4],
    "head_dim": [16, 24, 40],
    "intermediate_size": [40, 96],
    "tie_word_embeddings": FLAG,
    "attention_bias": FLAG,
    "mlp_bias": FLAG,
    "qkv_bias": FLAG,
    "hidden_act": ["silu", "gelu", "gelu_pytorch_tanh"],
    "hidden_activation": ["silu", "gelu", "gelu_pytorch_tanh"],
    "sliding_window": [1, 5, 33, 64],
    "use_sliding_window": FLAG,
    "max_window_layers": [0, 1, 2],
    "query_pre_attn_scalar": [7, 64],
    "attn_logit_softcapping": [None, 1.5],
    "final_logit_softcapping": [None, 2.0],
    "no_rope_layer_interval": [1, 2, 4],
    "embedding_multiplier": [1.0, 5.0],
    "attention_multiplier": [0.05, 0.3],
    "residual_multiplier": [0.2, 1.0],
    "logits_scaling": [0.8, 4.0],
    "position_embedding_type": ["rope", "nope"],
    "num_local_experts": [4, 7],
    "num_experts": [4, 7],
    "num_experts_per_tok": [1, 2, 4],
    "moe_intermediate_size": [20, 32],
    "shared_intermediate_size": [24, 64],
    "shared_expert_intermediate_size": [24, 64],
    "norm_topk_prob": FLAG,
    "decoder_sparse_step": [1, 2],
    "mlp_only_layers": [[], [0]],
    "clip_qkv": [None, 0.7],
    "swiglu_limit": [1.0, 7.0],
    "n_routed_experts": [16, 24],
    "n_shared_experts": [1, 3],
    "n_group": [2, 4],
    "topk_group": [1, 2],
    "routed_scaling_factor": [1.0, 2.5],
    "first_k_dense_replace": [0, 1, 3],
    "q_lora_rank": [None, 24],
    "kv_lora_rank": [20, 64],
    "qk_nope_head_dim": [8, 20],
    "qk_rope_head_dim": [8, 16],
    "v_head_dim": [12, 32],
    "rope_interleave": FLAG,
    "norm_eps": [1e-5, 1e-2],
    "conv_bias": FLAG,
    "conv_L_cache": [2, 3, 5],
    "block_multiple_of": [8, 32],
    "block_ffn_dim_multiplier": [1.0, 1.3],
    "block_auto_adjust_ff_dim": FLAG,
    "full_attn_idxs": [[1], [0, 2]],
    "linear_conv_kernel_dim": [2, 4],
    "linear_key_head_dim": [8, 20],
    "linear_value_head_dim": [12, 32],
    "linear_num_key_heads": [1, 2],
    "linear_num_value_heads": [2, 6],
}
"""A family gets those that its class in transformers has a field for."""


QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "embed_dim": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 64,
}
SECTIONS = {"mrope_section": [2, 3, 3]}
WITH_IMAGES = {
    "mistral3": with_images(
        "mistral3",
        "Mistral3",
        FAMILIES["mistral"],
        SIGLIP | {"model_type": "pixtral"},
        tie_word_embeddings=False,
    ),
    "lfm2_vl": with_images("lfm2_vl", "Lfm2Vl", FAMILIES["lfm2"], SIGLIP, projector_hidden_size=16),
    "qwen3_vl": with_images(
        "qwen3_vl",
        "Qwen3VL",
        families.config("qwen3_vl_text", "", head_dim=16, rope_scaling=SECTIONS | {"rope_type": "default"}),
        QWEN_VISION | {"deepstack_visual_indexes": []},
    ),
    "qwen3_5_moe": with_images("qwen3_5_moe", "Qwen3_5Moe", FAMILIES["qwen3_5_moe"], QWEN_VISION),
    **{
        model_type: families.config(
            model_type, "", rope_scaling=SECTIONS | {"type": "mrope"}, vision_config=QWEN_VISION
        )
        | {"architectures": [f"{saved_from}ForConditionalGeneration"]}
        for model_type, saved_from in (("qwen2_vl", "Qwen2VL"), ("qwen2_5_vl", "Qwen2_5_VL"))
    },
}


def draw_rope(dice, model_type, size):
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
    kinds = [{"rope_type": "default"}, longrope(size // 2) | {"original_max_position_embeddings": 50}]
    if model_type != "phi3":
        kinds += [
            {"type": "linear", "factor": 3.0},
            {"rope_type": "dynamic", "factor": 2.0},
            yarn | {"beta_fast": 4.0, "beta_slow": 2.0, "truncate": model_type == "gemma3_text"},
            yarn | dice.choice([{"attention_factor": 0.8}, {"mscale": 0.9, "mscale_all_dim": 1.3}]),
        ]
    return dice.choice(kinds)


def draw_config(model_type, seed):
    dice, config = random.Random(f"{seed} {model_type}"), families.config(model_type, CLASSES[model_type])
    fields = family_oracle.class_of(config).config_class.__dataclass_fields__
    config |= {name: dice.choice(values) for name, values in CHOICES.items() if name in fields}
    config |= {"num_hidden_layers": LAYERS, "rope_theta": dice.choice([100.0, 1e4])}
    if model_type in ("ministral", "gemma2", "gemma3_text", "gpt_oss"):
        config["layer_types"] = dice.choice(MIXED)
    elif model_type == "granitemoehybrid":
        config |= {"layer_types": ["attention"] * LAYERS, "mamba_n_heads": 2}
    elif model_type == "deepseek_v3":
        config["num_key_value_heads"] = config["num_attention_heads"]
    elif model_type == "phi3":
        config |= {"partial_rotary_factor": dice.choice([0.5, 1.0]), "original_max_position_embeddings": 50}
    elif model_type.startswith("qwen3_5"):
        config |= {
            "partial_rotary_factor": dice.choice([0.25, 1.0]),
            "full_attention_interval": 2,
            "hidden_act": "silu",
        }
    size = config.get("qk_rope_head_dim") or config.get("head_dim", 16)
    rope = draw_rope(dice, model_type, int(size * config.get("partial_rotary_factor", 1)))
    return config | {"rope_scaling": {"rope_type": rope.get("type")} | rope}


@pytest.mark.slow
@pytest.mark.sample(44)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("model_type", CLASSES)
async def test_a_family_obeys_its_settings_as_transformers_does(rt, tmp_path, model_type, seed):
    await compare(rt, tmp_path, draw_config(model_type, seed), as_saved=seed % 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("as_saved", [False, True])
@pytest.mark.parametrize("name", WITH_IMAGES)
async def test_a_multimodal_checkpoint_gives_what_its_text_model_gives(rt, tmp_path, name, as_saved):
    await compare(rt, tmp_path, WITH_IMAGES[name], as_saved)


async def compare(rt, tmp_path, config, as_saved):
    shapes = family_oracle.saved_shapes(config, tmp_path / "saved")
    folder = families.write_model(tmp_path / "model", config, shapes)
    if as_saved:  # transformers writes the settings in its own spelling.
        (tmp_path / "saved" / "config.json").replace(folder / "config.json")
    ours, theirs = await hwrt.llm.load(rt, folder, device="cpu"), family_oracle.load(folder)
    for ids in (IDS[:45], IDS):
        expected = family_oracle.table(theirs, ids)[range(len(ids) - 1), ids[1:]]
        assert (await ours.score(ids)).logprobs == pytest.approx(expected, abs=0.002), config
