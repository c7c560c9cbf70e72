"""For each check of the JPEG parsers, an input that no other check refuses in the same way.

Mutated files seldom are such inputs, as most damage is caught twice.
"""

import io
import struct
from random import Random

import numpy as np
import pytest
from PIL import Image

from prefetch.vision import formats, kernels
from prefetch.vision.formats.jpeg import PackedJpeg, header, kernel, library, packed
from tests.vision.formats.jpeg_files import (
    APP0,
    APP1,
    APP2,
    APP14,
    COM,
    DHT,
    DQT,
    DRI,
    END,
    SOF0,
    SOF1,
    SOF2,
    SOS,
    START,
    File,
    huffman_table,
    segment,
)
from tests.vision.formats.support import (
    assert_same_within,
    compare_with_pillow,
    deadline,
    guard_pages,
    pillows_pixels,
)
from tests.vision.images.support import encode, photo

pytest.importorskip("simplejpeg")
pytest.importorskip("numba")

COLOUR = File.of(encode(photo(24, 40), subsampling="4:2:0"))
GRAY = File.of(encode(photo(24, 40).convert("L")))
PROGRESSIVE = File.of(encode(photo(24, 40), progressive=True))
GOOD, FRAME, SCAN = bytes(COLOUR), COLOUR.content(SOF0), COLOUR.content(SOS)
ADOBE, PROFILE = b"Adobe\0\x64\0\0\0\0", b"ICC_PROFILE\0"


@pytest.fixture(autouse=True)
def _no_overrun_or_hang():
    with guard_pages(), deadline():
        yield


class Strict(np.ndarray):
    """An array that refuses a slice which does not lie within it."""

    def __getitem__(self, index):
        if isinstance(index, slice) and not 0 <= (index.start or 0) <= index.stop <= len(self):
            raise IndexError(index)
        return super().__getitem__(index)


