"""For each check of the PNG parsers, an input that no other check refuses in the same way."""

import zlib

import numpy as np
import pytest
from PIL import Image

from prefetch.vision import formats, kernels
from prefetch.vision.context import using
from prefetch.vision.formats.png import Png, chunks, decoder, filters, stream
from prefetch.vision.report import Report
from tests.vision.formats.png_files import chunks_of, file_of, png
from tests.vision.formats.support import guard_pages, pillows_pixels
from tests.vision.formats.test_png import GOOD, ROWS, SIZE, STREAM, WHOLE, with_header

HEADER, *REST = chunks_of(SIZE, "RGB", STREAM)


def with_chunk(kind, content=b""):
    return png(SIZE, "RGB", STREAM, before=[(kind, content)])


def with_stream_header(method, flags=0):
    flags += -(method << 8 | flags) % 31
    return png(SIZE, "RGB", bytes((method, flags)) + STREAM[2:])


DAMAGED, RARE, UNUSUAL = "damaged", "not of 8 bits", "unusual"
REFUSED_CHUNKS = {
    "another chunk in the header's place": (file_of([(b"ihDR", HEADER[1]), *REST]), DAMAGED),
    "a long header": (file_of([(b"IHDR", HEADER[1] + b"\0"), *REST]), DAMAGED),
    "no width": (with_header(0, bytes(4)), DAMAGED),
    "no height": (with_header(4, bytes(4)), DAMAGED),
    "no pixels": (png(SIZE, "RGB", b""), DAMAGED),
    "another compression": (with_header(10, b"\1"), RARE),
    "other filters": (with_header(11, b"\1"), RARE),
    "a type that is not letters": (with_chunk(b"ab d"), DAMAGED),
    **{f"a palette of {n} bytes": (with_chunk(b"PLTE", bytes(n)), DAMAGED) for n in (0, 4, 771)},
    **{kind: (with_chunk(kind.encode()), UNUSUAL) for kind in ("acTL", "fcTL", "fdAT", "DDAT")},
    "a keyword without a text": (with_chunk(b"tEXt", b"interlace"), UNUSUAL),
    "a box in a compressed text": (with_chunk(b"zTXt", b"bbox\0\0"), UNUSUAL),
    "a box in an international text": (with_chunk(b"iTXt", b"bbox\0\0\0\0\0"), UNUSUAL),
}


@pytest.mark.parametrize("name", REFUSED_CHUNKS)
def test_chunks_that_are_left_to_pillow(name):
    data, reason = REFUSED_CHUNKS[name]
    with pytest.raises(formats.Unsupported, match=reason):
        chunks.read_layout(data)


def test_a_file_that_is_cut_anywhere_is_refused():
    data = png((1, 1), "L", zlib.compress(bytes(2)))
    for length in range(len(data)):
        with pytest.raises(formats.Unsupported, match="truncated"):
            Png(data[:length])


def test_a_file_with_another_signature_is_refused():
    data = png((400, 400), "L", zlib.compress(bytes(400 * 401)))
    assert formats.check(data).size == (400, 400)
    with pytest.raises(formats.Unsupported, match="other than JPEG and PNG"):
        formats.check(data.replace(b"\r\n", b"\n\n", 1))


REFUSED_STREAMS = {
    "another method": with_stream_header(0x77),
    "a window of 64 KB": with_stream_header(0x88),
    "a dictionary": with_stream_header(0x78, 0x20),
    "a header that does not divide by 31": png(SIZE, "RGB", b"\x78\0" + STREAM[2:]),
}


@pytest.mark.parametrize("name", REFUSED_STREAMS)
def test_a_stream_that_pillow_refuses_at_its_header(name):
    with pytest.raises(formats.Unsupported, match=DAMAGED):
        Png(REFUSED_STREAMS[name])
    with pytest.raises(OSError):
        pillows_pixels(REFUSED_STREAMS[name])


@pytest.mark.parametrize(
    "data",
    [with_chunk(b"prIv", b"bbox\0"), with_chunk(b"tEXt", b"bboxes\0"), GOOD + b"junk"],
    ids=["a keyword outside a text", "a longer keyword", "bytes after the end"],
)
def test_a_file_that_the_kernel_takes(data, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with using(None, report := Report()):
        assert np.array_equal(Png(data).decode(WHOLE, 1)[0], pillows_pixels(data))
    assert report.paths == {("decode", True, "isal"): 1}


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "deflated",
    [STREAM[:-4], STREAM[:-4] + bytes(4), zlib.compress(ROWS.tobytes() + b"\0")],
    ids=["no checksum", "a wrong checksum", "a byte too many"],
)
def test_a_reader_judges_the_end_of_a_stream_itself(deflated):
    pixels = np.zeros((3, 30, 40), np.uint8)
    assert Png(png(SIZE, "RGB", deflated), lambda: pixels).decode(WHOLE, 1)[0] is pixels


def test_other_readers_keep_the_files_that_a_miniature_cannot_stand_for(monkeypatch):
    assert len(Png(GOOD).miniatures()) == 1
    assert len(Png(with_stream_header(0x48)).miniatures()) == 1  # 4 KB hold all the rows.
    assert stream.has_full_window([memoryview(b""), memoryview(STREAM)], 10**6)
    with pytest.raises(formats.Unsupported, match="window"):
        Png(with_stream_header(0x38)).miniatures()
    with pytest.raises(formats.Unsupported, match="palette"):
        Png(png(SIZE, "P", STREAM)).miniatures()
    monkeypatch.setattr(decoder, "_MAX_CHUNK_BYTES", len(STREAM) - 1)
    with pytest.raises(formats.Unsupported, match="chunks"):
        Png(GOOD).miniatures()


@pytest.mark.parametrize(
    "wrong",
    [
        {"start": -1},
        {"start": 1},
        {"top": -1},
        {"top": 30},
        {"right": 0},
        {"right": 41},
        {"image": np.empty((30, 60, 2), np.uint8)},
        {"image": np.empty((30, 40, 4), np.uint8)},
    ],
)
def test_the_kernel_refuses_to_leave_the_image(wrong):
    right = {"start": 0, "image": np.empty((30, 40, 3), np.uint8), "top": 0, "right": 40}
    with pytest.raises(ValueError, match="do not fit"):
        kernels.find("png")(ROWS, **right | wrong)


@pytest.mark.parametrize("kind", [filters.SUB, filters.AVERAGE, filters.PAETH])
@pytest.mark.parametrize("width", [15, 16, 17])
def test_the_last_pixel_is_read_and_written_alone(kind, width):
    """Vectors have four lanes for three channels, and Paeth's filter takes runs of 16 pixels."""
    rows, image = np.zeros((2, 1 + 3 * width), np.uint8), np.ones((2, width, 3), np.uint8)
    rows[:, 0] = kind
    with guard_pages():
        assert kernels.find("png")(rows, 0, image, 0, width) and not image.any()


@pytest.mark.parametrize("is_refused", [True, False], ids=["refused", "wrong"])
def test_the_probe_notices_a_faulty_kernel(is_refused, monkeypatch):
    unfilter = filters.unfilter
    monkeypatch.setattr(filters, "unfilter", lambda *given: not (is_refused and unfilter(*given)))
    assert not filters._probe()
