"""Image formats: checking a file, and decoding the part of it that a plan needs."""

from prefetch.vision.formats import jpeg, png
from prefetch.vision.formats.decoder import Decoder, Unsupported

__all__ = ["Decoder", "Unsupported", "check"]


def check(data: bytes) -> Decoder:
    """A decoder for the file. Raises `Unsupported` unless it is sure to give Pillow's pixels."""
    if data.startswith(b"\xff\xd8\xff"):
        return jpeg.Jpeg(data)
    if data.startswith(png.SIGNATURE):
        return png.check(data)
    raise Unsupported("Pillow decodes the formats other than JPEG and PNG")
