"""Each kind of file gives what Pillow gives: its pixels, or its error at the same line."""

import io
import os
import pickle
import random
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import Image, ImageEnhance, ImageFile, ImageOps
from torchvision.datasets.folder import pil_loader
from torchvision.io import read_file, write_file

from prefetch.vision.cache import origin, pillow_state
from prefetch.vision.cache.file import CachedFile, Decoding
from prefetch.vision.cache.notes import Notes
from prefetch.vision.formats import jpeg
from prefetch.vision.session import Session
from tests.vision.cache.pipelines import load
from tests.vision.images.support import (
    FIDELITIES,
    assert_same,
    difference,
    encode,
    is_lazy,
    odd_files,
    optimized,
    photo,
)

pytestmark = pytest.mark.usefixtures("settled")

FILES = odd_files()
PIPELINES = (
    T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip()]),
    T.Compose([T.Resize((30, 28)), T.CenterCrop(20)]),
    T.Compose([T.Resize((40, 40)), T.RandomCrop(20)]),
    T.CenterCrop(128),
)


def uses_of(path):
    torch.manual_seed(0)
    with open(path, "rb") as file:
        stream = io.BytesIO(file.read())
    return [
        *(pipeline(pil_loader(path)) for pipeline in PIPELINES),
        *(pipeline(ImageOps.exif_transpose(Image.open(path))) for pipeline in PIPELINES),
        Image.open(stream),
        Image.open(path).convert("RGBA"),
        Image.open(path).resize((11, 9), Image.NEAREST),
    ]


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_pillows_pixels(name, write, any_cache):
    path = write(FILES[name])
    plain = uses_of(path)
    for _ in range(2):
        with optimized("exact", any_cache) as report:
            for ours, expected in zip(uses_of(path), plain, strict=True):
                assert_same(ours, expected)
    assert bool(report.counts["cache hits"]) == (any_cache is not None and name != "gif")


@pytest.mark.parametrize("fidelity", FIDELITIES[1:])
def test_the_cache_changes_no_pixel(fidelity, write, cache):
    for name, data in FILES.items():
        path = write(data, name)
        results = []
        for each in (None, cache, cache, cache):
            with optimized(fidelity, each) as report:
                results.append([np.asarray(image) for image in uses_of(path)])
        for uncached, *cached in zip(*results, strict=True):
            assert all(np.array_equal(uncached, pixels) for pixels in cached), name
        assert not report.counts["cache misses"], name
        assert bool(report.counts["cache hits"]) == (name != "gif"), name


@pytest.mark.parametrize("name", ["444", "422", "420", "gray", "restart-rows", "restart-blocks"])
def test_a_crop_at_any_row_has_pillows_pixels(name):
    pytest.importorskip("simplejpeg")
    plain = np.asarray(Image.open(io.BytesIO(FILES[name])))
    with optimized():
        for top in range(len(plain)):
            image = Image.open(io.BytesIO(FILES[name]))
            image.load()
            assert is_lazy(image)
            assert not difference(image.crop((0, top, 97, top + 1)), plain[top : top + 1]).any()


