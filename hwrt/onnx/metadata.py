"""What a file says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Metadata:
    """The descriptive fields of an ONNX file, under ONNX's names. One that it leaves out is empty or 0."""

    metadata_props: Mapping[str, str]
    producer_name: str
    producer_version: str
    domain: str
    model_version: int
    doc_string: str
    graph_name: str
    graph_doc_string: str
    ir_version: int
    opsets: Mapping[str, int]
    """The version for each domain of operators. The standard ones are under "ai.onnx"."""
    initializers: tuple[str, ...]
    """The names that `load` takes in `initializers` and `as_inputs`."""


def metadata_of(model: "ModelProto") -> Metadata:
    return Metadata(
        {_text(each.key): _text(each.value) for each in model.metadata_props},
        _text(model.producer_name),
        _text(model.producer_version),
        _text(model.domain),
        model.model_version,
        _text(model.doc_string),
        _text(model.graph.name),
        _text(model.graph.doc_string),
        model.ir_version,
        {_text(each.domain) or "ai.onnx": each.version for each in model.opset_import},
        tuple(_text(each.name) for each in model.graph.initializer),
    )


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
