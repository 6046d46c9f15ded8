"""An adapter_config.json."""

import logging
import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from hwrt.llm.adapters.patterns import Patterns
from hwrt.llm.checkpoints.files import read_json, validated

logger = logging.getLogger("hwrt.llm")

ADAPTER_CONFIG = "adapter_config.json"
LAYER = re.compile(r"\.(\d{1,9})\.")

_HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of `init_lora_weights` that leave the base model's weights as they are."""
_CANNOT_BE_MERGED = {
    "alora_invocation_tokens": "an activated LoRA applies only after those tokens, so it cannot be merged",
    "arrow_config": "Arrow chooses among adapters for each token, so it cannot be merged",
}
_VARIANT = re.compile(r"use_.+|.+_config|layer_replication")
"""How PEFT names the settings that turn on another kind of LoRA."""
_WITHOUT_EFFECT = (
    *("peft_version", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("bias", "runtime_config", "merge_weights", "modules_to_tie", "target_modules_to_tie", "layers_pattern"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    "fan_in_fan_out",  # PEFT obeys it only for GPT-2's transposed layers, which no architecture here has.
)
"""These matter only in training, or for which tensors are saved."""


def _check_name(name: str) -> str:
    if not name.isprintable():
        raise ValueError("a name cannot have control characters")
    return name


def _check_revision(revision: str | None) -> str | None:
    if revision and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
        raise ValueError("that is not the name of a branch, a tag or a commit")
    return revision or None


_Alpha = Annotated[float, Field(ge=-1e9, le=1e9)]
_OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class LoraConfig(BaseModel):
    """The settings of a LoRA adapter, with PEFT's names and defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: Annotated[str, Field(max_length=1024), AfterValidator(_check_name)] = ""
    revision: Annotated[str | None, AfterValidator(_check_revision)] = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] = {}
    r: PositiveInt = 8
    lora_alpha: _Alpha = 8
    rank_pattern: Annotated[dict[str, PositiveInt], AfterValidator(Patterns)] = {}
    alpha_pattern: Annotated[dict[str, _Alpha], AfterValidator(Patterns)] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: Annotated[list[int], _OneOrMany] = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    ensure_weight_tying: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_methods(cls, config: dict[str, Any]) -> dict[str, Any]:
        if str(kind := config.get("peft_type")).upper() != "LORA":
            raise ValueError(f"peft_type is {kind!r:.60}, and of PEFT's adapters hwrt implements only LORA")
        if (task := config.get("task_type")) not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION", *_HEADS):
            raise ValueError(f"task_type is {task!r:.60}, which hwrt does not implement")
        if (start := config.get("init_lora_weights")) not in (None, *_KEEP_THE_BASE):
            raise ValueError(
                f"init_lora_weights is {start!r:.60}, so the adapter was trained on a changed copy of its "
                "base model. Save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion. "
                "If the base model that you load is that changed copy, set init_lora_weights to true"
            )
        known = {*cls.model_fields, *_WITHOUT_EFFECT, "peft_type", "init_lora_weights"}
        for key, value in config.items():
            if value and key not in known:
                if key in _CANNOT_BE_MERGED or _VARIANT.fullmatch(key):
                    cause = _CANNOT_BE_MERGED.get(key, "hwrt does not implement that")
                    raise ValueError(f"{key} is {value!r:.60}: {cause}")
                logger.warning("%s has the unknown key %.60r, which is ignored", ADAPTER_CONFIG, key)
        return {key: value for key, value in config.items() if value is not None}

    @property
    def head_class(self) -> str | None:
        """How the name of transformers' class ends, if the adapter was trained with a classifier."""
        saved = str(self.auto_mapping.get("base_model_class"))
        return _HEADS.get(self.task_type or "") or next(filter(saved.endswith, _HEADS.values()), None)

    @property
    def targets_every_layer(self) -> bool:
        is_plain = isinstance(self.target_modules, list) and not re.search(r"\d\.", str(self.target_modules))
        return is_plain and not (self.layers_to_transform or self.exclude_modules or self.target_parameters)

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        """Return the rank of a module or a parameter, and the factor by which B @ A is multiplied."""
        rank, alpha = self.rank_pattern.get(target, self.r), self.alpha_pattern.get(target, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def parameters_of(self, module: str) -> list[str]:
        """Return those of a module's parameters that are targets, in the order in which PEFT wraps them."""
        own = ("gate_up_proj", "down_proj") if module.endswith(".experts") else ("weight",)
        names = (f"{module}.{name}" for name in own)
        return [name for name in names if ends_with_any(name, self.target_parameters)]

    def excludes(self, module: str) -> str | None:
        """Return the setting by which PEFT would not adapt a module. Regular expressions are not tried."""
        if isinstance(self.exclude_modules, list) and ends_with_any(module, self.exclude_modules):
            return "exclude_modules"
        if not isinstance(self.target_modules, list) or module in self.target_modules:
            return None
        layer = LAYER.search(module)
        if not layer and self.ensure_weight_tying:
            return None
        if module.rpartition(".")[2] not in {target.rpartition(".")[2] for target in self.target_modules}:
            return "target_modules"
        if self.layers_to_transform and layer and int(layer[1]) not in self.layers_to_transform:
            return "layers_to_transform"
        return None

    def tokens_of(self, module: str) -> list[int]:
        """Return the rows of an embedding or a head that were trained.

        PEFT also saves the embedding's rows for a head that is tied to it, without listing that head.
        """
        if isinstance(indices := self.trainable_token_indices, list):
            return indices
        listed = {name.rpartition(".")[2]: rows for name, rows in indices.items()}
        shared = listed.get("embed_tokens", []) if ends_with_any(module, ["lm_head"]) else []
        return next((rows for name, rows in indices.items() if ends_with_any(module, [name])), shared)


def ends_with_any(name: str, endings: list[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def read_config(folder: Path) -> LoraConfig:
    return validated(LoraConfig, read_json(folder / ADAPTER_CONFIG), folder / ADAPTER_CONFIG)
