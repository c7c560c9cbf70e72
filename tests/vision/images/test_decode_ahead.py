"""The pool decodes files ahead for code that wants all their pixels, and never changes a value."""

import threading
import time

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.io import decode_image

from prefetch import optimize
from prefetch.vision.formats.jpeg import Jpeg
from prefetch.vision.read import decode_ahead
from tests.vision.images.support import encode, opencv, photo

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

COUNT, SIZE = 48, (120, 90)
READERS = {
    "imread": lambda path: opencv().imread(path),
    "imdecode": lambda path: opencv().imdecode(np.fromfile(path, np.uint8), 1),
    "decode_image": lambda path: decode_image(path).numpy(),
    "Pillow": lambda path: np.array(Image.open(path)),
}


class Files:
    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        time.sleep(0.003)  # which lets the pool get ahead
        return self.read(self.paths[index])


@pytest.fixture
def paths(write):
    opencv()  # A library is patched from the batch after its import.
    return [write(encode(photo(*SIZE, seed)), f"{seed}.jpg") for seed in range(COUNT)]


@pytest.fixture
def on_pool(monkeypatch):
    """Whether each decoding of a dataset's file ran on the pool."""

    def decode(self, box, scale):
        if self.size == SIZE:
            seen.append(threading.current_thread().name.startswith("prefetch-images"))
        return original(self, box, scale)

    seen, original = [], Jpeg.decode
    monkeypatch.setattr(Jpeg, "decode", decode)
    return seen


def check(dataset):
    """Returns what `stats` says of the threads."""
    plain = DataLoader(dataset, 16, collate_fn=list)
    with optimize(plain, "cpu", threads=2) as ours:
        for found, expected in zip(list(ours), list(plain), strict=True):
            assert all(map(np.array_equal, found, expected))
        return ours.stats.paths["threads"]


@pytest.mark.parametrize("name", READERS)
def test_the_pool_decodes_each_file_once(name, paths, on_pool):
    state = check(Files(paths, READERS[name]))
    assert len(on_pool) == COUNT and sum(on_pool) > COUNT / 2
    assert f"for {sum(on_pool) / COUNT:.0%} of the images" in state


@pytest.mark.parametrize("name", READERS)
def test_a_file_that_is_rewritten_meanwhile_gives_its_new_pixels(name, paths, on_pool):
    old, new = (encode(photo(*SIZE, seed)).ljust(20_000, b"\0") for seed in (100, 101))

    def read(path):
        for data in (new, old):
            with open(path, "wb") as file:
                file.write(data)
            if data is new:
                pixels = READERS[name](path)
        return pixels

    for path in paths:
        read(path)
    check(Files(paths, read))
    assert any(on_pool)


def test_other_flags_give_their_own_result_and_end_the_guessing(paths, on_pool):
    flags = {path: (1, 256)[number % 2] for number, path in enumerate(paths)}
    check(Files(paths, lambda path: opencv().imread(path, flags[path])))
    assert any(on_pool)
    flags = dict(zip(paths, [1, 3, 5, 7, 129, 131, 133, 135] * 6, strict=True))
    del on_pool[:]
    assert decode_ahead.WASTEFUL in check(
        Files(paths, lambda path: opencv().imread(path, flags[path]))
    )
    assert len(on_pool) < COUNT + 16


def test_a_bad_file_fails_at_its_own_call(paths, write):
    write(b"", "0.jpg"), write(b"\xff\xd8\xff broken", "7.jpg")
    check(Files(paths, lambda path: np.array(opencv().imread(path) is None)))


def test_large_files_are_not_held(paths, on_pool, monkeypatch):
    monkeypatch.setattr(decode_ahead, "MAX_HELD_BYTES", 3 * SIZE[0] * SIZE[1])
    check(Files(paths, READERS["imread"]))
    assert sum(on_pool) <= 1  # before its size was known
