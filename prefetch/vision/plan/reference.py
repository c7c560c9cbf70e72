"""Runs an operation in the library itself, and converts pixels to Pillow's images and back."""

import numpy as np
from PIL import Image

from prefetch.vision.context import unpatched
from prefetch.vision.plan.operation import Operation, Pixels

_MODES_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


def apply(operation: Operation, image: Image.Image) -> Image.Image:
    with unpatched():
        return operation.reference(image)


def to_image(pixels: Pixels) -> Image.Image:
    """An image with a copy of `pixels`. A palette's indices become gray levels."""
    channels, height, width = pixels.shape
    mode = _MODES_BY_CHANNELS[channels]
    with unpatched():
        if channels == 1 or (pixels.strides[0] == 1 and pixels.strides[2] == channels):
            rows = np.ascontiguousarray(pixels.transpose(1, 2, 0))
            return Image.frombytes(mode, (width, height), rows.data)
        return Image.merge(mode, [to_image(plane[None]) for plane in pixels])


def to_pixels(image: Image.Image) -> Pixels:
    """A read-only copy of the pixels of an image that has 8 bits a channel."""
    with unpatched():
        values = np.frombuffer(image.tobytes(), np.uint8)
    return values.reshape(image.height, image.width, len(image.getbands())).transpose(2, 0, 1)
