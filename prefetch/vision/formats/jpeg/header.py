"""Stage 1: reads the segments before the scan, and finds the end of the image (T.81, annex B).

A segment is a marker, a length of two bytes that counts itself, and its content. This reader passes
only files on which libjpeg can raise no error, and checks every field that the later stages use.
`library.py` must be able to stand in for all that it passes, and judges what it refuses.
"""

import numpy as np

from prefetch.compiled.loops import helper, inline
from prefetch.compiled.vectors import bits, load
from prefetch.vision.formats.jpeg import standard
from prefetch.vision.formats.jpeg.layout import Layout, is_supported
from prefetch.vision.formats.jpeg.standard import (
    FREQUENCIES,
    MARKER,
    MAX_CODE_LENGTH,
    MAX_SYMBOLS,
    STUFFING,
    TABLE_SLOTS,
    ZIGZAG,
)
from prefetch.vision.formats.jpeg.words import as_word, trailing_zeros

# The result is an array of integers, `fields`. It starts with a `Layout`, and then has these.
RESTART_INTERVAL = len(Layout._fields)  # MCUs from one restart marker to the next, or 0
SCAN_START = RESTART_INTERVAL + 1
# For each slot, where its table is in the file, or 0. The AC Huffman slots follow the DC ones.
QUANTIZATION_TABLES = SCAN_START + 1
HUFFMAN_TABLES = QUANTIZATION_TABLES + TABLE_SLOTS
HUFFMAN_SLOTS = HUFFMAN_TABLES + 2 * TABLE_SLOTS  # each component's DC slot and AC slot
_PROFILE_PARTS = HUFFMAN_SLOTS + 2 * 3  # a colour profile's parts so far, and in all
FIELD_COUNT = _PROFILE_PARTS + 2

_STEP = 32  # bytes that are searched at once
_MAX_DC_SYMBOL = 15  # libjpeg's limit (jdhuff.c)
_JFIF_SEGMENT, _JFIF = 0xE0, np.frombuffer(b"JFIF\0", np.uint8)
_ADOBE_SEGMENT, _ADOBE = 0xEE, np.frombuffer(b"Adobe", np.uint8)
_PROFILE_SEGMENT, _PROFILE = 0xE2, np.frombuffer(b"ICC_PROFILE\0", np.uint8)


@inline
def layout_in(fields: np.ndarray) -> Layout:
    return Layout(fields[0], fields[1], fields[2], fields[3], fields[4])


@inline
def _number(data: np.ndarray, position: int) -> int:
    return as_word(data[position]) << 8 | as_word(data[position + 1])


@helper
def read(data: np.ndarray, fields: np.ndarray, quantizers: np.ndarray) -> bool:
    """Fill `fields`, which is all zeros, and each component's 64 quantizers, row by row.

    Returns whether the file is whole, and has one sequential scan of a supported layout.
    """
    if len(data) < 2 or data[0] != MARKER or data[1] != standard.START_OF_IMAGE:
        return False
    position, frame = 2, data[:0]
    while position + 4 <= len(data) and data[position] == MARKER:
        code, start = data[position + 1], position + 4
        position += 2 + _number(data, position + 2)
        if not start <= position <= len(data):
            return False
        segment = data[start:position]
        if code == standard.START_OF_SCAN:
            fields[SCAN_START] = position
            return (
                len(frame) > 0
                and fields[_PROFILE_PARTS] == fields[_PROFILE_PARTS + 1]
                and _read_scan_header(segment, frame, fields)
                and _copy_quantizers(data, frame, fields, quantizers)
                and _has_one_scan(data, position)
            )
        if code == standard.BASELINE_FRAME or code == standard.EXTENDED_FRAME:
            is_sound = len(frame) == 0 and _read_frame(segment, fields)
            frame = segment
        elif code == standard.QUANTIZATION_TABLES:
            is_sound = _find_quantization_tables(segment, start, fields)
        elif code == standard.HUFFMAN_TABLES:
            is_sound = _find_huffman_tables(segment, start, fields)
        elif code == standard.RESTART_INTERVAL and len(segment) == 2:
            is_sound, fields[RESTART_INTERVAL] = True, _number(segment, 0)
        elif standard.FIRST_APPLICATION <= code <= standard.LAST_APPLICATION:
            is_sound = _is_usual_application(code, segment, fields)
        else:
            is_sound = code == standard.COMMENT
        if not is_sound:
            return False
    return False


@helper
def _read_frame(segment: np.ndarray, fields: np.ndarray) -> bool:
    """B.2.2: precision, height, width, count, then each component's name, sampling and table."""
    if len(segment) < 9 or segment[0] != 8 or len(segment) != 6 + 3 * as_word(segment[5]):
        return False
    components, sampling = as_word(segment[5]), as_word(segment[7])
    if components == 1 and sampling == 0x22:  # A lone component's MCU is one block anyway (A.2.2).
        sampling = 0x11
    if components == 3:
        luma, blue, red = segment[6], segment[9], segment[12]
        # This also keeps out R, G and B, which libjpeg may take for those colours (jdapimin.c).
        if not luma < blue < red:
            return False
        if segment[10] != 0x11 or segment[13] != 0x11:
            return False
    fields[0], fields[1], fields[2] = _number(segment, 3), _number(segment, 1), components
    fields[3], fields[4] = sampling >> 4, sampling & 15
    return is_supported(layout_in(fields))


