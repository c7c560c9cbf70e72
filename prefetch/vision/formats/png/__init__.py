"""Decodes a PNG file down to the last row that a plan needs, with Pillow's pixels.

The format has three layers. Section numbers are those of ISO/IEC 15948:2004, the second edition.

1. `chunks.py`: the file is a sequence of chunks, each with a checksum.
2. `stream.py`: the IDAT chunks, laid end to end, are one zlib stream of all the rows.
3. `filters.py`: a row holds the differences of its bytes from a prediction.

`decoder.py` puts them together.
"""

from prefetch.vision.formats.decoder import Fallback, Unsupported
from prefetch.vision.formats.png.chunks import SIGNATURE, read_size
from prefetch.vision.formats.png.decoder import Png

__all__ = ["SIGNATURE", "Png", "check"]

# Making an image lazy takes as long as Pillow takes to decode this much: CIFAR's files are smaller.
_MIN_BYTES, _MIN_PIXELS = 12_000, 400 * 400


def check(data: bytes, fallback: Fallback | None = None) -> Png:
    """A decoder for the file, unless the library is quicker."""
    width, height = read_size(data)
    if len(data) < _MIN_BYTES and width * height < _MIN_PIXELS:
        raise Unsupported("the library decodes small PNG files, which is quicker")
    return Png(data, fallback)
