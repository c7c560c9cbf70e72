"""Image formats: checking a file, and decoding the part of it that a plan needs."""

from prefetch.vision.formats import jpeg, png
from prefetch.vision.formats.decoder import Decoded, Decoder, Fallback, Unsupported

__all__ = ["SIGNATURES", "SUFFIXES", "Decoded", "Decoder", "Unsupported", "check"]

SIGNATURES = jpeg.SIGNATURE, png.SIGNATURE
SUFFIXES = ".jpg", ".jpeg", ".png"  # They only tell whether a file is worth a look.


def check(data: bytes, fallback: Fallback | None = None) -> jpeg.Jpeg | png.Png:
    """A decoder for the file. Raises `Unsupported` unless it is sure to give Pillow's pixels."""
    if data.startswith(jpeg.SIGNATURE):
        return jpeg.Jpeg(data, fallback)
    if data.startswith(png.SIGNATURE):
        return png.check(data, fallback)
    raise Unsupported("the library decodes the formats other than JPEG and PNG")
