"""Generated photos and files, and a way to run code as a worker would."""

import io
from contextlib import contextmanager

import numpy as np
from PIL import Image, PngImagePlugin

from prefetch.vision import patches
from prefetch.vision.patching import patched
from prefetch.vision.session import Session

FIDELITIES = ("exact", "close", "draft")


@contextmanager
def optimized(fidelity="exact", cache=None, session=None):
    """Run a block as one batch of a loader."""
    session = session or Session(fidelity=fidelity, cache=cache)
    with patched(patches.ALL, session):
        try:
            yield session.report
        finally:
            session.end_batch()


def opencv():
    import cv2

    return cv2


def is_lazy(image):
    return "_im" not in vars(image)


def photo(width=97, height=75, seed=0, grain=12):
    """Smooth colours with some noise."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC))
    return Image.fromarray(
        (smooth + random.normal(0, grain, smooth.shape)).clip(0, 255).astype("u1")
    )


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def with_late_text(png):
    """Pillow finds a chunk after the pixels only when it loads them."""
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"tEXt", b"date\0today")
    return png[:-12] + chunk.getvalue() + png[-12:]


def odd_files():
    """By name, the content of each kind of file that turns up in a folder of `.jpg` files."""
    image, other = photo(), photo(seed=1)
    with_alpha = image.copy()
    with_alpha.putalpha(other.convert("L"))
    deep = Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 200)
    return {
        "444": encode(image, subsampling=0),
        "422": encode(image, subsampling=1),
        "420": encode(image, subsampling=2),
        "gray": encode(image.convert("L")),
        "cmyk": encode(image.convert("CMYK")),
        "rgb-coded": encode(image, keep_rgb=True),
        "progressive": encode(image, progressive=True),
        "restart-rows": encode(image, restart_marker_rows=1),
        "restart-blocks": encode(image, restart_marker_blocks=3, subsampling=1),
        "trailing-bytes": encode(image) + b"\xff\x00junk\xff\xc4",
        "profile": encode(image, icc_profile=bytes(range(256)) * 300, comment="hi", dpi=(9, 9)),
        **{f"exif-{turn}": encode(image, exif=exif(turn)) for turn in range(1, 9)},
        "exif-zeros": encode(image, exif=b"Exif\0\0" + bytes(40)),
        "mpo": encode(image, "MPO", save_all=True, append_images=[other]),
        "1x1": encode(photo(1, 1)),
        "wide": encode(photo(900, 2)),
        "tall": encode(photo(3, 700)),
        "png": encode(image, "PNG"),
        "png-exif": encode(image, "PNG", exif=exif(6)),
        "png-late-text": with_late_text(encode(image, "PNG")),
        "png-gray": encode(image.convert("L"), "PNG"),
        "png-alpha": encode(with_alpha, "PNG"),
        "png-palette": encode(image.quantize(20), "PNG"),
        "png-palette-alpha": encode(image.quantize(20), "PNG", transparency=3),
        "png-colour-key": encode(image.convert("L"), "PNG", transparency=100),
        "png-16-bits": encode(deep, "PNG"),
        "png-1-bit": encode(image.convert("1"), "PNG"),
        "webp": encode(image, "WEBP"),
        "webp-alpha": encode(with_alpha, "WEBP", lossless=True),
        "bmp": encode(image, "BMP"),
        "gif": encode(image, "GIF", save_all=True, append_images=[other]),
        "tiff": encode(image, "TIFF"),
    }


def difference(one, other):
    one, other = np.asarray(one), np.asarray(other)
    assert (one.shape, one.dtype) == (other.shape, other.dtype)
    return np.abs(one.astype(int) - other)


def assert_same(ours, plain):
    assert (ours.mode, ours.size) == (plain.mode, plain.size)
    assert not difference(ours, plain).any()
    assert (ours.info, ours.getpalette()) == (plain.info, plain.getpalette())
    assert ours.tobytes() == plain.tobytes()
