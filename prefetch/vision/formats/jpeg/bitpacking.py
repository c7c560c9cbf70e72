"""Packs a group's coefficients so that they unpack with no branch and no lookup of codes.

A packed group starts with 64 widths of 4 bits, one for each frequency, row by row. Then each
frequency has eight signed numbers of its width, which take as many bytes as that width: those of
the upper four blocks from left to right, then the lower four. Bits count from a byte's low end.
"""

from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline
from prefetch.compiled.vectors import cast, full, load, shuffle, store, view
from prefetch.vision.formats.jpeg.layout import LANES
from prefetch.vision.formats.jpeg.standard import FREQUENCIES
from prefetch.vision.formats.jpeg.words import (
    as_word,
    lane,
    leading_zeros,
    read_little_endian,
    total,
    write_little_endian,
)

WIDTHS_BYTES = FREQUENCIES // 2
PADDING = 8  # bytes after a group that may be read or written, as numbers move in whole words
MAX_GROUP_BYTES = WIDTHS_BYTES + 12 * FREQUENCIES  # What passes `idct.dequantize` fits 12 bits.

_by_rows = shuffle((0, 1, 4, 5, 2, 3, 6, 7))
_high_halves_by_lane = shuffle((1, 3, 9, 11, 5, 7, 13, 15))


def _shifts(width: int) -> list[int]:
    """What moves each number to the top of its word. The lower four may start within a byte."""
    starts = 0, 4 * width % 8
    return [(64 - start - width * count) % 64 for start in starts for count in (1, 2, 3, 4)]


# For each width, as vectors: the shifts to the top, the shift back down, and 0 to keep nothing.
_UP = np.array([_shifts(width) for width in range(16)], np.int64)
_DOWN = np.array([[(32 - width) % 32] * LANES for width in range(16)], np.int32)
_KEEP = np.array([[-1 if width else 0] * LANES for width in range(16)], np.int32)


@inline
def _pack_frequency(values: Any, body: np.ndarray, position: int) -> Any:
    """Write eight numbers, and return their width."""
    changes = view(values ^ (values + values), np.int64)  # Above the last one, all is sign.
    merged = lane(changes, 0) | lane(changes, 1)
    merged |= merged >> 32
    width = 64 - leading_zeros((merged | merged >> 16) & 0xFFFF)
    pairs = view(_by_rows(values, values) & ((1 << width) - 1), np.uint32)
    fours = view(pairs & 0xFFFF | pairs >> 16 << width, np.int64)
    rows = fours & 0xFFFFFFFF | fours >> 32 << 2 * width
    upper, lower = lane(rows, 0), lane(rows, 1)
    write_little_endian(body, position, upper)
    shared = upper >> 8 * (width >> 1)  # With an odd width, the rows share a byte.
    write_little_endian(body, position + (width >> 1), shared | lower << 4 * (width & 1))
    return width


@helper
def pack(group: np.ndarray, body: np.ndarray, start: int) -> int:
    """Write a group at `start`, and return where it ends."""
    position, widths = start + WIDTHS_BYTES, body[start:]
    for pair in range(WIDTHS_BYTES):
        both = 0
        for half in range(2):
            width = _pack_frequency(load(group, (2 * pair + half) * LANES, LANES), body, position)
            position, both = position + width, both | width << 4 * half
        widths[pair] = both
    return position


@inline
def pad(body: np.ndarray, position: int) -> None:
    write_little_endian(body, position, as_word(0))


@inline
def packed_size(body: np.ndarray, start: int) -> Any:
    widths = load(body, start, WIDTHS_BYTES)
    return WIDTHS_BYTES + as_word(total(cast((widths & 15) + (widths >> 4), np.int32)))


@helper
def unpack(body: np.ndarray, start: int, quantizers: np.ndarray, work: np.ndarray) -> None:
    """Fill `work` with the coefficients of the group at `start`, times their quantizers."""
    position, widths = start + WIDTHS_BYTES, body[start:]
    for pair in range(WIDTHS_BYTES):
        both = as_word(widths[pair])
        for half in range(2):
            frequency, width = 2 * pair + half, both >> 4 * half & 15
            upper = full(4, read_little_endian(body, position), np.int64)
            lower = full(4, read_little_endian(body, position + (width >> 1)), np.int64)
            upper, lower = upper << load(_UP, (width, 0), 4), lower << load(_UP, (width, 4), 4)
            tops = _high_halves_by_lane(view(upper, np.int32), view(lower, np.int32))
            values = tops >> load(_DOWN, (width, 0), LANES) & load(_KEEP, (width, 0), LANES)
            store(work, frequency * LANES, values * quantizers[frequency])
            position += width
