"""The sampling settings of a GGUF file."""

import numpy as np

from hwrt import ModelError
from hwrt.llm.checkpoints.files import validated
from hwrt.llm.checkpoints.generation_config import GenerationConfig
from hwrt.llm.gguf.header import Header
from hwrt.llm.gguf.settings import in_file_terms

_PENALTY_WINDOW = 64
"""llama.cpp's default for how many tokens the repetition penalty looks back."""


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
        raise in_file_terms(error, header.path, keys) from None
