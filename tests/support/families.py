"""Tiny random models of every decoder family, in safetensors and in GGUF, the same on every machine.

The names and shapes of their tensors are those that transformers and llama.cpp's converter wrote. They are in
families.json, with what transformers and llama.cpp compute. `support.family_oracle` records them.
"""

import functools
import json
import runpy
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from support import ROOT
from support.checkpoints import EOS, VOCABULARY, write_tokenizer

layouts = runpy.run_path(str(ROOT / "benchmarks" / "layouts.py"))

RECORDED = Path(__file__).with_name("families.json")
PROMPT_TOKENS, ANSWER_TOKENS = 30, 40
"""Decoding starts before LongRoPE's switch and the widest window, and ends past them."""

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 0,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
_MAMBA = {"mamba_n_heads": 2, "mamba_n_groups": 1, "mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 8}
_GRANITE_4 = _GRANITE | {"layer_types": ["attention"] * 2, "tie_word_embeddings": True} | _MAMBA
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 20}
_GEMMA_3 = _GEMMA | {
    "num_hidden_layers": 6,
    "rope_theta": 3000.0,
    "rope_local_base_freq": 200.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_QWEN_3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_GPT_OSS = {
    "head_dim": 32,
    "intermediate_size": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 20,
    "rope_scaling": _YARN,
}
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "rms_norm_eps": 1e-6,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}


def longrope(pairs):
    factors = np.linspace(1, 9, pairs).round(2)
    return {
        "type": "longrope",
        "short_factor": (factors**0.2).round(2).tolist(),
        "long_factor": factors.tolist(),
    }


def config(model_type, saved_from, **settings):
    return {"model_type": model_type, "architectures": [f"{saved_from}ForCausalLM"]} | _SIZES | settings


def with_images(model_type, saved_from, text, vision, **settings):
    text = {key: value for key, value in text.items() if key != "architectures"}
    whole = {"model_type": model_type, "architectures": [f"{saved_from}ForConditionalGeneration"]}
    return whole | {"text_config": text, "vision_config": vision} | settings


