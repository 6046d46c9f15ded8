"""Read the files in which sentence-transformers says what a model does around its transformer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from hwrt import ModelError, bricks
from hwrt.llm.architectures.encoders import stages
from hwrt.llm.architectures.encoders.stages import Head, Mode, Stage
from hwrt.llm.checkpoints.files import read_json, read_json_list, validated

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
MAX_MODULES = 64

_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_ACTIVATIONS: dict[str, bricks.Brick | None] = {
    "Identity": None,
    "Tanh": bricks.Tanh(),
    "Sigmoid": bricks.Sigmoid(),
    "ReLU": bricks.Relu(),
    "GELU": bricks.Gelu(),
    "SiLU": bricks.Silu(),
}
# In the order in which their vectors stand side by side.
_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

_Settings = TypeVar("_Settings", bound=BaseModel)
_Nothing = Annotated[None, BeforeValidator(lambda value: value or None)]


@dataclass(frozen=True)
class Module:
    """One entry of modules.json."""

    kind: str
    folder: str
    """Within the model's own."""

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")


class ModelSettings(BaseModel):
    """The keys of config_sentence_transformers.json."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] | None = None
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: PositiveInt | None = None


class _Whole(BaseModel):
    """Settings of which any might change the result, so that an unknown one is refused."""

    model_config = ConfigDict(extra="forbid")


class _Text(_Whole):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]
    format: Literal["auto", "flat", "structured"] = "auto"


class _TemplateArguments(_Whole):
    add_generation_prompt: bool = False


class _Processing(_Whole):
    chat_template: _TemplateArguments = _TemplateArguments()


class _ConfigArguments(_Whole):
    trust_remote_code: Any = None
    """sentence-transformers drops this key, as a model cannot vouch for its own code."""


class _ModelArguments(_ConfigArguments):
    """These choose how PyTorch computes the same function."""

    dtype: Any = None
    torch_dtype: Any = None
    attn_implementation: Any = None
    add_pooling_layer: Any = None


def _arguments(*names: str) -> Any:
    """Return a field that has had several names, of which the first that is present counts."""
    return Field(None, validation_alias=AliasChoices(*names))


class TransformerSettings(_Whole):
    """The keys of the transformer module's config."""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification", "text-generation"] | None = (
        None
    )
    modality_config: dict[Literal["text", "message"], _Text] = {}
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    unpad_inputs: bool | None = None
    processing_kwargs: Annotated[_Processing, BeforeValidator(lambda value: value or {})] = _Processing()
    query_length: _Nothing = None
    document_length: _Nothing = None
    query_expansion: _Nothing = None
    model_args: _ModelArguments | None = _arguments("model_args", "model_kwargs")
    tokenizer_args: dict[str, Any] | None = _arguments("tokenizer_args", "processor_kwargs")
    config_args: _ConfigArguments | None = _arguments("config_args", "config_kwargs")

    def tokenizer_overrides(self) -> dict[str, Any]:
        """Return what replaces the keys of tokenizer_config.json.

        The class is chosen before these are read.
        """
        length = {"model_max_length": self.max_seq_length} if self.max_seq_length else {}
        return length | {k: v for k, v in (self.tokenizer_args or {}).items() if k != "tokenizer_class"}


class _Pooling(_Whole):
    embedding_dimension: PositiveInt | None = None
    word_embedding_dimension: PositiveInt | None = None
    pooling_mode: Annotated[
        tuple[Mode, ...], BeforeValidator(lambda mode: [mode] if isinstance(mode, str) else mode)
    ] = Field(min_length=1, max_length=len(_SWITCHES))
    include_prompt: bool = True


class _OnVectors(_Whole):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None

    def check_output(self, path: Path, may_score: bool) -> None:
        """Refuse a module whose output hwrt would misread.

        Scores are set aside, and the next module would read the vector from before this one.
        """
        if self.module_output_name == "scores" and not may_score:
            raise ModelError(
                f"{path}: module_output_name is 'scores', "
                "which hwrt implements only for a CrossEncoder's last module"
            )


class _Dense(_OnVectors):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False


class _LogitScore(_Whole):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


