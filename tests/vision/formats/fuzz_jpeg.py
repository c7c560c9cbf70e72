"""Mutated JPEG files and packed forms."""

import functools
import itertools

from prefetch.vision.formats.jpeg import Jpeg, PackedJpeg, library
from tests.vision.formats.support import (
    assert_same_within,
    compare_with_pillow,
    mutate,
    pillows_pixels,
    random_box,
)
from tests.vision.images.support import encode, exif, photo

MARKERS = [bytes((0xFF, code)) for code in (0, 1, 0xFF, 0xEE, 0xFE, *range(0xC0, 0xE3))]
ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x01"
PROFILE = b"".join(b"\xff\xe2\x00\x11ICC_PROFILE\0%c\2x" % part for part in (1, 2))


@functools.cache
def originals():
    """Small files of each kind, and where their segments' starts, segments and scan are."""
    files = []
    for seed, (size, sampling, options) in enumerate(
        itertools.product(
            [(5, 3), (17, 35), (40, 18), (67, 33)],
            ["gray", 0, 1, 2],
            [
                {"quality": 30},
                {"quality": 100, "optimize": True},
                {"quality": 85, "optimize": True, "restart_marker_blocks": 2},
            ],
        )
    ):
        image = photo(*size, seed, grain=seed % 5 * 12)
        if sampling == "gray":
            files.append(encode(image.convert("L"), **options))
        else:
            files.append(encode(image, subsampling=sampling, **options))
    image = photo(20, 20)
    files.append(encode(image, progressive=True))
    files.append(encode(image, exif=exif(6), comment="hi"))
    files.append(encode(image)[:2] + PROFILE + encode(image)[2:])
    files.append(encode(image)[:2] + ADOBE + encode(image)[20:])  # in place of JFIF's segment
    return [(data, spans_of(data)) for data in files]


def spans_of(data):
    spans, position, code = [], 2, None
    while code != 0xDA:
        code, end = (
            data[position + 1],
            position + 2 + int.from_bytes(data[position + 2 : position + 4]),
        )
        spans += [(position, min(position + 21, end)), (position + 4, end)]
        position = end
    return spans + [(position, len(data))] * (len(spans) // 2)


def jpeg(random):
    data, spans = random.choice(originals())
    data = mutate(data, random, spans, MARKERS)
    decoder = compare_with_pillow(data, random)
    if isinstance(decoder, str):
        return decoder
    library.check(data)  # It stands in for the kernel, so it must take all that the kernel takes.
    if not decoder.can_pack:
        return "refused by the kernel's scan" if Jpeg(data).can_pack else "decoded by the library"
    box = random_box(random, decoder.size)
    if random.random() < 0.2 and (packing := decoder.pack(box)):
        packed, expected = PackedJpeg.open(packing.header, len(packing.body)), pillows_pixels(data)
        assert_same_within(box, packing.pixels, expected)
        assert_same_within(
            box, packed.decode(packing.body[slice(*packed.span(box))], box), expected
        )
    return "decoded by the kernel"


@functools.cache
def packed_forms():
    packings = filter(None, (Jpeg(data).pack() for data, _ in originals()))
    return [(packing.header, packing.body.tobytes()) for packing in packings]


def packed_jpeg(random):
    header, body = random.choice(packed_forms())
    size = len(body)
    if random.random() < 0.5:
        header = mutate(header, random, [(1, 8), (1, 8), (len(header) - 12, len(header))])
    if (packed := PackedJpeg.open(header, size)) is None:
        return "refused at the header"
    box = random_box(random, packed.size)
    if random.random() < 0.1:
        box = tuple(edge + random.randint(-40, 40) for edge in box)
    start, stop = packed.span(box)
    assert 0 <= start <= stop <= size
    part = body[start:stop]
    if random.random() < 0.8:
        part = mutate(part, random, [(0, 32)])
    if (pixels := packed.decode(part, box)) is None:
        return "refused by the kernel"
    assert pixels.shape == (len(packed.mode), *packed.size[::-1])
    return "decoded by the kernel"


TRIALS = {"jpeg": jpeg, "packed-jpeg": packed_jpeg}
