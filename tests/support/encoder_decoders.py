"""Tiny random encoders that are made of decoders, in the layouts in which such models are published."""

import tokenizers
from safetensors.numpy import save_file

from support.encoders import (
    CONTEXT,
    HEADS,
    INNER,
    LABELS,
    LAYERS,
    WIDTH,
    random_weights,
    with_biases,
    write_json,
    write_modules,
)

CHAT = "{% for m in messages if m.role == 'user' %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
RERANK = (
    "{% macro said(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | join }}"
    "{% endmacro %}<|im_start|>{{ said('system') or 'Judge' }}\nQ: {{ said('query') }}\n"
    "D: {{ said('document') }}<|im_end|>\n{% if add_generation_prompt %}<|im_start|>A:{% endif %}"
)
SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MERGES = (("y", "e"), ("ye", "s"), ("n", "o"))
TOKENS = (*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES))
HEAD_SIZE, KV_HEADS = 16, 2

_CLASSES = {
    "qwen3": "Qwen3",
    "qwen2": "Qwen2",
    "mistral": "Mistral",
    "llama": "Llama",
    "gemma3_text": "Gemma3",
}


def write_decoder(
    folder,
    family="qwen3",
    task="ForCausalLM",
    *,
    modules=None,
    template=CHAT,
    dense=None,
    prefix="model.",
    **settings,
):
    """`task` ends the name of its class. `modules` is a pooling mode, "LogitScore", or None for none."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = LABELS["token_classification"] if "Token" in task else ["LABEL_0"]
    config = {
        "model_type": family,
        "architectures": [_CLASSES[family] + task],
        "vocab_size": len(TOKENS),
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 4 * CONTEXT,
        "rms_norm_eps": 1e-3,
        "rope_theta": 300.0,
        "tie_word_embeddings": True,
        "id2label": dict(enumerate(labels)),
    } | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    write_json(folder / "config.json", config := config | settings)

    shapes = {prefix + name: shape for name, shape in _shapes(family, config).items()}
    score = {"score": (len(config["id2label"]), WIDTH)}
    shapes |= (
        with_biases(score)
        if "Token" in task
        else {"score.weight": score["score"]}
        if "Sequence" in task
        else {}
    )
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": (len(TOKENS), WIDTH)}
    save_file(random_weights(shapes), folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(folder, family, template, adds_end=modules != "LogitScore")
    if modules == "LogitScore":
        _write_logit_score(folder)
    elif modules:
        write_modules(folder, modules, dense, True, CONTEXT)
    return folder


def _shapes(family, config):
    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    projections = {"self_attn.q_proj": (queries, WIDTH)} | {
        f"self_attn.{x}_proj": (keys, WIDTH) for x in "kv"
    }
    parts = projections | {"self_attn.o_proj": (WIDTH, queries), "mlp.down_proj": (WIDTH, INNER)}
    parts |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (INNER, WIDTH))
    norms = [
        "input",
        "post_attention",
        *(["pre_feedforward", "post_feedforward"] if "gemma" in family else []),
    ]
    parts |= {f"{norm}_layernorm": (WIDTH,) for norm in norms}
    if family in ("qwen3", "gemma3_text"):
        parts |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (HEAD_SIZE,))
    layer = {f"{part}.weight": shape for part, shape in parts.items()}
    layer |= with_biases(projections) if family == "qwen2" else {}
    layers = {
        f"layers.{at}.{name}": shape
        for at in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }
    return {"embed_tokens.weight": (len(TOKENS), WIDTH), **layers, "norm.weight": (WIDTH,)}


def _write_tokenizer(folder, family, template, adds_end):
    ids = {token: id for id, token in enumerate(TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, list(MERGES)))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    if adds_end:
        end = SPECIAL[0]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            f"$A {end}", f"$A $B {end}", [(end, 0)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    kind = "Qwen2Tokenizer" if "qwen" in family else "PreTrainedTokenizerFast"
    config = {"tokenizer_class": kind, "model_max_length": CONTEXT, "chat_template": template}
    write_json(
        folder / "tokenizer_config.json", config | dict.fromkeys(("pad_token", "eos_token"), SPECIAL[0])
    )


def _write_logit_score(folder):
    kinds = {
        "": "sentence_transformers.base.modules.transformer.Transformer",
        "1_LogitScore": "sentence_transformers.cross_encoder.modules.logit_score.LogitScore",
    }
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": kinds[path]} for at, path in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    ids = {"true_token_id": TOKENS.index("yes"), "false_token_id": TOKENS.index("no")}
    write_json(folder / "1_LogitScore/config.json", ids)
    output = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": output, "message": output | {"format": "flat"}},
        "module_output_name": "causal_logits",
    }
    write_json(folder / "sentence_bert_config.json", transformer)
    settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    prompts = {"prompts": {"query": "Rank"}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", settings | prompts)
