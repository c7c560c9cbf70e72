"""Decodes the top rows of a JPEG file, with Pillow's pixels.

Decoding is put off until the crop is known, by when the dataset's `try` block has ended. So `check`
must tell, without decoding, that Pillow would raise no error. Any other file is left to Pillow.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, features

from prefetch.vision.context import note_on
from prefetch.vision.formats.decoder import Unsupported
from prefetch.vision.plan import Box, Pixels

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

DECODER = f"simplejpeg {simplejpeg and simplejpeg.__version__}"
NOT_JPEG = "Pillow decodes the formats other than JPEG"

_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME = (0xC0, 0xC1), 0xC2
_END_OF_IMAGE, _START_OF_SCAN = 0xD9, 0xDA
_IN_SCANS = bytes((0x00, 0xFF, *range(0xD0, 0xD8)))  # after 0xFF: stuffing, fill and restarts
# Huffman and quantization tables, the restart interval, comments and application data.
_SKIPPED_SEGMENTS = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))
# Sampling factors of each component: gray, 4:4:4, 4:2:2, 4:2:0, 4:4:0 and 4:1:1.
_LAYOUTS = frozenset(
    map(bytes.fromhex, ("11", "22", "111111", "211111", "221111", "121111", "411111"))
)
_MAX_SIDE = 65500  # libjpeg's limit
_IS_PILLOWS_LIBRARY = features.check_feature("libjpeg_turbo")  # IJG's libjpeg gives other pixels


class FrameHeader(NamedTuple):
    """Where a file states its height and width, and what it holds."""

    size_offset: int
    width: int
    height: int
    mode: str
    has_one_scan: bool


class Jpeg:
    can_reduce = True

    def __init__(self, data: bytes) -> None:
        self.data, self._frame = data, (frame := check(data))
        self.size, self.mode = (frame.width, frame.height), frame.mode

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        note_on("decode", "libjpeg-turbo")
        pixels = decode(self.data, self._frame, box[3], scale)
        return pixels, (0, 0, pixels.shape[2], box[3])


def check(data: bytes) -> FrameHeader:
    """Raise `Unsupported` unless the file decodes, and to the same pixels as in Pillow."""
    if simplejpeg is None:
        raise Unsupported("simplejpeg is not installed, so Pillow decodes")
    if not _IS_PILLOWS_LIBRARY:
        raise Unsupported("this Pillow was built without libjpeg-turbo")
    frame, scan_start = _read_header(data)
    markers = _markers_to_end(data, scan_start)
    if frame.has_one_scan and len(markers) == 1:
        parsed = data[:scan_start] + b"\xff\xd9"
    elif frame.has_one_scan:
        raise Unsupported("a damaged JPEG file")
    else:
        parsed = data
    # At 1x1 pixels, libjpeg still checks all segments. Bad coefficients are only ever a warning.
    mode = frame.mode
    try:
        simplejpeg.decode_jpeg_header(parsed)  # refuses some oddities that Pillow lets pass
        Image.frombytes(mode, (1, 1), _with_size(parsed, frame, 1, 1), "jpeg", mode, "")
    except ValueError:
        raise Unsupported("a damaged JPEG file") from None
    return frame


def decode(data: bytes, frame: FrameHeader, rows: int, scale: int) -> Pixels:
    """The image reduced by `scale`: 1, 2, 4 or 8. Below the first `rows`, its values are junk."""
    width, height = -(-frame.width // scale), -(-frame.height // scale)
    pixels = np.empty((height, width, len(frame.mode)), np.uint8)
    decoded_height = (rows + 2) * scale  # chroma is interpolated from the rows below, too
    if frame.has_one_scan and decoded_height < frame.height:
        data, height = _with_size(data, frame, frame.width, decoded_height), rows + 2
    smallest = {"min_width": width, "min_height": height} if scale > 1 else {}
    colours = "GRAY" if frame.mode == "L" else "RGB"
    simplejpeg.decode_jpeg(data, colours, buffer=pixels, strict=False, **smallest)
    return pixels.transpose(2, 0, 1)


def _read_header(data: bytes) -> tuple[FrameHeader, int]:
    """The frame, and where the first scan's coefficients start."""
    frame = None
    position = 2
    while position + 5 < len(data) and data[position] == 0xFF:
        marker = data[position + 1]
        start, end = position + 4, position + 2 + (data[position + 2] << 8 | data[position + 3])
        if not start <= end <= len(data):
            break
        if marker == _START_OF_SCAN and frame is not None:
            has_all_components = data[start] == len(frame.mode)
            return FrameHeader(*frame[:4], frame.has_one_scan and has_all_components), end
        if marker in (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME) and frame is None:
            frame = _read_frame(data[start:end], start, marker in _SEQUENTIAL_FRAMES)
        elif marker not in _SKIPPED_SEGMENTS:
            break
        position = end
    raise Unsupported("a JPEG file of a rare coding, or a damaged one")


def _read_frame(segment: bytes, offset: int, is_sequential: bool) -> FrameHeader:
    height, width = int.from_bytes(segment[1:3]), int.from_bytes(segment[3:5])
    layout = segment[7::3]
    if layout not in _LAYOUTS or segment[0] != 8:
        raise Unsupported("a JPEG file in CMYK or another rare layout")
    if not 0 < min(width, height) <= max(width, height) <= _MAX_SIDE:
        raise Unsupported("a damaged JPEG file")
    return FrameHeader(offset + 1, width, height, "L" if len(layout) == 1 else "RGB", is_sequential)


def _markers_to_end(data: bytes, start: int) -> bytes:
    """The markers from `start` to the end of the image, but for restart markers."""
    scan = np.frombuffer(data, np.uint8, offset=start)
    markers = scan[1:].take((scan[:-1] == 0xFF).nonzero()[0]).tobytes().translate(None, _IN_SCANS)
    if _END_OF_IMAGE not in markers:
        raise Unsupported("a truncated JPEG file")
    return markers[: markers.index(_END_OF_IMAGE) + 1]


def _with_size(data: bytes, frame: FrameHeader, width: int, height: int) -> bytes:
    view, offset = memoryview(data), frame.size_offset
    return b"".join((view[:offset], height.to_bytes(2), width.to_bytes(2), view[offset + 4 :]))
