"""Find the architecture that a GGUF file describes."""

from collections.abc import Iterable

from hwrt import ModelError, Plugin
from hwrt.llm.architectures import known_families
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.encoders import GGUF_ENCODERS, GGUF_GEMMA
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.checkpoints.files import validated
from hwrt.llm.gguf.header import Header
from hwrt.llm.gguf.settings import GgufSettings


def require_whole_model(header: Header) -> None:
    if header.get("general.type", str) == "adapter" or "adapter.type" in header.settings:
        key = "adapter.type" if "adapter.type" in header.settings else "general.type"
        raise ModelError(
            f"{header.path}: {key} is {header.settings[key]!r:.60}, so it is an adapter, which hwrt does not "
            "apply. Merge it into its base model with llama.cpp's llama-export-lora, and load the result"
        )
    if (kind := header.get("general.type", str)) not in (None, "model"):
        raise ModelError(f"{header.path}: general.type is {kind!r:.60}, so it is not a whole model")
    if rotation := next((key for key in header.settings if key.startswith("prism.hadamard.")), None):
        raise ModelError(f"{header.path}: {rotation} is set, and hwrt does not implement rotated weights")


def family_of(file: GgufSettings, plugins: Iterable[Plugin] = ()) -> type[Architecture]:
    """Return the first family that has the file's `general.architecture` as its `gguf_name`, and fits it."""
    known, faults = list[str](), list[str]()
    for model_type, kind in known_families(plugins, faults):
        if name := vars(kind).get("gguf_name", model_type):
            if name == file.architecture and kind.fits_gguf(file):
                return kind
            known.append(name)
    raise ModelError(
        f"{file.path}: general.architecture is {file.architecture!r:.60}, "
        f"and hwrt implements only: {', '.join(dict.fromkeys(known))}"
        f", and the encoders {', '.join([*GGUF_ENCODERS, GGUF_GEMMA])}{''.join(faults)}"
    )


def read_architecture(file: GgufSettings, kind: type[Architecture]) -> Architecture:
    config = kind.gguf_config(file)
    file.refuse_unread()
    try:
        rope = validated(RopeSettings, config["rope_parameters"], file.path)
        return validated(kind, config | {"rope_parameters": rope}, file.path)
    except ModelError as error:
        raise file.in_file_terms(error) from None
