"""Pillow's affine transform: nearest in its fixed point, bilinear and bicubic in its float64.

The input is first rewritten with one 32-bit word for each pixel and its edges repeated. Then one
load fetches a pixel's neighbours in a row, in every channel, and needs no test for the edge.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline, kernel, loop, scratch
from prefetch.compiled.vectors import (
    FEATURES,
    arange,
    bits,
    cast,
    floor,
    full,
    load,
    load_columns,
    maximum,
    minimum,
    store,
    where,
)
from prefetch.vision.kernels.copy import copy_pixels
from prefetch.vision.kernels.nearest import find_nearest, sample
from prefetch.vision.kernels.probing import matches, probe_pixels
from prefetch.vision.plan import Affine, Pixels

NEAREST, BILINEAR, BICUBIC = 0, 2, 3
LANES = 16 if "avx512f" in FEATURES else 8
_LEAST_WIDTH = 16  # of the result, for any number of lanes
_MARGIN = 2  # The bicubic filter reaches this far over an edge.
_PACKED = 32  # pixels that are packed at once
_FIXED_LIMIT = 32768.0  # Pillow's 16.16 fixed point holds positions below this.


@helper
def _pack(pixels: Pixels, stage: Any, words: Any) -> None:
    channels, height, width = pixels.shape
    for y in range(height):
        copy_pixels(pixels[:, y : y + 1], stage[:, :, :width])
        row = words[y + _MARGIN]
        for x in range(0, width, _PACKED):
            packed = cast(load(stage, (0, 0, x), _PACKED), np.int32)
            if channels == 3:
                packed |= cast(load(stage, (1, 0, x), _PACKED), np.int32) << 8
                packed |= cast(load(stage, (2, 0, x), _PACKED), np.int32) << 16
            store(row, x + _MARGIN, packed)
        for x in range(_MARGIN):
            row[x], row[_MARGIN + width + x] = row[_MARGIN], row[_MARGIN + width - 1]
    for y in range(_MARGIN):
        for x in range(width + 2 * _MARGIN):
            words[y, x] = words[_MARGIN, x]
            words[_MARGIN + height + y, x] = words[_MARGIN + height - 1, x]


@inline
def _channel(words: Any, channel: int) -> Any:
    return words >> 8 * channel & 255


@inline
def _linear(row: Any, channel: int, fraction: Any) -> Any:
    a, b = _channel(row[0], channel), _channel(row[1], channel)
    return cast(a, np.float64) + cast(b - a, np.float64) * fraction


@inline
def _cubic(a: Any, b: Any, c: Any, d: Any, fraction: Any) -> Any:
    """Pillow's cubic between `b` and `c`, with the same roundings."""
    total = fraction * cast(b - a - c + d, np.float64)
    total = fraction * (cast((a - b) * 2 + c - d, np.float64) + total)
    return cast(b, np.float64) + fraction * (cast(c - a, np.float64) + total)


@inline
def _cubic_of_words(words: Any, channel: int, fraction: Any) -> Any:
    a, b = _channel(words[0], channel), _channel(words[1], channel)
    return _cubic(a, b, _channel(words[2], channel), _channel(words[3], channel), fraction)


@inline
def _bilinear(upper: Any, lower: Any, channel: int, dx: Any, dy: Any) -> Any:
    a, b = _linear(upper, channel, dx), _linear(lower, channel, dx)
    return cast(a + (b - a) * dy, np.int32) << 8 * channel


@inline
def _bicubic(rows: Any, channel: int, dx: Any, dy: Any) -> Any:
    a, b = _cubic_of_words(rows[0], channel, dx), _cubic_of_words(rows[1], channel, dx)
    c, d = _cubic_of_words(rows[2], channel, dx), _cubic_of_words(rows[3], channel, dx)
    return _clipped(_cubic(a, b, c, d, dy)) << 8 * channel


@inline
def _clipped(values: Any) -> Any:
    return minimum(maximum(cast(values, np.int32), 0), 255)


@inline
def _interpolate(words: Any, channels: int, filter: int, x: Any, y: Any) -> Any:
    """The packed pixels at these positions, which count from the first pixel's centre."""
    left, top, pitch = floor(x), floor(y), words.shape[1]
    dx, dy = x - left, y - top
    # This is the offset of the 4 x 4 neighbours' corner.
    corner = cast((top + (_MARGIN - 1)) * pitch + (left + (_MARGIN - 1)), np.int32)
    if filter == BILINEAR:
        upper = load_columns(words, pitch + 1, corner, LANES)
        lower = load_columns(words, 2 * pitch + 1, corner, LANES)
        packed = _bilinear(upper, lower, 0, dx, dy)
        if channels == 3:
            packed |= _bilinear(upper, lower, 1, dx, dy) | _bilinear(upper, lower, 2, dx, dy)
        return packed
    # A shear or a shift along one axis leaves no fraction along the other.
    line, fraction = load_columns(words, pitch, corner, LANES), dx
    if bits(dy != 0.0):
        rows = (
            load_columns(words, 0, corner, LANES),
            line,
            load_columns(words, 2 * pitch, corner, LANES),
            load_columns(words, 3 * pitch, corner, LANES),
        )
        if bits(dx != 0.0):
            packed = _bicubic(rows, 0, dx, dy)
            if channels == 3:
                packed |= _bicubic(rows, 1, dx, dy) | _bicubic(rows, 2, dx, dy)
            return packed
        line, fraction = (rows[0][1], rows[1][1], rows[2][1], rows[3][1]), dy
    packed = _clipped(_cubic_of_words(line, 0, fraction))
    if channels == 3:
        packed |= _clipped(_cubic_of_words(line, 1, fraction)) << 8
        packed |= _clipped(_cubic_of_words(line, 2, fraction)) << 16
    return packed


