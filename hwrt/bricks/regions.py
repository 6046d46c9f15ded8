"""Pooling over boxes in an image, as the second stage of a detector does."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import as_sizes, require_finite, require_floats, require_in_range, require_integers
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec

_MOST_SAMPLES = 256


@dataclass(frozen=True)
class RoiAlign(Brick):
    """Each box of an image, cut into bins, with bilinear samples of each bin pooled into one value.

    `x` is (batch, channels, height, width), `boxes` has rows of left, top, right and bottom, and `images`
    names each box's image. The result is (boxes, channels, *output_size).

    A bin has `sampling_ratio` samples on each axis, or with 0 as many as it has pixels. A sample more than a
    pixel outside the image is zero. With `aligned`, pixel centres lie at halves; without, a box is at least
    one pixel wide. As in ONNX, "max" takes the largest of all samples' four weighted pixels.
    """

    output_size: tuple[int, int]
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    aligned: bool = True
    mode: Literal["mean", "max"] = "mean"

    def __post_init__(self) -> None:
        object.__setattr__(self, "output_size", as_sizes("output_size", self.output_size))

    def infer(self, x: Spec, boxes: Spec, images: Spec) -> Spec:
        require_floats(x=x, boxes=boxes)
        require_integers(images=images)
        require_finite(spatial_scale=self.spatial_scale)
        require(len(self.output_size) == 2 and min(self.output_size) > 0, "output_size must be two counts")
        require(
            isinstance(self.sampling_ratio, int) and 0 <= self.sampling_ratio <= _MOST_SAMPLES,
            f"sampling_ratio must be from 0 to {_MOST_SAMPLES}",
        )
        require(self.mode in ("mean", "max"), f'mode is {self.mode!r}, not "mean" or "max"')
        require(x.ndim == 4 and all(x.shape[2:]), "x must be (batch, channels, height, width), with pixels")
        require(images.ndim == 1 and boxes.shape == (*images.shape, 4), "each box needs 4 edges and an image")
        return Spec((boxes.shape[0], x.shape[1], *self.output_size))

    def reference(self, x: Array, boxes: Array, images: Array) -> Array:
        require_in_range(images, len(x))
        result = np.zeros((len(boxes), x.shape[1], *self.output_size), x.dtype)
        for box, image, out in zip(boxes.tolist(), images.tolist(), result, strict=True):
            rows, down, tall = self._samples(box[1], box[3], self.output_size[0], x.shape[2])
            columns, across, wide = self._samples(box[0], box[2], self.output_size[1], x.shape[3])
            if not (rows.size and columns.size):
                continue
            for at, (row, weights) in enumerate(zip(rows, down, strict=True)):
                is_inside = np.logical_and.outer(row >= 0, columns >= 0)
                pixels = np.where(is_inside, x[image][:, row[:, None, None], columns], 0)
                terms = pixels * np.multiply.outer(weights, across)
                out[:, at] = terms.max((1, 3)) if self.mode == "max" else terms.sum((1, 3)) / tall / wide
        return result

    def _samples(self, start: float, end: float, bins: int, length: int) -> tuple[Array, Array, float]:
        """Return the pixels that each bin reads on one axis or -1, their weights, and its count of samples.

        Of a bin that is much larger than the image, only the samples around the image are listed.
        """
        extent = (end - start) * self.spatial_scale
        size = (extent if self.aligned else max(extent, 1.0)) / bins
        count = (self.sampling_ratio or float(math.ceil(size))) if math.isfinite(extent) else 0
        if count < 1:
            return np.zeros((bins, 0), np.int64), np.zeros((bins, 0)), 1
        origins = start * self.spatial_scale - 0.5 * bool(self.aligned) + np.arange(bins)[:, None] * size
        listed, step = int(self.sampling_ratio or min(count, 2 * length + 8)), size / count
        first = np.clip(np.floor((-1 - origins) / step) - 1, 0, count - listed) if listed < count else 0
        places = origins + (first + np.arange(listed) + 0.5) * step
        is_inside, places = (places >= -1) & (places <= length), places.clip(0, length - 1)
        low = places.astype(np.int64)
        pixels = np.where(np.tile(is_inside, 2), np.hstack([low, np.minimum(low + 1, length - 1)]), -1)
        return pixels, np.hstack([1 - (places - low), places - low]), count

    def reduction_length(self, *inputs: Spec) -> int:
        return 4 * (self.sampling_ratio or 8) ** 2

    def term_size(self, *inputs: Array) -> Array:
        return self.reference(np.abs(inputs[0]), *inputs[1:])

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(
            16 * self.infer(*inputs).size * self.reduction_length(*inputs), super().cost(*inputs).bytes
        )
