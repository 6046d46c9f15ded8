"""An ONNX model that hwrt has made, in the forms that SDKs take."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hwrt import Array, UnsupportedError
from hwrt.onnx.limits import MAX_FILE_BYTES

if TYPE_CHECKING:
    from onnx import ModelProto

EXTERNAL = "weights"
"""The location that a model without its weights gives for each."""
_ALIGNMENT = 1 << 16
"""External data at such offsets can be mapped on every system."""
_BYTES_PER_WEIGHT = 64
"""More than a tensor's header grows by when its values are put in."""


class OnnxModel:
    """A model, with its large initializers kept apart as `weights` until they are asked for."""

    def __init__(self, proto: "ModelProto", weights: Mapping[str, Array]) -> None:
        self._proto, self.weights = proto, weights
        """Each large initializer by its name, as a contiguous array. Do not change them."""
        self.inputs = tuple(each.name for each in proto.graph.input)
        self.outputs = tuple(each.name for each in proto.graph.output)

    @property
    def fits_one_file(self) -> bool:
        """Whether it is within ONNX's limit of 2 GiB, with its weights."""
        size = sum(each.nbytes + _BYTES_PER_WEIGHT for each in self.weights.values())
        return int(self._proto.ByteSize()) + size <= MAX_FILE_BYTES

    def to_bytes(self) -> bytes:
        """Return the whole model, as the contents of an ONNX file."""
        if not self.fits_one_file:
            raise UnsupportedError("the model is over ONNX's limit of 2 GiB, so it must be saved to a path")
        proto = self._copy()
        for tensor in (each for each in proto.graph.initializer if each.name in self.weights):
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = self.weights[tensor.name].tobytes()
        return bytes(proto.SerializeToString())

    def without_weights(self) -> bytes:
        """Return the model with each of `weights` declared as external data, for an SDK that takes arrays."""
        return bytes(self._proto.SerializeToString())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file. The weights of a model over 2 GiB go beside it, with ".data" added."""
        path = Path(path)
        if self.fits_one_file:
            path.write_bytes(self.to_bytes())
            return
        proto, data = self._copy(), path.with_name(f"{path.name}.data")
        with data.open("wb") as file:
            for tensor in (each for each in proto.graph.initializer if each.name in self.weights):
                array, offset = self.weights[tensor.name], file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                file.write(array.reshape(-1).view(np.uint8).data)
                tensor.ClearField("external_data")
                for key, value in (("location", data.name), ("offset", offset), ("length", array.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
        path.write_bytes(proto.SerializeToString())

    def _copy(self) -> "ModelProto":
        proto = type(self._proto)()
        proto.CopyFrom(self._proto)
        return proto
