"""What is to be done to an image, as data: a source and a tuple of operations.

Pixels are uint8 arrays of shape (channels, height, width), with 1 or 3 channels and any strides.
Images share them, so nothing writes to them. `run/reference.py` defines each operation.
"""

from typing import Any, NamedTuple

import numpy as np

Pixels = np.ndarray[Any, np.dtype[np.uint8]]
Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom


class Crop(NamedTuple):
    box: Box  # inside the image


class Flip(NamedTuple):
    """Any of Pillow's transpositions: mirror x, mirror y, then swap the axes."""

    x: bool
    y: bool
    swap: bool


class Pad(NamedTuple):
    margins: Box
    mode: str  # "constant", "edge", "reflect" or "symmetric"
    fill: tuple[int, ...]  # a value for each channel


class Resize(NamedTuple):
    """Resize the image, or its part `box`, to `size`, and keep `window` of the result."""

    size: Size
    filter: int  # a value of `PIL.Image.Resampling`
    box: tuple[float, float, float, float] | None
    window: Box


class Affine(NamedTuple):
    size: Size
    matrix: tuple[float, ...]  # six numbers that map an output position to an input position
    filter: int  # nearest, bilinear or bicubic
    fill: tuple[int, ...]  # a value for each channel


class ToGray(NamedTuple):
    """From three channels to one."""


class ToRGB(NamedTuple):
    """From one channel to three."""


class Point(NamedTuple):
    """Replace each value, as solarizing, posterizing and inverting do."""

    table: bytes  # 256 values for all channels, or 256 for each


class Brightness(NamedTuple):
    factor: float


class Contrast(NamedTuple):
    factor: float


class Saturation(NamedTuple):
    factor: float


class Sharpness(NamedTuple):
    factor: float


class Hue(NamedTuple):
    shift: int  # 0 to 255, added to the hue of Pillow's HSV. For three channels only


class Autocontrast(NamedTuple):
    """`ImageOps.autocontrast` with its default options."""


class Equalize(NamedTuple):
    """`ImageOps.equalize` without a mask."""


class GaussianBlur(NamedTuple):
    """Pillow's Gaussian blur, which is three box blurs."""

    radius: tuple[float, float]  # x, y


class BoxBlur(NamedTuple):
    radius: tuple[float, float]  # x, y


class TorchBlur(NamedTuple):
    """Torchvision's Gaussian blur. Its kernel is within 1 level, so "exact" never records it."""

    kernel_size: tuple[int, int]  # x, y. Each is odd, and half of it is less than the image's side
    sigma: tuple[float, float]


Operation = (
    Crop | Flip | Pad | Resize | Affine | ToGray | ToRGB | Point | Brightness | Contrast
) | (Saturation | Sharpness | Hue | Autocontrast | Equalize | GaussianBlur | BoxBlur | TorchBlur)

# Each output pixel depends on the same input pixel alone, so a crop can go ahead of these.
_POINTWISE = (ToGray, ToRGB, Point, Brightness, Saturation, Hue)


class Plan(NamedTuple):
    """An image that is not computed yet.

    Attributes:
        source: Pixels, or an `EncodedImage` from `read/encoded.py`.
        size, mode: Those of the result. The mode is "RGB" or "L".
    """

    source: Any
    operations: tuple[Operation, ...]
    size: Size
    mode: str

    @classmethod
    def of(cls, pixels: Pixels) -> "Plan":
        channels, height, width = pixels.shape
        return cls(pixels, (), (width, height), "RGB" if channels == 3 else "L")

    def then(self, operation: Operation) -> "Plan":
        """This plan with one more operation, merged with earlier ones where that is exact."""
        source, operations, size, mode = self
        step: Any = operation
        if (kind := type(operation)) is Crop:
            left, top, right, bottom = box = step.box
            if (cropped := (right - left, bottom - top)) == size:
                return self
            return Plan(source, _with_crop(operations, box, size), cropped, mode)
        if kind is Resize or kind is Affine:
            size = step.size
        elif kind is Flip and step.swap:
            size = size[1], size[0]
        elif kind is Pad:
            left, top, right, bottom = step.margins
            size = left + size[0] + right, top + size[1] + bottom
        elif kind is ToGray or kind is ToRGB:
            mode = "L" if kind is ToGray else "RGB"
        elif kind is Point and len(step.table) == 256:
            last = operations[-1] if operations else None
            if isinstance(last, Point):
                operations, operation = operations[:-1], Point(last.table.translate(step.table))
        return Plan(source, (*operations, operation), size, mode)


def _with_crop(operations: tuple[Operation, ...], box: Box, size: Size) -> tuple[Operation, ...]:
    """Add a crop as early as gives the same pixels. `size` is what `operations` put out."""
    earlier, last = operations[:-1], operations[-1] if operations else None
    if type(last) is Crop:
        return (*earlier, Crop(_inside(last.box, box)))
    if type(last) is Resize:
        return (*earlier, Resize(last.size, last.filter, last.box, _inside(last.window, box)))
    if type(last) is Flip:
        left, top, right, bottom = box
        width, height = size
        if last.swap:
            left, top, right, bottom, width, height = top, left, bottom, right, height, width
        if last.x:
            left, right = width - right, width - left
        if last.y:
            top, bottom = height - bottom, height - top
        return (*_with_crop(earlier, (left, top, right, bottom), (width, height)), last)
    if isinstance(last, _POINTWISE):
        return (*_with_crop(earlier, box, size), last)
    return (*operations, Crop(box))


def _inside(outer: Box, box: Box) -> Box:
    """Translate `box`, which is relative to `outer`, into the coordinates that `outer` is in."""
    x, y = outer[:2]
    return x + box[0], y + box[1], x + box[2], y + box[3]


def cut(pixels: Pixels, box: Box) -> Pixels:
    return pixels[:, box[1] : box[3], box[0] : box[2]]
