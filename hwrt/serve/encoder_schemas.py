"""What clients send to the endpoints of encoders."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
)
from pydantic_core import PydanticCustomError

from hwrt.llm.encoders.engine import MAX_PROMPT_CHARACTERS
from hwrt.llm.encoders.labels import Aggregation
from hwrt.serve.errors import ApiError
from hwrt.serve.schemas import Body, unsupported

MAX_TEXTS = 2048


class EncodingBody(Body):
    """The fields that the endpoints of encoders share."""

    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {
        "add_special_tokens": [True],
        "max_chunks_per_doc": [1],
        "priority": [0],
        "rank_fields": [["text"]],
        "stream": [False],
    }

    prompt_name: str | None = Field(None, max_length=256)
    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """As vLLM's clients ask for it. With -1 they mean the model's length."""

    def truncates_at(self, context: int) -> bool:
        """Whether long texts are cut at the model's length."""
        param, tokens = "truncate_prompt_tokens", self.truncate_prompt_tokens
        if tokens is not None and 0 <= tokens < context:
            message = f"{param}: hwrt does not implement a cut before the model's length, {context:,} tokens"
            raise ApiError(400, "unsupported_parameter", message, param)
        return self.truncate or tokens is not None


def _texts(given: Any) -> Any:
    """Refuse token ids in place of texts.

    Clients that send ids take them from OpenAI's tokenizer, so they would mean other words here.
    """
    first = given[0] if isinstance(given, list) and given else None
    if type(first[0] if isinstance(first, list) and first else first) is int:
        raise PydanticCustomError(
            "unsupported",
            "hwrt does not implement token ids here. Send text: "
            "in LangChain, set check_embedding_ctx_length=False",
        )
    return [given] if isinstance(given, str) else given


class EmbeddingBody(EncodingBody):
    """A request to `/v1/embeddings`."""

    input: Annotated[
        list[str], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True), BeforeValidator(_texts)
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


def _text_of(document: Any) -> Any:
    """Return a document's text. Its other fields are the caller's own, as they are for Cohere."""
    if isinstance(document, dict) and "image" in document:
        raise unsupported("image", "images")
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise ValueError('a document is a string or {"text": ...}')
    return text


class RerankBody(EncodingBody):
    """A request to `/v1/rerank`."""

    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]] = Field(max_length=MAX_TEXTS, fail_fast=True)
    instruction: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)

    def truncates_at(self, context: int) -> bool:
        return super().truncates_at(context) or self.max_tokens_per_doc is not None


class CohereRerankBody(RerankBody):
    """In version 2 of Cohere's protocol, a long document is cut and not refused."""

    truncate: bool = True


class LabellingBody(EncodingBody):
    """The fields that the endpoints of classifiers share."""

    IGNORED = EncodingBody.IGNORED | {"request_id", "rid"}
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {
        **EncodingBody.NEUTRAL,
        "truncation_direction": ["right", "Right"],
    }

    raw_scores: bool = False
    use_activation: bool = True
    activation: bool = True
    """vLLM's earlier name for `use_activation`."""
    aggregation_strategy: Aggregation | None = None
    ignore_labels: list[str] | None = Field(None, max_length=MAX_TEXTS, fail_fast=True)

    @property
    def wants_logits(self) -> bool:
        return self.raw_scores or not (self.use_activation and self.activation)


def _is_text_or_pair(given: Any) -> bool:
    return isinstance(given, list) and len(given) in (1, 2) and all(isinstance(each, str) for each in given)


def _texts_or_pairs(given: Any) -> list[Any]:
    texts = _texts(given)
    if not (isinstance(texts, list) and 0 < len(texts) <= MAX_TEXTS):
        raise ValueError(f"expected a text, or a list of 1 to {MAX_TEXTS:,} texts or pairs of texts")
    for at, text in enumerate(texts):
        if not (isinstance(text, str) or _is_text_or_pair(text)):
            raise ValueError(f"item {at} is neither a text nor a list of one or two texts")
    return [text[0] if isinstance(text, list) and len(text) == 1 else text for text in texts]


class ClassifyBody(LabellingBody):
    """A request to `/classify`."""

    input: Annotated[list[Any], PlainValidator(_texts_or_pairs)]


class PredictInputs(NamedTuple):
    texts: list[Any]
    is_batch: bool


def _predict_inputs(given: Any) -> PredictInputs:
    """Read the inputs as Text Embeddings Inference does, for which a list of two strings is one pair."""
    if isinstance(given, str) or _is_text_or_pair(given):
        return PredictInputs(_texts_or_pairs([given]), False)
    texts = _texts_or_pairs(given)
    if any(isinstance(each, str) for each in given):
        raise ValueError('a batch is a list of lists, each of a text or a pair: [["a"], ["b", "c"]]')
    return PredictInputs(texts, True)


class PredictBody(LabellingBody):
    """A request to `/predict`."""

    inputs: Annotated[PredictInputs, PlainValidator(_predict_inputs)]
