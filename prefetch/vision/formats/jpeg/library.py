"""Checks and decodes a file with libjpeg-turbo, through simplejpeg. It can stop at any row."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, features

from prefetch.vision.formats.decoder import Unsupported
from prefetch.vision.formats.jpeg import standard
from prefetch.vision.formats.jpeg.layout import MAX_SIDE
from prefetch.vision.formats.jpeg.standard import (
    END_OF_IMAGE,
    FIRST_RESTART,
    FREQUENCIES,
    MARKER,
    MAX_CODE_LENGTH,
    STUFFING,
)
from prefetch.vision.plan import Pixels

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

DECODER = f"simplejpeg {simplejpeg and simplejpeg.__version__}"  # Stored cache keys hold this text.

_SEQUENTIAL_FRAMES = standard.BASELINE_FRAME, standard.EXTENDED_FRAME
_FRAMES = *_SEQUENTIAL_FRAMES, standard.PROGRESSIVE_FRAME
# What may follow 0xFF within a scan. More of them may pad a marker.
_IN_SCANS = bytes((STUFFING, MARKER, *range(FIRST_RESTART, FIRST_RESTART + standard.RESTART_CODES)))
_SKIPPED_SEGMENTS = frozenset(
    (
        standard.HUFFMAN_TABLES,
        standard.QUANTIZATION_TABLES,
        standard.RESTART_INTERVAL,
        standard.COMMENT,
        *range(standard.FIRST_APPLICATION, standard.LAST_APPLICATION + 1),
    )
)
# Sampling factors of each component: gray, 4:4:4, 4:2:2, 4:2:0, 4:4:0 and 4:1:1.
_SAMPLINGS = frozenset(
    map(bytes.fromhex, ("11", "22", "111111", "211111", "221111", "121111", "411111"))
)
_IS_PILLOWS_LIBRARY = features.check_feature("libjpeg_turbo")  # IJG's libjpeg gives other pixels
_SEGMENT_OR_END = re.compile(rb"\xff[^\0\1\xd0-\xd8\xff]")  # The other codes have no content.
_DC_SUM_BITS = 31  # libjpeg adds up DC differences in an `int` (jdphuff.c).
_DEFAULT_DC_BITS, _MAX_DC_BITS = 11, 15  # of a difference: by the tables of annex K, and by any


class Frame(NamedTuple):
    """What a file holds, and where it states its height and width."""

    width: int
    height: int
    components: int
    size_offset: int
    has_one_scan: bool

    @property
    def mode(self) -> str:
        return "L" if self.components == 1 else "RGB"


def check_installation() -> None:
    if simplejpeg is None:
        raise Unsupported("simplejpeg is not installed, so Pillow decodes")
    if not _IS_PILLOWS_LIBRARY:
        raise Unsupported("this Pillow was built without libjpeg-turbo")


def check(data: bytes) -> Frame:
    """Raise `Unsupported` unless the file decodes, and to the same pixels as in Pillow."""
    frame, scan_start = _read_header(data)
    markers = _markers_to_end(data, scan_start)
    if frame.has_one_scan and len(markers) == 1:
        parsed = data[:scan_start] + b"\xff\xd9"
    elif frame.has_one_scan:
        raise Unsupported("a damaged JPEG file")
    else:
        parsed = data
    # At 1x1 pixels, libjpeg still checks all segments. Most bad coefficients are only a warning.
    mode = frame.mode
    try:
        simplejpeg.decode_jpeg_header(parsed)  # refuses some oddities that Pillow lets pass
        Image.frombytes(mode, (1, 1), _with_size(parsed, frame, 1, 1), "jpeg", mode, "")
    except ValueError:
        raise Unsupported("a damaged JPEG file") from None
    if not frame.has_one_scan and _may_overflow(data, frame):
        raise Unsupported("a JPEG file so large that its coefficients may overflow")
    return frame


def decode(data: bytes, rows: int, scale: int) -> Pixels:
    """The image reduced by `scale`: 1, 2, 4 or 8. Below the first `rows`, its values are junk."""
    frame, _ = _read_header(data)
    width, height = -(-frame.width // scale), -(-frame.height // scale)
    pixels = np.empty((height, width, frame.components), np.uint8)
    decoded_height = (rows + 2) * scale  # chroma is interpolated from the rows below, too
    if frame.has_one_scan and decoded_height < frame.height:
        data, height = _with_size(data, frame, frame.width, decoded_height), rows + 2
    smallest = {"min_width": width, "min_height": height} if scale > 1 else {}
    colours = "GRAY" if frame.mode == "L" else "RGB"
    simplejpeg.decode_jpeg(data, colours, buffer=pixels, strict=False, **smallest)
    return pixels.transpose(2, 0, 1)


def _read_header(data: bytes) -> tuple[Frame, int]:
    """The frame, and where the first scan's coefficients start."""
    frame = None
    position = 2
    while position + 5 < len(data) and data[position] == MARKER:
        marker = data[position + 1]
        start, end = position + 4, position + 2 + (data[position + 2] << 8 | data[position + 3])
        if not start <= end <= len(data):
            break
        if marker == standard.START_OF_SCAN and frame is not None:
            has_all_components = data[start] == frame.components
            return frame._replace(has_one_scan=frame.has_one_scan and has_all_components), end
        if marker in _FRAMES and frame is None:
            frame = _read_frame(data[start:end], start, marker in _SEQUENTIAL_FRAMES)
        elif marker not in _SKIPPED_SEGMENTS:
            break
        position = end
    raise Unsupported("a JPEG file of a rare coding, or a damaged one")


