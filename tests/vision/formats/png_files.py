"""Writes PNG files layer by layer, so that a test can damage any one layer."""

import struct
import zlib

import numpy as np

COLOUR_TYPES = {"L": 0, "RGB": 2, "P": 3, "RGBA": 6}
PALETTE = b"PLTE", bytes(range(255, -1, -1)) * 3


def random_rows(random, size, mode, filters=range(5)):
    """Filtered rows. Any bytes are valid: noise, small values, or mostly zeros as in masks."""
    shape = size[1], 1 + size[0] * len(mode)
    rows = random.integers(random.choice((256, 3)), size=shape, dtype=np.uint8)
    rows *= random.random(shape) < random.choice((1, 1, 0.02))
    rows[:, 0] = random.choice(filters, size[1])
    return rows


def chunks_of(size, mode, stream, *, before=(), after=(), split=1 << 20):
    """Each chunk's type and data. `split` is the most bytes of the stream in one."""
    header = struct.pack(">IIBB3x", *size, 8, COLOUR_TYPES[mode])
    pixels = [(b"IDAT", stream[at : at + split]) for at in range(0, len(stream), split)]
    palette = [PALETTE] if mode == "P" else []
    return [(b"IHDR", header), *palette, *before, *pixels, *after, (b"IEND", b"")]


def file_of(chunks):
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)
        for kind, data in chunks
    )


def png(size, mode, stream, **options):
    return file_of(chunks_of(size, mode, stream, **options))
