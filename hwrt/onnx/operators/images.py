"""`ImageDecoder`, which Pillow runs on the host."""

import io
from typing import Literal

import numpy as np

from hwrt import InvalidInputError, MissingExtraError
from hwrt.bricks import require
from hwrt.onnx.limits import MAX_IMAGE_PIXELS
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import Known, Value

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""Those that the standard names. Pillow has more, and some of them start other programs."""


@operator("ImageDecoder", on_host=0)
def decode_image(encoded: Known, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB") -> Value:
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise MissingExtraError("onnx", "PIL") from None

    require(encoded.dtype == np.uint8 and encoded.ndim == 1, "it takes a vector of bytes")
    try:
        image = Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS)
    except UnidentifiedImageError:
        raise InvalidInputError(f"the bytes are not an image in {', '.join(_FORMATS)}") from None
    with image:
        require(
            image.width * image.height <= MAX_IMAGE_PIXELS, f"it decodes at most {MAX_IMAGE_PIXELS:,} pixels"
        )
        pixels = np.atleast_3d(np.asarray(image.convert("L" if pixel_format == "Grayscale" else "RGB")))
    return np.ascontiguousarray(pixels[..., ::-1] if pixel_format == "BGR" else pixels)
