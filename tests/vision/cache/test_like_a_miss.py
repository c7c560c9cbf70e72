"""A hit is all that the reader's own call is, and what the program has changed still applies."""

import builtins
import io
import struct
import warnings
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.io import decode_image, image

import prefetch
from tests.support import assert_same
from tests.vision.cache.pipelines import (
    COUNT,
    Files,
    Pair,
    files_in,
    picture,
    read_for_a_patch,
    write_images,
)
from tests.vision.images.support import encode

pytestmark = [
    pytest.mark.usefixtures("settled"),
    pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:cache=.* has no effect"),
]


def pixels(file):
    return np.array(Image.open(file))


def check(folder, load, cache=True, epochs=2):
    """Compare some epochs with the plain loader's, and return the cache's figures."""
    source = DataLoader(Files(folder, load), 4)
    with prefetch.optimize(source, "cpu", cache=cache) as loader:
        for _ in range(epochs):
            assert_same(list(loader), list(source))
        return loader.stats.cache


class Window(io.FileIO):
    """Shows a file from `start` on. Its `name`, `fileno` and `readall` are the whole file's."""

    def __init__(self, path, start):
        super().__init__(path)
        self.start = start
        self.seek(0)

    def seek(self, offset, whence=0):
        return super().seek(offset + self.start * (whence == 0), whence) - self.start

    def tell(self):
        return super().tell() - self.start

    def readall(self):
        return Path(self.name).read_bytes()


@pytest.mark.parametrize("cache", [False, True])
def test_a_file_object_is_not_taken_for_its_file(folder, cache):
    def load(path):
        with io.BufferedReader(Window(pack, 10_000 * files_in(folder).index(path))) as file:
            return pixels(file)

    pack = folder / "pack"
    pack.write_bytes(b"".join(Path(p).read_bytes().ljust(10_000, b"\0") for p in files_in(folder)))
    figures = check(folder, load, cache)
    assert not cache or figures.hits == COUNT


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_truncated_files_that_are_allowed_only_during_a_retry(tmp_path, monkeypatch, suffix):
    def load(path):
        try:
            photo = Image.open(path).convert("RGB")
        except OSError:
            with monkeypatch.context() as lenient:
                lenient.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
                photo = Image.open(path).convert("RGB")
        return v1.ToTensor()(resize(photo))

    folder, resize = write_images(tmp_path / "images", suffix), v1.Resize(32)
    for path in map(Path, files_in(folder)):
        path.write_bytes(path.read_bytes()[:-300])
    with Pair(Files(folder, load)) as pair:
        pair.misses()
        resize.size = 48
        pair.misses()


def corrupt_exif():
    """Its one tag points beyond its end."""
    return b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x010E, 2, 500, 26, 0)


def broken_mpo(jpeg):
    return jpeg[:2] + b"\xff\xe2\x00\x0eMPF\0II*\0\xff\0\0\0" + jpeg[2:]


def broken_animation(png):
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"acTL", bytes(8))
    return png[:33] + chunk.getvalue() + png[33:]


@pytest.mark.parametrize(
    ("content", "load"),
    [
        (encode(picture(0), exif=corrupt_exif()), pixels),
        (broken_mpo(encode(picture(0))), pixels),
        (broken_animation(encode(picture(0), "PNG")), pixels),
        (encode(picture(0)), decode_image),
    ],
    ids=["EXIF", "MPO", "APNG", "torchvision"],
)
def test_each_epoch_has_the_readers_warnings(folder, content, load):
    def warnings_of(loader):
        with warnings.catch_warnings(record=True, action="always") as caught:
            list(loader)
        return {str(each.message) for each in caught}

    for path in files_in(folder):
        Path(path).write_bytes(content)
    source = DataLoader(Files(folder, load), 4)
    if not (expected := warnings_of(source)):
        pytest.skip("this version does not warn")
    with prefetch.optimize(source, "cpu", cache=True) as loader:
        assert [warnings_of(loader), warnings_of(loader)] == [expected] * 2


