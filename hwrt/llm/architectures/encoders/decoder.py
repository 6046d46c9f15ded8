"""A decoder as an encoder: its own layers, with each text whole in the pass and no cache."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, cast

from pydantic import InstanceOf

from hwrt import Array, ModelError, Plugin
from hwrt.bricks import Symbol
from hwrt.llm.architectures import architecture_of
from hwrt.llm.architectures.base import EMBEDDING, HEAD, Architecture, Shapes, custom_code_fault
from hwrt.llm.architectures.encoders.base import EncoderArchitecture, Rows
from hwrt.llm.architectures.encoders.layers import wanted_rows
from hwrt.llm.architectures.encoders.stages import Dense, Difference, Head, Stage
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.architectures.multimodal import is_multimodal
from hwrt.llm.checkpoints.arrangement import Arrangement

_ENCODER_CLASS = re.compile(r"(Text)?(Model|For(Sequence|Token)Classification)$")
"""How the names of transformers' classes end that use a decoder's layers and do not generate."""

_CHECKED_LAYERS = 1024


class DecoderAsEncoder(EncoderArchitecture):
    """Runs any family of `Llama` whose layers have only plain attention."""

    words: ClassVar[str] = EMBEDDING
    layers: ClassVar[str] = "model.layers"

    decoder: InstanceOf[Llama]
    pad_token_id: int | None = None
    token_classification_bias: bool = True

    @classmethod
    def around(
        cls, decoder: Architecture, is_causal: bool, path: Path, **settings: Any
    ) -> "DecoderAsEncoder":
        if fault := _fault_of(decoder):
            raise ModelError(f"{path}: the model has {fault}, which hwrt implements only for generation")
        if not is_causal:
            decoder = _bidirectional(type(decoder)).model_construct(**dict(decoder))
        sizes = {name: getattr(decoder, name) for name in EncoderArchitecture.model_fields}
        return cls.model_construct(decoder=decoder, **sizes, **settings)

    @classmethod
    def read(cls, config: dict[str, Any], path: Path, plugins: Iterable[Plugin]) -> "DecoderAsEncoder":
        """Return the architecture for the settings of a config.json. Errors name `path`."""
        if is_multimodal(config):
            raise ModelError(
                f"{path}: hwrt only generates with the multimodal model_type {config['model_type']!r}"
            )
        if fault := custom_code_fault(config):
            raise ModelError(f"{path}: {fault}")
        own, is_causal = config | {"is_causal": None}, config.get("is_causal") is not False
        if config.get("model_type") == "gemma3_text" and config.get("use_bidirectional_attention"):
            own["use_bidirectional_attention"], is_causal = None, False
            if isinstance(window := config.get("sliding_window", 4096), int):  # It spans both directions.
                own["sliding_window"] = window // 2
        if isinstance(saved := config.get("architectures"), list):
            own["architectures"] = [_ENCODER_CLASS.sub("ForCausalLM", str(name)) for name in saved]
        try:
            decoder = architecture_of(own, path, plugins)
        except ModelError as error:
            raise ModelError(
                str(error).replace(f"is {own.get('architectures')!r}", f"is {saved!r}")
            ) from None
        if not isinstance(padding := config.get("pad_token_id"), int | None):
            raise ModelError(f"{path}: pad_token_id must be a token's id, not {padding!r:.60}")
        has_bias = bool(config.get("token_classification_bias", True))
        return cls.around(decoder, is_causal, path, pad_token_id=padding, token_classification_bias=has_bias)

    @property
    def spare_tensors(self) -> str:
        return r"(lm_head|score)\..+|.*rotary_emb\.inv_freq"

    def our_name(self, stored: str) -> str:
        """A checkpoint of the layers alone lacks the prefix."""
        return f"model.{stored}" if stored.startswith(("embed_tokens.", "layers.", "norm.")) else stored

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        self.decoder.arrange_safetensors(tensors)

    def arrange_gguf(self, tensors: Arrangement) -> None:
        tensors.ignore(HEAD)
        self.decoder.arrange_gguf(tensors)

    @property
    def gguf_names(self) -> Mapping[str, str]:
        return self.decoder.gguf_tensors

    def is_delicate(self, name: str) -> bool:
        return super().is_delicate(name) or self.decoder.is_delicate(name)

    def own_inputs(self, places: Array, lengths: Array) -> list[Array]:
        return [lengths] if self.decoder.short_context else []

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        return ((name, shape) for name, shape in self.decoder.weight_shapes() if name != HEAD)

    def forward(self, weights: Mapping[str, Any], rows: Rows, wanted: Symbol | None = None) -> Symbol:
        batch = rows.batch._replace(lengths=rows.own[0] if rows.own else None)
        x = self.decoder.hidden_states({**weights, **self.decoder.computed_weights()}, None, batch)
        kept: Symbol = wanted_rows(wanted, x)[0]
        return kept

    def sequence_head(self, labels: int) -> Head:
        score = Dense("score", (labels, self.hidden_size), has_bias=False)
        return Head(("lasttoken",), (score,), labels, padding=self.pad_token_id)

    def token_head(self, labels: int) -> Head:
        return Head((), (Dense("score", (labels, self.hidden_size), self.token_classification_bias),), labels)

    def answer_head(self, tokens: tuple[int, ...]) -> Head:
        """Return a head that scores by the next token: the logit of the first of these, less any second's."""
        logits = TokenLogits(self.decoder, tokens)
        return Head(("lasttoken",), (logits, Difference()) if tokens[1:] else (logits,), 1)


@dataclass(frozen=True)
class TokenLogits(Stage):
    """The decoder's logits for a few tokens, from their rows of its head."""

    decoder: Llama
    tokens: tuple[int, ...]

    def weight_shapes(self) -> Shapes:
        return {HEAD: (len(self.tokens), self.decoder.hidden_size)}

    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any:
        return self.decoder.logits(x, weights[HEAD])


def _fault_of(decoder: Architecture) -> str | None:
    if not isinstance(decoder, Llama):
        return "an architecture that is no subclass of Llama"
    if decoder.attention_options().get("softcap"):
        return "attn_logit_softcapping"
    for index in range(min(decoder.num_hidden_layers, _CHECKED_LAYERS)):
        names = decoder.layer_shapes(index)
        if "self_attn.k_proj.weight" not in names:
            return "recurrent layers or latent attention"
        if "self_attn.sinks" in names:
            return "attention sinks"
    return None


@cache
def _bidirectional(family: Any) -> type[Llama]:
    class Bidirectional(family):  # type: ignore[misc]
        @property
        def is_causal(self) -> bool:
            return False

        def window_of(self, index: int) -> int | None:
            """As in transformers, the window then counts the rows on each side, without the row itself."""
            return cast(int | None, (window := super().window_of(index)) and window + 1)

    return Bidirectional
