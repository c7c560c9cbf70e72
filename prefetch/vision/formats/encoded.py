"""An image file that is known to decode, and how little of it a plan needs decoded."""

import math

from PIL.Image import Resampling

from prefetch.vision.context import timed
from prefetch.vision.formats import Decoder
from prefetch.vision.plan import (
    Box,
    Crop,
    Flip,
    Operations,
    Pixels,
    Resize,
    Size,
    ToRGB,
    region_read,
)

_MIN_WIDTH_TO_REDUCE = 64  # of narrower images, the decoder cannot tell the scales apart
_SMALL_CROP = 0.28  # of an image's mean side: RandomResizedCrop's default rarely goes below


class EncodedImage:
    """A plan's source: a file that has passed `check`, and what is decoded of it so far.

    Attributes:
        is_draft: Whether it may be decoded at a reduced scale before a resize.
        has_views: Whether several plans will read it, so that all of it is decoded at once.
    """

    def __init__(self, decoder: Decoder, *, is_draft: bool, stage: str = "decoding") -> None:
        """`stage` is what `stats` calls the decoder's time."""
        self.size, self.mode, self._decoder = decoder.size, decoder.mode, decoder
        self.is_draft = is_draft and decoder.can_reduce
        self._decoded: dict[int, tuple[Pixels, Box]] = {}  # with the valid part, by scale
        self.has_views, self._stage = False, stage

    @property
    def nbytes(self) -> int:
        """The memory that it takes once it is decoded."""
        return self.size[0] * self.size[1] * len(self.mode)

    @property
    def held_bytes(self) -> int:
        """The memory that it takes before it is decoded."""
        return len(self._decoder.data)

    @property
    def is_cached(self) -> bool:
        return False

    def start(self, operations: Operations) -> tuple[Pixels, Operations]:
        """Pixels, and the operations that turn them into the result of `operations`."""
        scale, _, operations = self.draft(operations)
        return self.decode(scale, operations), operations

    def decode(self, scale: int, operations: Operations = ()) -> Pixels:
        """The image at 1/`scale` of its size, valid where `operations` read it."""
        size = -(-self.size[0] // scale), -(-self.size[1] // scale)
        box = region_read(operations, size)
        if scale in self._decoded:
            pixels, (left, top, right, bottom) = self._decoded[scale]
            if left <= box[0] and top <= box[1] and box[2] <= right and box[3] <= bottom:
                return pixels
        if self.has_views or self._decoded:
            box = 0, 0, *size
        with timed(self._stage):
            pixels, _ = self._decoded[scale] = self._decoder.decode(box, scale)
        return pixels

    def draft(self, operations: Operations) -> tuple[int, tuple[int, ...], Operations]:
        """The scale to decode at, the scales of other random crops, and the operations for it."""
        if not self.is_draft or not operations or self.size[0] < _MIN_WIDTH_TO_REDUCE:
            return 1, (), operations
        whole = (0, 0, *self.size)
        box = operations[0].box if type(operations[0]) is Crop else whole
        rest = operations[box is not whole :]
        size, resize = (box[2] - box[0], box[3] - box[1]), None
        for operation in rest:
            if type(operation) is Flip and operation.swap:
                size = size[1], size[0]
            elif type(operation) not in (Flip, ToRGB):
                resize = operation
                break
        # A nearest-neighbour resize may be a mask's.
        if type(resize) is not Resize or resize.box or resize.filter == Resampling.NEAREST:
            return 1, (), operations
        scale = _scale_for(min(size[0] / resize.size[0], size[1] / resize.size[1]))
        likely = () if box is whole else _scales_of_crops(self.size, resize.size)
        scale = min((scale, *likely[1:]))
        if scale == 1:
            return 1, likely, operations
        left, top, right, bottom = ((edge + scale // 2) // scale for edge in box)
        return scale, likely, (Crop((left, top, right, bottom)), *rest)


def _scales_of_crops(image: Size, output: Size) -> tuple[int, int]:
    """The two scales for an image's random crops, so that two cached copies serve nearly all."""
    finest = _scale_for(_SMALL_CROP * math.sqrt(math.prod(image)) / max(output))
    coarsest = min(2 * finest, _scale_for(min(image) / min(output)))
    return min(finest, coarsest), coarsest


def _scale_for(shrinkage: float) -> int:
    """The most that the decoder may reduce an image which a resize then shrinks by this much."""
    return 8 if shrinkage >= 8 else 4 if shrinkage >= 4 else 2 if shrinkage >= 2 else 1
