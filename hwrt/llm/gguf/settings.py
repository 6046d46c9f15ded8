"""The architecture that a GGUF file's settings describe, read as llama.cpp reads them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hwrt
from hwrt import ModelError
from hwrt.llm.architectures import architecture_of
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.checkpoints.files import validated
from hwrt.llm.checkpoints.generation_config import GenerationConfig
from hwrt.llm.gguf.header import Header
from hwrt.llm.gguf.tensors import FileTensor

ROPE_DIVISORS = "rope_freqs.weight"
"""The tensor in which Llama 3 keeps its rope scaling."""
_PENALTY_WINDOW = 64
"""llama.cpp's default for how many tokens the repetition penalty looks back."""


class Family(NamedTuple):
    """How the GGUF files of one architecture name and order things."""

    model_type: str
    pairs_neighbours: bool
    """Whether the rows of its queries and keys were reordered, so that rope pairs neighbours."""
    keys: Mapping[str, str] = {}
    """Its own settings, with their names in a config.json."""
    fixed: Mapping[str, Any] = {}
    optional: tuple[str, ...] = ()
    """Those of its own settings that may be left out, or be 0 to the same effect."""
    only: Mapping[str, tuple[Any, ...]] = {}
    """Further settings that would change its result, each with the values that are implemented."""


_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "rope.freq_base": "rope_theta",
}
_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_ONLY: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "classifier_free_guidance": (False,),
    "expert_count": (0,),
    "expert_group_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "final_logit_softcapping": (0,),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.type": ("none", "linear"),
}
"""Settings that would change the result, each with the values that are implemented unless a family has it."""

FAMILIES = {
    "llama": Family("llama", True),
    "granitemoe": Family(
        "granitemoe",
        True,
        _EXPERTS | _SCALES,
        optional=("embedding_scale", "attention.scale", "residual_scale"),
        only={"rope.scaling.finetuned": (True,)},  # In Granite's files, false turns rope off.
    ),
    "qwen3": Family("qwen3", False),
    "qwen3moe": Family(
        "qwen3_moe",
        False,
        _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"},
        {"norm_topk_prob": True},
    ),
}


def family_of(header: Header) -> Family:
    if header.get("general.type", str) == "adapter" or "adapter.type" in header.settings:
        key = "adapter.type" if "adapter.type" in header.settings else "general.type"
        raise ModelError(
            f"{header.path}: {key} is {header.settings[key]!r:.60}, so it is an adapter, which hwrt does not "
            "apply. Merge it into its base model with llama.cpp's llama-export-lora, and load the result"
        )
    name = header.need("general.architecture", str)
    if name not in FAMILIES:
        raise ModelError(
            f"{header.path}: general.architecture is {name!r:.60}, "
            f"and hwrt implements only: {', '.join(FAMILIES)}"
        )
    if (kind := header.get("general.type", str)) not in (None, "model"):
        raise ModelError(f"{header.path}: general.type is {kind!r:.60}, so it is not a whole model")
    if rotation := next((key for key in header.settings if key.startswith("prism.hadamard.")), None):
        raise ModelError(f"{header.path}: {rotation} is set, and hwrt does not implement rotated weights")
    return FAMILIES[name]


def read_architecture(header: Header, family: Family, tensors: Mapping[str, FileTensor]) -> Architecture:
    """Build the architecture from a file's settings.

    It reads no tensor's values, and so leaves the scaling of rope to `with_rope_scaling`.
    """
    path, prefix, own = header.path, header.need("general.architecture", str) + ".", _own_settings(header)

    def require_among(key: str, implemented: tuple[Any, ...]) -> None:
        if key in own and own[key] not in implemented:
            raise ModelError(f"{path}: {prefix}{key} is {own[key]!r:.60}, which hwrt does not implement")

    for key, implemented in {**_ONLY, **family.only}.items():
        if key not in family.keys:
            require_among(key, implemented)
    own = {key: value for key, value in own.items() if value or key not in family.optional}
    if missing := [key for key in (*_REQUIRED, *family.keys) if key not in (*own, *family.optional)]:
        raise ModelError(f"{path} lacks the setting {prefix}{missing[0]}")
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{path} lacks the tensor token_embd.weight")

    keys = {**_REQUIRED, **_OPTIONAL, **family.keys}
    config = {
        "model_type": family.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_key_value_heads": None,
        "head_dim": None,
        **family.fixed,
    } | {name: own[key] for key, name in keys.items() if key in own}
    try:
        architecture = architecture_of(config, path)
    except ModelError as error:
        raise _in_file_terms(error, path, {name: prefix + key for key, name in keys.items()}) from None
    for key in ("attention.value_length", "rope.dimension_count"):
        require_among(key, (architecture.head_size,))
    if "attention.scale" in family.optional and "attention.scale" not in own:
        architecture = architecture.model_copy(update={"attention_multiplier": architecture.head_size**-0.5})
    return architecture


