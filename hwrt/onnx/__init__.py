"""ONNX files as programs and programs as ONNX files, built on the runtime's public calls alone.

It needs the extra `onnx`.
"""

from importlib.util import find_spec

from hwrt import MissingExtraError

if find_spec("onnx") is None:
    raise MissingExtraError("onnx", "onnx")

from hwrt.onnx.driver import OnnxDriver
from hwrt.onnx.exported_model import OnnxModel
from hwrt.onnx.exporting import export
from hwrt.onnx.loading import Program, load
from hwrt.onnx.metadata import Metadata
from hwrt.onnx.ports import OpaquePort, Port, UntypedPort

__all__ = [
    "Metadata",
    "OnnxDriver",
    "OnnxModel",
    "OpaquePort",
    "Port",
    "Program",
    "UntypedPort",
    "export",
    "load",
]
