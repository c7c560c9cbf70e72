"""The round trip from RGB to HSV and back, with Pillow's rounding and with torchvision's.

The circle of hues has six sectors. Within each, one channel is the highest, one is the lowest, and
the middle one rises (in the even sectors) or falls.
"""

from typing import Any

import numpy as np

from prefetch.compiled.loops import inline
from prefetch.compiled.vectors import cast, floor, full, maximum, minimum, where
from prefetch.vision.kernels.planes import LANES, floats, truncate


@inline
def pillow_hue(red: Any, green: Any, blue: Any, shift: int) -> Any:
    """The three channels after `shift` is added to a hue that has 255 steps."""
    high, low = maximum(maximum(red, green), blue), minimum(minimum(red, green), blue)
    chroma = floats(high - low)
    saturation = cast(cast(chroma * 255 / maximum(floats(high), 1), np.int32), np.uint16)
    hue = _hue_byte(red, green, blue, low, chroma) + shift

    # On the way back, Pillow's floats round as exact arithmetic does, so integers can stand in.
    offset = minimum(minimum(hue, hue - 85), hue - 170)  # within a pair of sectors
    rising = offset < 43
    depth = cast(where(rising, 85 - (offset + offset), offset + offset - 85), np.uint16)
    # Below `high`, the low channel lies by `drop` / 255, and the middle by `depth` / 85 of that.
    drop = cast(high, np.uint16) * saturation
    whole = _over_85(drop)
    middle_drop = whole * depth + _over_85((drop - whole * 85) * depth + 85 * 255 // 2)
    middle = high - _over_255(middle_drop)
    low = high - _over_255(drop + 127)
    return _arrange(high, middle, low, rising, hue >= 85, hue >= 170)


@inline
def _hue_byte(red: Any, green: Any, blue: Any, low: Any, chroma: Any) -> Any:
    """The hue, measured from yellow, cyan or magenta: the one that lacks the lowest channel."""
    yellow, cyan = blue == low, red == low
    centre = where(yellow, 1, where(cyan, 3, full(LANES, 5, np.uint8)))
    ahead = cast(where(yellow, green, where(cyan, blue, red)), np.int16)
    behind = cast(where(yellow, red, where(cyan, green, blue)), np.int16)
    sectors = floats(centre) + floats(ahead - behind) / maximum(chroma, 1)
    # Where the exact hue is a whole number, Pillow's float32 may fall just short of it, and so
    # does this. In the last sector it never does, as Pillow counts backwards from red there.
    sectors = where(sectors > 5, sectors + 1e-5, sectors)
    return truncate(sectors / 6 * 255)


@inline
def _over_85(values: Any) -> Any:
    """`values // 85`, for uint16."""
    return cast(cast(values, np.uint32) * ((1 << 22) // 85 + 1) >> 16, np.uint16) >> 6


@inline
def _over_255(values: Any) -> Any:
    """`values // 255` as bytes, for uint16 below 255 * 256."""
    return cast(values + (values >> 8) + 1 >> 8, np.uint8)


@inline
def torch_hue(red: Any, green: Any, blue: Any, shift: float, v2: bool) -> Any:
    """The three channels after a turn by `shift`, in the order of torchvision's roundings."""
    high, low = maximum(maximum(red, green), blue), minimum(minimum(red, green), blue)
    is_red, is_green = red == high, green == high
    centre = where(is_red, 0, where(is_green, 2, full(LANES, 4, np.uint8)))
    behind = _scale(floats(where(is_red, blue, where(is_green, red, green))), 255, v2)
    ahead = _scale(floats(where(is_red, green, where(is_green, blue, red))), 255, v2)
    value = _scale(floats(high), 255, v2)
    chroma = value - minimum(ahead, behind)
    saturation = chroma / where(high == low, 1, value)
    chroma = where(high == low, 1, chroma)
    sectors = floats(centre) + (value - behind) / chroma - (value - ahead) / chroma
    sectors = _fraction(_fraction(_scale(sectors, 6, v2) + 1) + shift) * 6

    sector, along = truncate(sectors), _fraction(sectors)
    sector = where(sector == 6, 0, sector)
    rising = sector & 1 == 0
    risen = saturation * along + (1 - saturation) if v2 else 1 - saturation * (1 - along)
    middle = _to_byte(value * where(rising, risen, 1 - saturation * along))
    low = _to_byte(value * (1 - saturation))
    return _arrange(_to_byte(value), middle, low, rising, sector >= 2, sector >= 4)


@inline
def _scale(values: Any, divisor: int, by_reciprocal: bool) -> Any:
    return values * (1 / divisor) if by_reciprocal else values / divisor


@inline
def _fraction(values: Any) -> Any:
    return values - floor(values)


@inline
def _to_byte(values: Any) -> Any:
    return truncate(minimum(values, 1) * 255.999)


@inline
def _arrange(high: Any, middle: Any, low: Any, rising: Any, past_green: Any, past_blue: Any) -> Any:
    """Red, green and blue. Every two sectors, the channels pass their roles on."""
    first, second = where(rising, high, middle), where(rising, middle, high)
    return (
        where(past_blue, second, where(past_green, low, first)),
        where(past_blue, low, where(past_green, first, second)),
        where(past_blue, first, where(past_green, second, low)),
    )
