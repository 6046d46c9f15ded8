"""Find a model and its adapters, on disk or on the hub, and open them together."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from hwrt import Config, ModelError, Plugin
from hwrt.llm import hub
from hwrt.llm.adapters.adapter import Adapter
from hwrt.llm.adapters.config import ADAPTER_CONFIG
from hwrt.llm.adapters.files import has_adapter
from hwrt.llm.checkpoints.checkpoint import has_safetensors
from hwrt.llm.checkpoints.formats import open_checkpoint, with_adapter_in
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint
from hwrt.llm.hub.download import Check
from hwrt.llm.hub.names import is_hub_name, is_other_repository

MAX_BASES = 4
"""An adapter's base model may be an adapter too, to this depth."""


def find_checkpoint(
    source: str,
    revision: str | None,
    adapters: Sequence[str],
    config: Config,
    progress: bool,
    plugins: Iterable[Plugin],
    check: Check,
    copies: bool = False,
) -> Checkpoint | EncoderCheckpoint:
    """Open a model with its adapters, and download what is missing. This blocks.

    The adapters come first, so that one that does not fit is refused before the model's weights are fetched.
    With `copies`, what lies in the user's Hugging Face cache is copied into hwrt's.
    """
    opened = [Adapter(hub.locate_adapter(name, config, progress, copies)) for name in adapters]
    named_by = ""
    for _ in range(MAX_BASES + 1):
        try:
            path = hub.locate(source, revision, config, progress, plugins, check, opened, copies)
            is_local = os.path.exists(os.path.expanduser(source))
            if not (path.is_dir() and has_adapter(path)):
                _refuse_adapter_beside_gguf(path, is_local and not opened)
                return open_checkpoint(path, plugins, opened)
            opened, own = with_adapter_in(path, opened)
            base = own.config.base_model_name_or_path
            # On the hub the weights beside an adapter often include it, and transformers passes over them.
            if has_safetensors(path) and (is_local or not is_other_repository(base, source)):
                return open_checkpoint(path, plugins, opened)
        except ModelError as error:
            if named_by:
                error.args = (
                    f"{str(error).rstrip('.')}. That is the base model of {named_by}. "
                    f"To use another, {_advice(named_by)}",
                )
            raise
        if not base or not (is_local or is_hub_name(base)):
            cause = (
                "no base model" if not base else f"{base!r:.200} as its base model, which is not on the hub"
            )
            raise ModelError(
                f"{source} has only an adapter, and its {ADAPTER_CONFIG} names {cause}: {_advice(source)}"
            )
        is_on_disk = os.path.exists(os.path.expanduser(base))
        named_by, source, revision = source, base, None if is_on_disk else own.config.revision
    raise ModelError(
        f"{named_by} names base models that are adapters too, in a circle or over {MAX_BASES} deep"
    )


def _advice(adapter: str) -> str:
    return f"name the model itself, and give {adapter} as its adapter"


def _refuse_adapter_beside_gguf(path: Path, is_unasked: bool) -> None:
    if is_unasked and not path.is_dir() and has_adapter(path.parent):
        raise ModelError(
            f"{path} lies beside a PEFT adapter, and may or may not include it. To merge the adapter, give "
            f"{path.parent} as the model's adapter. To load the file as it is, move it to another folder"
        )
