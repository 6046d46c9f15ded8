"""An encoder in GGUF, read as llama.cpp reads it."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from hwrt import ModelError, Plugin
from hwrt.bricks import Sigmoid, Softmax
from hwrt.llm.architectures.encoders import GGUF_ENCODERS, GGUF_GEMMA
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.architectures.encoders.decoder import DecoderAsEncoder
from hwrt.llm.architectures.encoders.layers import HEAD_ACTIVATIONS
from hwrt.llm.architectures.encoders.modernbert import ModernBert
from hwrt.llm.architectures.encoders.stages import (
    Activation,
    Dense,
    Difference,
    Head,
    LayerNorm,
    Mode,
    Normalize,
    Stage,
)
from hwrt.llm.architectures.gemma3 import Gemma3
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.files import validated
from hwrt.llm.checkpoints.tensor import StoredTensor, as_one_row
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint, Task
from hwrt.llm.encoders.tasks import distinct
from hwrt.llm.encoders.templates import TemplateReader, format_template
from hwrt.llm.encoders.texts import Reader
from hwrt.llm.gguf.checkpoint import tensors_in
from hwrt.llm.gguf.family import family_of, read_architecture, require_whole_model
from hwrt.llm.gguf.header import Header
from hwrt.llm.gguf.names import our_name, their_name
from hwrt.llm.gguf.rope import ROPE_TENSORS
from hwrt.llm.gguf.settings import GgufSettings
from hwrt.llm.gguf.tensors import with_factors
from hwrt.llm.gguf.vocabulary import load_tokenizer
from hwrt.llm.text.tokenizer import Tokenizer

logger = logging.getLogger("hwrt.llm")

_MODES: dict[int, Mode] = {1: "mean", 2: "cls", 3: "lasttoken"}
_NO_POOLING, _RANK = 0, 4
_CLASSIFIER = "cls.output"


def is_gguf_encoder(header: Header) -> bool:
    name = header.get("general.architecture", str)
    return name in (*GGUF_ENCODERS, GGUF_GEMMA) or bool(header.get(f"{name}.pooling_type", int))


class EncoderGguf(EncoderCheckpoint):
    """An encoder's files in GGUF."""

    described_by = "header"

    def __init__(
        self, headers: Sequence[Header], plugins: Iterable[Plugin] = (), has_values: bool = True
    ) -> None:
        """`headers` are those of all its parts. Without `has_values` it can only be checked."""
        self._headers, self.path = headers, headers[0].path
        require_whole_model(headers[0])
        self._tensors = with_factors(tensors_in(headers), has_values)
        self._file = file = GgufSettings(headers[0], self._tensors, has_values)
        file.require_among("pooling_type", (_NO_POOLING, *_MODES, _RANK))
        pooling = file.count("pooling_type", _NO_POOLING)
        self.architecture = self._read_architecture(plugins)
        # The converter gives no pooling type to a classifier of the BERT family.
        if pooling == _RANK or (pooling == _NO_POOLING and file.has(f"{_CLASSIFIER}.weight")):
            self.task = self._classifier()
        else:
            self.task = self._embedder(_MODES.get(pooling, "mean"))

    def files(self) -> list[Path]:
        return [header.path for header in self._headers]

    def list_tensors(self) -> dict[str, StoredTensor]:
        tensors = Arrangement(self.path, self._tensors, self._tensors.__getitem__)
        tensors.ignore(*ROPE_TENSORS, *(["cls"] if self.task.kind == "embedding" else []))
        tensors.rename_each(partial(our_name, self.architecture.gguf_names))
        for matrix in (f"{_CLASSIFIER}.weight", self.architecture.gguf_names.get("token_types")):
            if matrix:
                tensors.change(matrix, as_one_row)
        self.architecture.arrange_gguf(tensors)
        return tensors.tensors()

    def spelling(self, name: str) -> str:
        return their_name(
            self.architecture.gguf_names, name.replace(self.architecture.layers, "model.layers")
        )

    def own_context(self) -> int:
        return self.architecture.most_tokens

    def read_vocabulary(self, name: str, context: int) -> tuple[Tokenizer, Reader]:
        """As in llama.cpp, both texts of a pair have the first type of token."""
        header, size = self._headers[0], self.architecture.vocab_size
        loaded = load_tokenizer(header, size)
        arguments = name, loaded._replace(has_token_types=False), context, size
        if self.task.labels and (source := header.get("tokenizer.chat_template.rerank", str)):
            return loaded.tokenizer, TemplateReader(format_template(source), *arguments)
        return loaded.tokenizer, Reader(*arguments)

    def _read_architecture(self, plugins: Iterable[Plugin]) -> EncoderArchitecture:
        file = self._file
        if (kind := GGUF_ENCODERS.get(file.architecture)) is None:
            is_gemma = file.architecture == GGUF_GEMMA
            is_causal = bool(file.get("attention.causal", True)) and not is_gemma
            decoder = read_architecture(file, Gemma3 if is_gemma else family_of(file, plugins))
            if is_gemma:  # Its window spans both directions.
                decoder = decoder.model_copy(
                    update={"sliding_window": file.count("attention.sliding_window") // 2}
                )
            return DecoderAsEncoder.around(decoder, is_causal, self.path)
        file.require_among("attention.causal", (False,))
        file.require_among("decision.block_count", (0,))
        try:
            config = kind.gguf_config(file)
            file.refuse_unread()
            return validated(kind, config, self.path)
        except ModelError as error:
            raise file.in_file_terms(error) from None

    def _embedder(self, mode: Mode) -> Task:
        """Return the pooling and the dense layers. llama.cpp's programs then normalise each vector."""
        stages, width = list[Stage](), self.architecture.hidden_size
        for part in ("dense_2", "dense_3"):
            if self._file.has(f"{part}.weight"):
                outputs = self._file.shape_of(f"{part}.weight")[0]
                stages.append(Dense(part, (outputs, width), self._file.has(f"{part}.bias")))
                width = outputs
        if self._file.architecture == GGUF_GEMMA and not stages:
            logger.warning(
                "%s lacks EmbeddingGemma's dense layers, so its vectors are not those of the original model. "
                "llama.cpp's converter keeps them only with --sentence-transformers-dense-modules",
                self.path,
            )
        return Task("embedding", Head((mode,), (*stages, Normalize()), width))

    def _classifier(self) -> Task:
        file, architecture, width = self._file, self.architecture, self.architecture.hidden_size
        is_modern, stages = isinstance(architecture, ModernBert), list[Stage]()
        file.require_among("classifier.pooling_type", (1, 2))
        file.require_among("classifier.activation", tuple(HEAD_ACTIVATIONS))
        mode = _MODES[file.count("classifier.pooling_type", 1 if is_modern else 2)]
        if mode == "cls" and isinstance(architecture, DecoderAsEncoder) and architecture.decoder.is_causal:
            mode = "lasttoken"
        if file.has("cls.weight"):
            activation = HEAD_ACTIVATIONS[file.get("classifier.activation", "gelu" if is_modern else "tanh")]
            stages += [Dense("cls", (width, width), file.has("cls.bias")), Activation(activation)]
        elif file.architecture == "bert":
            logger.warning(
                "%s lacks BERT's pooler, which llama.cpp's converter leaves out, so its scores are not those "
                "of the original model. Load that from its safetensors files instead",
                self.path,
            )
        if isinstance(architecture, ModernBert) and file.has("cls.norm.weight"):
            stages.append(LayerNorm("cls.norm", width, architecture.norm_eps, file.has("cls.norm.bias")))

        shape = file.shape_of(f"{_CLASSIFIER}.weight")
        count = shape[0] if shape[1:] else 1
        stages.append(Dense(_CLASSIFIER, (count, width), file.has(f"{_CLASSIFIER}.bias")))
        labels = file.get("classifier.output_labels") or [f"LABEL_{id}" for id in range(count)]
        if not isinstance(labels, list) or len(labels) != count:
            raise ModelError(
                f"{self.path}: classifier.output_labels must name the {count} rows of {_CLASSIFIER}.weight"
            )
        if labels == ["yes", "no"] and isinstance(architecture, DecoderAsEncoder):
            return Task(
                "reranking", Head((mode,), (*stages, Difference()), 1), ("yes",), Sigmoid(), Sigmoid()
            )
        head, names = Head((mode,), tuple(stages), count), distinct(tuple(map(str, labels)))
        return (
            Task("classification", head, names, Softmax())
            if count > 1
            else Task("reranking", head, names, Sigmoid())
        )
