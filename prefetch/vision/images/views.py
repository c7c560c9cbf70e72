"""Geometry that has been asked for and not yet computed.

Pixels are HWC or HW uint8 arrays. They are shared between images, so nothing writes to them.
"""

from typing import NamedTuple, Protocol

import numpy as np
from PIL.Image import Transpose

from prefetch.vision.images.resize import Box, Size, as_tensor

# Each of Pillow's transpositions, as: flip x, flip y, then swap the axes.
TRANSPOSITIONS: dict[int, tuple[bool, bool, bool]] = {
    Transpose.FLIP_LEFT_RIGHT: (True, False, False),
    Transpose.FLIP_TOP_BOTTOM: (False, True, False),
    Transpose.ROTATE_90: (True, False, True),
    Transpose.ROTATE_180: (True, True, False),
    Transpose.ROTATE_270: (False, True, True),
    Transpose.TRANSPOSE: (False, False, True),
    Transpose.TRANSVERSE: (True, True, True),
}
_TORCH_FLIP_BYTES = 1024  # NumPy copies mirrored pixels 15 times slower, but starts faster


class Source(Protocol):
    """A file, an array, or the result of a step."""

    def region(self, box: Box) -> np.ndarray: ...


def cut(pixels: np.ndarray, box: Box) -> np.ndarray:
    return pixels[box[1] : box[3], box[0] : box[2]]


def _is_planar(pixels: np.ndarray) -> bool:
    return pixels.ndim == 3 and pixels.strides[1] == 1


class Array:
    __slots__ = ("_pixels",)

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels

    def region(self, box: Box) -> np.ndarray:
        return cut(self._pixels, box)


class View(NamedTuple):
    """A box of a source, which is then flipped, transposed and expanded from gray to RGB."""

    source: Source
    box: Box
    flip_x: bool = False
    flip_y: bool = False
    swap: bool = False
    gray_to_rgb: bool = False

    @classmethod
    def of(cls, pixels: np.ndarray) -> "View":
        return cls(Array(pixels), (0, 0, pixels.shape[1], pixels.shape[0]))

    @property
    def size(self) -> Size:
        left, top, right, bottom = self.box
        return (bottom - top, right - left) if self.swap else (right - left, bottom - top)

    def crop(self, box: Box) -> "View":
        """`box` must lie inside this view."""
        source, (left, top, right, bottom), flip_x, flip_y, swap, gray_to_rgb = self
        x0, y0, x1, y1 = (box[1], box[0], box[3], box[2]) if swap else box
        x0, x1 = (right - x1, right - x0) if flip_x else (left + x0, left + x1)
        y0, y1 = (bottom - y1, bottom - y0) if flip_y else (top + y0, top + y1)
        return View(source, (x0, y0, x1, y1), flip_x, flip_y, swap, gray_to_rgb)

    def transpose(self, method: int) -> "View":
        source, box, flip_x, flip_y, swap, gray_to_rgb = self
        x, y, swaps = TRANSPOSITIONS[method]
        if swap:
            x, y = y, x
        return View(source, box, flip_x != x, flip_y != y, swap != swaps, gray_to_rgb)

    def pixels(self) -> np.ndarray:
        pixels = self.source.region(self.box)
        if self.flip_y:
            pixels = pixels[::-1]
        if self.flip_x and pixels.nbytes > _TORCH_FLIP_BYTES and not _is_planar(pixels):
            pixels = as_tensor(pixels).flip(1).numpy()
        elif self.flip_x:
            pixels = pixels[:, ::-1]
        if self.swap:
            pixels = pixels.swapaxes(0, 1)
        return np.stack((pixels,) * 3, axis=2) if self.gray_to_rgb else pixels


class Gathered(NamedTuple):
    """Rows and columns of a view, by index, as in a reflected border. For small images."""

    view: View
    rows: np.ndarray
    columns: np.ndarray

    def region(self, box: Box) -> np.ndarray:
        left, top, right, bottom = box
        return self.view.pixels().take(self.rows[top:bottom], 0).take(self.columns[left:right], 1)


class Padded(NamedTuple):
    """A view, whose top left corner lies at the origin of an endless plane of one value."""

    view: View
    mode: str
    fill: int

    def region(self, box: Box) -> np.ndarray:
        left, top, right, bottom = box
        width, height = self.view.size
        shape = bottom - top, right - left
        padded = np.empty((*shape, 3) if self.mode == "RGB" else shape, np.uint8)
        padded.fill(self.fill)
        x0, y0, x1, y1 = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        if x0 < x1 and y0 < y1:
            inside = self.view.crop((x0, y0, x1, y1)).pixels()
            padded[y0 - top : y1 - top, x0 - left : x1 - left] = inside
        return padded