def _read_frame(segment: bytes, offset: int, is_sequential: bool) -> Frame:
    height, width = int.from_bytes(segment[1:3]), int.from_bytes(segment[3:5])
    sampling = segment[7::3]
    if sampling not in _SAMPLINGS or segment[0] != 8:
        raise Unsupported("a JPEG file in CMYK or another rare layout")
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise Unsupported("a JPEG file of a size that libjpeg refuses")
    return Frame(width, height, len(sampling), offset + 1, is_sequential)


def _markers_to_end(data: bytes, start: int) -> bytes:
    """The markers from `start` to the end of the image, but for restart markers."""
    scan = np.frombuffer(data, np.uint8, offset=start)
    codes = scan[1:].take((scan[:-1] == MARKER).nonzero()[0]).tobytes()
    if END_OF_IMAGE not in codes:
        raise Unsupported("a truncated JPEG file")
    codes = codes[: codes.index(END_OF_IMAGE) + 1]
    # What libjpeg-turbo makes of padding before stuffing depends on the chunks that it is fed.
    if bytes((MARKER, STUFFING)) in codes:
        raise Unsupported("a damaged JPEG file")
    return codes.translate(None, _IN_SCANS)


def _may_overflow(data: bytes, frame: Frame) -> bool:
    """Whether a component's DC differences can add up to an error, as in a progressive scan."""
    blocks = (frame.width + 31) * (frame.height + 15) // FREQUENCIES  # at most, in whole MCUs
    if blocks << _MAX_DC_BITS < 1 << _DC_SUM_BITS:  # Up to 4 MP, the tables need not be found.
        return False
    return blocks << max((_DEFAULT_DC_BITS, *_dc_symbols(data))) >= 1 << _DC_SUM_BITS


def _dc_symbols(data: bytes) -> Iterator[int]:
    """Those of every Huffman table, in a file whose segments libjpeg has passed."""
    end = 0
    while (found := _SEGMENT_OR_END.search(data, end)) and found[0][1] != END_OF_IMAGE:
        start = found.end() + 2
        end = found.end() + int.from_bytes(data[found.end() : start])
        while found[0][1] == standard.HUFFMAN_TABLES and start < end:
            is_ac, symbols = data[start] >> 4, start + 1 + MAX_CODE_LENGTH
            start = symbols + sum(data[start + 1 : symbols])
            if not is_ac:
                yield from data[symbols:start]


def _with_size(data: bytes, frame: Frame, width: int, height: int) -> bytes:
    view, offset = memoryview(data), frame.size_offset
    return b"".join((view[:offset], height.to_bytes(2), width.to_bytes(2), view[offset + 4 :]))
