"""The PNG decoder gives Pillow's pixels or Pillow's error. PREFETCH_PHOTOS adds real photos."""

import io
import itertools
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from prefetch.compiled.registry import registry
from prefetch.vision import kernels
from prefetch.vision.context import using
from prefetch.vision.formats import Unsupported
from prefetch.vision.formats.png import Png, stream
from prefetch.vision.plan import cut
from prefetch.vision.report import Report
from tests.compiled.support import fresh_kernels, ready
from tests.vision.formats import fuzz_png
from tests.vision.formats.png_files import COLOUR_TYPES, chunks_of, file_of, png, random_rows
from tests.vision.formats.support import pillows_pixels, run_trials
from tests.vision.images.support import encode, odd_files, photo

SIZE = 40, 30
WHOLE, TOP = (0, 0, *SIZE), (0, 0, 40, 10)
ROWS = random_rows(np.random.default_rng(3), SIZE, "RGB")
STREAM = zlib.compress(ROWS)


def assert_kernel_decodes(data, random):
    expected = pillows_pixels(data)
    _, height, width = expected.shape
    (left, right), (top, bottom) = (sorted(random.choice(n + 1, 2, False)) for n in (width, height))
    with using(None, report := Report()):
        for box in (0, 0, width, height), (left, top, right, bottom):
            pixels, valid = Png(data).decode(box, 1)
            assert pixels.shape == expected.shape
            assert (np.array(valid[:2]) <= box[:2]).all() and (np.array(valid[2:]) >= box[2:]).all()
            assert np.array_equal(cut(pixels, valid), cut(expected, valid))
    assert report.paths == {("decode", True, "isal"): 2}


@pytest.fixture(scope="module", params=["0", "1"], ids=["fast", "checked"])
def build(request):
    with fresh_kernels(NUMBA_BOUNDSCHECK=request.param):
        ready("png")
        yield


@pytest.mark.parametrize("mode", COLOUR_TYPES)
def test_each_filter_at_each_size(build, mode, monkeypatch):
    random = np.random.default_rng(0)
    sizes = itertools.product((*range(1, 10), 15, 16, 17, 32, 33, 130), (1, 2, 3, 11))
    for size, filters in itertools.product(sizes, ([0], [1], [2], [3], [4], range(5))):
        monkeypatch.setattr(stream, "BAND_BYTES", int(random.choice((9, 100, 9999))))
        deflated = zlib.compress(random_rows(random, size, mode, filters))
        assert_kernel_decodes(png(size, mode, deflated, split=random.choice((1, 50, 9999))), random)


def test_paeths_predictor_is_the_specifications():
    """Pairs of rows, in which every second pixel has another `above` and `corner`."""
    above, corner = (part.ravel() for part in np.mgrid[:256, :256])
    upper = np.stack([corner, above], 1).ravel()
    unfilter = kernels.find("png")
    for left in (0, 1, 2, 85, 127, 128, 200, 254, 255):
        distances = abs(above - corner), abs(left - corner), abs(left + above - 2 * corner)
        nearest = np.choose(np.argmin(distances, 0), (left, above, corner))
        lower = np.stack([np.full_like(nearest, left), nearest], 1).ravel()
        rows = np.zeros((2, 1 + len(upper)), np.uint8)
        rows[0, 1:], rows[1, 0] = upper, 4
        # The other pixels get the difference that makes them `left`.
        a, b, c = np.r_[0, nearest[:-1]], corner, np.r_[0, above[:-1]]
        guess = np.choose(np.argmin((abs(b - c), abs(a - c), abs(a + b - 2 * c)), 0), (a, b, c))
        rows[1, 1::2] = (left - guess) % 256
        image = np.empty((2, len(upper), 1), np.uint8)
        assert unfilter(rows, 0, image, 0, len(upper))
        assert np.array_equal(image[1, :, 0], lower)


def test_photos_and_masks():
    random, images = np.random.default_rng(0), [photo(300, 200)]
    if folder := os.getenv("PREFETCH_PHOTOS"):
        images = map(Image.open, sorted(Path(folder).rglob("*.[jJ][pP]*[gG]")))
    for image in images:
        image = image.convert("RGB")
        mask = image.resize((9, 7)).quantize(20).resize(image.size)
        alpha = Image.merge("RGBA", (*image.split(), mask.convert("L")))
        for each in image, alpha, mask, mask.convert("L"):
            assert_kernel_decodes(encode(each, "PNG", compress_level=1, bits=8), random)


def test_a_transparent_colour_leaves_the_pixels_as_they_are():
    for name in ("png-palette-alpha", "png-colour-key"):
        assert_kernel_decodes(odd_files()[name], np.random.default_rng(0))


def with_header(offset, value):
    (kind, header), *rest = chunks_of(SIZE, "RGB", STREAM)
    return file_of([(kind, header[:offset] + value + header[offset + len(value) :]), *rest])


def with_gap():
    chunks = chunks_of(SIZE, "RGB", STREAM, split=20)
    return file_of([*chunks[:2], (b"tEXt", b"a\0b"), *chunks[2:]])