def passes_header(data):
    """It also runs as Python, which checks each index. A guard page sees only the file's end."""
    fields, quantizers = np.zeros(header.FIELD_COUNT, np.int64), np.zeros(3 * 64, np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(header, "load", lambda array, at, lanes: np.asarray(array[at : at + lanes]))
        patch.setattr(header, "bits", lambda lanes: sum(1 << int(n) for n in lanes.nonzero()[0]))
        patch.setattr(header, "trailing_zeros", lambda word: (word & -word).bit_length() - 1)
        passes = header.read(np.frombuffer(data, np.uint8).view(Strict), fields, quantizers)
    assert passes == (kernels.find("jpeg")(data) is not None)
    return passes


def sized(file, width, height, code=SOF0):
    return file.setting(code, 1, *height.to_bytes(2), *width.to_bytes(2))


def named(*names):
    file = COLOUR
    for component, name in enumerate(names):
        file = file.setting(SOF0, 6 + 3 * component, name).setting(SOS, 1 + 2 * component, name)
    return file


def with_components(count):
    names = range(1, count + 1)
    frame = FRAME[:5] + bytes([count]) + b"".join(b"%c\x11\0" % name for name in names)
    scan = bytes([count]) + b"".join(b"%c\0" % name for name in names) + SCAN[-3:]
    return COLOUR.replacing(SOF0, (SOF0, frame)).replacing(SOS, (SOS, scan))


def before_the_end(data):
    return GOOD.removesuffix(END) + data + END


REFUSED_HEADERS = {
    "one byte": GOOD[:1],
    "no marker at the start": b"\0" + GOOD[1:],
    "another marker at the start": END + GOOD[2:],
    "half a length": START + b"\xff\xfe\0",
    "a segment without a marker": START + segment(COM, b"") + b"\0\xfe\0\2" + GOOD[2:],
    "a length that does not count itself": START + b"\xff\xfe\0\1" + GOOD[2:],
    "a segment beyond the file": START + b"\xff\xfe\0\3",
    "a code below the applications'": COLOUR.adding(0xDF, b""),
    "a code above the applications'": COLOUR.adding(0xF0, b"\0\0"),
    "a long restart interval": COLOUR.adding(DRI, bytes(3)),
    # The frame
    "no frame": COLOUR.replacing(SOF0),
    "two frames": COLOUR.adding(SOF0, FRAME),
    "a long frame": COLOUR.replacing(SOF0, (SOF0, FRAME + b"\0")),
    "12 bits": COLOUR.setting(SOF0, 0, 12),
    **{f"{count} components": with_components(count) for count in (0, 2, 4)},
    "no width": sized(GRAY, 0, 8),
    "no height": sized(GRAY, 8, 0),
    "too wide": sized(GRAY, 65501, 8),
    "too tall": sized(GRAY, 8, 65501),
    "too narrow to interpolate": sized(COLOUR, 4, 8),
    "components named R, G and B": named(*b"RGB").replacing(APP0),
    "luma and blue of one name": named(1, 1, 3),
    "blue and red of one name": named(1, 2, 2),
    **{f"luma sampled {n:x}": COLOUR.setting(SOF0, 7, n) for n in (0x12, 0x20, 0x23, 0x41)},
    "blue sampled 21": COLOUR.setting(SOF0, 10, 0x21),
    "red sampled 21": COLOUR.setting(SOF0, 13, 0x21),
    "gray sampled 21": GRAY.setting(SOF0, 7, 0x21),
    # Quantization tables
    "a fifth quantization slot": COLOUR.replacing(APP0, (DQT, b"\4" + b"\1" * 64)),
    "63 quantizers": COLOUR.adding(DQT, b"\3" + b"\1" * 63),
    "a quantizer of 0": COLOUR.setting(DQT, 64, 0),
    "a component with quantization slot 255": COLOUR.setting(SOF0, 8, 255),
    # The file's first bytes, which have no 0, would be taken for the table.
    "an empty quantization slot": COLOUR.replacing(APP0, (COM, b"x" * 300)).setting(SOF0, 8, 3),
    # Huffman tables
    "a third class of Huffman table": COLOUR.adding(DHT, huffman_table(0x20, [1], [0])),
    "a fifth Huffman slot": COLOUR.adding(DHT, huffman_table(0x04, [1], [0])),
    "257 symbols": COLOUR.adding(DHT, huffman_table(0x13, [0] * 14 + [2, 255], bytes(257))),
    "fewer symbols than codes": COLOUR.adding(DHT, huffman_table(0x03, [1, 1], [0])),
    "a code of all ones": COLOUR.adding(DHT, huffman_table(0x03, [2], [0, 1])),
    "a DC symbol of 16": COLOUR.adding(DHT, huffman_table(0x03, [1], [16])),
    "15 counts of codes": COLOUR.adding(DHT, bytes(16)),
    # Application segments
    "JFIF without a version": COLOUR.adding(APP0, b"JFIF\0"),
    "JFIF 2": COLOUR.setting(APP0, 5, 2),
    "Adobe without a transform": COLOUR.adding(APP14, ADOBE),
    "Adobe's RGB": COLOUR.replacing(APP0, (APP14, ADOBE + b"\0")),
    "an empty profile": COLOUR.adding(APP2, PROFILE + b"\1\1"),
    "a profile without its first part": COLOUR.adding(APP2, PROFILE + b"\2\2x"),
    "a profile without its last part": COLOUR.adding(APP2, PROFILE + b"\1\2x"),
    "a profile with two counts": COLOUR.adding(APP2, PROFILE + b"\1\3x", PROFILE + b"\2\2x"),
    # The scan
    "a long scan header": COLOUR.replacing(SOS, (SOS, SCAN + SCAN[-3:])),
    "a scan of 2 components": COLOUR.setting(SOS, 0, 2),
    "a scan of another component": COLOUR.setting(SOS, 5, 4),
    "a scan with DC slot 4": COLOUR.setting(SOS, 2, 0x40),
    "a scan with AC slot 5": COLOUR.setting(SOS, 4, 0x15),
    "an empty DC slot": COLOUR.setting(SOS, 2, 0x30),
    "an empty AC slot": COLOUR.setting(SOS, 2, 0x03),
    "a scan from coefficient 1": COLOUR.setting(SOS, 7, 1),
    "a scan up to coefficient 62": COLOUR.setting(SOS, 8, 62),
    "a scan without the lowest bit": COLOUR.setting(SOS, 9, 1),
    "a second scan": before_the_end(segment(SOS, SCAN)),
    "a code below the restart markers'": before_the_end(b"\xff\xcf"),
    "a code above the restart markers'": before_the_end(START),
}


@pytest.mark.parametrize("name", REFUSED_HEADERS)
def test_a_header_that_the_kernel_refuses(name):
    data = bytes(REFUSED_HEADERS[name])
    assert not passes_header(data)
    outcome = compare_with_pillow(data, Random(0))
    assert outcome in ("left to Pillow", "refused by Image.open") or not outcome.can_pack


def test_a_file_that_is_cut_anywhere_is_refused():
    for length in range(len(TWO_ROWS)):
        assert not passes_header(TWO_ROWS[:length])
        with pytest.raises(formats.Unsupported):
            formats.check(TWO_ROWS[:length])


@pytest.mark.parametrize("length", range(30, 36))
def test_the_search_for_the_end_of_a_scan_stays_in_the_file(length):
    assert not passes_header(bytes(GRAY.ending(bytes(length))))
    assert passes_header(bytes(GRAY.ending(bytes(length) + END)))


SOUND_HEADERS = {
    "an extended frame": COLOUR.replacing(SOF0, (SOF1, FRAME)),
    "gray sampled 22": GRAY.setting(SOF0, 7, 0x22),
    "components named R, S and T": named(*b"RST").replacing(APP0),
    "a comment": COLOUR.adding(COM, b"hi"),
    "no restart interval": COLOUR.adding(DRI, bytes(2)),
    "restart markers after the data": before_the_end(b"\xff\xd0\xff\xd7"),
    "stuffing after the data": before_the_end(b"\xff\0\xd9"),
    "the last slots": COLOUR.adding(DQT, b"\3" + b"\1" * 64).adding(
        DHT, huffman_table(0x03, [1], [15]) + huffman_table(0x13, [0] * 14 + [1, 255], range(256))
    ),
    "Adobe's luma and chroma": COLOUR.replacing(APP0, (APP14, ADOBE + b"\1")),
    "a profile in two parts": COLOUR.adding(APP2, PROFILE + b"\1\2x", PROFILE + b"\2\2x"),
    "known names in another segment": COLOUR.adding(APP1, b"JFIF\0", ADOBE, PROFILE),
    "other names": COLOUR.adding(APP0, b"JFI", b"XFIF\0").adding(APP2, b"").adding(APP14, b""),
}


@pytest.mark.parametrize("name", SOUND_HEADERS)
def test_a_header_that_the_kernel_takes(name):
    data = bytes(SOUND_HEADERS[name])
    assert passes_header(data)
    assert compare_with_pillow(data, Random(0)).can_pack
    assert library.check(data)[:2] == (24, 40)  # It stands in for the kernel.


def test_a_component_whose_dc_and_ac_slots_differ_is_skipped_by_its_own_table():
    def swapped(code, content):
        is_ac = code == DHT and content[0] >> 4
        return code, bytes([content[0] ^ 1]) + content[1:] if is_ac else content

    file = File([swapped(*each) for each in COLOUR.segments], COLOUR.rest)
    data, box = bytes(file.setting(SOS, 2, 0x01, 2, 0x10, 3, 0x10)), (20, 36, 24, 40)
    assert_same_within(box, kernels.find("jpeg")(data).decode(box), pillows_pixels(GOOD))


def one_row(*intervals, blocks=8):
    """A gray file with a row of blocks for the bits of each restart interval.

    The DC codes are 0 for no change, and 10 before 8 bits. The AC codes are 0 before 1 bit, 10 for
    the end of a block, and 110 before 12 bits.
    """
    data = b""
    for number, interval in enumerate(intervals):
        bits = interval.replace(" ", "")
        bits += "1" * (-len(bits) % 8)
        data += bytes((0xFF, 0xD0 + number - 1)) if number else b""
        data += int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    frame = struct.pack(">BHH4B", 8, 8 * len(intervals), 8 * blocks, 1, 1, 0x11, 0)
    tables = huffman_table(0x00, [1, 1], [0, 8]) + huffman_table(0x10, [1, 1, 1], [1, 0, 12])
    segments = [(DQT, b"\0" + b"\1" * 64), (SOF0, frame), (DHT, tables), (DRI, blocks.to_bytes(2))]
    return File([*segments, (SOS, GRAY.content(SOS))], data + END)


BLOCK = "10 10000000 0 1 10"
ROW = BLOCK * 8
TWO_ROWS = bytes(one_row(ROW, ROW))
# Each is followed by enough data that a decoder which went on would reach the row's end.
IRREGULAR_SCANS = {
    "an unknown DC code": one_row("110 000000000001 10" + "0" * 2000),
    "an unknown AC code": one_row("0 111" + "0" * 2000),
    "data that ends before the last block": one_row(BLOCK * 4),
    "data that ends within the last block": one_row(BLOCK * 7 + "0 01 01"),
    "an interval that ends early": one_row(BLOCK * 4, ROW),
    "a restart marker out of turn": TWO_ROWS.replace(b"\xff\xd0", b"\xff\xd1"),
    "no restart marker": TWO_ROWS.replace(b"\xff\xd0", b""),
}


@pytest.mark.parametrize("left", [0, 56], ids=["read", "skipped"])
@pytest.mark.parametrize("name", IRREGULAR_SCANS)
def test_an_irregular_scan_is_left_to_the_library(name, left):
    data = bytes(IRREGULAR_SCANS[name])
    decoder = formats.check(data)
    box = left, 0, *decoder.size
    assert decoder.can_pack and decoder.pack() is None
    assert_same_within(box, decoder.decode(box, 1)[0], pillows_pixels(data))
    assert not decoder.can_pack and decoder.pack() is None


def test_the_scan_stays_in_the_file_without_the_headers_word_that_it_ends():
    data = bytes(one_row(ROW * 3, ROW))
    file, box = kernels.find("jpeg")(data), (0, 0, 64, 16)
    assert np.array_equal(file.decode(box), pillows_pixels(data))
    for length in range(file.fields[header.SCAN_START], len(data) - len(END)):
        assert file._replace(data=data[:length]).decode(box) is None


def test_a_coefficient_too_large_for_the_packed_form_is_refused():
    data = bytes(one_row("0 110 111111111111 10", blocks=1))
    assert formats.check(data).pack() is None
    assert not compare_with_pillow(data, Random(0)).can_pack


def test_a_reader_with_a_fallback_gets_nothing_from_the_library(monkeypatch):
    pixels, damaged = np.zeros((1, 8, 64), np.uint8), bytes(one_row(BLOCK))
    assert formats.check(damaged, lambda: pixels).decode((0, 0, 64, 8), 1)[0] is pixels
    with pytest.raises(formats.Unsupported, match="progressive or rare"):
        formats.check(bytes(PROGRESSIVE), lambda: pixels)
    monkeypatch.setattr(kernels, "find", lambda kind: kernels.COMPILING)
    with pytest.raises(formats.Unsupported, match="still compiling"):
        formats.check(GOOD, lambda: pixels)


@pytest.mark.parametrize("file", [GRAY, COLOUR], ids=["gray", "colour"])
def test_a_miniature_has_the_files_sampling(file):
    miniature = File.of(formats.check(bytes(file)).miniatures()[0])
    assert miniature.content(SOF0)[5:] == file.content(SOF0)[5:]


def test_a_reduced_scale_is_the_librarys():
    (image := Image.open(io.BytesIO(GOOD))).draft("RGB", (12, 20))
    pixels, _ = formats.check(GOOD).decode((0, 0, 12, 20), 2)
    assert np.array_equal(pixels.transpose(1, 2, 0), image)


def with_rising_dc(width, height):
    """A progressive file in which each block's DC is 32767 above the last, by a late table."""
    frame = struct.pack(">BHH10B", 8, height, width, 3, 1, 0x11, 0, 2, 0x11, 0, 3, 0x11, 0)
    tables = huffman_table(0x10, [1], [0]) + huffman_table(0x00, [1], [15])
    blocks = width * height // 64
    second = segment(DHT, tables) + segment(SOS, b"\1\2\0\0\0\0") + b"\x7f\xfe" * blocks
    segments = [(DQT, b"\0" + b"\1" * 64), (SOF2, frame), (DHT, huffman_table(0x00, [1], [0]))]
    return bytes(File([*segments, (SOS, b"\1\1\0\0\0\0")], bytes(blocks // 8) + second + END))


def test_a_progressive_dc_that_overflows_is_left_to_pillow():
    data = with_rising_dc(2056, 2048)
    with pytest.raises(formats.Unsupported, match="overflow"):
        formats.check(data)
    with pytest.raises(OSError, match="broken data stream"):
        pillows_pixels(data)


def test_other_large_files_are_not_taken_for_such():
    unread = segment(DHT, huffman_table(0x00, [1], [15]))
    large = sized(PROGRESSIVE, 8000, 6000, SOF2)
    for file in large.adding(COM, unread), large.ending(large.rest + b"\0\0" + unread):
        assert library.check(bytes(file)).width == 8000
    assert library.check(bytes(sized(GRAY, 9000, 9000))).width == 9000
    assert library.check(with_rising_dc(2000, 2000)).width == 2000
    with pytest.raises(formats.Unsupported, match="overflow"):  # by the default tables
        library.check(bytes(sized(PROGRESSIVE, 9000, 9000, SOF2)))


def test_the_search_for_dc_tables_ends_with_the_file():
    assert list(library._dc_symbols(with_rising_dc(64, 8).removesuffix(END))) == [0, 15]


CODING, LAYOUT, SIZE, DAMAGED = "of a rare coding", "rare layout", "of a size", "^a damaged"
REFUSED_BY_THE_LIBRARY = {
    "a segment without a marker": CODING,
    "a code above the applications'": CODING,
    "no frame": CODING,
    "two frames": CODING,
    "12 bits": LAYOUT,
    "4 components": LAYOUT,
    "blue sampled 21": LAYOUT,
    "no width": SIZE,
    "no height": SIZE,
    "too wide": SIZE,
    "too tall": SIZE,
    "JFIF 2": DAMAGED,
    "an empty quantization slot": DAMAGED,
    "an empty DC slot": DAMAGED,
    "a second scan": DAMAGED,
}
MORE_FILES = {
    "a scan header that does not count its length": (
        GOOD.replace(b"\xda\0\x0c", b"\xda\0\1"),
        CODING,
    ),
    "a scan header beyond the file": (bytes(COLOUR.ending(b""))[:-1], CODING),
    "a segment after the only scan": (before_the_end(segment(COM, b"")), DAMAGED),
    "a bad table after the first scan": (
        bytes(PROGRESSIVE)[:-2] + segment(DHT, b"x") + END,
        DAMAGED,
    ),
    "no end": (GOOD.removesuffix(END), "truncated"),
    "padding before stuffing": (before_the_end(b"\xff\xff\0"), DAMAGED),
}


@pytest.mark.parametrize("name", [*REFUSED_BY_THE_LIBRARY, *MORE_FILES])
def test_a_file_that_is_left_to_pillow(name):
    file, reason = MORE_FILES.get(name) or (REFUSED_HEADERS[name], REFUSED_BY_THE_LIBRARY[name])
    with pytest.raises(formats.Unsupported, match=reason):
        formats.check(bytes(file))


def test_a_progressive_file_without_its_later_scans_is_smoothed_with_the_rows_below():
    data = bytes(PROGRESSIVE.ending(PROGRESSIVE.rest.partition(b"\xff\xc4")[0] + END))
    box = 0, 0, 24, 6
    assert_same_within(box, formats.check(data).decode(box, 1)[0], pillows_pixels(data))


def test_a_sequential_file_with_a_scan_for_each_component():
    gray = GRAY.content(SOS)
    scans = b"".join(GRAY.rest[:-2] + segment(SOS, b"\1%c" % name + gray[2:]) for name in (2, 3))
    frame = with_components(3).content(SOF0)
    data = bytes(GRAY.replacing(SOF0, (SOF0, frame)).ending(scans + GRAY.rest))
    box = 0, 0, 24, 8
    assert_same_within(box, formats.check(data).decode(box, 1)[0], pillows_pixels(data))


@pytest.mark.parametrize("name", ["simplejpeg", "_IS_PILLOWS_LIBRARY"])
def test_without_libjpeg_turbo_on_both_sides_pillow_decodes(name, monkeypatch):
    monkeypatch.setattr(library, name, None)
    with pytest.raises(formats.Unsupported, match="Pillow"):
        formats.check(GOOD)


def test_the_limit_on_pixels_holds(monkeypatch):
    """A file that is decoded ahead has not been through `Image.open`."""
    header, body, _ = formats.check(GOOD).pack()
    for limit in (None, 24 * 40 // 2):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        assert formats.check(GOOD).size == PackedJpeg.open(header, len(body)).size == (24, 40)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 24 * 40 // 2 - 1)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(GOOD))
    with pytest.raises(formats.Unsupported, match="MAX_IMAGE_PIXELS"):
        formats.check(GOOD)
    assert PackedJpeg.open(header, len(body)) is None


def packed_header(version=1, layout=(24, 40, 3, 2, 2), offsets=(0, 400, 900)):
    return struct.pack(f"<BHHBBB192x{len(offsets)}I", version, *layout, *offsets)


REFUSED_PACKED_HEADERS = {
    "no room for the quantizers": packed_header()[:199],
    "another version": packed_header(version=2),
    "4 components": packed_header(layout=(24, 40, 4, 2, 2)),
    "too few offsets": packed_header(offsets=(0, 900)),
    "too many offsets": packed_header(offsets=(0, 400, 900, 900)),
    "a gap before the first band": packed_header(offsets=(1, 400, 900)),
    "a gap after the last band": packed_header(offsets=(0, 400, 899)),
    "a band beyond the body": packed_header(offsets=(0, 901, 900)),
    "more pixels than the body can hold": packed_header(layout=(361, 40, 3, 2, 2)),
}


@pytest.mark.parametrize("name", REFUSED_PACKED_HEADERS)
def test_a_packed_header_that_is_a_miss(name):
    assert PackedJpeg.open(packed_header(), 900).size == (24, 40)
    assert PackedJpeg.open(REFUSED_PACKED_HEADERS[name], 900) is None


def test_a_packed_body_of_any_other_length_is_a_miss():
    header, body, _ = formats.check(bytes(GRAY)).pack()
    opened, box = PackedJpeg.open(header, len(body)), (0, 0, 24, 40)
    padded = body.tobytes() + bytes(40)
    fits = [n for n in range(len(padded)) if opened.decode(padded[:n], box) is not None]
    assert fits == [len(body)]


def test_a_body_too_long_for_its_offsets_is_not_packed(monkeypatch):
    monkeypatch.setattr(packed, "MAX_BODY_BYTES", len(formats.check(GOOD).pack().body) - 1)
    assert formats.check(GOOD).pack() is None


@pytest.mark.parametrize("file", [GRAY, COLOUR], ids=["gray", "colour"])
@pytest.mark.parametrize(
    "box",
    [(-99, 0, 9, 9), (0, -99, 9, 9), (0, 30, 999, 40), (0, 30, 9, 999)],
    ids=["left", "top", "right", "bottom"],
)
def test_a_box_is_clipped_to_the_image(file, box):
    data = bytes(file)
    header, body, pixels = formats.check(data).pack(box)
    opened, inside = PackedJpeg.open(header, len(body)), tuple(max(edge, 0) for edge in box)
    assert_same_within(inside, pixels, pillows_pixels(data))
    with guard_pages(at_end=min(box) >= 0):
        pixels = opened.decode(body[slice(*opened.span(box))], box)
    assert_same_within(inside, pixels, pillows_pixels(data))


@pytest.mark.parametrize("box", [(24, 0, 99, 9), (0, 40, 9, 99), (9, 0, 1, 9), (0, 39, 9, 1)])
def test_a_box_without_pixels_needs_no_band(box):
    header, body, _ = formats.check(GOOD).pack()
    opened = PackedJpeg.open(header, len(body))
    assert opened.span(box) == (0, 0) and opened.decode(b"", box).shape == (3, 40, 24)


@pytest.mark.parametrize(
    ("owner", "name", "spoil"),
    [
        (kernel, "read_header", lambda file, *_: None),
        (kernel.Baseline, "decode", lambda pixels, _, box, *rest: pixels if rest else None),
        (kernel.Baseline, "decode", lambda pixels, _, box, *rest: pixels if rest else ~pixels),
        (kernel.Baseline, "pack", lambda packing, *_: None),
        (kernel.Baseline, "pack", lambda packing, *_: (*packing[:2], ~packing[2])),
        (kernel, "decode_packed", lambda pixels, *_: None),
        (kernel, "decode_packed", lambda pixels, *_: ~pixels),
    ],
)
def test_the_probe_tries_each_route(owner, name, spoil, monkeypatch):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: spoil(function(*given), *given))
    assert not kernel._probe()