@helper
def _find_quantization_tables(segment: np.ndarray, start: int, fields: np.ndarray) -> bool:
    """B.2.4.1: each table is its slot and 64 bytes. A slot from 16 up means 16-bit values."""
    for position in range(0, len(segment), 1 + FREQUENCIES):
        slot = as_word(segment[position])
        if slot >= TABLE_SLOTS or position + 1 + FREQUENCIES > len(segment):
            return False
        fields[QUANTIZATION_TABLES + slot] = start + position + 1
    return True


@helper
def _find_huffman_tables(segment: np.ndarray, start: int, fields: np.ndarray) -> bool:
    """B.2.4.2: each table is its class and slot, its count of codes of each length, and symbols."""
    position = 0
    while position + 1 + MAX_CODE_LENGTH <= len(segment):
        is_ac, slot = as_word(segment[position]) >> 4, as_word(segment[position]) & 15
        count = covered = 0
        for length in range(1, MAX_CODE_LENGTH + 1):
            count += as_word(segment[position + length])
            covered += as_word(segment[position + length]) << (MAX_CODE_LENGTH - length)
        symbols = position + 1 + MAX_CODE_LENGTH
        if is_ac > 1 or slot >= TABLE_SLOTS or count > min(MAX_SYMBOLS, len(segment) - symbols):
            return False
        if covered >= 1 << MAX_CODE_LENGTH:  # The codes must fit, and none may be all ones.
            return False
        for index in range(symbols, symbols + count):
            if not is_ac and segment[index] > _MAX_DC_SYMBOL:
                return False
        fields[HUFFMAN_TABLES + is_ac * TABLE_SLOTS + slot] = start + position + 1
        position = symbols + count
    return position == len(segment)


@helper
def _starts_with(segment: np.ndarray, name: np.ndarray) -> bool:
    matches = len(segment) >= len(name)
    for index in range(len(name)):
        matches = matches and segment[index] == name[index]
    return matches


@helper
def _is_usual_application(code: int, segment: np.ndarray, fields: np.ndarray) -> bool:
    """Three kinds matter to libjpeg-turbo. Each starts with its name."""
    if code == _JFIF_SEGMENT and _starts_with(segment, _JFIF):
        return len(segment) > 5 and segment[5] == 1  # the major version
    if code == _ADOBE_SEGMENT and _starts_with(segment, _ADOBE):
        return len(segment) > 11 and segment[11] == 1  # The colours are luma and chroma.
    if code == _PROFILE_SEGMENT and _starts_with(segment, _PROFILE):
        seen, count = fields[_PROFILE_PARTS], fields[_PROFILE_PARTS + 1]
        if len(segment) <= 14 or segment[12] != seen + 1 or (seen and segment[13] != count):
            return False
        fields[_PROFILE_PARTS], fields[_PROFILE_PARTS + 1] = segment[12], segment[13]
    return True


@helper
def _read_scan_header(segment: np.ndarray, frame: np.ndarray, fields: np.ndarray) -> bool:
    """B.2.3: count, each component's name and Huffman slots, then which coefficients follow."""
    components = as_word(frame[5])
    if len(segment) != 4 + 2 * components or segment[0] != components:
        return False
    for component in range(components):
        name, slots = segment[1 + 2 * component], as_word(segment[2 + 2 * component])
        if name != frame[6 + 3 * component] or max(slots >> 4, slots & 15) >= TABLE_SLOTS:
            return False
        dc, ac = slots >> 4, TABLE_SLOTS + (slots & 15)
        if not fields[HUFFMAN_TABLES + dc] or not fields[HUFFMAN_TABLES + ac]:
            return False
        fields[HUFFMAN_SLOTS + 2 * component], fields[HUFFMAN_SLOTS + 2 * component + 1] = dc, ac
    return segment[-3] == 0 and segment[-2] == FREQUENCIES - 1 and segment[-1] == 0


@helper
def _copy_quantizers(
    data: np.ndarray, frame: np.ndarray, fields: np.ndarray, quantizers: np.ndarray
) -> bool:
    for component in range(as_word(frame[5])):
        slot = as_word(frame[8 + 3 * component])
        if slot >= TABLE_SLOTS or not fields[QUANTIZATION_TABLES + slot]:
            return False
        for rank in range(FREQUENCIES):
            quantizer = data[fields[QUANTIZATION_TABLES + slot] + rank]
            if quantizer == 0:
                return False
            quantizers[component * FREQUENCIES + as_word(ZIGZAG[rank])] = quantizer
    return True


@helper
def _has_one_scan(data: np.ndarray, position: int) -> bool:
    """Whether the next marker, but for restart markers, is the end of the image."""
    while position + 1 < len(data):
        if position + _STEP < len(data):
            is_escape = load(data, position, _STEP) == MARKER
            markers = bits(is_escape & (load(data, position + 1, _STEP) != STUFFING))
            if not markers:
                position += _STEP
                continue
            position += trailing_zeros(markers)
        code = as_word(data[position + 1])
        is_restart = 0 <= code - standard.FIRST_RESTART < standard.RESTART_CODES
        if data[position] == MARKER and code != STUFFING and not is_restart:
            return code == standard.END_OF_IMAGE
        position += 1
    return False
