"""Mutated PNG files. Each layer is damaged before the next is put round it, so most CRCs pass."""

import io
import zlib
from unittest import mock

import numpy as np
from PIL import Image, ImageFile

from prefetch.vision.context import using
from prefetch.vision.formats import Unsupported
from prefetch.vision.formats.png import Png
from prefetch.vision.formats.png.chunks import read_layout
from prefetch.vision.plan import cut
from prefetch.vision.report import Report
from tests.vision.formats.png_files import COLOUR_TYPES, chunks_of, file_of, random_rows
from tests.vision.formats.support import MAX_PIXELS, mutate, pillows_pixels, random_box

METADATA = [
    (b"tEXt", b"date\0today"),
    (b"tEXt", b"interlacd\0yes"),
    (b"zTXt", b"note\0\0" + zlib.compress(b"text")),
    (b"iTXt", b"note\0\0\0en\0note\0text"),
    (b"tRNS", bytes(6)),
    (b"gAMA", bytes(4)),
    (b"pHYs", bytes(9)),
    (b"eXIf", b"MM\0*"),
    (b"PLTE", bytes(9)),
]
TYPES = b"IHDR", b"IDAT", b"IEND", b"DDAT", b"acTL", b"fcTL", b"fdAT", b"iCCP", b"cHRM", b"prIv"
STRATEGIES = zlib.Z_DEFAULT_STRATEGY, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED
BANDS = 50, 300, 9999, 9999
# zlib refuses some Huffman codes that can be decoded, such as one with unused words. isal does not.
ODD_CODES = "lengths set", "distances set", "too many length or distance", "missing end-of-block"


def mutated_file(random):
    size, mode = (random.randint(1, 40), random.randint(1, 12)), random.choice([*COLOUR_TYPES])
    layer = random.choice(("rows", "rows", "stream", "stream", "stream", "chunk", "chunk", "file"))
    rows = random_rows(np.random.default_rng(random.getrandbits(32)), size, mode).tobytes()
    if layer == "rows":
        rows = mutate(rows, random, [(at, at + 1) for at in (0, len(rows) // size[1])])
    deflater = zlib.compressobj(random.choice((0, 1, 9)), 8, 9, 1, random.choice(STRATEGIES))
    stream = deflater.compress(rows) + deflater.flush()
    if layer == "stream":
        stream = mutate(stream, random, [(0, 40)])
    before, after = (random.sample(METADATA, random.choice((0, 0, 2))) for _ in range(2))
    split = random.choice((7, 100, 9999, max(len(stream) - 4, 1)))
    chunks = chunks_of(size, mode, stream, before=before, after=after, split=split)
    if layer == "chunk":
        at = random.choice((0, random.randrange(len(chunks))))
        kind, data = chunks[at]
        changed = [(kind, mutate(data, random))]
        others = [], [(random.choice(TYPES), data)], [chunks[at], random.choice(chunks)]
        chunks[at : at + 1] = random.choice((changed, changed, *others))
    return mutate(file_of(chunks), random) if layer == "file" else file_of(chunks)


def pixels_or_error(function):
    try:
        return function()
    except OSError:
        return None


def is_same(pixels, expected, box):
    return expected is not None and np.array_equal(cut(pixels, box), cut(expected, box))


def has_odd_code(data):
    try:
        zlib.decompress(b"".join(read_layout(data).stream))
    except zlib.error as error:
        return any(words in str(error) for words in ODD_CODES)
    return False


def png(random):
    data = mutated_file(random)
    with mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", random.random() < 0.3):
        try:
            decoder = Png(data)
        except Unsupported:
            return "left to Pillow"
        if decoder.size[0] * decoder.size[1] > MAX_PIXELS:
            return "too large to try"
        box = random_box(random, decoder.size) if random.random() < 0.6 else (0, 0, *decoder.size)
        bands = mock.patch("prefetch.vision.formats.png.stream.BAND_BYTES", random.choice(BANDS))
        with using(None, report := Report()), bands:
            decoded = pixels_or_error(lambda: decoder.decode(box, 1))
        try:
            image = Image.open(io.BytesIO(data))
        except Exception:  # The user's `Image.open` raises this before any check.
            return "refused by Image.open"
        assert (decoder.size, decoder.mode) == (image.size, image.mode)
        expected = pixels_or_error(lambda: pillows_pixels(data))
    if decoded is None:
        assert expected is None
        return "Pillow's error"
    pixels, valid = decoded
    is_ours = ("decode", True, "isal") in report.paths
    if is_same(pixels, expected, valid):
        return "the kernel's pixels" if is_ours else "Pillow's pixels"
    # The two ways in which a file with right CRCs and a wrong stream may pass.
    assert is_ours
    if has_odd_code(data):
        return "a code that only zlib refuses"
    assert expected is None and box[3] + 1 < image.height
    with mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", True):
        assert is_same(pixels, pillows_pixels(data), valid)
    return "damage that shows only below the box"


TRIALS = {"png": png}
