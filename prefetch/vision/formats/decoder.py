"""What a format provides: a decoder for one file."""

from typing import Protocol

from prefetch.vision.plan import Box, Pixels, Size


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
