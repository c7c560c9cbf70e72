"""The lazy image."""

from PIL import Image

from prefetch.vision import images
from prefetch.vision.plan import Pixels


def pixels_of(image: Image.Image) -> Pixels:
    """The pixels of an image with 8 bits a channel, which never change. Do not write to them."""
    pixels = images.pixels_of(image)
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
