"""Decodes a PNG file down to the last row that a plan needs, with Pillow's pixels.

The format has three layers. Section numbers are those of ISO/IEC 15948:2004, the second edition.

1. `chunks.py`: the file is a sequence of chunks, each with a checksum.
2. `stream.py`: the IDAT chunks, laid end to end, are one zlib stream of all the rows.
3. `filters.py`: a row holds the differences of its bytes from a prediction.

`decoder.py` puts them together.
"""

from prefetch.vision.formats.png.chunks import SIGNATURE
from prefetch.vision.formats.png.decoder import Png

__all__ = ["SIGNATURE", "Png"]
