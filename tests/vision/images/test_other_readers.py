"""OpenCV, torchvision.io and TIFF readers give their own results, whoever decodes."""

import io
import os
import random
import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin
from torchvision.io import (
    ImageReadMode,
    decode_image,
    decode_jpeg,
    decode_png,
    read_file,
    read_image,
)

from prefetch.vision import kernels
from prefetch.vision.cache import origin
from prefetch.vision.formats import jpeg
from prefetch.vision.patches import opencv as opencv_patches
from prefetch.vision.read import arrays
from prefetch.vision.session import Session
from tests.vision.formats.png_files import png
from tests.vision.formats.support import mutate
from tests.vision.images.support import encode, exif, odd_files, opencv, optimized, photo

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

LARGE = photo(200, 150)  # as a PNG too large to be left to the library
GRAY = Image.fromarray(np.random.default_rng(0).integers(256, size=(150, 200), dtype=np.uint8))


def with_gamma(image):
    (chunks := PngImagePlugin.PngInfo()).add(b"gAMA", (100_000).to_bytes(4))
    return encode(image, "PNG", pnginfo=chunks)


def with_small_window():
    """It refers back further than its header allows, which only libpng minds."""
    rows = np.tile(np.random.default_rng(0).integers(256, size=(20, 901), dtype=np.uint8), (4, 1))
    rows[:, 0] = 0
    return png((300, 80), "RGB", b"\x38\x11" + zlib.compress(rows.tobytes())[2:])


FILES = odd_files() | {
    "large png": encode(LARGE, "PNG"),
    "large gray": encode(GRAY, "PNG"),
    "large alpha": encode(Image.merge("RGBA", [*LARGE.split(), GRAY]), "PNG"),
    "large palette": encode(GRAY.convert("P"), "PNG"),
    "large colour key": encode(LARGE, "PNG", transparency=LARGE.getpixel((3, 3))),
    "large gray key": encode(GRAY, "PNG", transparency=77),
    "large gamma": with_gamma(LARGE),
    **{f"large exif-{turn}": encode(LARGE, "PNG", exif=exif(turn)) for turn in (3, 5, 6)},
    "gray exif-8": encode(GRAY, exif=exif(8)),
}
FLAGS = (), (-1,), (0,), (1,), (4,), (6,), (17,), (129,), (256,)


def imread(*flags):
    return lambda path: opencv().imread(path, *flags)


def imdecode(flag):
    return lambda path: opencv().imdecode(np.fromfile(path, np.uint8), flag)


def by_torchvision(*options):
    return lambda path: decode_image(path, *options)


READERS = {
    **{f"imread{flags}": imread(*flags) for flags in FLAGS},
    **{f"imdecode({flag})": imdecode(flag) for flag in (-1, 1)},
    **{
        f"decode_image({mode}, {turns})": by_torchvision(mode, turns)
        for mode in ("UNCHANGED", "RGB", "GRAY", "RGB_ALPHA")
        for turns in (False, True)
    },
    "decode_jpeg": lambda path: decode_jpeg(read_file(path)),
    "decode_png": lambda path: decode_png(read_file(path), "RGB"),
}
USUAL = "imread()", "imdecode(1)", "decode_image(RGB, True)"


def outcome(read, path):
    try:
        return facts_of(read(path))
    except (RuntimeError, ValueError) as error:
        return type(error), str(error)


def facts_of(result):
    """All that a program can tell of a result."""
    if result is None:
        return None
    array = result.numpy() if isinstance(result, torch.Tensor) else result
    strides = [stride for stride, side in zip(array.strides, array.shape, strict=True) if side > 1]
    flags = array.flags.writeable, array.flags.owndata
    return type(result), array.dtype, array.shape, strides, flags, array.tobytes()


def decoders(report):
    return {how for path, is_on, how in report.paths if path == "decode" and is_on}


@pytest.mark.parametrize("name", READERS)
def test_every_kind_of_file_gives_the_librarys_result(name, write, any_cache):
    for kind, data in FILES.items():
        if "RGB_ALPHA" in name and "palette" in kind:
            continue  # Torchvision leaves that alpha uninitialized.
        path = write(data, f"{kind}.jpg")
        plain = outcome(READERS[name], path)
        for _ in range(2):
            with optimized(cache=any_cache):
                assert outcome(READERS[name], path) == plain, kind


def test_a_hit_is_the_librarys_result_and_may_be_edited(write, cache):
    readers = (
        imread(),
        lambda path: opencv().imread(path, flags=opencv().IMREAD_UNCHANGED),
        imdecode(0),
        read_image,
        lambda path: decode_image(path, "RGB", apply_exif_orientation=True),
    )
    for kind in ("420", "gray", "exif-6", "png-alpha", "png-16-bits", "webp"):
        path = write(FILES[kind], kind)
        for read in readers:
            plain = read(path)
            for hits in (0, 1, 1):
                with optimized(cache=cache) as report:
                    image = read(path)
                assert facts_of(image) == facts_of(plain), kind
                assert np.asarray(image).strides[1:] == np.asarray(plain).strides[1:]
                assert report.counts["cache hits"] == hits
                np.asarray(image)[:] = 0