def outcome(file):
    """The pixels, or the line that failed and how. The crop leaves most rows undecoded."""
    line = "open"
    try:
        image = Image.open(file)
        line = "convert"
        image = image.convert("RGB")
    except Exception as error:
        return line, type(error)
    return image.crop((0, image.height // 3, image.width, image.height // 2 + 1)).tobytes()


def damaged(data, generator):
    data = bytearray(data)
    header = data.index(b"\xff\xda") + 14
    for _ in range(generator.choice((1, 1, 2, 5))):
        at = generator.randrange(min(len(data), generator.choice((header, len(data)))))
        marker = bytes((0xFF, generator.choice((0, 1, 0xFF, *range(0xC0, 0xE3), 0xED, 0xEE))))
        new = generator.choice((generator.randbytes(1), bytes((generator.randrange(5),)), marker))
        match generator.randrange(8):
            case 0:
                data[at:at] = new
            case 1:
                del data[at + 1 : at + generator.choice((2, 9, 200, len(data)))]
            case _:
                data[at : at + len(new)] = new
    return bytes(data)


@pytest.mark.parametrize(
    "name", ["420", "444", "gray", "progressive", "restart-rows", "exif-6", "mpo"]
)
def test_fuzzed_files_decode_or_fail_as_in_pillow(name, monkeypatch):
    pytest.importorskip("simplejpeg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    generator = random.Random(name)
    files = [damaged(FILES[name], generator) for _ in range(int(os.getenv("PREFETCH_FUZZ", 400)))]
    with warnings.catch_warnings(action="ignore"):
        plain = [outcome(io.BytesIO(data)) for data in files]
        with optimized() as report:
            ours = [outcome(io.BytesIO(data)) for data in files]
    assert [index for index in range(len(files)) if ours[index] != plain[index]] == []
    assert (
        report.paths["decode", True, jpeg.BY_KERNEL] + report.paths["decode", True, jpeg.BY_LIBRARY]
        > len(files) / 20
    )
    assert sum(isinstance(result, tuple) for result in plain) > len(files) / 20


@pytest.mark.parametrize(
    ("name", "kept"),
    [("420", 0), *product(["420", "progressive", "cmyk", "png", "webp"], [0.02, 0.9])],
)
def test_a_truncated_file_raises_at_the_same_line_with_its_name(name, kept, write, any_cache):
    path = write(FILES[name][: int(kept * len(FILES[name]))], "broken.jpg")
    plain = outcome(path)
    for _ in range(2):
        with optimized(cache=any_cache):
            assert outcome(path) == plain
            with pytest.raises(plain[1], match=r"broken\.jpg"):
                pil_loader(path)


@pytest.mark.parametrize(
    "step",
    [
        T.RandomResizedCrop(8),
        T.RandomHorizontalFlip(),
        T.RandomGrayscale(0.5),
        T.ColorJitter(0.4, 0.4, 0.4, 0.1),
        lambda image: ImageEnhance.Brightness(image).enhance(torch.rand(()).item()),
    ],
)
def test_a_bad_file_raises_after_the_same_draws(step):
    def errors_and_draws():
        torch.manual_seed(0)
        errors = 0
        for _ in range(6):
            try:
                step(Image.open(io.BytesIO(FILES["420"][:-400])))
            except OSError:
                errors += 1
        return errors, torch.rand(())

    with optimized():
        ours = errors_and_draws()
    assert ours == errors_and_draws() and ours[0]


def test_a_missing_file_and_a_folder_raise_as_in_pillow(tmp_path, any_cache):
    for path in (tmp_path / "missing.jpg", tmp_path):
        plain = outcome(path)
        with optimized(cache=any_cache):
            assert outcome(path) == plain


@pytest.mark.parametrize("name", ["420", "png"])
def test_truncated_files_load_only_while_pillow_allows_it(name, write, any_cache, monkeypatch):
    path = write(FILES[name][:-400])
    for allowed in (True, True, False):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", allowed)
        plain = outcome(path)
        assert isinstance(plain, bytes) == allowed
        with optimized(cache=any_cache):
            assert outcome(path) == plain


def test_a_header_that_claims_a_huge_image_is_refused(write, any_cache):
    data = bytearray(FILES["420"])
    size = data.index(b"\xff\xc0") + 5
    data[size : size + 4] = (60_000).to_bytes(2) * 2
    with optimized(cache=any_cache), pytest.raises(Image.DecompressionBombError, match="huge"):
        Image.open(write(data, "huge.jpg"))


def test_the_limit_on_pixels_holds_for_cached_files_and_crops(write, cache, monkeypatch):
    path = write(FILES["420"])
    with optimized(cache=cache):
        np.asarray(Image.open(path))
        with pytest.raises(Image.DecompressionBombError):
            Image.open(path).crop((0, 0, 60_000, 60_000))
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
        with pytest.warns(Image.DecompressionBombWarning):
            Image.open(path)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
        with pytest.raises(Image.DecompressionBombError):
            Image.open(path)


def test_a_stream_that_cannot_seek_is_read_once(any_cache):
    data = encode(photo(20, 20))
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    with open(reader, "rb") as stream, optimized(cache=any_cache):
        image = Image.open(stream).convert("RGB")
    assert_same(image, Image.open(io.BytesIO(data)).convert("RGB"))


def past_python(path, data):
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    os.write(descriptor, data)
    os.close(descriptor)


def warm(path, step, session):
    for _ in range(2):
        with optimized(session=session):
            np.asarray(step(pil_loader(path)))


CHANGES = {
    "replaced": lambda path, other: os.replace(other, path),
    "overwritten": lambda path, other: Path(path).write_bytes(Path(other).read_bytes()),
    "renamed": lambda path, other: os.rename(path, other),
    "removed": lambda path, other: os.remove(path),
    "unlinked": lambda path, other: Path(path).unlink(),
    "cut short": lambda path, other: os.truncate(path, 10),
    "by a command": lambda path, other: subprocess.run(["cp", other, path], check=True),
    "by torchvision": lambda path, other: write_file(path, read_file(other)),
}


@pytest.mark.parametrize(
    ("name", "change"), [*product(["profile"], CHANGES), ("png", "overwritten"), ("png", "removed")]
)
@pytest.mark.parametrize("step", [T.RandomCrop(20), T.Resize(20)], ids=["whole", "resized"])
def test_a_file_may_change_once_it_is_converted(name, step, change, write, any_cache):
    path, other = write(FILES[name]), write(FILES["gray"], "other.jpg")
    session = Session(cache=any_cache)
    plain = pil_loader(path)
    warm(path, step, session)
    with optimized(session=session):
        image = pil_loader(path)
        assert is_lazy(image) or any_cache is None
        CHANGES[change](path, other)
        assert_same(image, plain)


def test_the_open_file_of_a_cached_image_reads_as_any_other(write, cache):
    path, session = write(data := FILES["420"]), Session(cache=cache)
    warm(path, T.Resize(20), session)
    with ExitStack() as files:
        with optimized(session=session):
            early = files.enter_context(open(path, "rb"))
            kept = files.enter_context(open(path, "rb"))
            assert (type(early), early.name, early.mode) == (io.BufferedReader, path, "rb")
            assert (early.read(3), early.seek(-2, 2), early.tell()) == (
                data[:3],
                *[len(data) - 2] * 2,
            )
            assert np.fromfile(path, np.uint8).tobytes() == data
        os.rename(path, f"{path}.old")
        assert kept.read() == data
        os.rename(f"{path}.old", path)
        warm(path, T.Resize(20), session)
        with optimized(session=session), open(path, "rb") as removed:
            os.remove(path)
            assert removed.read() == data


def test_what_a_program_adds_to_an_opened_image_is_not_cached(write, cache):
    path, plain = write(FILES["profile"]), Image.open(io.BytesIO(FILES["profile"]))
    plain.load()
    with optimized(cache=cache):
        image = Image.open(path)
        image.info["mine"] = 1
        np.asarray(image)
    with optimized(cache=cache) as report:
        assert_same(Image.open(path), plain)
    assert report.counts["cache hits"] == 1


def test_a_cached_header_is_not_used_for_another_file(write, cache):
    path, session = write(FILES["420"]), Session(cache=cache)
    warm(path, T.Resize(20), session)
    with optimized(session=session), Image.open(path) as image:
        past_python(path, FILES["444"])
        image.draft("RGB", (20, 20))
        with pytest.raises(OSError, match="has changed since its image was opened"):
            image.load()


def test_a_cached_header_does_not_get_the_pixels_of_a_newer_file(write, cache):
    path, session = write(encode(photo(40, 30))), Session(cache=cache)
    warm(path, T.RandomCrop(20), session)
    with optimized(session=session):
        image = pil_loader(path)
        past_python(path, encode(photo(30, 40)))
        warm(path, T.RandomCrop(20), Session(cache=cache))  # as another worker may
        with pytest.raises(OSError, match="overwritten after its image was loaded"):
            image.tobytes()
        del image


@pytest.mark.skipif(os.name != "posix", reason="makes links")
def test_a_link_that_moves_during_a_read_leaves_no_stale_entry(write, tmp_path, cache):
    def link_to(name):
        link.unlink(missing_ok=True)
        link.symlink_to(name)

    link, old, new = tmp_path / "link", write(b"old", "old"), write(b"new", "new")
    link_to(old)
    file = origin.EncodedFile(link)
    link_to(new)
    cache.save(file, "bytes", np.frombuffer(file.data, np.uint8))
    link_to(old)
    assert load(cache, origin.EncodedFile(link), "bytes") is None


def test_a_file_that_is_slow_to_read_holds_up_no_other(cache):
    """Before Python 3.12, all objects share the lock of a `functools.cached_property`.

    A child that was forked meanwhile would wait for it for ever.
    """

    def source(file):
        return CachedFile(
            file, Decoding(bytes, ""), session.files.policy, "", Notes((1, 1), "L", False)
        )

    class Slow(origin.Origin):
        @property
        def data(self):
            return other.submit(lambda: source(origin.Encoded(b"quick")).data).result(10)

    with ThreadPoolExecutor() as other, optimized(session=(session := Session(cache=cache))):
        assert source(Slow()).data == b"quick"


def test_only_a_loader_that_has_needed_no_file_leaves_one_unread(write, cache):
    def load_and_overwrite(session):
        with optimized(session=session):
            image = pil_loader(path)
            past_python(path, FILES["gray"])
            return image.tobytes()

    path, session = write(FILES["420"]), Session(cache=cache)
    plain = pil_loader(path).tobytes()
    warm(path, T.Resize(20), session)
    assert load_and_overwrite(Session(cache=cache)) == plain
    warm(path := write(FILES["444"], "other.jpg"), T.Resize(20), session)
    with pytest.raises(OSError, match="overwritten after its image was loaded"):
        load_and_overwrite(session)


@pytest.mark.parametrize("step", [T.RandomCrop(20), T.Resize(20)], ids=["whole", "resized"])
def test_an_image_may_be_saved_over_its_own_file(step, write, any_cache):
    path, session = write(FILES["420"]), Session(cache=any_cache)
    expected = encode(pil_loader(path))
    warm(path, step, session)
    with optimized(session=session):
        pil_loader(path).save(path)
    assert Path(path).read_bytes() == expected


def test_opencv_may_write_over_a_file_that_was_left_unread(write, cache):
    cv2 = pytest.importorskip("cv2")
    path, session = write(FILES["420"]), Session(cache=cache)
    plain = pil_loader(path).tobytes()
    warm(path, T.Resize(20), session)
    with optimized(session=session):
        image = pil_loader(path)
        assert cv2.imwrite(str(path), np.asarray(photo(seed=1)))
        assert image.tobytes() == plain


def test_a_cached_state_may_hold_only_plain_data():
    with pytest.raises(pickle.UnpicklingError, match="PurePosixPath is not plain data"):
        pillow_state.loads(pillow_state.dumps({"info": PurePosixPath("a")}))


def test_a_wrapper_of_open_keeps_the_speed_ups(write, any_cache, monkeypatch):
    """As `import ultralytics` installs one."""
    path, pillows = write(FILES["420"]), Image.open
    monkeypatch.setattr(Image, "open", lambda *args, **kwargs: pillows(*args, **kwargs))
    for _ in range(2):
        with optimized(cache=any_cache) as report:
            image = pil_loader(path)
            assert is_lazy(image) or (jpeg.library.simplejpeg is None and any_cache is None)
        assert_same(image, pil_loader(path))
    assert report.counts["cache hits"] == (any_cache is not None)


def test_damaged_notes_are_not_used(write, cache, tmp_path):
    """`Image.open` reads them without the pixels."""
    path = write(encode(photo(), comment="right"))
    warm(path, T.RandomCrop(20), Session(cache=cache))
    (entry,) = tmp_path.rglob("*.pixels")
    content = entry.read_bytes()
    assert b"right" in content
    entry.write_bytes(content.replace(b"right", b"wrong"))
    with optimized(cache=cache):
        assert Image.open(path).info["comment"] == b"right"


def test_a_pillow_with_another_jpeg_library_decodes_by_itself(write, monkeypatch):
    pytest.importorskip("simplejpeg")
    monkeypatch.setattr(jpeg.library, "_IS_PILLOWS_LIBRARY", False)
    with optimized() as report:
        assert not is_lazy(pil_loader(write(FILES["420"])))
    assert report.paths["decode", False, "this Pillow was built without libjpeg-turbo"]


def test_without_simplejpeg_pillow_decodes(write, any_cache, monkeypatch):
    monkeypatch.setattr(jpeg.library, "simplejpeg", None)
    path = write(FILES["420"])
    with optimized(cache=any_cache) as report:
        ours = uses_of(path)
    for image, expected in zip(ours, uses_of(path), strict=True):
        assert_same(image, expected)
    assert report.paths["decode", False, "simplejpeg is not installed, so Pillow decodes"]
