"""ONNX files as programs, built on the runtime's public calls alone. Needs the extra `onnx`."""

from importlib.util import find_spec

from hwrt import MissingExtraError

if find_spec("onnx") is None:
    raise MissingExtraError("onnx", "onnx")

from hwrt.onnx.loading import Program, load
from hwrt.onnx.metadata import Metadata
from hwrt.onnx.ports import Port, UntypedPort

__all__ = ["Metadata", "Port", "Program", "UntypedPort", "load"]