def test_a_failure_is_the_librarys_and_never_hits(write, tmp_path, cache):
    path = write(FILES["420"][:300], "broken.jpg")
    for _ in range(2):
        with optimized(cache=cache) as report:
            assert imread()(path) is None and imdecode(0)(path) is None
            assert imread()(str(tmp_path / "missing.jpg")) is None
            with pytest.raises(RuntimeError, match=r"broken\.jpg"):
                decode_jpeg(read_file(path), ImageReadMode.RGB)
        assert not report.counts["cache hits"]


@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize("kind", ["420", "gray", "exif-3", "profile", "large png", "large alpha"])
def test_usual_files_get_our_decoders(name, kind, write):
    with optimized() as report:
        outcome(READERS[name], write(FILES[kind]))
    assert decoders(report) == {"isal" if "large" in kind else jpeg.BY_KERNEL}


@pytest.mark.parametrize("name", USUAL)
def test_they_get_the_packed_cache(name, write, cache, monkeypatch):
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)
    data = encode(photo(400, 300, grain=2), exif=exif(3 if "decode_" in name else 6))
    plain = outcome(READERS[name], path := write(data))
    for hits in (0, 1):
        session = Session(cache=cache)
        with optimized(session=session) as report:
            session.files.begin_batch(iter(()), [0])  # of unknown size
            assert outcome(READERS[name], path) == plain
        assert (report.counts["cache hits"], report.counts["cache packed"]) == (hits, 1)
    assert cache.figures({}).size < 400 * 300
    monkeypatch.setitem(kernels.registry, "jpeg", "gone")
    monkeypatch.setitem(kernels.registry, "packed jpeg", "gone")
    with optimized(cache=cache):
        assert outcome(READERS[name], path) == plain


@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize("kind", ["exif-3", "restart-rows", "gray exif-8", "large png"])
def test_damaged_files_give_the_librarys_result(name, kind, write):
    if "png" in kind and "decode_" in name:
        pytest.skip("torchvision itself crashes on some damaged PNG files")
    for seed in range(60):
        path = write(mutate(FILES[kind], random.Random(seed)))
        plain = outcome(READERS[name], path)
        with optimized():
            assert outcome(READERS[name], path) == plain, seed


def test_opencv_still_refuses_a_window_that_is_too_small(write):
    plain = outcome(imread(), path := write(with_small_window()))
    with optimized():
        assert outcome(imread(), path) == plain


def test_opencv_fills_a_given_array_and_refuses_an_unknown_option(write):
    cv2, path = opencv(), write(FILES["420"])
    plain = cv2.imread(path)
    with optimized():
        cv2.imread(path, 1)
        with pytest.raises(cv2.error):
            cv2.imread(path, flag=1)
        for _ in range(2):
            cv2.imread(path, target := np.zeros_like(plain))
            assert np.array_equal(target, plain)


def test_opencv_keeps_its_files_if_it_has_limits_of_its_own(write, monkeypatch):
    monkeypatch.setattr(opencv_patches, "_HAS_OWN_LIMITS", True)
    opencv()
    with optimized() as report:
        assert imread()(write(FILES["420"])) is not None
    assert not decoders(report)


def test_a_stand_in_for_imread_gets_the_real_path_and_no_other(write):
    stand_in, path = Mock(wraps=opencv().imread), write(FILES["420"])
    with optimized():
        opencv_patches.imread(stand_in, path)
    stand_in.assert_called_once_with(path)


@pytest.mark.parametrize(
    "result",
    [np.zeros((4, 4, 3), np.uint16), np.zeros((4, 4, 3), "u1", "F"), np.zeros((4, 4, 1), "u1")],
)
def test_an_opencv_whose_arrays_have_another_form_keeps_its_files(result):
    assert opencv_patches._OpenCvReader("", None, []).pixels_in(result) is None


def test_torchvision_reads_through_the_programs_own_read_file(write, monkeypatch):
    plain = decode_image(other := write(FILES["gray"], "other.jpg"))
    monkeypatch.setattr("torchvision.io.image.read_file", lambda path: read_file(other))
    with optimized():
        assert torch.equal(decode_image(write(FILES["420"])), plain)


def test_a_library_with_other_pixels_keeps_its_files():
    class Brighter(arrays.ImageReader):
        def pixels_in(self, result):
            return result.transpose(2, 0, 1)

    def decode(data):
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) | 1

    with optimized() as report:
        found = Brighter("brighter", decode).decode(origin.Encoded(FILES["420"]), None)
    assert np.array_equal(found, decode(FILES["420"]))
    assert report.paths["decode", False, "the library makes other pixels of such a file"] == 1


