"""The operations that move pixels: crops, flips, padding, resizing and affine maps."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ImageOps
from PIL.Image import Image, Transform, Transpose

from prefetch.vision.plan.operation import (
    MODES,
    PLAIN_MODES,
    Box,
    Operation,
    Operations,
    Pixels,
    Size,
    region_read,
)
from prefetch.vision.plan.reference import to_image, to_pixels

# Torch's antialiased resizes of uint8 are Pillow's with coarser weights, and are numbered on.
TORCH_FILTERS = {"bilinear": 8, "bicubic": 9}
# How far each filter reaches, in pixels of the coarser image.
_SUPPORT = 0.5, 3.0, 1.0, 2.0, 0.5, 1.0, 2.5, 4.5, 1.0, 2.0
_TORCH_MODES = {filter: mode for mode, filter in TORCH_FILTERS.items()}
_MAX_SIDE_TO_GATHER = 80  # beyond it, np.pad is faster


@dataclass(slots=True)
class Crop(Operation):
    box: Box  # inside the image

    name = "crop"
    input_modes, takes_transparency = MODES, True
    is_view = True

    def reference(self, image: Image) -> Image:
        return image.crop(self.box)

    def move(self, pixels: Pixels) -> Pixels:
        left, top, right, bottom = self.box
        return pixels[:, top:bottom, left:right]

    def size_after(self, size: Size) -> Size:
        left, top, right, bottom = self.box
        return right - left, bottom - top

    def with_crop(self, box: Box, size: Size) -> tuple[Box, None]:
        return _inside(self.box, box), None

    def region(self, size: Size, later: Operations) -> Box:
        if not later:
            return self.box
        return _inside(self.box, region_read(later, self.size_after(size)))


@dataclass(slots=True, frozen=True)
class Flip(Operation):
    """Any of Pillow's transpositions: mirror x, mirror y, then swap the axes."""

    x: bool
    y: bool
    swap: bool

    name = "flip"
    input_modes, takes_transparency = MODES, True
    is_view = True

    def reference(self, image: Image) -> Image:
        return image.transpose(_METHODS[self])

    def move(self, pixels: Pixels) -> Pixels:
        pixels = pixels[:, :: -1 if self.y else 1, :: -1 if self.x else 1]
        return pixels.swapaxes(1, 2) if self.swap else pixels

    def size_after(self, size: Size) -> Size:
        return (size[1], size[0]) if self.swap else size

    def with_crop(self, box: Box, size: Size) -> tuple[Box, Operation]:
        (left, top, right, bottom), (width, height) = box, size
        if self.swap:
            left, top, right, bottom, width, height = top, left, bottom, right, height, width
        if self.x:
            left, right = width - right, width - left
        if self.y:
            top, bottom = height - bottom, height - top
        return (left, top, right, bottom), self

    def region(self, size: Size, later: Operations) -> Box:
        size = self.size_after(size)
        return self.with_crop(region_read(later, size), size)[0]


FLIPS = {
    Transpose.FLIP_LEFT_RIGHT: Flip(True, False, False),
    Transpose.FLIP_TOP_BOTTOM: Flip(False, True, False),
    Transpose.ROTATE_90: Flip(True, False, True),
    Transpose.ROTATE_180: Flip(True, True, False),
    Transpose.ROTATE_270: Flip(False, True, True),
    Transpose.TRANSPOSE: Flip(False, False, True),
    Transpose.TRANSVERSE: Flip(True, True, True),
}
_METHODS = {flip: method for method, flip in FLIPS.items()}


