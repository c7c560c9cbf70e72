"""Decodes the part of a JPEG file that a plan needs, with Pillow's pixels.

Our kernel takes the usual files: one sequential scan, in gray, 4:4:4, 4:2:2 or 4:2:0. To learn the
format, read `layout.py`, and then the stages in order: `header.py`, `huffman.py`, `scan.py`,
`idct.py` and `colour.py`. `kernel.py` runs them. `packed.py` is a form that is quicker to crop.

`library.py` has the other files, reduced scales and irregular data, and stands in for the kernel.
"""

from typing import TYPE_CHECKING

from PIL import Image

from prefetch.vision import kernels
from prefetch.vision.context import note_off, note_on
from prefetch.vision.formats.decoder import Fallback, Unsupported
from prefetch.vision.formats.jpeg import library, packed, probes
from prefetch.vision.formats.jpeg.library import DECODER
from prefetch.vision.formats.jpeg.packed import PackedJpeg, Packing
from prefetch.vision.plan import Box, Pixels

if TYPE_CHECKING:
    from prefetch.vision.formats.jpeg.kernel import Baseline

__all__ = ["BY_KERNEL", "BY_LIBRARY", "DECODER", "SIGNATURE", "Jpeg", "PackedJpeg", "Packing"]

SIGNATURE = b"\xff\xd8\xff"
BY_KERNEL, BY_LIBRARY = "by region, with libjpeg-turbo's pixels", "libjpeg-turbo"


class Jpeg:
    """The `Decoder` of a JPEG file. Raises `Unsupported` for one that is left to the library.

    With a `fallback`, it takes only the files that the kernel does.
    """

    can_reduce = True

    def __init__(self, data: bytes, fallback: Fallback | None = None) -> None:
        library.check_installation()
        read_header = kernels.find("jpeg")
        file: Baseline | None = None if isinstance(read_header, str) else read_header(data)
        if fallback and not file:
            obstacle = read_header if isinstance(read_header, str) else "it is progressive or rare"
            raise Unsupported(f"the library decodes this JPEG file: {obstacle}")
        frame = file.layout if file else library.check(data)
        limit = Image.MAX_IMAGE_PIXELS  # Up to twice that, Pillow only warns.
        if limit is not None and frame.width * frame.height > 2 * limit:
            raise Unsupported("a JPEG file of more than twice MAX_IMAGE_PIXELS")
        self.data, self._baseline, self._fallback = data, file, fallback
        self.size, self.mode = (frame.width, frame.height), "L" if frame.components == 1 else "RGB"

    @property
    def can_pack(self) -> bool:
        """Whether `pack` is worth trying: the kernel was ready, and it takes such a file."""
        return self._baseline is not None

    def miniatures(self) -> tuple[bytes, ...]:
        """Small files like this one, which show how another library would treat it."""
        assert self._baseline is not None
        sampling = self._baseline.layout[2:] if self.mode == "RGB" else (1, 1, 1)
        return probes.with_metadata_of(self.data, sampling), probes.bright_dots()

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        if (file := self._baseline) and scale == 1:
            if (pixels := file.decode(box)) is not None:
                note_on("decode", BY_KERNEL)
                return pixels, box
            self._baseline = None
        if self._fallback:
            note_off("decode", "a damaged JPEG file")
            return self._fallback(), (0, 0, *self.size)
        note_on("decode", BY_LIBRARY)
        pixels = library.decode(self.data, box[3], scale)
        return pixels, (0, 0, pixels.shape[2], box[3])

    def pack(self, box: Box = (0, 0, 0, 0)) -> Packing | None:
        """The whole file's packed form and the pixels of `box`, in one pass. It releases the GIL.

        None unless `can_pack`, or if the data is irregular anywhere. `decode` still works then.
        """
        if (file := self._baseline) is None or (result := file.pack(box)) is None:
            return None
        body, offsets, pixels = result
        if len(body) > packed.MAX_BODY_BYTES:
            return None
        note_on("decode", BY_KERNEL)
        return Packing(packed.write_header(file.layout, file.quantizers, offsets), body, pixels)
