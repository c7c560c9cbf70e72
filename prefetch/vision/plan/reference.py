"""Runs an operation in the library itself, and converts pixels to Pillow's images and back."""

import numpy as np
from PIL import Image

from prefetch.vision.context import unpatched
from prefetch.vision.plan.operation import Operation, Pixels


def apply(operation: Operation, image: Image.Image) -> Image.Image:
    with unpatched():
        return operation.reference(image)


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
