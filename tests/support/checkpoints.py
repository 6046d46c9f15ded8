"""Tiny random checkpoints with a tokenizer, the same on every machine."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

import hwrt

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, IM_START, IM_END = range(4)
VOCABULARY = 260
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "eos_token_id": EOS,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GRANITE = {
    "model_type": "granitemoe",
    "architectures": ["GraniteMoeForCausalLM"],
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.05,  # large enough to show if it is scaled wrongly
}
QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "head_dim": 32,
    "sliding_window": 16,
    "use_sliding_window": False,
}
QWEN3_MOE = QWEN3 | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}

# What `write_checkpoint` is given for each kind of model that is compared with transformers.
KINDS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True, "head": None},
    "tied and stored": {"tie_word_embeddings": True, "head": "copy"},
    "one head for each": {"num_key_value_heads": None, "rope_theta": 500.0},
    "own head_dim": {
        "head_dim": 40,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 77.0},
    },
    "odd widths": {
        "hidden_size": 50,
        "intermediate_size": 77,
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "vocab_size": 263,
    },
    "llama3 rope_scaling": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "llama3 rope_parameters": {"rope_parameters": LLAMA3 | {"rope_theta": 2000.0}},
    "bfloat16 shards": {"dtype": "bfloat16", "shards": 3},
    "float16": {"dtype": "float16"},
    "granitemoe": GRANITE | {"tie_word_embeddings": True, "head": None},
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE | {"shards": 2},
    "qwen3_moe with dense layers": QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False},
}
IDS = np.random.RandomState(0).randint(4, VOCABULARY, 90).tolist()


def feed_forward_shapes(config, index):
    """As the hub's files of each architecture have them."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]

    def gated(prefix, inner):
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        return {f"{prefix}.{name}": shape for name, shape in shapes.items()}

    if experts := config.get("num_local_experts"):
        return {
            "block_sparse_moe.router.layer": (experts, hidden),
            "block_sparse_moe.input_linear": (experts, 2 * inner, hidden),
            "block_sparse_moe.output_linear": (experts, hidden, inner),
        }
    is_dense = index in config.get("mlp_only_layers", ()) or (index + 1) % config.get(
        "decoder_sparse_step", 1
    )
    if is_dense or not (experts := config.get("num_experts")):
        return gated("mlp", inner)
    shapes = {"mlp.gate": (experts, hidden)}
    for expert in range(experts):
        shapes |= gated(f"mlp.experts.{expert}", config["moe_intermediate_size"])
    return shapes


def random_weights(config, head):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim") or hidden // heads
    queries, keys = heads * size, (config["num_key_value_heads"] or heads) * size
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            **feed_forward_shapes(config, index),
        }
        if config["model_type"].startswith("qwen3"):
            layer |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if head == "own":
        shapes["lm_head"] = shapes["model.embed_tokens"]
    random = np.random.RandomState(1)
    weights = {
        f"{name}.weight": random.randn(*shape) * 1.5 / np.sqrt(shape[-1])
        if shape[1:]
        else 1 + random.randn(*shape) / 5
        for name, shape in shapes.items()
    }
    return weights | ({"lm_head.weight": weights["model.embed_tokens.weight"]} if head == "copy" else {})


def write_tokenizer(folder):
    """One token for each byte, so that most characters span several. It adds a BOS, as Llama's does."""
    alphabet = SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: id for id, token in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.enable_truncation(100)  # Some files have this, and it must not cut a prompt.
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_checkpoint(folder, dtype="float32", shards=1, head="own", edit=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | settings
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: hwrt.convert(values, dtype) for name, values in random_weights(config, head).items()}
    if edit:
        edit(weights)
    files = {
        name: f"model-{index % shards}.safetensors" if shards > 1 else "model.safetensors"
        for index, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file(
            {name: weights[name] for name in weights if files[name] == file}, folder / file, {"format": "pt"}
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    write_tokenizer(folder)
    return folder


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
