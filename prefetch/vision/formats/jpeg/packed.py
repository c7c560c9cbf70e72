"""The packed form: a JPEG's coefficients, stored so that any box decodes quickly.

It gives the file's own pixels, and takes about 1.3 times the bytes of an ImageNet photo. A file of
low quality grows more, as 512 samples take at least 32 bytes. It has two parts:

- The header: the format's version, the `Layout`, each component's 64 quantizers row by row, and the
  offset of each band's start and of the last one's end. It is 300 bytes for a photo of 500x375.
- The body: the bands from the top, each of 16 or 32 rows of pixels. A band is its strips in order,
  and `bitpacking.PADDING` zeros. `layout.py` and `bitpacking.py` have the rest.

    packing = decoder.pack(box)                 # Store its `header` and `body`.
    ...
    packed = PackedJpeg.open(header, len(body))
    start, stop = packed.span(box)
    pixels = packed.decode(body[start:stop], box)

Any of these but `span` may return None, which is a miss. No header or body can do harm, but a
damaged one may give wrong pixels: whoever stores them must keep checksums.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from prefetch.vision import kernels
from prefetch.vision.formats.jpeg.bitpacking import WIDTHS_BYTES
from prefetch.vision.formats.jpeg.layout import (
    GROUP_SIZE,
    Layout,
    bands_of,
    clip,
    is_supported,
    reach_of,
)
from prefetch.vision.formats.jpeg.standard import FREQUENCIES
from prefetch.vision.plan import Box, Pixels

VERSION = 1
MAX_BODY_BYTES = 2**32 - 1  # Offsets have 32 bits.
_START = struct.Struct(f"<BHHBBB{3 * FREQUENCIES}s")  # version, layout, quantizers


class Packing(NamedTuple):
    """A file's packed form, and the pixels that were decoded on the way.

    Attributes:
        body: A uint8 array. It is a view of a larger one, so do not keep it for long.
        pixels: The whole image, of which only the box that was asked for is valid.
    """

    header: bytes
    body: np.ndarray
    pixels: Pixels


def write_header(layout: Layout, quantizers: np.ndarray, offsets: np.ndarray) -> bytes:
    return _START.pack(VERSION, *layout, quantizers.tobytes()) + offsets.astype("<u4").tobytes()


class PackedJpeg:
    """The header of a packed form, which decodes boxes from parts of its body. Use `open`.

    Attributes:
        size: The image's width and height.
        mode: "L" or "RGB".
        offsets: Where each band starts in the body, and then the body's size.
    """

    def __init__(
        self,
        layout: Layout,
        quantizers: bytes,
        offsets: list[int],
        decode: Callable[..., Pixels | None],
    ) -> None:
        self.size, self.mode = layout[:2], "L" if layout.components == 1 else "RGB"
        self.offsets = offsets
        self._layout, self._quantizers, self._decode = layout, quantizers, decode

    @classmethod
    def open(cls, header: bytes, body_size: int) -> Self | None:
        """Read a header. It never waits.

        None if the header is of another version or makes no sense, if Pillow would refuse so many
        pixels, or if the kernel cannot be used now. Once it is open, the kernel stays usable.
        """
        decode = kernels.find("packed jpeg")
        if isinstance(decode, str) or len(header) < _START.size:
            return None
        version, *numbers, quantizers = _START.unpack_from(header)
        layout = Layout(*numbers)
        if version != VERSION or not is_supported(layout):
            return None
        count = bands_of(layout, (0, 0, layout.width, layout.height))[1] + 1
        if len(header) != _START.size + 4 * count:
            return None
        offsets = list(struct.unpack_from(f"<{count}I", header, _START.size))
        if offsets[0] != 0 or offsets[-1] != body_size or offsets != sorted(offsets):
            return None
        area, limit = layout.width * layout.height, Image.MAX_IMAGE_PIXELS
        if area * WIDTHS_BYTES > body_size * GROUP_SIZE or (limit is not None and area > 2 * limit):
            return None
        return cls(layout, quantizers, offsets, decode)

    def span(self, box: Box) -> tuple[int, int]:
        """The start and stop of the body's bytes that a box needs. Both are among `offsets`."""
        layout = self._layout
        first, last = bands_of(layout, reach_of(layout, clip(layout, box)))
        return self.offsets[first], self.offsets[last]

    def decode(self, part: bytes | memoryview | np.ndarray, box: Box) -> Pixels | None:
        """The whole image, of which only `box` is valid. It releases the GIL.

        `part` is exactly the body's `span(box)`, as contiguous bytes, at any alignment. It must not
        change during the call. The result is None if its groups do not add up to its length.
        """
        return self._decode(part, self._layout, self._quantizers, box)