def read_modules(folder: Path) -> list[Module]:
    """Read modules.json, whose first entry is the transformer.

    A folder that transformers alone wrote has none.
    """
    path, modules = folder / MODULES, []
    if not path.exists():
        return []
    entries = read_json_list(path)
    if len(entries) > MAX_MODULES:
        raise ModelError(f"{path} has {len(entries):,} modules, and the limit is {MAX_MODULES}")
    for entry in entries:
        name, place = (entry.get("type"), entry.get("path")) if isinstance(entry, dict) else (None, None)
        if not (isinstance(name, str) and isinstance(place, str)):
            raise ModelError(f"{path}: a module needs a type and a path, but one is {entry!r:.200}")
        kind = name.rpartition(".")[2]
        if kind not in _KINDS or not name.startswith("sentence_transformers."):
            raise ModelError(f"{path} has the module {name!r}, and hwrt implements only: {', '.join(_KINDS)}")
        within = PurePosixPath(place)
        if within.is_absolute() or ".." in within.parts or not place.isprintable():
            raise ModelError(f"{path} names {place!r}, which is not in the model's own folder")
        modules.append(Module(kind, within.as_posix()))
    if not modules or modules[0].kind != "Transformer":
        raise ModelError(f"{path}: the first module must be a Transformer")
    return modules


def read_settings(kind: type[_Settings], *candidates: Path) -> _Settings:
    """Read the first of the files that has any settings, or else return the defaults."""
    for path in candidates:
        if content := read_json(path, optional=True):
            return validated(kind, content, path)
    return kind()


def takes_messages(transformer: Path) -> bool:
    """Whether the transformer module asks for the chat template."""
    candidates = (transformer / name for name in TRANSFORMER_SETTINGS)
    return "message" in read_settings(TransformerSettings, *candidates).modality_config


def read_answer_tokens(folder: Path, modules: list[Module], vocab_size: int) -> tuple[int, ...]:
    """Return the tokens that a LogitScore compares. `modules` are those after the transformer."""
    if len(modules) > 1:
        raise ModelError(f"{folder / MODULES}: hwrt implements a LogitScore only as the last module")
    path = folder / modules[0].folder / "config.json"
    score = validated(_LogitScore, read_json(path), path)
    tokens = tuple(id for id in (score.true_token_id, score.false_token_id) if id is not None)
    if max(tokens) >= vocab_size:
        raise ModelError(f"{path}: token id {max(tokens)} is out of range for a vocabulary of {vocab_size:,}")
    return tokens


def read_head(folder: Path, modules: list[Module], hidden: int, gives_scores: bool) -> Head:
    """Return what the modules after the transformer do. Their weights are named `FOLDER/TENSOR`."""
    first, *others = [module for module in modules if module.kind != "Dropout"] or [Module("none", "")]
    if first.kind != "Pooling":
        raise ModelError(f"{folder / MODULES}: the module after the Transformer must be a Pooling")
    path = folder / first.folder / "config.json"
    pooling = validated(_Pooling, _with_mode(read_json(path)), path)
    steps, width = list[Stage](), hidden * len(pooling.pooling_mode)
    for module in others:
        path = folder / module.folder / "config.json"
        may_score = gives_scores and module is others[-1]
        if module.kind == "Dense":
            dense = validated(_Dense, read_json(path), path)
            dense.check_output(path, may_score)
            if dense.in_features != width:
                raise ModelError(
                    f"{path}: in_features is {dense.in_features}, but it is given {width} values"
                )
            steps += [stages.Dense(f"{module.folder}/linear", (dense.out_features, width), dense.bias)]
            if brick := activation(dense.activation_function, path):
                steps.append(stages.Activation(brick))
            width = dense.out_features
        elif module.kind == "LayerNorm":
            steps.append(stages.LayerNorm(f"{module.folder}/norm", width))
        elif module.kind == "Normalize":
            if path.parent != folder:
                read_settings(_OnVectors, path).check_output(path, may_score)
            steps.append(stages.Normalize())
        else:
            raise ModelError(
                f"{folder / MODULES} has a {module.kind} after its Pooling, which hwrt does not implement"
            )
    return Head(pooling.pooling_mode, tuple(steps), width, pooling.include_prompt)


def activation(name: object, path: Path) -> bricks.Brick | None:
    """Return the brick, if any, for the name of one of PyTorch's classes."""
    kind = name.rpartition(".")[2] if isinstance(name, str) and name.startswith("torch.nn.") else ""
    if kind not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise ModelError(f"{path} has the activation {name!r}, and hwrt implements only torch.nn's {known}")
    return _ACTIVATIONS[kind]


def _with_mode(config: Mapping[str, Any]) -> dict[str, Any]:
    """Name the pooling modes. Older files have a switch for each mode."""
    rest = {key: value for key, value in config.items() if key not in _SWITCHES}
    switched = [mode for key, mode in _SWITCHES.items() if config.get(key)]
    return rest | {"pooling_mode": config.get("pooling_mode") or switched or "mean"}
