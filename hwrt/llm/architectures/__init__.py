"""Model architectures, one file each."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hwrt import ModelError
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.granitemoe import GraniteMoe
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.architectures.qwen3 import Qwen3
from hwrt.llm.architectures.qwen3_moe import Qwen3Moe

BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "llama": Llama,
    "granitemoe": GraniteMoe,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def architecture_of(config: dict[str, Any], path: Path) -> Architecture:
    """The architecture that the settings of a config.json describe. Errors name `path`."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in BY_MODEL_TYPE:
        raise ModelError(
            f"{path}: model_type is {model_type!r}, and hwrt implements only: {', '.join(BY_MODEL_TYPE)}"
        )
    try:
        return BY_MODEL_TYPE[model_type].model_validate(config)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        subject = (
            f"{key}: " if fault["type"] == "missing" else f"{key} is {fault['input']!r}: " if key else ""
        )
        raise ModelError(f"{path}: {subject}{fault['msg'].removeprefix('Value error, ')}") from None