IN_BOTH_FORMATS = {
    "llama with biases": config("llama", "Llama", attention_bias=True, mlp_bias=True, rope_scaling=_YARN),
    "mistral": config("mistral", "Mistral", head_dim=32, sliding_window=None),
    "qwen2": config("qwen2", "Qwen2", rope_scaling=_YARN, tie_word_embeddings=True),
    "gemma2": config("gemma2", "Gemma2", **_GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3": config("gemma3_text", "Gemma3", **_GEMMA_3),
    "phi3": config(
        "phi3",
        "Phi3",
        partial_rotary_factor=0.75,
        original_max_position_embeddings=50,
        rope_scaling=longrope(6),
    ),
    "smollm3": config("smollm3", "SmolLM3", num_hidden_layers=5),
    "granite": config("granite", "Granite", **_GRANITE),
    "granite4": config(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        **_GRANITE_4,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=96,
        position_embedding_type="rope",
    ),
    "granite4 with experts": config(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        **_GRANITE_4,
        num_local_experts=4,
        num_experts_per_tok=2,
        shared_intermediate_size=32,
        position_embedding_type="rope",
    ),
    "mixtral": config("mixtral", "Mixtral", num_local_experts=4, num_experts_per_tok=2),
    "qwen2_moe": config("qwen2_moe", "Qwen2Moe", **_QWEN_EXPERTS),
    "olmoe": config(
        "olmoe", "Olmoe", rms_norm_eps=1e-5, num_key_value_heads=4, num_experts=6, num_experts_per_tok=3
    ),
    "gpt_oss": config("gpt_oss", "GptOss", **_GPT_OSS),
    "deepseek_v3": config("deepseek_v3", "DeepseekV3", **_DEEPSEEK),
    "lfm2": config(
        "lfm2",
        "Lfm2",
        num_hidden_layers=3,
        layer_types=["conv", "full_attention", "conv"],
        norm_eps=1e-3,
        conv_L_cache=3,
        block_ff_dim=140,
        block_multiple_of=32,
        block_auto_adjust_ff_dim=True,
        block_ffn_dim_multiplier=1.0,
    ),
    "qwen3_5": config("qwen3_5_text", "Qwen3_5", **_QWEN_3_5),
    "qwen3_5_moe": config("qwen3_5_moe_text", "Qwen3_5Moe", **_QWEN_3_5, **_QWEN_EXPERTS),
}
"""GGUF files have all of their settings, and llama.cpp obeys them."""

FAMILIES = IN_BOTH_FORMATS | {
    "mistral with a window": config("mistral", "Mistral", sliding_window=40, hidden_act="gelu"),
    "qwen2 with a window": config(
        "qwen2", "Qwen2", use_sliding_window=True, sliding_window=7, max_window_layers=1
    ),
    "granite4 without rope": config(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        **_GRANITE_4,
        num_local_experts=0,
        shared_intermediate_size=32,
        attention_bias=True,
    ),
    "olmoe with clipping": config(
        "olmoe",
        "Olmoe",
        num_experts=4,
        num_experts_per_tok=2,
        clip_qkv=1.0,
        norm_topk_prob=True,
        attention_bias=True,
    ),
    "gpt_oss in mxfp4": config(
        "gpt_oss",
        "GptOss",
        **_GPT_OSS | {"rope_scaling": _YARN | {"truncate": False}},
        swiglu_limit=1.5,
        quantization_config={"quant_method": "mxfp4"},
    ),
    "deepseek_v3 with whole queries": config(
        "deepseek_v3",
        "DeepseekV3",
        **_DEEPSEEK
        | {
            "q_lora_rank": None,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": False,
            "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        },
        rope_interleave=False,
        attention_bias=True,
    ),
    "gemma3 with images": with_images(
        "gemma3",
        "Gemma3",
        config(
            "gemma3_text",
            "Gemma3",
            **_GEMMA_3 | {"num_hidden_layers": 2, "query_pre_attn_scalar": 20},
            sliding_window_pattern=2,
        ),
        SIGLIP,
        mm_tokens_per_image=4,
    ),
    "qwen3_5 with images": with_images(
        "qwen3_5",
        "Qwen3_5",
        config(
            "qwen3_5_text",
            "Qwen3_5",
            **_QWEN_3_5 | {"num_hidden_layers": 2, "linear_value_head_dim": 24},
            full_attention_interval=2,
            attention_bias=True,
        ),
        {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 1,
            "out_hidden_size": 64,
            "num_position_embeddings": 4,
            "patch_size": 2,
        },
    ),
}
WITH_EXPERTS = [name for name, each in FAMILIES.items() if each.get("num_experts_per_tok")]
WITH_STATE = [name for name in FAMILIES if name.startswith(("lfm2", "qwen3_5"))]
WITH_WINDOWS = [
    name for name, each in FAMILIES.items() if each.get("text_config", each).get("sliding_window")
]


@functools.cache
def recorded():
    return json.loads(RECORDED.read_text())


def random_tensor(name, shape):
    """Values of which each one counts: no norm is all ones, and no bias is zero."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("_blocks"):
        return random.randint(0, 256, shape).astype(np.uint8)
    if name.endswith("_scales"):
        return random.randint(122, 125, shape).astype(np.uint8)
    values = random.randn(*shape)
    if name.endswith(("A_log", "ssm_a")):
        values = values - 2 if name.endswith("A_log") else -np.exp(values - 2)
    elif "rope_factors" in name:
        values = np.exp(np.abs(values))
    elif name.endswith("bias"):
        values = values / 4
    elif len(shape) > 1 or "_shexp" in name:
        values = values * 1.5 / np.sqrt(shape[-1])
    else:
        values = 1 + values / 5
    return values.astype(np.float32)


def in_float32(name, shape):
    return random_tensor(name, shape), None


def write_model(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: random_tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    return folder


def write_family(folder, name, **settings):
    """A folder of one of FAMILIES. `settings` may be any that leave the shapes of its tensors alone."""
    return write_model(folder, FAMILIES[name] | settings, layouts["expanded"](recorded()[name]["shapes"]))


def write_family_gguf(folder, name, metadata=None, values=in_float32):
    """A GGUF file of one of IN_BOTH_FORMATS. It has other values than the folder, and no tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    layout = recorded()[name]["gguf"]
    layout = layout | {"settings": layout["settings"] | (metadata or {})}
    return layouts["write"](folder / "tiny.gguf", layout, values)
