"""Work out from a folder's small files whether its model embeds, reranks or classifies."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from hwrt import ModelError
from hwrt.bricks import Brick, Sigmoid, Softmax
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.architectures.encoders.decoder import TokenLogits
from hwrt.llm.architectures.encoders.stages import Head
from hwrt.llm.checkpoints.files import validated
from hwrt.llm.encoders import modules
from hwrt.llm.encoders.checkpoint import Task
from hwrt.llm.encoders.modules import MODEL_SETTINGS, ModelSettings

MAX_LABELS = 1 << 20
CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")

_WITHOUT_A_TASK = ("Model", "ForMaskedLM", "ForPreTraining")


class _Labels(BaseModel):
    """The keys of config.json that describe a classifier's output."""

    id2label: dict[int, str | int] | None = None
    num_labels: int = Field(2, ge=1, le=MAX_LABELS)
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None

    @model_validator(mode="before")
    @classmethod
    def _read_settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        """id2label gives the count if it is there. The id of a single label does not matter."""
        if isinstance(named := config.get("id2label"), dict) and named:
            only = {0: str(*named.values())} if len(named) == 1 else named
            config = config | {"id2label": only, "num_labels": None}
        return {key: value for key, value in config.items() if value is not None}

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        if self.id2label and sorted(self.id2label) != list(range(len(self.id2label))):
            raise ValueError(f"id2label must name each label from 0 to {len(self.id2label) - 1}")
        return self

    @property
    def count(self) -> int:
        return len(self.id2label) if self.id2label else self.num_labels

    def names(self, count: int) -> tuple[str, ...]:
        named = self.id2label if self.id2label and len(self.id2label) == count else {}
        return tuple(str(named.get(id, f"LABEL_{id}")) for id in range(count))

    def activation(self, count: int) -> Brick | None:
        """Choose as transformers' text-classification pipeline does."""
        if self.problem_type == "regression":
            return None
        return Sigmoid() if count == 1 or self.problem_type == "multi_label_classification" else Softmax()


def saved_class(config: dict[str, Any]) -> str:
    """Return the name of transformers' class that a model was saved from."""
    names = config.get("architectures") or ["Model"]
    return str(names[0] if isinstance(names, list) else names)


def find_task(
    architecture: EncoderArchitecture,
    head: Head | None,
    config: dict[str, Any],
    settings: ModelSettings,
    folder: Path,
    config_path: Path,
) -> Task:
    """Return a model's task. `head` is what its modules do after the transformer, if it has any."""
    saved = saved_class(config)
    gives_scores = settings.model_type == "CrossEncoder" or bool(head and token_logits(head))
    if head and not gives_scores:
        return Task("embedding", head)
    if not (head or gives_scores) and saved.endswith(_WITHOUT_A_TASK):
        return Task("embedding", Head(("mean",), (), architecture.hidden_size))
    if not (head or saved.endswith(CLASSIFIERS)):
        raise ModelError(
            f"{config_path}: architectures has {saved!r}, whose head hwrt does not implement. "
            "An encoder embeds, or is a ...ForSequenceClassification or a ...ForTokenClassification"
        )
    labels = validated(_Labels, config, config_path)
    if not head and saved.endswith("ForTokenClassification"):
        head = architecture.token_head(labels.count)
        return Task("token_classification", head, labels.names(head.width), Softmax())
    head = head or architecture.sequence_head(labels.count)
    names, activation = distinct(labels.names(head.width)), labels.activation(head.width)
    if head.width > 1:
        return Task("classification", head, names, activation)
    return Task("reranking", head, names, activation, _rank_activation(config, settings, folder, config_path))


def token_logits(head: Head) -> TokenLogits | None:
    """Return the stage of a head that scores by the next token, if it has one."""
    return next((stage for stage in head.stages if isinstance(stage, TokenLogits)), None)


def distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the labels, with its id after each that repeats an earlier one."""
    kept: dict[str, None] = {}
    for id, name in enumerate(names):
        while name in kept:
            name = f"{name}_{id}"
        kept[name] = None
    return tuple(kept)


def _rank_activation(
    config: dict[str, Any], settings: ModelSettings, folder: Path, config_path: Path
) -> Brick | None:
    """Find a reranker's activation. It has been kept in three places, of which the newest counts."""
    if settings.activation_fn:
        return modules.activation(settings.activation_fn, folder / MODEL_SETTINGS)
    section = config.get("sentence_transformers")
    name = config.get("sbert_ce_default_activation_function")
    name = section.get("activation_fn", name) if isinstance(section, dict) else name
    return modules.activation(name or "torch.nn.Sigmoid", config_path)
