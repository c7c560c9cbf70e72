"""What each reader stores in the cache, and that a hit is what the reader would give."""

import os

import cv2
import numpy as np
import psutil
import pytest
import torch
import torchvision.transforms as T
from PIL import Image
from torchvision.datasets.folder import pil_loader
from torchvision.io import ImageReadMode, decode_image, decode_jpeg, read_file, read_image
from torchvision.transforms import v2

from prefetch.vision.cache import EncodedFile, origin
from tests.vision.images.support import encode, odd_files, optimized, photo

FILES = odd_files()
READERS = {
    "imread": lambda path: cv2.imread(path),
    "imread unchanged": lambda path: cv2.imread(path, flags=cv2.IMREAD_UNCHANGED),
    "imdecode": lambda path: cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE),
    "read_image": read_image,
    "decode_image": lambda path: decode_image(path, "RGB", apply_exif_orientation=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def test_array_readers_give_their_own_pixels_which_may_be_edited(write, cache):
    for name in ("420", "gray", "exif-6", "png-alpha", "png-16-bits", "webp"):
        path = write(FILES[name], name)
        for reader in READERS.values():
            plain = np.asarray(reader(path))
            for hits in (0, 1, 1):
                with optimized(cache=cache) as report:
                    image = reader(path)
                ours = np.asarray(image)
                assert type(image) is type(reader(path))
                assert ours.dtype == plain.dtype and np.array_equal(ours, plain)
                assert ours.strides[1:] == plain.strides[1:]
                assert report.counts["cache hits"] == hits
                ours[:] = 0


def test_array_readers_fail_as_they_do_without_the_cache(write, tmp_path, cache):
    path = write(FILES["420"][:300], "broken.jpg")
    for _ in range(2):
        with optimized(cache=cache) as report:
            assert cv2.imread(path) is None
            assert cv2.imread(str(tmp_path / "missing.jpg")) is None
            assert READERS["imdecode"](path) is None
            with pytest.raises(RuntimeError, match=r"broken\.jpg"):
                decode_jpeg(read_file(path), ImageReadMode.RGB)
        assert not report.counts["cache hits"]


@pytest.mark.parametrize(
    ("steps", "stores_result"),
    [
        ([T.Resize(40), T.CenterCrop(32)], True),
        ([v2.Resize(40), v2.RandomCrop(20)], True),
        ([v2.RandomResize(20, 60), v2.CenterCrop(20)], False),
        ([T.RandomResizedCrop(32)], False),
        ([T.Resize(700)], False),
    ],
)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_hit_does_not_read_the_file(steps, stores_result, format, write, cache, monkeypatch):
    monkeypatch.setattr(origin, "SETTLED_NS", -1)
    path = write(encode(photo(300, 200), format))
    torch.manual_seed(0)
    with optimized(cache=cache) as report:
        np.asarray(T.Compose(steps)(pil_loader(path)))
        monkeypatch.setattr(EncodedFile, "data", property(lambda _: pytest.fail("read the file")))
        for _ in range(3):
            np.asarray(T.Compose(steps)(pil_loader(path)))
    assert (report.counts["cache misses"], report.counts["cache hits"]) == (1, 3)
    assert (cache.figures({}).size < 300 * 200) == stores_result


@pytest.mark.skipif(os.name != "posix", reason="counts file descriptors")
def test_images_that_a_dataset_keeps_do_not_use_up_the_descriptors(write, cache, monkeypatch):
    monkeypatch.setattr(origin, "SETTLED_NS", -1)
    path, before = write(FILES["420"]), psutil.Process().num_fds()
    with optimized(cache=cache):
        np.asarray(Image.open(path))
        kept = [Image.open(path).convert("RGB") for _ in range(300)]
    assert psutil.Process().num_fds() < before + 80
    assert kept[0].info == kept[-1].info == Image.open(path).info
