"""Stage 3: walks through a scan's MCUs, and collects the blocks of a box in groups (T.81, E.2).

Where libjpeg would warn and guess, this gives up: at an unknown code, at data that ends early, and
at a restart marker that is missing or out of turn.
"""

from typing import NamedTuple

import numpy as np

from prefetch.compiled.loops import helper, inline
from prefetch.compiled.vectors import bits, carve, load, store
from prefetch.vision.formats.jpeg import header, huffman
from prefetch.vision.formats.jpeg.layout import (
    GROUP_SIZE,
    GROUP_WIDTH,
    Layout,
    divide_up,
    lane_of,
    strip_count,
)
from prefetch.vision.formats.jpeg.standard import (
    BLOCK,
    FIRST_RESTART,
    MARKER,
    RESTART_CODES,
    STUFFING,
    TABLE_SLOTS,
)
from prefetch.vision.formats.jpeg.words import trailing_zeros
from prefetch.vision.plan import Box

_STEP = 32  # bytes that are copied at once

# `Scan.state` has each component's last DC coefficient, and then these.
_NEXT_MARKER = 3  # where the current interval ends in the file
_INTERVALS = 4  # how many have been started
_MCUS_LEFT = 5  # in this interval
_POSITION, _END = 6, 7  # in the stream, in bits
_STATE_SIZE = 8


class Scan(NamedTuple):
    """A scan that is being read.

    Attributes:
        stream: The bits of one restart interval. A file without restart markers has one in all.
        tables: For each Huffman slot.
        skips: For each AC slot.
        groups: One band's coefficients, by strip and column.
    """

    data: np.ndarray
    fields: np.ndarray
    state: np.ndarray
    stream: np.ndarray
    tables: np.ndarray
    skips: np.ndarray
    groups: np.ndarray


@inline
def carve_scan(
    memory: np.ndarray, used: int, data: np.ndarray, fields: np.ndarray
) -> tuple[Scan, int]:
    layout = header.layout_in(fields)
    band = strip_count(layout), divide_up(layout.width, GROUP_WIDTH), GROUP_SIZE
    state, used = carve(memory, used, (_STATE_SIZE,), np.int64)
    tables, used = carve(memory, used, (2 * TABLE_SLOTS, huffman.TABLE_SIZE), np.int32)
    skips, used = carve(memory, used, (TABLE_SLOTS, huffman.SKIPS_SIZE), np.uint16)
    groups, used = carve(memory, used, band, np.int16)
    stream, used = carve(memory, used, (len(data) + huffman.MAX_BLOCK_BYTES,), np.uint8)
    return Scan(data, fields, state, stream, tables, skips, groups), used


@helper
def start(scan: Scan, will_skip: bool) -> None:
    """Build the tables that the components use."""
    built = 0
    for index in range(2 * header.layout_in(scan.fields).components):
        slot = scan.fields[header.HUFFMAN_SLOTS + index]
        if not built >> slot & 1:
            built |= 1 << slot
            definition = scan.data[scan.fields[header.HUFFMAN_TABLES + slot] :]
            huffman.build_table(definition, scan.tables[slot])
            if will_skip and slot >= TABLE_SLOTS:
                huffman.build_skips(definition, scan.skips[slot - TABLE_SLOTS])
    scan.state[_INTERVALS] = scan.state[_MCUS_LEFT] = 0


@helper
def _unstuff(data: np.ndarray, position: int, stream: np.ndarray) -> tuple[int, int]:
    """Copy up to a marker, less the 0 after each 0xFF. Returns its position, and the bytes made."""
    length = 0
    while position + 1 < len(data):
        if position + _STEP < len(data):
            chunk = load(data, position, _STEP)
            store(stream, length, chunk)
            escapes = bits(chunk == MARKER)
            if escapes == 0:
                position, length = position + _STEP, length + _STEP
                continue
            plain = trailing_zeros(escapes)
            position, length = position + plain, length + plain
        is_escape = data[position] == MARKER
        if is_escape and data[position + 1] != STUFFING:
            break
        stream[length] = data[position]
        position, length = position + 1 + is_escape, length + 1
    return position, length


@helper
def _start_interval(
    data: np.ndarray, fields: np.ndarray, state: np.ndarray, stream: np.ndarray
) -> bool:
    position = fields[header.SCAN_START]
    if state[_INTERVALS]:
        position = state[_NEXT_MARKER] + 2
        expected = FIRST_RESTART + (state[_INTERVALS] - 1) % RESTART_CODES
        if position > len(data) or data[position - 1] != expected:
            return False
    state[_NEXT_MARKER], length = _unstuff(data, position, stream)
    state[_POSITION], state[_END] = 0, 8 * length
    state[_INTERVALS] += 1
    state[_MCUS_LEFT] = fields[header.RESTART_INTERVAL] or -1  # which never counts down to 0
    state[0] = state[1] = state[2] = 0
    return True


@helper
def read_band(scan: Scan, layout: Layout, band: int, box: Box) -> bool:
    """Read a band, as far as `box` goes. The groups that it touches must be all zeros.

    Returns whether the data was regular.
    """
    data, fields, state, stream, tables, skips, groups = scan
    across, down = layout.across, layout.down
    width, height = BLOCK * across, BLOCK * down  # of an MCU
    first, last = box[0] // width, divide_up(box[2], width)
    luma_blocks = across * down
    for row in range(2 * band, min(2 * band + 2, divide_up(box[3], height))):
        is_row_wanted = (row + 1) * height > box[1]
        for column in range(divide_up(layout.width, width)):
            if state[_MCUS_LEFT] == 0 and not _start_interval(data, fields, state, stream):
                return False
            state[_MCUS_LEFT] -= 1
            position, end = state[_POSITION], state[_END]
            for index in range(luma_blocks + layout.components - 1):
                component = np.uint64(max(index - luma_blocks + 1, 0))
                slots = fields[header.HUFFMAN_SLOTS :]
                dc = np.uint64(slots[component + component])
                ac = np.uint64(slots[1:][component + component])
                position, window, difference = huffman.read_dc(stream, position, tables[dc])
                if position > end:
                    return False
                state[component] += difference
                if is_row_wanted and first <= column < last:
                    if component:
                        strip, y, x = index - luma_blocks + down, row, column
                    else:
                        y = row * down + (index >> (across - 1))
                        strip, x = y >> 1 & (down - 1), column * across + (index & (across - 1))
                    block = groups[np.uint64(strip), np.uint64(x >> 2), lane_of(y, x) :]
                    block[0] = state[component]
                    position = huffman.read_acs(stream, position, window, tables[ac], block)
                else:
                    sums = skips[ac - np.uint64(TABLE_SLOTS)]
                    position = huffman.skip_acs(stream, position, window, tables[ac], sums)
                if position > end:
                    return False
            state[_POSITION] = position
    return True
