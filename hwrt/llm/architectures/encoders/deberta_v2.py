"""DeBERTa, versions 2 and 3: BERT, with attention that pairs each token's content with distances."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from hwrt import Array
from hwrt.bricks import Concatenate, DisentangledAttention, RaggedAttention, RaggedPool, Symbol
from hwrt.bricks.layers import Weights, linear
from hwrt.llm.architectures.encoders.base import Computed, Rows
from hwrt.llm.architectures.encoders.bert import POSITIONS, Bert, Classifier, Parts
from hwrt.llm.architectures.encoders.layers import HEAD_ACTIVATIONS, layer_norm, shapes_of, wanted_rows
from hwrt.llm.architectures.encoders.stages import Head

_CONV, _CONV_NORM, _PROJECTION = "encoder.conv.conv", "encoder.conv.LayerNorm", "embeddings.embed_proj"
_LONGEST_TEXT = 8192
_TERMS = {"p2c": "query", "c2p": "key"}
"""The terms that a score may have besides that of the contents, each with the distances' role in it."""


def _listed(words: Any) -> Any:
    return [word.strip() for word in words.lower().split("|")] if isinstance(words, str) else words or ()


_Words = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class DebertaV2(Bert):
    """The DeBERTa-v2 encoder. DeBERTa-v3 differs only in how it was trained."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **{key: values for key, values in Bert.only.items() if key != "position_embedding_type"},
        **dict.fromkeys(("pooler_hidden_act", "conv_act"), tuple(HEAD_ACTIVATIONS)),
    }
    prefix: ClassVar[str] = "deberta."
    parts: ClassVar[Parts] = Parts(*(f"attention.self.{role}_proj" for role in ("query", "key", "value")))

    vocab_size: PositiveInt = 128100
    hidden_size: PositiveInt = 1536
    num_hidden_layers: int = Field(24, gt=0, le=1024)
    num_attention_heads: PositiveInt = 24
    intermediate_size: PositiveInt = 6144
    max_position_embeddings: int = Field(512, gt=0, le=1 << 20)
    type_vocab_size: int = Field(0, ge=0)
    layer_norm_eps: NonNegativeFloat = 1e-7
    attention_head_size: PositiveInt | None = None
    embedding_size: PositiveInt | None = None
    position_biased_input: bool = True
    relative_attention: bool = False
    max_relative_positions: int = -1
    position_buckets: int = -1
    pos_att_type: _Words = ()
    norm_rel_ebd: _Words = ()
    share_att_key: bool = False
    conv_kernel_size: int = Field(0, le=15)
    conv_groups: PositiveInt = 1
    conv_act: str = "tanh"
    pooler_hidden_act: str = "gelu"

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.attention_head_size not in (None, self.hidden_size // self.num_attention_heads):
            raise ValueError("attention_head_size must be hidden_size / num_attention_heads")
        if self.taps and (self.conv_kernel_size % 2 == 0 or self.hidden_size % self.conv_groups):
            raise ValueError("conv_kernel_size must be odd, and conv_groups must divide hidden_size")
        return self

    @property
    def most_tokens(self) -> int:
        """Without embeddings for positions, it can read more than it was trained on."""
        return max(self.max_position_embeddings, 0 if self.position_biased_input else _LONGEST_TEXT)

    @property
    def terms(self) -> list[str]:
        return [term for term in _TERMS if term in self.pos_att_type]

    @property
    def uses_distances(self) -> bool:
        return self.relative_attention and bool(self.terms)

    @property
    def farthest(self) -> int:
        """The distance from which on all share a bucket."""
        return (
            self.max_relative_positions if self.max_relative_positions > 0 else self.max_position_embeddings
        )

    @property
    def span(self) -> int:
        """How many buckets each direction has."""
        return self.position_buckets if self.position_buckets > 0 else self.farthest

    @property
    def taps(self) -> range:
        """The distances that the convolution after the first layer reads, if there is one."""
        return range(-(self.conv_kernel_size // 2), (self.conv_kernel_size + 1) // 2)

    @property
    def spare_tensors(self) -> str:
        spare = [super().spare_tensors, r"(lm|mask)_predictions\..+|embeddings\.\w+\._weight"]
        spare += [] if self.position_biased_input else [POSITIONS]
        return "|".join(
            spare if self.uses_distances else [*spare, r"encoder\.(rel_embeddings|LayerNorm)\..+"]
        )

    def embedding_shapes(self, width: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, shape in super().embedding_shapes(self.embedding_size or width):
            if name != POSITIONS or self.position_biased_input:
                yield name, shape
        if self.embedding_size not in (None, width):
            yield f"{_PROJECTION}.weight", (width, self.embedding_size or width)

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from super().weight_shapes()
        yield from ((name, weight.shape) for name, weight in self.computed_weights())
        if self.taps:
            yield f"{_CONV}.bias", (self.hidden_size,)
            yield from shapes_of(_CONV_NORM, (self.hidden_size,))

    def computed_weights(self) -> Iterator[tuple[str, Computed]]:
        """The projections of the distances depend on no text, and the convolution becomes one matrix."""
        width, count = self.hidden_size, len(self.taps)
        if count:
            kernel = {f"{_CONV}.weight": (width, width // self.conv_groups, count)}
            yield f"{_CONV}.weight", Computed((width, count * width), kernel, _as_matrix)
        for index in range(self.num_hidden_layers if self.uses_distances else 0):
            for term, role in _TERMS.items():
                yield f"distances.{index}.{role}", self._projected_distances(index, term)

    def _projected_distances(self, index: int, term: str) -> Computed:
        width, shape = self.hidden_size, (2 * self.span, self.hidden_size)
        if term not in self.terms:
            return Computed(shape, {}, partial(np.zeros, shape))
        part = (
            f"{self.layers}.{index}.attention.self.{'' if self.share_att_key else 'pos_'}{_TERMS[term]}_proj"
        )
        sources = {"encoder.rel_embeddings.weight": shape, **dict(shapes_of(part, (width, width)))}
        if "layer_norm" in self.norm_rel_ebd:
            sources |= dict(shapes_of("encoder.LayerNorm", (width,)))
        return Computed(shape, sources, partial(_projected, self.layer_norm_eps))

    def sequence_head(self, labels: int) -> Head:
        return Classifier(activation=HEAD_ACTIVATIONS[self.pooler_hidden_act]).head(self.hidden_size, labels)

    def own_inputs(self, places: Array, lengths: Array) -> list[Array]:
        """Return the start and the end of each tap's row. The range is empty outside the row's own text."""
        inputs = []
        for tap in filter(None, self.taps):
            is_inside = (places + tap >= 0) & (places + tap < lengths)
            starts = np.where(is_inside, np.arange(len(places)) + tap, 0)
            inputs += [starts, starts + is_inside]
        return inputs

    def embed(self, w: Weights, rows: Rows) -> Any:
        x = super().embed(w, rows)
        return linear(x, w.embed_proj, "embedding_proj") if "embed_proj" in w else x

    def shared_by_layers(self, w: Weights) -> tuple[Any, ...]:
        return (self._buckets(),) if self.uses_distances else ()

    def attend(self, w: Weights, index: int, *inputs: Any) -> Any:
        heads, name = self.num_attention_heads, f"layer{index}_attention"
        scale = (self.hidden_size // heads * (1 + len(self.terms))) ** -0.5
        if not self.uses_distances:
            return RaggedAttention(heads, scale)(*inputs, name=name)
        distances = (w.distances[index][role] for role in _TERMS.values())
        return DisentangledAttention(heads, scale)(*inputs[:4], *distances, inputs[4], name=name)

    def layer(self, x: Any, w: Weights, rows: Rows, index: int, shared: Any, wanted: Symbol | None) -> Any:
        h = super().layer(x, w, rows, index, shared, wanted)
        if index or not self.taps:
            return h
        shifted = [RaggedPool()(x, *rows.own[at : at + 2]) for at in range(0, len(rows.own), 2)]
        shifted.insert(len(shifted) // 2, x)
        [neighbours] = wanted_rows(wanted, Concatenate(1)(*shifted, name="conv_taps"))
        h = h + HEAD_ACTIVATIONS[self.conv_act](linear(neighbours, w.encoder.conv.conv, "conv"))
        return layer_norm(h, w.encoder.conv.LayerNorm, self.layer_norm_eps, "conv_norm")

    def _buckets(self) -> Array:
        """Return the bucket of a key at each distance after its query. Far ones widen by a fixed factor."""
        before = np.arange(self.most_tokens - 1, -self.most_tokens, -1)
        if self.position_buckets > 0:
            near, size = self.position_buckets // 2, np.abs(before)
            with np.errstate(all="ignore"):  # transformers rounds each step to float32.
                ratios = (np.append(size, self.farthest - 1) / near).astype(np.float32)
                logs = np.log(ratios, dtype=np.float64).astype(np.float32)
                far = np.nan_to_num(np.ceil(logs[:-1] / logs[-1] * np.float32(near - 1)) + near)
            before = np.where(size <= near, before, far * np.sign(before))
        buckets: Array = np.clip(before + self.span, 0, 2 * self.span - 1).astype(np.int32)
        # The table need not reach past the last distance at which a bucket changes.
        changes = np.flatnonzero(np.diff(buckets))
        spare = min(changes[0], len(buckets) - 2 - changes[-1]) if len(changes) else 0
        return buckets[spare : len(buckets) - spare]


def _projected(eps: float, table: Array, weight: Array, bias: Array, *norm: Array) -> Array:
    if norm:
        centred = table - table.mean(1, keepdims=True)
        table = centred / np.sqrt(centred.var(1, keepdims=True) + eps) * norm[0] + norm[1]
    projected: Array = table @ weight.T + bias
    return projected


def _as_matrix(kernel: Array) -> Array:
    """Lay a grouped kernel out for rows that hold the taps side by side."""
    width, size, taps = kernel.shape
    matrix = np.zeros((width, taps, width))
    for first in range(0, width, size):
        matrix[first : first + size, :, first : first + size] = kernel[first : first + size].swapaxes(1, 2)
    return matrix.reshape(width, -1)
