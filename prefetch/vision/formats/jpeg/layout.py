"""How an image is divided, and which of its parts a box needs.

An image has one component, luma, or three: luma, blue chroma and red chroma. A chroma sample may
cover 2x1 or 2x2 pixels. Each component is cut into blocks of 8x8 samples. A file holds them by MCU
(minimum coded unit): one block of each chroma, after the luma blocks of the same pixels.

The larger parts are ours:

- A group is 4x2 blocks of one component. Each block has one lane of a vector, so that all eight are
  transformed at once. The lanes are    0 1 4 5
                                        2 3 6 7
- A strip is a row of groups.
- A band is two rows of MCUs: one or two strips of luma, then a strip of each chroma.
"""

from typing import NamedTuple

from prefetch.compiled.loops import inline
from prefetch.vision.formats.jpeg.standard import BLOCK, FREQUENCIES
from prefetch.vision.plan import Box

LANES = 8
GROUP_WIDTH, GROUP_HEIGHT = 4 * BLOCK, 2 * BLOCK
GROUP_SIZE = FREQUENCIES * LANES  # coefficients: each frequency's eight, row by row
MAX_SIDE = 65500  # libjpeg's JPEG_MAX_DIMENSION
# libjpeg repeats the chroma of a narrower image, and does not interpolate it (jdsample.c).
_MIN_SUBSAMPLED_WIDTH = 5


class Layout(NamedTuple):
    """An image's size. A chroma sample covers `across` by `down` pixels."""

    width: int
    height: int
    components: int
    across: int
    down: int


@inline
def is_supported(layout: Layout) -> bool:
    """Whether it is gray, 4:4:4, 4:2:2 or 4:2:0, and of a size that libjpeg takes."""
    width, height, components, across, down = layout
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        return False
    if across == 1 and down == 1:
        return components == 1 or components == 3
    return components == 3 and across == 2 and 1 <= down <= 2 and width >= _MIN_SUBSAMPLED_WIDTH


@inline
def divide_up(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


@inline
def lane_of(block_row: int, block_column: int) -> int:
    return (block_column & 1) + 2 * (block_row & 1) + 2 * (block_column & 2)


@inline
def clip(layout: Layout, box: Box) -> Box:
    """The part of a box that is inside the image. It is all zeros if there is none."""
    left, top = max(box[0], 0), max(box[1], 0)
    right, bottom = min(box[2], layout.width), min(box[3], layout.height)
    return (left, top, right, bottom) if left < right and top < bottom else (0, 0, 0, 0)


@inline
def reach_of(layout: Layout, box: Box) -> Box:
    """The pixels whose samples a clipped box needs. Subsampled chroma mixes with its neighbours."""
    if box[2] == 0:
        return box
    x, y = layout.across - 1, layout.down - 1
    return clip(layout, (box[0] - x, box[1] - y, box[2] + x, box[3] + y))


@inline
def bands_of(layout: Layout, box: Box) -> tuple[int, int]:
    """The range of bands that a clipped box touches."""
    height = GROUP_HEIGHT * layout.down
    return box[1] // height, divide_up(box[3], height)


@inline
def strip_count(layout: Layout) -> int:
    return layout.down + layout.components - 1


@inline
def place_of(layout: Layout, band: int, strip: int) -> tuple[int, int]:
    """A strip's component, and its first row in that component's samples."""
    if strip < layout.down:
        return 0, (band * layout.down + strip) * GROUP_HEIGHT
    return strip - layout.down + 1, band * GROUP_HEIGHT


@inline
def groups_of(layout: Layout, box: Box, band: int, strip: int) -> tuple[int, int]:
    """The range of a strip's groups that a clipped box touches."""
    component, row = place_of(layout, band, strip)
    across, down = (layout.across, layout.down) if component else (1, 1)
    if box[3] <= row * down or (row + GROUP_HEIGHT) * down <= box[1]:
        return 0, 0
    return box[0] // (GROUP_WIDTH * across), divide_up(box[2], GROUP_WIDTH * across)