def with_rope_scaling(architecture: Architecture, header: Header, stored: FileTensor | None) -> Architecture:
    divisors = _rope_divisors(header, stored, architecture.head_size // 2)
    rope = architecture.rope_parameters.model_copy(update={"divisors": divisors})
    return architecture.model_copy(update={"rope_parameters": rope})


def read_generation(header: Header, vocab_size: int) -> GenerationConfig:
    """Return the settings that change even a greedy answer in llama.cpp."""
    window = header.settings.get("general.sampling.penalty_last_n", _PENALTY_WINDOW)
    keys = {
        "repetition_penalty": "general.sampling.penalty_repeat",
        "repetition_window": "general.sampling.penalty_last_n",
        "suppress_tokens": "tokenizer.ggml.suppress_tokens",
    }
    config = {name: np.asarray(header.settings.get(key)).tolist() for name, key in keys.items()}
    if type(window) is int:  # A negative window is the whole context, and 0 turns the penalty off.
        config["repetition_window"] = window if window > 0 else None
        config["repetition_penalty"] = config["repetition_penalty"] if window else None
    samplers = header.get("general.sampling.sequence", str)
    if samplers and "penalties" not in samplers.split(";"):
        config["repetition_penalty"] = None
    try:
        return validated(GenerationConfig, config | {"vocab_size": vocab_size}, header.path)
    except ModelError as error:
        raise _in_file_terms(error, header.path, keys) from None


def _own_settings(header: Header) -> dict[str, Any]:
    prefix = header.need("general.architecture", str) + "."
    return {k.removeprefix(prefix): _plain(v) for k, v in header.settings.items() if k.startswith(prefix)}


def _in_file_terms(error: ModelError, path: Path, keys: Mapping[str, str]) -> ModelError:
    """Return the same error, with transformers' names replaced by the file's `keys`."""
    cause = str(error).removeprefix(f"{path}: ").removeprefix("rope_parameters.")
    cause = re.sub(r"\w+", lambda word: keys.get(word[0], word[0]), cause)
    return ModelError(f"{path}: {cause:.300}")


def _rope_divisors(header: Header, stored: FileTensor | None, pairs: int) -> tuple[float, ...]:
    own = _own_settings(header)
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1
    if own.get("rope.scaling.type") == "none":
        factor = 1
    if not isinstance(factor, int | float):
        raise ModelError(f"{header.path}: the factor of rope scaling is {factor!r:.60}, which is no number")
    if stored and stored.shape != (pairs,):
        raise ModelError(f"{stored.path}: {stored.name} has the shape {stored.shape}, not {(pairs,)}")
    values = hwrt.convert(stored.read(range(pairs)), "float32").tolist() if stored else [1]
    divisors = tuple(factor * value for value in values)
    if not all(0 < divisor < np.inf for divisor in divisors):
        raise ModelError(f"{header.path}: the factors of rope scaling must be above 0, not {divisors!r:.60}")
    return divisors


def _plain(value: Any) -> Any:
    """Return a size as one number.

    A size may be given for each layer. If all are the same, it is that one.
    """
    if not isinstance(value, np.ndarray):
        return value
    return value[0].item() if value.size and (value == value[0]).all() else value[:1000].tolist()