@dataclass(slots=True)
class Pad(Operation):
    margins: Box
    method: Any
    fill: tuple[int, ...]  # a value for each channel

    METHODS = "constant", "edge", "reflect", "symmetric"  # as in `np.pad`
    name = "pad"
    input_modes, takes_transparency = MODES, True

    def reference(self, image: Image) -> Image:
        if self.method == "constant":
            return ImageOps.expand(image, self.margins, self.fill)
        return to_image(self._by_numpy(to_pixels(image)))

    def move(self, pixels: Pixels) -> Pixels:
        (_, height, width), (left, top, right, bottom) = pixels.shape, self.margins
        if self.method == "constant":
            return self._with_fill(pixels)
        if max(top + height + bottom, left + width + right) > _MAX_SIDE_TO_GATHER:
            return self._by_numpy(pixels)
        rows = pixels.transpose(1, 2, 0).take(_padded_indices(height, top, bottom, self.method), 0)
        return rows.take(_padded_indices(width, left, right, self.method), 1).transpose(2, 0, 1)

    def size_after(self, size: Size) -> Size:
        left, top, right, bottom = self.margins
        return left + size[0] + right, top + size[1] + bottom

    def with_crop(self, box: Box, size: Size) -> tuple[Box, Operation | None] | None:
        """Pad only the part of the image that the box shows, if it shows any."""
        left, top, right, bottom = self.margins
        width, height = size[0] - left - right, size[1] - top - bottom
        x0, y0, x1, y1 = box[0] - left, box[1] - top, box[2] - left, box[3] - top
        inner = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
        if inner == (x0, y0, x1, y1):
            return inner, None
        margins = inner[0] - x0, inner[1] - y0, x1 - inner[2], y1 - inner[3]
        # A mirrored margin must find all its pixels in that part.
        needed = max(margins) if self.method in ("reflect", "symmetric") else 0
        if min(inner[2] - inner[0], inner[3] - inner[1]) <= needed:
            return None
        return inner, Pad(margins, self.method, self.fill)

    def _by_numpy(self, pixels: Pixels) -> Pixels:
        return np.pad(pixels, ((0, 0), self.margins[1::2], self.margins[::2]), self.method)

    def _with_fill(self, pixels: Pixels) -> Pixels:
        (channels, height, width), (left, top, right, bottom) = pixels.shape, self.margins
        shape = channels, top + height + bottom, left + width + right
        # NumPy copies quickly only between arrays that lie alike in memory.
        padded = np.empty_like(pixels, shape=shape, order="K" if pixels.strides[0] else "C")
        padded = padded[
            :, :: -1 if pixels.strides[1] < 0 else 1, :: -1 if pixels.strides[2] < 0 else 1
        ]
        if min(self.fill) == max(self.fill):
            padded[...] = self.fill[0]
        else:
            for plane, value in zip(padded, self.fill, strict=True):
                plane[...] = value
        padded[:, top : top + height, left : left + width] = pixels
        return padded


@functools.lru_cache(maxsize=64)
def _padded_indices(length: int, before: int, after: int, method: Any) -> np.ndarray:
    return np.pad(np.arange(length), (before, after), method)


@dataclass(slots=True)
class Resize(Operation):
    """Resize the image, or its part `box`, to `size`, and keep `window` of the result."""

    size: Size
    filter: int  # a value of `PIL.Image.Resampling` or, without `box`, of `TORCH_FILTERS`
    box: tuple[float, float, float, float] | None
    window: Box

    name = "resizing"
    input_modes, takes_transparency = (*PLAIN_MODES, "P"), True

    def reference(self, image: Image) -> Image:
        if self.filter not in _TORCH_MODES:
            return image.resize(self.size, self.filter, self.box).crop(self.window)
        import torch  # which the kernels' compiler does without

        batch = torch.from_numpy(np.array(to_pixels(image)[None]))
        mode = _TORCH_MODES[self.filter]
        batch = torch.nn.functional.interpolate(batch, self.size[::-1], mode=mode, antialias=True)
        return to_image(cut(batch[0].numpy(), self.window))

    def size_after(self, size: Size) -> Size:
        left, top, right, bottom = self.window
        return right - left, bottom - top

    def with_crop(self, box: Box, size: Size) -> tuple[None, Operation]:
        return None, Resize(self.size, self.filter, self.box, _inside(self.window, box))

    def region(self, size: Size, later: Operations) -> Box:
        if self.box is None and self.window == (0, 0, *self.size):
            return 0, 0, *size
        (x0, y0, x1, y1), (left, top, right, bottom) = self.box or (0, 0, *size), self.window
        x_step, y_step = (x1 - x0) / self.size[0], (y1 - y0) / self.size[1]
        # One more pixel allows for Pillow's rounding.
        x_reach = _SUPPORT[self.filter] * max(x_step, 1) + 1
        y_reach = _SUPPORT[self.filter] * max(y_step, 1) + 1
        return (
            max(math.floor(x0 + left * x_step - x_reach), 0),
            max(math.floor(y0 + top * y_step - y_reach), 0),
            min(math.ceil(x0 + right * x_step + x_reach), size[0]),
            min(math.ceil(y0 + bottom * y_step + y_reach), size[1]),
        )


@dataclass(slots=True)
class Affine(Operation):
    size: Size
    matrix: tuple[float, ...]  # six numbers that map an output position to an input position
    filter: int  # nearest, bilinear or bicubic
    fill: tuple[int, ...]  # a value for each channel

    name = "affine"

    def reference(self, image: Image) -> Image:
        arguments = self.size, Transform.AFFINE, self.matrix, self.filter
        return image.transform(*arguments, fillcolor=self.fill)

    def size_after(self, size: Size) -> Size:
        return self.size


def cut(pixels: Pixels, box: Box) -> Pixels:
    return pixels[:, box[1] : box[3], box[0] : box[2]]


def _inside(outer: Box, box: Box) -> Box:
    """Translate `box`, which is relative to `outer`, into the coordinates that `outer` is in."""
    x, y = outer[:2]
    return x + box[0], y + box[1], x + box[2], y + box[3]
