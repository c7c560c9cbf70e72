"""Copies pixels from any layout to any other."""

from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline, kernel, loop
from prefetch.compiled.vectors import FEATURES, load, shuffle, store
from prefetch.vision.kernels.probing import probe_pixels
from prefetch.vision.plan import Pixels

STEP = 64 if "avx512vbmi" in FEATURES else 32 if "avx2" in FEATURES else 16  # pixels in a vector

_reverse = shuffle(reversed(range(STEP)))
_red, _green, _blue = (shuffle(range(channel, 3 * STEP, 3)) for channel in range(3))
_join = shuffle(range(2 * STEP))
_interleave = shuffle(channel * STEP + x for x in range(STEP) for channel in range(3))
_TRIPLES = 3 * STEP


@inline
def _is_interleaved(pixels: Pixels) -> bool:
    return pixels.shape[0] == 3 and pixels.strides[0] == 1 and abs(pixels.strides[2]) == 3


@inline
def _read(pixels: Pixels, channel: int, y: int, x: int) -> Any:
    if pixels.strides[2] > 0:
        return load(pixels, (channel, y, x), STEP)
    values = load(pixels, (channel, y, x + STEP - 1), STEP)
    return _reverse(values, values)


@inline
def _read_colours(pixels: Pixels, y: int, x: int) -> Any:
    if abs(pixels.strides[2]) == 1:
        return _read(pixels, 0, y, x), _read(pixels, 1, y, x), _read(pixels, 2, y, x)
    flipped = pixels.strides[2] < 0
    rgb = load(pixels, (0, y, x + flipped * (STEP - 1)), _TRIPLES)
    red, green, blue = _red(rgb, rgb), _green(rgb, rgb), _blue(rgb, rgb)
    if flipped:
        return _reverse(red, red), _reverse(green, green), _reverse(blue, blue)
    return red, green, blue


@helper
def copy_pixels(source: Pixels, target: Pixels) -> None:
    """Copy between arrays of one shape. Compiled code in other modules calls this too."""
    channels, height, width = source.shape
    planar = abs(source.strides[2]) == 1
    last = width - STEP  # The last vector of a row overlaps the one before it.
    if last >= 0 and planar and target.strides[2] == 1:
        for channel in range(channels):
            for y in range(height):
                for start in range(0, width, STEP):
                    x = min(start, last)
                    store(target, (channel, y, x), _read(source, channel, y, x))
    elif last >= 0 and _is_interleaved(source) and target.strides[2] == 1:
        for y in range(height):
            for start in range(0, width, STEP):
                x = min(start, last)
                red, green, blue = _read_colours(source, y, x)
                store(target, (0, y, x), red)
                store(target, (1, y, x), green)
                store(target, (2, y, x), blue)
    elif (
        last >= 0
        and (planar or _is_interleaved(source))
        and (channels, abs(target.strides[0]), target.strides[2]) == (3, 1, 3)
    ):
        first = 0 if target.strides[0] > 0 else 2  # in memory. OpenCV's arrays start with blue.
        for y in range(height):
            for start in range(0, width, STEP):
                x = min(start, last)
                red, green, blue = _read_colours(source, y, x)
                if first:
                    red, blue = blue, red
                store(target, (first, y, x), _interleave(_join(red, green), _join(blue, blue)))
    else:
        for channel in range(channels):
            for y in range(height):
                for x in range(width):
                    target[channel, y, x] = source[channel, y, x]


@loop("void(uint8[:, :, :], uint8[:, :, :])")
def _copy(source: Pixels, target: Pixels) -> None:
    copy_pixels(source, target)


def _probe() -> bool:
    interleaved = probe_pixels(3)
    planar, reversed_channels = interleaved.copy(), np.zeros_like(interleaved)[::-1]
    for layout in (interleaved, planar, probe_pixels(1)):
        for source in (layout, layout[:, :, ::-1]):
            for target in (np.zeros_like(interleaved), np.zeros_like(planar), reversed_channels):
                copy(source, target)
                if (source != target).any():
                    return False
    return True


@kernel("copy", probe=_probe)
def copy(source: Pixels, target: Pixels) -> None:
    """Do `target[...] = source` for arrays that do not overlap. One channel can fill three."""
    if source.shape != target.shape:
        source = np.broadcast_to(source, target.shape)
    if not target.flags.writeable:
        raise ValueError("the target of a copy is read-only")
    _copy(source, target)
