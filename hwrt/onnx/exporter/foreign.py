"""A node that came from an ONNX file goes back as it was."""

from hwrt.onnx.exporter.builder import Builder, OnnxValue
from hwrt.onnx.exporter.translations import Translation, translates
from hwrt.onnx.foreign import ForeignOperator


@translates(ForeignOperator)
def _as_it_was(b: Builder, t: Translation, x: OnnxValue) -> list[OnnxValue]:
    rows = t.brick.output_rows
    outputs = b.ops(t.brick.name, [x], [each.dtype.storage for each in rows], source=t.brick.source)
    return [y.reshape(x.dims[0], *row.shape) for y, row in zip(outputs, rows, strict=True)]
