"""The text model within a checkpoint that also reads images."""

from typing import Any

from hwrt.llm.architectures.base import ONLY_IN_ANY_CONFIG
from hwrt.llm.checkpoints.arrangement import Arrangement

TEXT_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2",
    "qwen2_vl": "qwen2",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3",
}
"""The usual model type of the text model, by that of the whole."""

_VISION = ("vision_tower", "multi_modal_projector", "visual")
_TEXT_MODELS = ("model.language_model.model", "model.language_model", "language_model.model")
_QWEN_THETAS = {"qwen2_5_vl": 1e6, "qwen2_vl": 1e6, "qwen3_vl": 5e5}
"""The default bases of rope that differ from those of the text models alone."""


def is_multimodal(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in TEXT_MODEL_TYPES


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the text model, with the settings of the whole that apply to it.

    Older configs have its settings at the top. Its head counts as tied, since one that is stored with values
    of its own is used in any case.
    """
    whole, own = config["model_type"], config.get("text_config")
    own = {"rope_theta": _QWEN_THETAS.get(whole)} | (own if isinstance(own, dict) else config)
    if own.get("model_type") in (None, whole, f"{whole}_text"):
        own["model_type"] = TEXT_MODEL_TYPES[whole]
    shared = {key: config[key] for key in ONLY_IN_ANY_CONFIG if config.get(key) is not None}
    return own | shared | {"architectures": None, "tie_word_embeddings": True}


def keep_text_model(tensors: Arrangement) -> None:
    """Leave out the image encoder, and name the rest as in a checkpoint of the text model alone."""
    tensors.ignore(*_VISION, *(f"model.{part}" for part in _VISION))
    tensors.rename({"language_model.lm_head": "lm_head"} | dict.fromkeys(_TEXT_MODELS, "model"))