GOOD = png(SIZE, "RGB", STREAM)
REFUSED = {
    "16 bits": with_header(8, b"\x10"),
    "4 bits": encode(photo().quantize(9), "PNG"),
    "gray with alpha": encode(photo().convert("LA"), "PNG"),
    "interlaced": with_header(12, b"\1"),
    "animated": encode(photo(), "PNG", save_all=True, append_images=[photo(seed=1)]),
    "no width": with_header(0, bytes(4)),
    "more rows than the stream can hold": with_header(4, (500_000).to_bytes(4)),
    "second header": png(SIZE, "RGB", STREAM, before=chunks_of((3, 3), "L", b"")[:1]),
    "text that Pillow obeys": png(SIZE, "RGB", STREAM, before=[(b"tEXt", b"interlace\0yes")]),
    "long palette": png(SIZE, "P", STREAM, before=[(b"PLTE", bytes(771))]),
    "bad chunk after the pixels": png(SIZE, "RGB", STREAM, after=[(b"zTXt", b"a\0\7")]),
    "gap in the pixels": with_gap(),
    "no pixels": png(SIZE, "RGB", b""),
    "large window": png(SIZE, "RGB", b"\x88\x1c" + STREAM[2:]),
    "flipped bit": GOOD[:-30] + bytes([GOOD[-30] ^ 1]) + GOOD[-29:],
    "truncated": GOOD[:-40],
    "no end": GOOD[:-12],
}


@pytest.mark.parametrize("name", REFUSED)
def test_rare_and_damaged_files_are_left_to_pillow(name):
    with pytest.raises(Unsupported, match="PNG"):
        Png(REFUSED[name])


def test_the_limit_on_pixels_holds(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1199)
    with pytest.raises(Unsupported, match="MAX_IMAGE_PIXELS"):
        Png(GOOD)


def test_without_isal_or_the_kernel_pillow_decodes(monkeypatch):
    monkeypatch.setitem(registry, "png", "it is being compiled")
    with pytest.raises(Unsupported, match="being compiled"):
        Png(GOOD)
    monkeypatch.setattr(stream, "igzip_lib", None)
    with pytest.raises(Unsupported, match="isal is not installed"):
        Png(GOOD)


def test_the_stand_in_loads_with_the_files_metadata():
    late = [(b"tEXt", b"date\0today"), (b"tRNS", b"\0\x80"), (b"prIv", b"x")]
    data = png(SIZE, "P", STREAM, before=[(b"tEXt", b"date\0old")], after=late)
    real, stand_in = (Image.open(io.BytesIO(each)) for each in (data, Png(data).stand_in()))
    assert real.text == stand_in.text == {"date": "today"}
    assert (real.info, real.private_chunks) == (stand_in.info, stand_in.private_chunks)


def with_filter(row, kind):
    rows = ROWS.copy()
    rows[row, 0] = kind
    return zlib.compress(rows)


def with_bad_block(row):
    deflater = zlib.compressobj()
    return deflater.compress(ROWS[:row]) + deflater.flush(zlib.Z_FULL_FLUSH) + b"\xff" * 9


# All their CRCs are right.
BADLY_WRITTEN = {
    "unknown filter": (with_filter(5, 5), TOP),
    "unknown filter above the box": (with_filter(1, 9), (0, 20, 40, 25)),
    "bad block": (with_bad_block(5), TOP),
    "bad block just after the box": (with_bad_block(10), TOP),
    "cut stream": (STREAM[:-9], WHOLE),
    "no checksum": (STREAM[:-4], WHOLE),
    "wrong checksum": (STREAM[:-4] + bytes(4), WHOLE),
    "too few rows": (zlib.compress(ROWS[:5]), TOP),
    "half a row": (zlib.compress(ROWS.tobytes()[:200]), TOP),
    "too many rows": (zlib.compress(ROWS.tobytes() * 2), WHOLE),
    "bytes after the stream": (STREAM + b"junk", WHOLE),
}


def outcome(function, box):
    try:
        return cut(function(), box).tobytes()
    except OSError:
        return OSError


@pytest.mark.timeout(20)
@pytest.mark.parametrize("name", BADLY_WRITTEN)
def test_a_bad_stream_gives_what_pillow_gave_at_the_time_of_the_check(name, monkeypatch):
    deflated, box = BADLY_WRITTEN[name]
    data = png(SIZE, "RGB", deflated)
    for at_check, at_decode in itertools.product((False, True), repeat=2):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", at_check)
        expected, checked = outcome(lambda: pillows_pixels(data), box), Png(data)
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", at_decode)
        assert outcome(lambda: checked.decode(box, 1)[0], box) == expected  # noqa: B023


def test_the_rows_below_the_box_are_not_decoded():
    pixels, _ = Png(png(SIZE, "RGB", with_filter(20, 5))).decode(TOP, 1)
    assert np.array_equal(cut(pixels, TOP), cut(pillows_pixels(GOOD), TOP))


def test_mutated_files():
    outcomes = run_trials(fuzz_png.png, range(1500))
    assert min(outcomes[name] for name in ("the kernel's pixels", "Pillow's error")) > 150
