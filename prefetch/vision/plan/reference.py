"""The library's own call for each operation: the fallback, and what every kernel must equal."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from PIL.Image import Transpose

from prefetch.vision import plan
from prefetch.vision.context import unpatched
from prefetch.vision.plan import Flip, Operation, Pixels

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


def apply(operation: Operation, image: Image.Image) -> Image.Image:
    with unpatched():
        return _CALLS[type(operation)](image, *operation)


def to_image(pixels: Pixels) -> Image.Image:
    """An image with a copy of `pixels`."""
    channels, height, width = pixels.shape
    with unpatched():
        if channels == 1:
            return Image.frombytes("L", (width, height), np.ascontiguousarray(pixels).data)
        if pixels.strides[0] == 1 and pixels.strides[2] == 3:
            rows = np.ascontiguousarray(pixels.transpose(1, 2, 0))
            return Image.frombytes("RGB", (width, height), rows.data)
        return Image.merge("RGB", [to_image(plane[None]) for plane in pixels])


def to_pixels(image: Image.Image) -> Pixels:
    """A read-only copy of the pixels of an image that has 8 bits a channel."""
    with unpatched():
        values = np.frombuffer(image.tobytes(), np.uint8)
    return values.reshape(image.height, image.width, len(image.getbands())).transpose(2, 0, 1)


def _pad(image: Image.Image, margins: plan.Box, mode: Any, fill: tuple[int, ...]) -> Image.Image:
    if mode == "constant":
        return ImageOps.expand(image, margins, fill)
    return to_image(np.pad(to_pixels(image), ((0, 0), margins[1::2], margins[::2]), mode))


def _point(image: Image.Image, table: bytes) -> Image.Image:
    return image.point(table * len(image.mode) if len(table) == 256 else table)


def _hue(image: Image.Image, shift: int) -> Image.Image:
    hue, *others = image.convert("HSV").split()
    return Image.merge("HSV", (hue.point(lambda h: (h + shift) % 256), *others)).convert("RGB")


def _torch_blur(image: Image.Image, kernel_size: Any, sigma: Any) -> Image.Image:
    from torchvision.transforms.functional import gaussian_blur

    return gaussian_blur(image, list(kernel_size), list(sigma))


_CALLS: dict[type, Callable[..., Image.Image]] = {
    plan.Crop: lambda image, box: image.crop(box),
    plan.Flip: lambda image, *flip: image.transpose(_METHODS[Flip(*flip)]),
    plan.Pad: _pad,
    plan.Resize: lambda image, size, filter, box, keep: image.resize(size, filter, box).crop(keep),
    plan.Affine: lambda image, size, matrix, filter, fill: image.transform(
        size, Image.Transform.AFFINE, matrix, filter, fillcolor=fill
    ),
    plan.ToGray: lambda image: image.convert("L"),
    plan.ToRGB: lambda image: image.convert("RGB"),
    plan.Point: _point,
    plan.Brightness: lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    plan.Contrast: lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    plan.Saturation: lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    plan.Sharpness: lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor),
    plan.Hue: _hue,
    plan.Autocontrast: lambda image: ImageOps.autocontrast(image),
    plan.Equalize: lambda image: ImageOps.equalize(image),
    plan.GaussianBlur: lambda image, radius: image.filter(ImageFilter.GaussianBlur(radius)),
    plan.BoxBlur: lambda image, radius: image.filter(ImageFilter.BoxBlur(radius)),
    plan.TorchBlur: _torch_blur,
}
