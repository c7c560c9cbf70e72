"""What a format provides: a decoder for one file."""

from collections.abc import Callable
from typing import Protocol

from prefetch.vision.context import unpatched
from prefetch.vision.plan import Box, Pixels, Size, reference

# Decodes all of a file whose data has turned out to be irregular, in Pillow's place.
Fallback = Callable[[], Pixels]


class Unsupported(Exception):
    """Pillow must decode this file. The message says why, for `loader.stats`."""


class Decoder(Protocol):
    """A file that has been checked, so that it is sure to decode, and to Pillow's pixels.

    Decoding is put off until the crop is known, by when the dataset's `try` block has ended.

    Attributes:
        can_reduce: Whether `decode` takes a scale other than 1.
    """

    data: bytes
    size: Size
    mode: str
    can_reduce: bool

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        """The image reduced by `scale`, and a box round `box`, outside of which it is junk."""
        ...


class Decoded:
    """The `Decoder` of a file that a library has decoded."""

    can_reduce = False

    def __init__(self, data: bytes, pixels: Pixels, size: Size, mode: str) -> None:
        self.data, self._pixels, self.size, self.mode = data, pixels, size, mode

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        if scale == 1:
            return self._pixels, (0, 0, *self.size)
        with unpatched():  # A cache still asks, if the file passed `check` when it was stored.
            reduced = reference.to_image(self._pixels).reduce(scale)
        return reference.to_pixels(reduced), (0, 0, *reduced.size)
