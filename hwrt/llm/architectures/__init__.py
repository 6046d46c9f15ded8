"""Model architectures, one file for each family."""

from collections.abc import Iterable, Iterator
from inspect import isabstract
from pathlib import Path
from typing import Any

from hwrt import ModelError, Plugin
from hwrt.llm.architectures.base import Architecture, custom_code_fault
from hwrt.llm.architectures.deepseek_v3 import DeepseekV3
from hwrt.llm.architectures.encoders import ENCODERS
from hwrt.llm.architectures.gemma2 import Gemma2
from hwrt.llm.architectures.gemma3 import Gemma3
from hwrt.llm.architectures.gpt_oss import GptOss
from hwrt.llm.architectures.granite import Granite
from hwrt.llm.architectures.granitemoe import Granite4, GraniteMoe
from hwrt.llm.architectures.lfm2 import Lfm2
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.architectures.mistral import Mistral
from hwrt.llm.architectures.mixtral import Mixtral
from hwrt.llm.architectures.multimodal import is_multimodal, text_config
from hwrt.llm.architectures.olmoe import Olmoe
from hwrt.llm.architectures.phi3 import Phi3
from hwrt.llm.architectures.qwen2 import Qwen2
from hwrt.llm.architectures.qwen2_moe import Qwen2Moe
from hwrt.llm.architectures.qwen3 import Qwen3
from hwrt.llm.architectures.qwen3_5 import Qwen35, Qwen35Moe
from hwrt.llm.architectures.qwen3_moe import Qwen3Moe
from hwrt.llm.architectures.smollm3 import SmolLm3
from hwrt.llm.checkpoints.files import validated

BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "deepseek_v3": DeepseekV3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": Granite4,
    "granitemoeshared": GraniteMoe,
    "lfm2": Lfm2,
    "mixtral": Mixtral,  # It comes before Llama, whose name it has in GGUF.
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "olmoe": Olmoe,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLm3,
}


def architecture_of(config: dict[str, Any], path: Path, plugins: Iterable[Plugin] = ()) -> Architecture:
    """Return the architecture that the settings of a config.json describe. Errors name `path`."""
    own = text_config(config) if is_multimodal(config) else config
    known, faults = list[str](), list[str]()
    for model_type, kind in known_families(plugins, faults):
        if model_type == own.get("model_type"):
            # A plugin's architecture may be that very code.
            if model_type in BY_MODEL_TYPE and (fault := custom_code_fault(config)):
                raise ModelError(f"{path}: {fault}")
            return validated(kind, own, path)
        known.append(model_type)
    raise ModelError(
        f"{path}: model_type is {own.get('model_type')!r}, and hwrt implements only: {', '.join(known)}"
        f", and the encoders {', '.join(ENCODERS)}{''.join(faults)}"
    )


def known_families(plugins: Iterable[Plugin], faults: list[str]) -> Iterator[tuple[str, type[Architecture]]]:
    """Yield each model type with its architecture. A plugin is asked only once the others are used up.

    For a plugin that fails, `faults` gets a sentence to end an error with.
    """
    yield from BY_MODEL_TYPE.items()
    for plugin in plugins:
        try:
            for name, kind in plugin.architectures().items():
                if not (isinstance(kind, type) and issubclass(kind, Architecture)) or isabstract(kind):
                    raise TypeError(f"{kind!r} is not a whole subclass of hwrt.llm.Architecture")
                yield str(name), kind
        except Exception as error:
            faults.append(
                f". Those of the plugin {plugin.name} are left out: {type(error).__name__}: {error}"
            )
