"""Stage 5: turns the components' samples into pixels, with libjpeg's rounding.

Subsampled chroma is interpolated as in jdsample.c ("fancy upsampling"): along each halved axis, a
pixel takes 3/4 of its own sample and 1/4 of the next nearest. The colours are JFIF's, as in
jdcolor.c, where Cb and Cr are the chroma less 128:

    R = Y + 1.402 Cr        G = Y - 0.34414 Cb - 0.71414 Cr        B = Y + 1.772 Cb
"""

from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline
from prefetch.compiled.vectors import carve, cast, load, maximum, minimum, shuffle, store, view
from prefetch.vision.formats.jpeg.layout import GROUP_HEIGHT, GROUP_WIDTH, Layout, divide_up
from prefetch.vision.plan import Box

_STEP = 32  # pixels that are converted at once
_HALF_STEP = _STEP // 2
OVERSHOOT = 3 * _STEP  # bytes that may be written after a row's last pixel
MARGIN = _STEP  # columns on each side of a plane, which vectors may reach into

# The factors have 16 bits of fraction. Whole multiples are added apart, so that they fit 16 bits.
_ONE = 1 << 16
_RED_BY_CR = round(1.402 * _ONE) - _ONE
_GREEN_BY_CB, _GREEN_BY_CR = -round(0.34414 * _ONE), _ONE - round(0.71414 * _ONE)
_BLUE_BY_CB = round(1.772 * _ONE) - 2 * _ONE

_join = shuffle(range(2 * _STEP))
_interleave = shuffle(channel * _STEP + x for x in range(_STEP) for channel in range(3))


@inline
def carve_planes(memory: np.ndarray, used: int, layout: Layout) -> tuple[np.ndarray, int]:
    """Room for each component's samples of two bands. Later rows take the place of earlier ones."""
    width = divide_up(layout.width, GROUP_WIDTH) * GROUP_WIDTH + 2 * MARGIN
    return carve(memory, used, (layout.components, 2 * GROUP_HEIGHT * layout.down, width), np.uint8)


@inline
def row_in(planes: np.ndarray, row: int) -> Any:
    """Where the planes keep a row of samples."""
    return row & (planes.shape[1] - 1)


@inline
def _mix_rows(near: np.ndarray, far: np.ndarray, x: int) -> Any:
    own, other = load(near, x, _HALF_STEP), load(far, x, _HALF_STEP)
    return cast(own, np.int16) * 3 + cast(other, np.int16)


@inline
def _upsample(near: np.ndarray, far: np.ndarray, x: int, down: int) -> Any:
    """The chroma of the pixels from an even `x` on. Even and odd pixels round differently."""
    even_bias, odd_bias = (8, 7) if down == 2 else (4, 8)
    column = MARGIN + (x >> 1)
    own = _mix_rows(near, far, column) * 3
    even = (own + _mix_rows(near, far, column - 1) + even_bias) >> 4
    odd = (own + _mix_rows(near, far, column + 1) + odd_bias) >> 4
    return view(even | odd << 8, np.uint8)


@inline
def _times(chroma: Any, factor: int) -> Any:
    """The rounded product, in a form that is one 16-bit multiplication."""
    return (cast((cast(chroma + chroma, np.int32) * factor) >> 16, np.int16) + 1) >> 1


@inline
def _level(values: Any) -> Any:
    return cast(minimum(maximum(values, 0), 255), np.uint8)


@inline
def _to_rgb(luma: Any, blue_chroma: Any, red_chroma: Any) -> Any:
    y = cast(luma, np.int16)
    cb, cr = cast(blue_chroma, np.int16) - 128, cast(red_chroma, np.int16) - 128
    mixed = cast(cb, np.int32) * _GREEN_BY_CB + cast(cr, np.int32) * _GREEN_BY_CR
    red = _level(y + cr + _times(cr, _RED_BY_CR))
    green = _level(y - cr + cast((mixed + _ONE // 2) >> 16, np.int16))
    blue = _level(y + cb + cb + _times(cb, _BLUE_BY_CB))
    return _interleave(_join(red, green), _join(blue, blue))


@inline
def _repeat_edges(samples: np.ndarray, width: int) -> None:
    samples[MARGIN - 1], samples[MARGIN + width] = samples[MARGIN], samples[MARGIN + width - 1]


@helper
def convert_band(
    planes: np.ndarray, layout: Layout, band: int, box: Box, pixels: np.ndarray
) -> None:
    """Write the rows of `box` that a band completes to the whole image's interleaved `pixels`.

    With chroma that is halved vertically, a band's last row has to wait for the next band.
    """
    left, top, right, bottom = box
    down = layout.down
    start, stop = band * GROUP_HEIGHT * down, (band + 1) * GROUP_HEIGHT * down
    waiting = down - 1 if stop < layout.height else 0
    for y in range(max(top, start - down + 1), min(bottom, stop - waiting)):
        luma, row = planes[0, row_in(planes, y)], pixels[y * layout.width * layout.components :]
        if layout.components == 1:
            for x in range(left, right, _STEP):
                store(row, x, load(luma, MARGIN + x, _STEP))
            continue
        near = far = y
        if down == 2:
            near, far = y >> 1, min(max(y - 1 + 2 * (y & 1), 0), layout.height - 1) >> 1
        blue, far_blue = planes[1, row_in(planes, near)], planes[1, row_in(planes, far)]
        red, far_red = planes[2, row_in(planes, near)], planes[2, row_in(planes, far)]
        if layout.across == 2:
            for samples in (blue, far_blue, red, far_red):
                _repeat_edges(samples, (layout.width + 1) >> 1)
        for x in range(left & ~1, right, _STEP):
            if layout.across == 2:
                cb, cr = _upsample(blue, far_blue, x, down), _upsample(red, far_red, x, down)
            else:
                cb, cr = load(blue, MARGIN + x, _STEP), load(red, MARGIN + x, _STEP)
            store(row, 3 * x, _to_rgb(load(luma, MARGIN + x, _STEP), cb, cr))
