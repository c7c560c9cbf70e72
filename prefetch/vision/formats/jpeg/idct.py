"""Stage 4: turns a group's coefficients into samples, by the inverse discrete cosine transform.

The standard does not fix the rounding, so this follows libjpeg's default, `jpeg_idct_islow` in
jidctint.c: the factorization by Loeffler, Ligtenberg and Moschytz, on columns and then on rows.
"""

import math
from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline
from prefetch.compiled.vectors import bits, cast, full, load, maximum, minimum, shuffle, store, view
from prefetch.vision.formats.jpeg.layout import GROUP_SIZE, LANES
from prefetch.vision.formats.jpeg.standard import BLOCK, FREQUENCIES

_CONSTANT_BITS = 13  # the fraction of each factor
_PASS_BITS = 2  # the fraction that is kept between the passes
_COLUMN_SHIFT = _CONSTANT_BITS - _PASS_BITS
_ROW_SHIFT = _CONSTANT_BITS + _PASS_BITS + 3  # Each pass also multiplies by the root of 8.
_LEVEL_SHIFT = 128  # Samples are coded as differences from mid-gray (T.81, A.3.1).
_ROW = BLOCK * LANES

# libjpeg-turbo's vector code holds sums of two results of the first pass in 16 bits. They are at
# most 16 times the root of a block's energy, the sum of its coefficients' squares. So below
# 2048**2, less a margin for rounding, it cannot overflow. An all-black block has 1024**2.
_MAX_ENERGY = 2040.0**2


def _fixed(*weights: int) -> int:
    """The root of 2 times a sum of cos(k pi / 16), in fixed point. -k subtracts its cosine."""
    cosines = sum(math.copysign(math.cos(k * math.pi / 16), k) for k in weights)
    return round(math.sqrt(2) * cosines * (1 << _CONSTANT_BITS))


# Each factor is named for the inputs whose sum it multiplies.
_F26, _F2, _F6 = _fixed(6), _fixed(2, -6), _fixed(-2, -6)
_F1357 = _fixed(3)
_F17, _F35, _F37, _F15 = _fixed(7, -3), _fixed(-1, -3), _fixed(-3, -5), _fixed(5, -3)
_F1, _F3 = _fixed(1, 3, -5, -7), _fixed(1, 3, 5, -7)
_F5, _F7 = _fixed(1, 3, -5, 7), _fixed(-1, 3, 5, -7)

# From the left and right halves of each block's row, the row of the upper and the lower blocks.
_upper_row = shuffle(half + lane for lane in (0, 1, 4, 5) for half in (0, LANES))
_lower_row = shuffle(half + lane for lane in (2, 3, 6, 7) for half in (0, LANES))


@helper
def clear(group: np.ndarray) -> None:
    for index in range(GROUP_SIZE):
        group[index] = 0


@helper
def dequantize(group: np.ndarray, quantizers: np.ndarray, work: np.ndarray) -> bool:
    """Fill `work` with the coefficients times their quantizers.

    Returns False for extreme ones, where libjpeg-turbo's result depends on how it overflows.
    """
    energy = other = full(LANES, 0, np.float32)
    for frequency in range(FREQUENCIES):
        values = cast(load(group, frequency * LANES, LANES), np.int32) * quantizers[frequency]
        store(work, frequency * LANES, values)
        floats = cast(values, np.float32)
        energy, other = other, energy + floats * floats  # Two sums need not wait for each other.
    return bits(energy + other > _MAX_ENERGY) == 0


@inline
def _transform(work: np.ndarray, start: int, step: int, bias: int) -> Any:
    """The one-dimensional transform of eight vectors, plus `bias`, in fixed point."""
    x0, x1 = load(work, start, LANES), load(work, start + step, LANES)
    x2, x3 = load(work, start + 2 * step, LANES), load(work, start + 3 * step, LANES)
    x4, x5 = load(work, start + 4 * step, LANES), load(work, start + 5 * step, LANES)
    x6, x7 = load(work, start + 6 * step, LANES), load(work, start + 7 * step, LANES)

    plus, minus = ((x0 + x4) << _CONSTANT_BITS) + bias, ((x0 - x4) << _CONSTANT_BITS) + bias
    z26 = (x2 + x6) * _F26
    outer, inner = z26 + x2 * _F2, z26 + x6 * _F6
    even0, even1, even2, even3 = plus + outer, minus + inner, minus - inner, plus - outer

    x37, x15 = x3 + x7, x1 + x5
    z1357 = (x37 + x15) * _F1357
    z17, z35 = (x1 + x7) * _F17, (x3 + x5) * _F35
    z37, z15 = x37 * _F37 + z1357, x15 * _F15 + z1357
    odd0, odd1 = x1 * _F1 + z17 + z15, x3 * _F3 + z35 + z37
    odd2, odd3 = x5 * _F5 + z35 + z15, x7 * _F7 + z17 + z37

    first_half = even0 + odd0, even1 + odd1, even2 + odd2, even3 + odd3
    return (*first_half, even3 - odd3, even2 - odd2, even1 - odd1, even0 - odd0)


@inline
def _sample(value: Any) -> Any:
    return minimum(maximum(value >> _ROW_SHIFT, 0), 255)


@inline
def _four_samples(a: Any, b: Any, c: Any, d: Any) -> Any:
    return _sample(a) | _sample(b) << 8 | _sample(c) << 16 | _sample(d) << 24


@helper
def transform(work: np.ndarray, plane: np.ndarray, top: int, left: int) -> None:
    """Write a dequantized group's samples to a plane. This overwrites `work`."""
    for column in range(0, _ROW, LANES):
        values = _transform(work, column, _ROW, 1 << (_COLUMN_SHIFT - 1))
        for row in range(BLOCK):
            store(work, column + row * _ROW, values[row] >> _COLUMN_SHIFT)
    for row in range(BLOCK):
        x = _transform(work, row * _ROW, LANES, (2 * _LEVEL_SHIFT + 1) << (_ROW_SHIFT - 1))
        halves = _four_samples(x[0], x[1], x[2], x[3]), _four_samples(x[4], x[5], x[6], x[7])
        store(plane, (top + row, left), view(_upper_row(halves[0], halves[1]), np.uint8))
        store(plane, (top + BLOCK + row, left), view(_lower_row(halves[0], halves[1]), np.uint8))
