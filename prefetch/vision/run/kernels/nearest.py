"""Nearest-neighbour sampling along the axes, which the resize and the affine transform share."""

from typing import Any

import numpy as np

from prefetch.vision.plan import Pixels
from prefetch.vision.run.kernels.loops import helper, inline


@helper
def find_nearest(offset: float, scale: float, skip: int, length: int, sources: Any) -> None:
    """Fill `sources` with the input index of each output from `skip` on, or -1 if it is outside.

    Like Pillow, this adds up the steps, and with them their rounding errors.
    """
    position = offset + scale * 0.5
    for output in range(skip + len(sources)):
        if output >= skip:
            sources[output - skip] = int(position) if 0 <= position < length else -1
        position += scale


@inline
def sample(pixels: Pixels, rows: Any, columns: Any, fill: Any, result: Pixels) -> None:
    """Set `result[:, y, x]` to `pixels[:, rows[y], columns[x]]`, or to `fill` for an index of -1."""
    left, right = 0, len(columns)
    while left < right and columns[left] < 0:
        left += 1
    while left < right and columns[right - 1] < 0:
        right -= 1
    inside = columns[left:right]
    for y in range(len(rows)):
        for channel in range(len(pixels)):
            target = result[channel, y]
            if rows[y] < 0 or len(inside) < len(columns):
                target[:] = fill[channel]
            if rows[y] >= 0:
                source, target = pixels[channel, rows[y]], target[left:right]
                for x in range(len(inside)):
                    target[x] = source[np.uint32(inside[x])]
