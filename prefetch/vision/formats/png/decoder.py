"""Inflates a PNG file's rows, and hands whatever is irregular to Pillow.

The CRCs show that a file is as it was written, but not that its writer made a valid stream. Only
inflating shows that, so such a fault is met late, and only if it is in the rows that are decoded.
"""

import io
import math
import zlib

import numpy as np
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngImageFile

from prefetch.vision import kernels
from prefetch.vision.context import note_off, note_on, unpatched
from prefetch.vision.formats.decoder import Unsupported
from prefetch.vision.formats.png import chunks
from prefetch.vision.plan import Box, Pixels, reference

try:
    from isal import igzip_lib
except ImportError:
    igzip_lib = None  # type: ignore[assignment]

# A zlib stream is a header, deflate's blocks, and an Adler-32 checksum of the rows (RFC 1950).
# The header names deflate and a window of up to 32 KB, lacks a dictionary, and divides by 31.
_ZLIB_HEADERS = frozenset(
    header.to_bytes(2)
    for method in range(0x08, 0x80, 0x10)
    for header in range(method << 8, method + 1 << 8)
    if header % 31 == 0 and not header & 0x20
)
_MAX_EXPANSION = 1032  # Deflate takes at least 2 bits to repeat 258 bytes (RFC 1951, 3.2.5).


class Png:
    """A `Decoder` for a file that Pillow has opened. A palette image decodes to its indices."""

    can_reduce = False

    def __init__(self, data: bytes) -> None:
        unfilter = "isal is not installed" if igzip_lib is None else kernels.find("png")
        if isinstance(unfilter, str):
            raise Unsupported(f"Pillow decodes PNG files: {unfilter}")
        self._unfilter = unfilter
        self.data, self._layout = data, (layout := chunks.read_layout(data))
        self.size, self.mode = layout.size, layout.mode
        self._row_bytes = 1 + self.size[0] * len(self.mode)  # with the byte that names its filter
        self._allows_truncated = ImageFile.LOAD_TRUNCATED_IMAGES
        if math.prod(self.size) > (Image.MAX_IMAGE_PIXELS or math.inf):
            raise Unsupported("a PNG file of more than MAX_IMAGE_PIXELS")
        is_too_short = _MAX_EXPANSION * len(layout.pixels) < self.size[1] * self._row_bytes
        if (
            is_too_short
            or b"".join(part[:2] for part in layout.stream[:2])[:2] not in _ZLIB_HEADERS
        ):
            raise Unsupported(chunks.DAMAGED)
        if layout.after:
            try:
                with unpatched():
                    PngImageFile(io.BytesIO(self.stand_in())).load()
            except Exception:  # Each type of chunk has errors of its own.
                raise Unsupported(chunks.DAMAGED) from None

    def stand_in(self) -> bytes:
        """A file of one pixel that has this file's metadata.

        Pillow reads the chunks after the pixels only as it loads an image. Loading this one has
        the same effect on its attributes and `info`.
        """
        pixel = chunks.write_chunk(b"IDAT", zlib.compress(bytes(1 + len(self.mode))))
        return chunks.write_file((1, 1), self.mode, self._layout.before, pixel, self._layout.after)

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        (width, height), (_, top, right, bottom) = self.size, box
        # zlib reads a little past each row, and Pillow drops the row if it meets damage there.
        count = min(bottom + 1, height)
        image = np.empty((height, width, len(self.mode)), np.uint8)
        if (rows := self._inflate(count)) is None or not self._unfilter(rows, image, box):
            note_off("decode", chunks.DAMAGED)
            return reference.to_pixels(self._load_by_pillow()), (0, 0, width, height)
        note_on("decode", "isal")
        return image.transpose(2, 0, 1), (0, top, right, bottom)

    def _inflate(self, count: int) -> np.ndarray | None:
        """The first `count` rows, still filtered. None if the stream is irregular."""
        stream, length = b"".join(self._layout.stream), count * self._row_bytes
        is_whole = count == self.size[1]
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
        try:
            # With room to spare, the inflater goes on to the end and compares the checksum.
            rows = inflater.decompress(stream, length + is_whole)
        except igzip_lib.IsalError:  # type: ignore[misc]
            return None
        if len(rows) != length or inflater.eof != is_whole:
            return None
        return np.frombuffer(rows, np.uint8).reshape(count, self._row_bytes)

    def _load_by_pillow(self) -> Image.Image:
        """Pillow's image or its error, with LOAD_TRUNCATED_IMAGES as it was at the check.

        That setting belongs to every thread, so this does not change it.
        """
        data = chunks.write_file(self.size, self.mode, self._layout.pixels)
        with unpatched():
            image = PngImageFile(io.BytesIO(data))
            try:
                image.load()
            except OSError:
                if not self._allows_truncated:
                    raise
                image.tile = []  # It keeps the rows before the damage, as the setting would.
            if ImageFile.LOAD_TRUNCATED_IMAGES and not self._allows_truncated:
                try:  # Unlike `load`, this never hides an error.
                    image.frombytes(b"".join(self._layout.stream), "zip", self.mode)
                except ValueError as error:
                    raise OSError("broken data stream when reading image file") from error
        return image
