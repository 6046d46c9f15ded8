"""MPNet: RoBERTa without types of token, and with a learned bias for the distance between two tokens."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt, field_validator

from hwrt import Array
from hwrt.bricks import Embedding, Symbol, Transpose
from hwrt.bricks.layers import Weights
from hwrt.llm.architectures.encoders.bert import Parts
from hwrt.llm.architectures.encoders.layers import part_of
from hwrt.llm.architectures.encoders.roberta import Roberta

_BIAS = "encoder.relative_attention_bias.weight"
_BUCKETS, _REACH = 32, 128


class MpNet(Roberta):
    """The MPNet encoder."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **{key: values for key, values in Roberta.only.items() if key != "is_causal"},  # It has no such mode.
        "relative_attention_num_buckets": (_BUCKETS,),
    }
    prefix: ClassVar[str] = "mpnet."
    parts: ClassVar[Parts] = Parts(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    vocab_size: PositiveInt = 30527

    @field_validator("pad_token_id", mode="plain")
    @classmethod
    def _fixed_padding(cls, stated: object) -> int:
        """transformers has this value built in, whatever the config says."""
        return 1

    @property
    def types(self) -> int:
        return 0

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from super().weight_shapes()
        yield _BIAS, (_BUCKETS, self.num_attention_heads)

    def shared_by_layers(self, w: Weights) -> tuple[Symbol, ...]:
        return (Transpose()(Embedding()(_buckets(), part_of(w, _BIAS)), name="distance_bias"),)


def _buckets() -> Array:
    """Return the bucket of each distance.

    Half are for each direction. Near distances have one each, and then they widen by √2 a bucket.
    """
    distances = np.arange(-_REACH, _REACH + 1)
    widening = np.ceil(8 * 2 ** (np.arange(8) / 2))
    firsts = np.concatenate([np.arange(8), widening])
    buckets: Array = np.searchsorted(firsts, np.abs(distances), "right") - 1 + _BUCKETS // 2 * (distances > 0)
    return buckets.astype(np.int32)
