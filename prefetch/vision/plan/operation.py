"""The base class of the operations, and the types that they work on.

Pixels are uint8 arrays of shape (channels, height, width), with any strides. There is a channel for
each letter of the mode, and those of mode "P" are indices. Images share them, so nothing writes to
them.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

Pixels = np.ndarray[Any, np.dtype[np.uint8]]
Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom
Operations = tuple["Operation", ...]

MODES = "RGB", "L", "P", "RGBA"  # that a plan can have
PLAIN_MODES = "RGB", "L"


class Operation:
    """One step of a plan. A subclass is a dataclass of its arguments, and says all about itself.

    Besides that, an operation needs a patch that records it, and may have a kernel.

    Attributes:
        name: What `stats.sample_times` calls it.
        input_modes, takes_transparency: The images for which it may be recorded. Pillow has ways of
            its own for a palette, for alpha, and for a transparent colour in `info`.
        mode: That of the result, or None if it is the input's.
        is_pointwise: Each pixel depends on the same pixel of the input alone.
        move: If it only moves pixels, does that with NumPy. It then needs no kernel.
        is_view: `move` copies nothing, so repeating it is free.
    """

    name: ClassVar[str]
    input_modes: ClassVar[tuple[str, ...]] = PLAIN_MODES
    takes_transparency: ClassVar[bool] = False
    mode: ClassVar[str | None] = None
    is_pointwise: ClassVar[bool] = False
    is_view: ClassVar[bool] = False
    move: ClassVar[Callable[[Any, Pixels], Pixels] | None] = None

    def reference(self, image: Image) -> Image:
        """The library's own call: the fallback, and what a kernel must equal."""
        raise NotImplementedError

    def size_after(self, size: Size) -> Size:
        return size

    def with_crop(self, box: Box, size: Size) -> tuple[Box | None, "Operation | None"] | None:
        """A cheaper way to `box` of the result, which has `size`. None if there is none.

        That way is to crop the input, unless the box for it is None, then apply the operation.
        """
        return (box, self) if self.is_pointwise else None

    def region(self, size: Size, later: Operations) -> Box:
        """A box round all that is read of an input of `size`, if `later` operations follow."""
        return region_read(later, size) if self.is_pointwise else (0, 0, *size)


def region_read(operations: Operations, size: Size) -> Box:
    """A box round all the pixels of an image that the result of `operations` depends on."""
    return operations[0].region(size, operations[1:]) if operations else (0, 0, *size)
