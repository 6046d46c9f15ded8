"""DistilBERT: BERT without types of token, under other names."""

from typing import ClassVar

from pydantic import AliasChoices, Field, PositiveInt, field_validator

from hwrt.bricks import Relu
from hwrt.llm.architectures.encoders.bert import Bert, Classifier, Parts


class DistilBert(Bert):
    """The DistilBERT encoder."""

    prefix: ClassVar[str] = "distilbert."
    layers: ClassVar[str] = "transformer.layer"
    parts: ClassVar[Parts] = Parts(
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        ffn_norm="output_layer_norm",
    )
    classifier: ClassVar[Classifier] = Classifier("pre_classifier", Relu())

    hidden_size: PositiveInt = Field(768, validation_alias=AliasChoices("hidden_size", "dim"))
    num_hidden_layers: PositiveInt = Field(6, validation_alias=AliasChoices("num_hidden_layers", "n_layers"))
    num_attention_heads: PositiveInt = Field(
        12, validation_alias=AliasChoices("num_attention_heads", "n_heads")
    )
    intermediate_size: PositiveInt = Field(3072, alias="hidden_dim")
    hidden_act: str = Field("gelu", alias="activation")

    @field_validator("layer_norm_eps", mode="plain")
    @classmethod
    def _fixed_epsilon(cls, stated: object) -> float:
        """transformers has this value built in, whatever the config says."""
        return 1e-12

    @property
    def types(self) -> int:
        return 0
