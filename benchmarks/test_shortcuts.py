"""Programs in which a shortcut could cost more than it saves, and our Python calls for an image."""

import os
import sys
from collections import Counter, deque

import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

import prefetch
from benchmarks.photos import TO_FLOATS, TRANSFORMS, epoch, photo_folder, source, spread
from prefetch import enable, optimize
from prefetch.vision.patches import uint8

PACKAGE = os.path.dirname(prefetch.__file__)


def large_photo(size):
    path, _ = ImageFolder(photo_folder()[0]).samples[0]
    return Image.open(path).convert("RGB").resize(size)


def patches_of_a_kept_image(folder):
    kept = large_photo((3000, 2000))

    def sample(index):
        left, top = 11 * index, 7 * index
        return functional.to_tensor(kept.resize((64, 64), box=(left, top, left + 80, top + 80)))

    return sample, 256


def crops_of_a_padded_photo(folder):
    large_photo((2000, 1500)).save(path := folder / "large.jpg")
    crop = v1.Compose([v1.RandomCrop(32), *TO_FLOATS])

    def sample(index):
        padded = functional.pad(Image.open(path).convert("RGB"), 16)
        return torch.stack([crop(padded) for _ in range(256)])

    return sample, 4


def a_turned_photo(folder):
    (tags := Image.Exif())[0x0112] = 6  # the orientation
    large_photo((4000, 3000)).save(path := folder / "turned.jpg", exif=tags)
    shrink = v1.Compose([v1.Resize(256), *TO_FLOATS])
    return lambda index: shrink(ImageOps.exif_transpose(Image.open(path))), 4


class Samples:
    def __init__(self, sample, length):
        self.sample, self.length = sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


@pytest.mark.parametrize(
    "program", [patches_of_a_kept_image, crops_of_a_padded_photo, a_turned_photo]
)
def test_never_much_slower(race, tmp_path, program):
    """On one thread, so the time is the CPU's."""
    plain = DataLoader(Samples(*program(tmp_path)), 32)
    with optimize(plain, "cpu", threads=1) as ours:
        seconds = race(lambda: deque(ours, maxlen=0), plain=lambda: deque(plain, maxlen=0))
    name = program.__name__.replace("_", " ").capitalize()
    race.report(f"{name}: time over plain", seconds["ours"] / seconds["plain"], at_most=1.3)


@pytest.mark.parametrize("is_dataset_new", [False, True])
def test_a_loader_for_each_step(race, is_dataset_new):
    kept, steps = TensorDataset(torch.zeros(8, 4)), 200

    def loop():
        for _ in range(steps):
            dataset = TensorDataset(*kept.tensors) if is_dataset_new else kept
            deque(DataLoader(dataset, 8), maxlen=0)

    def enabled():
        with enable():
            loop()

    seconds = race(enabled, plain=loop)
    name = (
        f"A loader of one batch at each step, over {'a new' if is_dataset_new else 'one'} dataset"
    )
    more = 1000 * (seconds["ours"] - seconds["plain"]) / steps
    race.report(f"{name}: ms more under enable", more, at_most=0.2)


@pytest.mark.parametrize(
    ("work", "cache", "target"), [("training", False, 120), ("validation", True, 110)]
)
def test_python_calls(race, work, cache, target):
    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls[frame.f_code.co_filename, frame.f_code.co_qualname] += 1

    dataset, calls = spread(ImageFolder(photo_folder()[0], TRANSFORMS[work]), 512), Counter()
    with optimize(DataLoader(dataset, 32), "cpu", threads=1, cache=cache) as ours:
        race(lambda: deque(ours, maxlen=0), rounds=1)
        sys.setprofile(count)
        try:
            deque(ours, maxlen=0)
        finally:
            sys.setprofile(None)
    files = Counter()
    for (file, _), number in calls.items():
        files[file] += number / len(dataset)
    name = f"Python calls for each image, {work}{', from the cache' if cache else ''}"
    race.report(name, files.total(), at_most=target)
    # The other files run once for each batch.
    used = sum(number > 0.5 for number in files.values())
    race.report(f"{name}: files", used, at_most=None if cache else 18)


def test_the_jitter_of_uint8_tensors_earns_its_code(race, monkeypatch):
    def loader():
        steps = v2.ToImage(), v2.RandomResizedCrop(224), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)
        dataset = spread(ImageFolder(photo_folder()[0], v2.Compose(steps)), 256)
        next(iter(started := optimize(source(dataset), "cpu")))  # Its workers keep the patches.
        return started

    with loader() as ours:
        monkeypatch.setattr(uint8, "_by_kernel", lambda *_: "it is taken out")
        with loader() as without:
            seconds = race(lambda: epoch(ours), without=lambda: epoch(without), rounds=3)
    gain = seconds["without"] / seconds["ours"]
    race.report("ColorJitter on uint8 tensors: x the speed without its kernels", gain, at_least=1.1)
