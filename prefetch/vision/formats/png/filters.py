"""The kernel that undoes PNG's filters (section 9).

Each row starts with a byte that names its filter. A filter predicts every byte from the same
channel of three neighbours, and the row holds the byte less that prediction, modulo 256:

    corner  above
    left    byte

Neighbours outside the image are 0. So a pixel depends on nothing to its right or below it.
"""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from prefetch.compiled.loops import helper, inline, kernel, loop
from prefetch.compiled.vectors import (
    bits,
    cast,
    full,
    load,
    maximum,
    minimum,
    shuffle,
    store,
    where,
)

NONE, SUB, UP, AVERAGE, PAETH = range(5)  # table 9.1
_RUN_PIXELS = 16  # that are tested at once for being the same as those above

Row = np.ndarray[Any, np.dtype[np.uint8]]


@inline
def _paeth(left: Any, above: Any, corner: Any) -> Any:
    """The neighbour that is nearest to `left + above - corner` (section 9.4).

    The specification compares three distances. This equal form, known from stb_image, takes fewer
    steps from `left` to the result, and the next pixel must wait for those steps.
    """
    low, high = minimum(left, above), maximum(left, above)
    threshold = corner * 3 - above - left
    return where(threshold > low, where(threshold < high, corner, low), high)


def _row_function(channels: int) -> Callable[[int, Row, Row, Row], None]:
    """Make the function that undoes a row's filter, with a pixel's channels in one vector."""
    run = _RUN_PIXELS * channels
    lanes = 4 if channels == 3 else channels  # Moving 4 bytes is twice as quick as moving 3.
    widen, narrow = shuffle(range(lanes)), shuffle(range(channels))

    @inline
    def pixel(row: Row, at: int) -> Any:
        if at + lanes <= len(row):
            return cast(load(row, at, lanes), np.int16)
        last = load(row, at, channels)
        return cast(widen(last, last), np.int16)

    @inline
    def restore(differences: Row, result: Row, at: int, prediction: Any) -> Any:
        value = (pixel(differences, at) + prediction) & 255
        if at + lanes <= len(result):
            store(result, at, cast(value, np.uint8))  # The next pixel overwrites a spare lane.
        else:
            store(result, at, cast(narrow(value, value), np.uint8))
        return value

    @helper
    def undo(kind: int, differences: Row, previous: Row, result: Row) -> None:
        left = corner = full(lanes, 0, np.int16)
        if kind == NONE:
            for at in range(len(result)):
                result[at] = differences[at]
        elif kind == UP:
            for at in range(len(result)):
                result[at] = differences[at] + previous[at]
        elif kind == SUB:
            for at in range(0, len(result), channels):
                left = restore(differences, result, at, left)
        elif kind == AVERAGE:
            for at in range(0, len(result), channels):
                left = restore(differences, result, at, (left + pixel(previous, at)) >> 1)
        else:
            for start in range(0, len(result), run):
                end = min(start + run, len(result))
                # Masks are mostly runs in which each prediction is the pixel above, and is right.
                may_repeat = end - start == run and not bits(left != corner) % (1 << channels)
                if may_repeat and not bits(load(differences, start, run) != 0):
                    store(result, start, load(previous, start, run))
                    left = corner = pixel(previous, end - channels)
                    continue
                for at in range(start, end, channels):
                    above = pixel(previous, at)
                    left = restore(differences, result, at, _paeth(left, above, corner))
                    corner = above

    return undo


_undo_1, _undo_3, _undo_4 = map(_row_function, (1, 3, 4))


@inline
def _place(y: int, top: int) -> int:
    """Where row `y` goes. Those above `top` take turns in two places, which saves page faults."""
    return y if y >= top else top - 1 - (top - 1 - y) % 2


@loop("int64(uint8[:, ::1], int64, uint8[:, ::1], int64, uint8[::1], int64)")
def _unfilter(rows: Any, start: int, image: Any, top: int, zeros: Row, channels: int) -> bool:
    """See `unfilter`. `zeros` is the row above the image, cut to the length that is wanted."""
    first, length = 0, len(zeros)
    for y in range(len(rows)):
        if rows[y, 0] > PAETH:
            return False
        if rows[y, 0] <= SUB and start + y <= top:  # It needs no row above it.
            first = y
    previous = image[_place(start - 1, top)][:length] if start else zeros
    for y in range(first, len(rows)):
        result = image[_place(start + y, top)][:length]
        if channels == 1:
            _undo_1(rows[y, 0], rows[y][1:], previous, result)
        elif channels == 3:
            _undo_3(rows[y, 0], rows[y][1:], previous, result)
        else:
            _undo_4(rows[y, 0], rows[y][1:], previous, result)
        previous = result
    return True


def _probe() -> bool:
    width, height = 37, 25
    random = np.random.default_rng(0)
    for mode in ("L", "RGB", "RGBA"):
        rows = random.integers(256, size=(height, 1 + width * len(mode)), dtype=np.uint8)
        rows[height // 2 :] %= 3  # Near neighbours make ties for Paeth's predictor.
        rows[-5:, : -2 * len(mode)] = 0
        rows[:, 0] = (PAETH - np.arange(height)) % 5
        expected = Image.frombytes(mode, (width, height), zlib.compress(rows.data), "zip", mode)
        image = np.zeros((height, width, len(mode)), np.uint8)
        if not unfilter(rows, 0, image, 0, width):
            return False
        if image.tobytes() != expected.tobytes():
            return False
    return True


@kernel("png", probe=_probe, is_urgent=True)
def unfilter(rows: np.ndarray, start: int, image: np.ndarray, top: int, right: int) -> bool:
    """Undo the filters of a band of rows. Returns False if one names a filter that does not exist.

    Args:
        start: The number of the first of `rows`. The bands above must be in `image` already.
        image: Contiguous, and of shape (height, width, channels).
        top, right: Only the pixels from row `top` on, and before column `right`, become valid.
    """
    height, width, channels = image.shape
    is_inside = 0 <= start <= height - len(rows) and 0 <= top < height and 0 < right <= width
    if not (is_inside and channels in (1, 3, 4) and rows.shape[1] == 1 + width * channels):
        raise ValueError(f"these rows or bounds do not fit an image of shape {image.shape}")
    zeros = np.zeros(right * channels, np.uint8)
    return bool(_unfilter(rows, start, image.reshape(height, -1), top, zeros, channels))
