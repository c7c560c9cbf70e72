"""Inflates the zlib stream that a file's IDAT chunks hold between them (section 10).

Such a stream is a header of 2 bytes, deflate's blocks, and an Adler-32 checksum (RFC 1950).
"""

from collections.abc import Iterator

try:
    from isal import igzip_lib
except ImportError:
    igzip_lib = None  # type: ignore[assignment]

# How much is inflated at a time. Buffers for a whole image would cost a page fault for every 4 KB,
# and small ones would pass the GIL around too often.
BAND_BYTES = 512 << 10

# Deflate with a window of up to 32 KB, and no preset dictionary. Each header divides by 31.
_METHODS, _HAS_DICTIONARY = range(0x08, 0x80, 0x10), 0x20
_HEADERS = frozenset(
    bytes((method, flags))
    for method in _METHODS
    for flags in range(256)
    if (method << 8 | flags) % 31 == 0 and not flags & _HAS_DICTIONARY
)
_MAX_WINDOW = 1 << 15
_MAX_EXPANSION = 1032  # Deflate takes at least 2 bits to repeat 258 bytes (RFC 1951, 3.2.5).


def may_hold(parts: list[memoryview], length: int) -> bool:
    """Whether a stream has a valid header, and is long enough to inflate to `length` bytes."""
    header = b"".join(part[:2] for part in parts[:2])[:2]
    return header in _HEADERS and _MAX_EXPANSION * sum(map(len, parts)) >= length


def has_full_window(parts: list[memoryview], length: int) -> bool:
    """Whether the window that a valid header declares allows every distance in `length` bytes."""
    method = next(part[0] for part in parts if part)
    return 1 << ((method >> 4) + 8) >= min(length, _MAX_WINDOW)  # RFC 1950, 2.2


class Inflater:
    """Reads a stream from its start, like a file."""

    def __init__(self, parts: list[memoryview]) -> None:
        self._pieces = _pieces_of(parts)
        self._isal = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)

    def read(self, length: int) -> bytes:
        """The next `length` bytes. There are fewer if the stream ends, or is damaged."""
        isal, found = self._isal, []
        while length and not isal.eof:
            needed_input = isal.needs_input
            piece = next(self._pieces, b"") if needed_input else b""
            try:
                output = isal.decompress(piece, length)
            except igzip_lib.IsalError:  # type: ignore[misc]
                break
            if not piece and not output and isal.needs_input == needed_input:
                break
            found.append(output)
            length -= len(output)
        return b"".join(found)

    def is_at_end(self) -> bool:
        """Whether only the checksum was left, and is right."""
        return not self.read(1) and self._isal.eof


def _pieces_of(parts: list[memoryview]) -> Iterator[bytes]:
    """The stream in pieces of about a band's size. Writers make chunks of 8 KB, or a single one."""
    piece, length = [], 0
    for part in parts:
        for start in range(0, len(part), BAND_BYTES):
            piece.append(part[start : start + BAND_BYTES])
            length += len(piece[-1])
            if length >= BAND_BYTES:
                yield b"".join(piece)
                piece, length = [], 0
    yield b"".join(piece)
