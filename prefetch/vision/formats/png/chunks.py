"""Splits a PNG file into its chunks, and refuses a file that is damaged or of a rare kind.

After the signature comes IHDR, which has the size and the kind of pixels. Then come metadata such
as the palette, a run of IDAT chunks with the pixels, more metadata, and IEND (section 5.6).
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from prefetch.vision.formats.decoder import Unsupported
from prefetch.vision.plan import Size

try:
    from isal.isal_zlib import crc32
except ImportError:
    from zlib import crc32

SIGNATURE = b"\x89PNG\r\n\x1a\n"  # section 5.2
DAMAGED = "a damaged PNG file"

# A chunk is its data's length, its type, the data, and a CRC of the type and the data (5.3).
_LENGTH_AND_TYPE, _CRC = struct.Struct(">I4s"), struct.Struct(">I")
_TYPE_BYTES = 4
# Width, height, bit depth, colour type, and the methods of compression, filtering and interlacing.
_HEADER = struct.Struct(">IIBB3s")  # section 11.2.2
_PLAIN_METHODS = bytes(3)  # deflate, the five filters, and no interlacing
_MODES = {0: "L", 2: "RGB", 3: "P", 6: "RGBA"}  # Pillow's, by colour type (table 11.1)
_COLOUR_TYPES = {mode: colour_type for colour_type, mode in _MODES.items()}
_PALETTE_LENGTHS = range(3, 3 * 256 + 1, 3)  # section 11.2.3

# These change where Pillow looks for pixels: a second header, APNG's chunks, and MNG's DDAT.
_RARE_TYPES = frozenset((b"IHDR", b"acTL", b"fcTL", b"fdAT", b"DDAT"))
# Pillow puts texts in `info` by their keywords, and reads these two entries to decode.
_TEXT_TYPES, _RARE_KEYWORDS = (b"tEXt", b"zTXt", b"iTXt"), (b"interlace\0", b"bbox\0")


class Layout(NamedTuple):
    """What a file holds, and where.

    Attributes:
        stream: The data of each IDAT chunk.
        before, pixels, after: All the chunks between IHDR and IEND, as three parts of the file.
    """

    size: Size
    mode: str
    stream: list[memoryview]
    before: memoryview
    pixels: memoryview
    after: memoryview


def read_size(data: bytes) -> Size:
    """The width and height that a file claims, without any check."""
    at = len(SIGNATURE) + _LENGTH_AND_TYPE.size
    return int.from_bytes(data[at : at + 4]), int.from_bytes(data[at + 4 : at + 8])


def read_layout(data: bytes) -> Layout:
    """Raises `Unsupported` unless it is an intact still image of 8 bits, without interlacing."""
    chunks = _read_chunks(data)
    kind, header, _, header_end = next(chunks)
    if kind != b"IHDR" or len(header) != _HEADER.size:
        raise Unsupported(DAMAGED)
    width, height, depth, colour_type, methods = _HEADER.unpack(header)
    if depth != 8 or colour_type not in _MODES or methods != _PLAIN_METHODS:
        raise Unsupported("a PNG file that is interlaced, gray with alpha, or not of 8 bits")

    stream: list[memoryview] = []
    pixels_start = pixels_end = 0
    for kind, content, start, end in chunks:
        if kind == b"IDAT":
            if stream and start != pixels_end:
                raise Unsupported(DAMAGED)
            stream.append(content)
            pixels_start, pixels_end = pixels_start or start, end
        elif kind == b"PLTE" and len(content) not in _PALETTE_LENGTHS:
            raise Unsupported(DAMAGED)
        elif kind in _RARE_TYPES or (kind in _TEXT_TYPES and _has_rare_keyword(content)):
            raise Unsupported("an animated or unusual PNG file")
    if not (stream and width and height):
        raise Unsupported(DAMAGED)
    view = memoryview(data)
    parts = view[header_end:pixels_start], view[pixels_start:pixels_end], view[pixels_end:start]
    return Layout((width, height), _MODES[colour_type], stream, *parts)


def write_file(size: Size, mode: str, *chunks: bytes | memoryview) -> bytes:
    """A file that has these chunks between its IHDR and its IEND."""
    header = _HEADER.pack(*size, 8, _COLOUR_TYPES[mode], _PLAIN_METHODS)
    return b"".join((SIGNATURE, write_chunk(b"IHDR", header), *chunks, write_chunk(b"IEND", b"")))


def write_chunk(kind: bytes, content: bytes) -> bytes:
    return _LENGTH_AND_TYPE.pack(len(content), kind) + content + _CRC.pack(crc32(kind + content))


def _read_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview, int, int]]:
    """The type, data, start and end of each chunk, up to and including IEND."""
    view, start, kind = memoryview(data), len(SIGNATURE), b""
    while kind != b"IEND":
        try:
            length, kind = _LENGTH_AND_TYPE.unpack_from(data, start)
            first = start + _LENGTH_AND_TYPE.size
            (crc,) = _CRC.unpack_from(data, first + length)
        except struct.error:
            raise Unsupported("a truncated PNG file") from None
        if not kind.isalpha() or crc != crc32(view[first - _TYPE_BYTES : first + length]):
            raise Unsupported(DAMAGED)
        end = first + length + _CRC.size
        yield kind, view[first : first + length], start, end
        start = end


def _has_rare_keyword(text: memoryview) -> bool:
    return (bytes(text[:80]) + b"\0").startswith(_RARE_KEYWORDS)  # A keyword has up to 79 bytes.
