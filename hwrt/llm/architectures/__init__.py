"""Model architectures, one file each."""

from collections.abc import Iterable
from inspect import isabstract
from pathlib import Path
from typing import Any

from hwrt import ModelError, Plugin
from hwrt.llm.architectures.base import Architecture, custom_code_fault
from hwrt.llm.architectures.encoders import ENCODERS
from hwrt.llm.architectures.granitemoe import GraniteMoe
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.architectures.qwen3 import Qwen3
from hwrt.llm.architectures.qwen3_moe import Qwen3Moe
from hwrt.llm.checkpoints.files import validated

BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "llama": Llama,
    "granitemoe": GraniteMoe,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def architecture_of(config: dict[str, Any], path: Path, plugins: Iterable[Plugin] = ()) -> Architecture:
    """Return the architecture that the settings of a config.json describe. Errors name `path`."""
    model_type = config.get("model_type")
    kind = BY_MODEL_TYPE.get(model_type) if isinstance(model_type, str) else None
    if kind and (fault := custom_code_fault(config)):  # A plugin's architecture may be that very code.
        raise ModelError(f"{path}: {fault}")
    return validated(kind or _from_plugins(model_type, path, plugins), config, path)


def _from_plugins(model_type: Any, path: Path, plugins: Iterable[Plugin]) -> type[Architecture]:
    known, faults = list(BY_MODEL_TYPE), []
    for plugin in plugins:
        try:
            for name, kind in plugin.architectures().items():
                if not (isinstance(kind, type) and issubclass(kind, Architecture)) or isabstract(kind):
                    raise TypeError(f"{kind!r} is not a whole subclass of hwrt.llm.Architecture")
                if name == model_type:
                    return kind
                known.append(str(name))
        except Exception as error:
            faults.append(
                f". Those of the plugin {plugin.name} are left out: {type(error).__name__}: {error}"
            )
    raise ModelError(
        f"{path}: model_type is {model_type!r}, and hwrt implements only: {', '.join(known)}"
        f", and the encoders {', '.join(ENCODERS)}{''.join(faults)}"
    )