def test_a_tensor_that_hits_outlasts_its_file_and_its_entry(write, cache, monkeypatch):
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)
    plain = decode_image(path := write(FILES["420"]))
    with optimized(cache=cache):
        decode_image(path).sum()
        hit = decode_image(path)
        os.remove(path)
        for entry in cache.store.entries():
            os.remove(entry.path)
        assert torch.equal(hit, plain)


@pytest.mark.skipif("PREFETCH_PHOTOS" not in os.environ, reason="needs PREFETCH_PHOTOS")
@pytest.mark.parametrize("name", USUAL)
def test_real_photos(name):
    paths = list(Path(os.environ["PREFETCH_PHOTOS"]).glob("*/*"))
    assert paths
    for path in map(str, paths):
        plain = outcome(READERS[name], path)
        with optimized():
            assert outcome(READERS[name], path) == plain, path


BANDS = np.random.default_rng(0).integers(1 << 16, size=(40, 50, 13), dtype=np.uint16)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("dtype", ["u1", "u2", ">i2", "u4", "f2", "f4"])
@pytest.mark.parametrize("options", [{}, {"key": 1}])
def test_tifffile_hits(dtype, compression, options, tmp_path, cache):
    path = tmp_path / "bands.tif"
    tifffile.imwrite(path, (BANDS >> 4).astype(dtype), compression=compression)

    def read(path):
        return tifffile.imread(path, **options)[:]  # Only sometimes does it own its memory.

    plain = outcome(read, path)
    for hits in (0, 1):
        with optimized(cache=cache) as report:
            assert outcome(read, path) == plain
        assert report.counts["cache hits"] == hits


def test_tifffile_keeps_what_depends_on_other_files_and_its_errors(tmp_path, write, cache):
    tifffile.imwrite(tmp_path / "one.tif", BANDS)
    linked = '<OME><UUID FileName="other.tif"/></OME>'
    tifffile.imwrite(tmp_path / "ome.tif", BANDS, description=linked, metadata=None)
    for path in (str(tmp_path / "on*.tif"), tmp_path / "ome.tif", write(b"II*", "bad.tif")):
        plain = outcome(tifffile.imread, path) if "bad" not in str(path) else None
        for _ in range(2):
            with optimized(cache=cache) as report:
                if plain is None:
                    with pytest.raises(Exception, match=r"TIFF|unpack"):
                        tifffile.imread(path)
                else:
                    assert outcome(tifffile.imread, path) == plain
            assert not report.counts["cache hits"]


TIFFS = {
    "rgb": (LARGE, {}),
    "lzw": (LARGE, {"compression": "tiff_lzw", "exif": exif(1)}),
    "16 bits": (Image.fromarray(BANDS[..., 0]), {"compression": "tiff_deflate"}),
    "float": (Image.fromarray(BANDS[..., 0].astype("f4")), {}),
    "palette": (LARGE.quantize(9), {"compression": "tiff_lzw"}),
    "cmyk": (LARGE.convert("CMYK"), {"compression": "tiff_lzw"}),
    "mapped": (GRAY, {}),
    "turned": (LARGE, {"exif": exif(3)}),
    "pages": (LARGE, {"save_all": True, "append_images": [GRAY]}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_pillows_tiff_hits(kind, write, cache, monkeypatch):
    def facts():
        image = Image.open(path)
        pixels = np.asarray(image).tobytes(), image.convert("L").tobytes()
        return (
            image.mode,
            pixels,
            image.info,
            dict(image.getexif()),
            dict(image.tag_v2),
            image.fp is None,
        )

    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)
    path = write(encode(TIFFS[kind][0], "TIFF", **TIFFS[kind][1]), "image.tif")
    plain = facts()
    for hits in (0, kind not in ("mapped", "turned", "pages")):
        with optimized(cache=cache) as report:
            assert facts() == plain
        assert report.counts["cache hits"] == hits


def test_a_tiff_whose_orientation_is_removed_is_not_turned(write, cache):
    path = write(encode(LARGE, "TIFF", exif=exif(3)))
    for _ in range(2):
        with optimized(cache=cache):
            (image := Image.open(path)).getexif().pop(0x0112)
            assert image.tobytes() == LARGE.tobytes()


@pytest.mark.parametrize("limit", ["_MAX_PIXELS", "_MAX_SIDE"])
def test_a_file_beyond_a_limit_is_left_to_the_library(limit, write, monkeypatch):
    monkeypatch.setattr(arrays, limit, 50)
    plain = outcome(imread(), path := write(FILES["420"]))
    with optimized() as report:
        assert outcome(imread(), path) == plain
    assert report.paths["decode", False, "the library decodes a file of this size"] == 1