@inline
def _unpack(packed: Any, result: Pixels, y: int, x: int) -> None:
    store(result, (0, y, x), cast(packed, np.uint8))
    if len(result) == 3:
        store(result, (1, y, x), cast(packed >> 8, np.uint8))
        store(result, (2, y, x), cast(packed >> 16, np.uint8))


@inline
def _fixed(value: float) -> int:
    return int(np.floor(value * 65536.0 + 0.5))


@loop(
    "void(uint8[:, :, :], uint8[:, :, ::1], int64, float64[::1], int32,"
    " uint8[:, :, ::1], int32[:, ::1])"
)
def _transform(
    pixels: Pixels, result: Pixels, filter: int, matrix: Any, fill: int, stage: Any, words: Any
) -> None:
    """`result` is at least `LANES` wide. A row's last vector overlaps the one before it."""
    channels, height, width = pixels.shape
    a, b, c, d, e, f = matrix[0], matrix[1], matrix[2], matrix[3], matrix[4], matrix[5]
    last, pitch = result.shape[2] - LANES, words.shape[1]
    _pack(pixels, stage, words)
    for row in range(result.shape[1]):
        if filter == NEAREST:
            x0 = _fixed(c + a * 0.5 + b * 0.5) + row * _fixed(b)
            y0 = _fixed(f + d * 0.5 + e * 0.5) + row * _fixed(e)
            x_step, y_step = _fixed(a), _fixed(d)
            for start in range(0, result.shape[2], LANES):
                columns = arange(LANES) + min(start, last)
                left, top = (columns * x_step + x0) >> 16, (columns * y_step + y0) >> 16
                inside = (left >= 0) & (left < width) & (top >= 0) & (top < height)
                offsets = where(inside, top * pitch + left, 0)
                packed = load_columns(words, _MARGIN * (pitch + 1), offsets, LANES)[0]
                _unpack(where(inside, packed, fill), result, row, min(start, last))
            continue
        for start in range(0, result.shape[2], LANES):
            centres = cast(arange(LANES) + min(start, last), np.float64) + 0.5
            x, y = a * centres + b * (row + 0.5) + c, d * centres + e * (row + 0.5) + f
            inside = (x >= 0.0) & (x < width) & (y >= 0.0) & (y < height)
            packed = full(LANES, fill, np.int32)
            if bits(inside):
                x, y = where(inside, x - 0.5, 0.0), where(inside, y - 0.5, 0.0)
                packed = where(inside, _interpolate(words, channels, filter, x, y), packed)
            _unpack(packed, result, row, min(start, last))


@loop("void(uint8[:, :, :], uint8[:, :, ::1], float64[::1], uint8[::1], int32[::1])")
def _scale(pixels: Pixels, result: Pixels, matrix: Any, fill: Any, indices: Any) -> None:
    rows, columns = indices[: result.shape[1]], indices[result.shape[1] :]
    find_nearest(matrix[5], matrix[4], 0, pixels.shape[1], rows)
    find_nearest(matrix[2], matrix[0], 0, pixels.shape[2], columns)
    sample(pixels, rows, columns, fill, result)


def _fits_fixed_point(matrix: tuple[float, ...], width: int, height: int) -> bool:
    return all(
        max(abs(a), abs(b), abs(c), abs(width * a + c), abs(height * b + c)) < _FIXED_LIMIT - 1
        and abs(width * a + height * b + c) < _FIXED_LIMIT - 1
        for a, b, c in (matrix[:3], matrix[3:])
    )


_PROBES = [
    Affine((45, 29), matrix, filter, (9, 9, 9))
    for filter in (NEAREST, BILINEAR, BICUBIC)
    # With tenths, many results lie at an integer, so a different rounding would show.
    for matrix in ((1.7, 0.3, -4.1, -0.2, 1.3, 3.0), (1.9, 0, -2.2, 0, 1, 9))
]


def _probe() -> bool:
    return all(
        matches(affine, probe_pixels(channels), replace(each, fill=each.fill[:channels]))
        for each in _PROBES
        for channels in (3, 1)
    )


@kernel(Affine, probe=_probe)
def affine(pixels: Pixels, operation: Affine) -> Pixels | None:
    (width, height), matrix = operation.size, operation.matrix
    filter, fill = operation.filter, operation.fill
    channels, old_height, old_width = pixels.shape
    pitch = old_width + 2 * _MARGIN + _PACKED
    if not (
        filter in (NEAREST, BILINEAR, BICUBIC)
        and len(matrix) == 6
        and math.isfinite(sum(matrix))
        and len(fill) == channels
        and 0 <= min(fill) <= max(fill) <= 255
        and min(width, height, pixels.size) > 0
        and pitch * (old_height + 2 * _MARGIN) < 1 << 31
    ):
        return None
    numbers = np.array(matrix, np.float64)
    if filter == NEAREST and matrix[1] == matrix[3] == 0:
        result = np.empty((channels, height, width), np.uint8)
        _scale(pixels, result, numbers, bytes(fill), scratch((height + width,), np.int32))
        return result
    if filter == NEAREST and not _fits_fixed_point(matrix, width, height):
        return None
    result = np.empty((channels, height, max(width, _LEAST_WIDTH)), np.uint8)
    words = scratch((old_height + 2 * _MARGIN, pitch), np.int32)
    stage = scratch((channels, 1, pitch), slot=1)
    _transform(pixels, result, filter, numbers, int.from_bytes(fill, "little"), stage, words)
    return result if width >= _LEAST_WIDTH else result[:, :, :width].copy()
