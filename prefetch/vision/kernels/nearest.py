"""Nearest-neighbour sampling along the axes, which the resize and the affine transform share."""

from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline
from prefetch.vision.kernels.copy import copy_pixels
from prefetch.vision.plan import Pixels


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
    """Set `result[:, y, x]` to `pixels[:, rows[y], columns[x]]`, or `fill` for an index of -1."""
    left, right = 0, len(columns)
    while left < right and columns[left] < 0:
        left += 1
    while left < right and columns[right - 1] < 0:
        right -= 1
    inside = columns[left:right]
    steps = 0
    for x in range(1, len(inside)):
        steps += inside[x] == inside[x - 1] + 1
    for y in range(len(rows)):
        if rows[y] < 0 or len(inside) < len(columns):
            for channel in range(len(pixels)):
                result[channel, y] = fill[channel]
        if rows[y] < 0:
            continue
        source, target = pixels[:, rows[y] : rows[y] + 1], result[:, y : y + 1, left:right]
        if steps == len(inside) - 1:  # The columns are only shifted.
            copy_pixels(source[:, :, inside[0] : inside[-1] + 1], target)
        elif len(pixels) == 3:
            for x in range(len(inside)):
                column = np.uint32(inside[x])
                colour = source[0, 0, column], source[1, 0, column], source[2, 0, column]
                target[0, 0, x], target[1, 0, x], target[2, 0, x] = colour
        else:
            for x in range(len(inside)):
                target[0, 0, x] = source[0, 0, np.uint32(inside[x])]