def test_a_hit_owns_its_memory(folder):
    def load(path):
        array, tensor = cv2.imread(path), decode_image(path)
        array.resize((5, 5), refcheck=False)
        return array, tensor.untyped_storage().resizable()

    assert check(folder, load).hits == 2 * COUNT


def test_peeking_at_a_cached_file_shows_as_much(folder):
    def load(path):
        with open(path, "rb") as file:
            return len(file.peek()), pixels(file)

    assert check(folder, load).hits == COUNT


def blackening(original):
    def method(self, *args):
        result = original(self, *args)
        self.im.paste(0, (0, 0, 9, 9))
        return result

    return method


def drafting(file, filename):
    photo = JpegImagePlugin.JpegImageFile(file, filename)
    photo.draft("L", None)
    return photo


class Gray(ImageFile.PyDecoder):
    def decode(self, buffer):
        self.set_as_raw(b"\x80" * self.state.xsize * self.state.ysize * 3, "RGB")
        return -1, 0


def redirect_open(patch):
    def redirected(file, *args, **kwargs):
        file = file.replace("1.jpg", "0.jpg") if isinstance(file, str) else file
        return original(file, *args, **kwargs)

    original = builtins.open
    patch.setattr(builtins, "open", redirected)


def register_first(patch):
    patch.setitem(Image.OPEN, "MINE", (drafting, lambda prefix: prefix.startswith(b"\xff\xd8")))
    patch.setattr(Image, "ID", ["MINE", *Image.ID])


JPEG, PNG = JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile
CHANGES = {
    "load": ("jpg", lambda p: p.setattr(JPEG, "load", blackening(JPEG.load))),
    "load_end": ("jpg", lambda p: p.setattr(JPEG, "load_end", blackening(JPEG.load_end))),
    "PNG's load_end": ("png", lambda p: p.setattr(PNG, "load_end", blackening(PNG.load_end))),
    "its opener": (
        "jpg",
        lambda p: p.setitem(Image.OPEN, "JPEG", (drafting, Image.OPEN["JPEG"][1])),
    ),
    "an earlier opener": ("jpg", register_first),
    "a decoder": ("jpg", lambda p: p.setitem(Image.DECODERS, "jpeg", Gray)),
    "open": ("jpg", redirect_open),
}


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_pillows_decoding_applies(tmp_path, monkeypatch, name, cache):
    suffix, change = CHANGES[name]
    folder = write_images(tmp_path / "images", suffix)
    check(folder, pixels, cache, epochs=1)
    before = pixels(files_in(folder)[1])
    with monkeypatch.context() as patch:
        change(patch)
        assert not np.array_equal(pixels(files_in(folder)[1]), before)
        check(folder, pixels, cache, epochs=1)
    figures = check(folder, pixels, cache, epochs=1)
    assert not cache or figures.hits == COUNT


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(("suffix", "arguments"), [("png", "BGR"), ("jpg", ("RGB", "RGB"))])
def test_a_change_to_an_images_tile_applies(tmp_path, suffix, arguments, cache):
    def load(path):
        photo = Image.open(path)
        photo.tile = [photo.tile[0]._replace(args=arguments)]
        return np.array(photo)

    folder = write_images(tmp_path / "images", suffix)
    for each in (load, pixels, load):
        check(folder, each, cache, epochs=1)


def test_a_replaced_reader_of_torchvisions_applies(folder, monkeypatch):
    assert check(folder, decode_image).hits == COUNT
    first = torch.from_numpy(np.fromfile(files_in(folder)[0], np.uint8))
    monkeypatch.setattr(image, "read_file", lambda path: first)
    check(folder, decode_image, epochs=1)


@pytest.mark.skipif(not psutil.LINUX, reason="counts the bytes that the process reads")
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_patch_of_a_large_image_reads_little(tmp_path, mode):
    (tmp_path / "class").mkdir()
    picture(0, (1000, 2000)).convert(mode).save(tmp_path / "class/0.bmp")
    read, figures = read_for_a_patch(tmp_path, cache=True)
    assert read < 500_000
    assert figures.hits == (2 if mode == "RGB" else 0)  # Pillow maps a gray file.
