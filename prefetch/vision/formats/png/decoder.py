"""Checks and decodes one PNG file, and hands whatever is irregular to Pillow.

The CRCs show that a file is as it was written, but not that its writer made a valid stream. Only
inflating shows that, so such a fault is met late, and only if it is in the rows that are decoded.
"""

import functools
import io
import math
import zlib

import numpy as np
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngImageFile

from prefetch.vision import kernels
from prefetch.vision.context import note_off, note_on, unpatched
from prefetch.vision.formats.decoder import Fallback, Unsupported
from prefetch.vision.formats.png import chunks, stream
from prefetch.vision.plan import Box, Pixels, reference

_MINIATURE_SIZE = 32, 8  # a pixel for each level
_MAX_CHUNK_BYTES = 8_000_000  # libpng's default limit, which some readers apply to the pixels too


class Png:
    """A `Decoder` for a file that Pillow has opened. A palette image decodes to its indices."""

    can_reduce = False

    def __init__(self, data: bytes, fallback: Fallback | None = None) -> None:
        unfilter = "isal is not installed" if stream.igzip_lib is None else kernels.find("png")
        if isinstance(unfilter, str):
            raise Unsupported(f"the library decodes PNG files: {unfilter}")
        self._unfilter, self._fallback = unfilter, fallback
        self.data, self._layout = data, (layout := chunks.read_layout(data))
        self.size, self.mode = layout.size, layout.mode
        self._row_bytes = 1 + self.size[0] * len(self.mode)  # with the byte that names its filter
        self._allows_truncated = ImageFile.LOAD_TRUNCATED_IMAGES
        if math.prod(self.size) > (Image.MAX_IMAGE_PIXELS or math.inf):
            raise Unsupported("a PNG file of more than MAX_IMAGE_PIXELS")
        if not stream.may_hold(layout.stream, self.size[1] * self._row_bytes):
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

    def miniatures(self) -> tuple[bytes, ...]:
        """Small files with this one's metadata, which show how another library would treat it."""
        layout = self._layout
        if self.mode == "P" or max(map(len, layout.stream)) > _MAX_CHUNK_BYTES:
            raise Unsupported("the library decodes this PNG file, for its palette or its chunks")
        if not stream.has_full_window(layout.stream, self.size[1] * self._row_bytes):
            raise Unsupported("a PNG file with a small zlib window, which libpng enforces")
        parts = layout.before, _every_level(len(self.mode)), layout.after
        return (chunks.write_file(_MINIATURE_SIZE, self.mode, *parts),)

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        width, height = self.size
        image = np.empty((height, width, len(self.mode)), np.uint8)
        if self._decode_into(image, box):
            note_on("decode", "isal")
            return image.transpose(2, 0, 1), (0, *box[1:])
        note_off("decode", chunks.DAMAGED)
        pixels = self._fallback() if self._fallback else reference.to_pixels(self._load_by_pillow())
        return pixels, (0, 0, width, height)

    def _decode_into(self, image: np.ndarray, box: Box) -> bool:
        """Make `box` of `image` valid, and all to its left. False if the stream is irregular."""
        inflater, height = stream.Inflater(self._layout.stream), len(image)
        # zlib reads a little past each row, and Pillow drops the row if it meets damage there.
        stop, step = min(box[3] + 1, height), max(stream.BAND_BYTES // self._row_bytes, 1)
        for start in range(0, stop, step):
            length = min(step, stop - start) * self._row_bytes
            if len(band := inflater.read(length)) < length:
                return False
            rows = np.frombuffer(band, np.uint8).reshape(-1, self._row_bytes)
            if not self._unfilter(rows, start, image, box[1], box[2]):
                return False
        return stop < height or inflater.is_at_end()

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


@functools.cache
def _every_level(channels: int) -> bytes:
    """An IDAT chunk in which each channel has all 256 levels, in an order of its own."""
    levels = np.tile(np.arange(256, dtype=np.uint8)[:, None], channels)
    rows = np.random.default_rng(0).permuted(levels, axis=0).reshape(_MINIATURE_SIZE[1], -1)
    return chunks.write_chunk(b"IDAT", zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes()))
