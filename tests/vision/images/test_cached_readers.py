"""What Pillow stores in the cache, and that a hit is what Pillow would give."""

import os
import sys
import time
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
import torchvision.transforms as T
from PIL import Image, ImageOps
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

from prefetch.vision.cache import EncodedFile, pillow_state
from prefetch.vision.session import Session
from tests.vision.images.support import encode, exif, odd_files, optimized, photo

pytestmark = [pytest.mark.usefixtures("settled"), pytest.mark.filterwarnings("ignore:.*deprecated")]

FILES = odd_files()


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.parametrize(
    ("steps", "stores_result"),
    [
        ([T.Resize(40), T.CenterCrop(32)], True),
        ([ImageOps.exif_transpose, T.Resize(40), T.ColorJitter(0.4, 0.4, 0.4, 0.1)], True),
        ([lambda image: image.resize((30, 30))], True),
        ([v2.Resize(40), v2.RandomCrop(20)], True),
        ([v2.RandomResize(20, 60), v2.CenterCrop(20)], False),
        ([T.RandomResizedCrop(32), T.ColorJitter(0.4, 0.4, 0.4, 0.1)], False),
        ([ImageOps.exif_transpose], False),
        ([T.Resize(700)], False),
    ],
)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_hit_reads_none_of_the_file(steps, stores_result, format, write, cache, monkeypatch):
    data = encode(photo(300, 200), format, exif=exif(3))
    paths = [write(data, f"{number}.jpg") for number in range(6)]
    session = Session(cache=cache)

    def epoch():
        torch.manual_seed(0)
        return [np.asarray(T.Compose(steps)(pil_loader(path))) for path in paths]

    with optimized(session=session):
        session.files.begin_batch(paths, range(6))  # A dataset of unknown size would be packed.
        epoch()
    monkeypatch.setattr(EncodedFile, "data", property(lambda _: pytest.fail("read the file")))
    with monkeypatch.context() as patch, optimized(session=session) as report:
        patch.setattr(EncodedFile, "detach", lambda _: pytest.fail("read the header"))
        ours = epoch()
    assert np.array_equal(np.concatenate(ours, None), np.concatenate(epoch(), None))
    assert (report.counts["cache misses"], report.counts["cache hits"]) == (6, 6)
    assert (cache.figures({}).size < 6 * 300 * 200) == stores_result


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes that the process reads")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_asking_for_the_size_reads_only_a_header(format, write, any_cache):
    path = write(encode(photo(900, 700), format))
    for _ in range(2):
        with optimized(cache=any_cache) as report:
            before = bytes_read()
            assert Image.open(path).size == (900, 700)
            assert bytes_read() - before < 20_000 and not report.counts
            np.asarray(Image.open(path))


@pytest.mark.parametrize("name", ["420", "profile", "exif-6", "mpo", "png-palette-alpha", "bmp"])
def test_a_hit_opens_with_pillows_attributes(name, write, cache):
    def attributes(image):
        skipped = ("fp", "_fp", "png", "palette", "_exif", "mpinfo")
        return type(image), {k: repr(v) for k, v in vars(image).items() if k not in skipped}

    path = write(FILES[name])
    with optimized(cache=cache):
        np.asarray(Image.open(path))
    with Image.open(path) as plain, optimized(cache=cache), Image.open(path) as hit:
        assert hit.fp.raw.is_header_known and attributes(hit) == attributes(plain)


def test_asking_for_the_size_alone_costs_one_lookup_and_keeps_no_header(write, cache, monkeypatch):
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", 10**12)
    path = write(encode(photo(90, 70)))
    monkeypatch.setattr(cache, "peek", lookup := Mock(wraps=cache.peek))
    monkeypatch.setattr(pillow_state, "opened_state", lambda _: pytest.fail("kept the header"))
    with optimized(cache=cache):
        assert Image.open(path).size == (90, 70)
    assert lookup.call_count == 1


def test_a_file_that_has_just_missed_hits_once_it_is_stored(write, cache, monkeypatch):
    path, session = write(encode(photo(90, 70))), Session(cache=cache)
    with optimized(session=session):
        wanted = np.asarray(Image.open(path))
    monkeypatch.setattr(EncodedFile, "detach", lambda _: pytest.fail("read the header"))
    with optimized(session=session):
        assert np.array_equal(pil_loader(path), wanted)


@pytest.mark.parametrize("meanwhile", ["opens another file", "rewrites the file"])
def test_a_hit_has_the_header_of_the_file_that_was_loaded(meanwhile, write, cache, monkeypatch):
    first, old, new = (encode(photo(90, 70), comment=text) for text in ("first", "old", "new"))
    first, path, other = write(first, "first"), write(old), write(new, "other")
    with optimized(cache=cache):
        np.asarray(Image.open(first))
        image = Image.open(path)
        if meanwhile == "opens another file":
            Image.open(other).close()
        else:
            time.sleep(0.05)  # for the file system's clock to tick
            write(new)
        np.asarray(image)
    wanted = Image.open(path).info
    monkeypatch.setattr(EncodedFile, "detach", lambda _: pytest.fail("read the header"))
    with optimized(cache=cache):
        assert Image.open(path).info == wanted


@pytest.mark.parametrize("has_settled", [False, True])
def test_a_png_is_decoded_once(write, any_cache, monkeypatch, has_settled):
    """It makes the calls that imageio does."""
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1 if has_settled else 10**12)
    path = write(FILES["png"])
    monkeypatch.setattr(Image.core, "zip_decoder", decoders := Mock(wraps=Image.core.zip_decoder))
    for expected in (1, 1 if any_cache else 2):
        with optimized(cache=any_cache), open(path, "rb") as file:
            image = Image.open(file)
            image.seek(0)
            np.asarray(image), image.getexif(), image.info, image.text, image.n_frames
        assert decoders.call_count == expected


@pytest.mark.skipif(os.name != "posix", reason="counts file descriptors")
def test_images_that_a_dataset_keeps_do_not_use_up_the_descriptors(write, cache):
    path, before = write(FILES["420"]), psutil.Process().num_fds()
    with optimized(cache=cache):
        np.asarray(Image.open(path))
        kept = [Image.open(path).convert("RGB") for _ in range(300)]
    assert psutil.Process().num_fds() < before + 80
    assert kept[0].info == kept[-1].info == Image.open(path).info
