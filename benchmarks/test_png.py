"""`optimize` on large PNG files, which are mosaics of the photos that photos.py finds."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F

from benchmarks.photos import MEAN, STD, epoch, photo_folder, source
from prefetch import optimize

FILES, SAMPLES, BATCH, ROUNDS = 8, 96, 8, 3
IGNORED = 255


def draw(count):
    return torch.randint(count, ()).item()


class Files(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return SAMPLES

    def open(self, name, index):
        return Image.open(self.folder / f"{name}-{index % FILES}.png")


class Segmentation(Files):
    """The steps of torchvision's reference script for segmentation, at Cityscapes' size."""

    CROP = 768

    @staticmethod
    def write(folder, number, tiles):
        image = mosaic((2048, 1024), tiles)
        smooth = image.resize((256, 128)).filter(ImageFilter.GaussianBlur(3)).resize(image.size)
        classes = np.asarray(smooth.quantize(20, Image.Quantize.FASTOCTREE))
        image.save(folder / f"image-{number}.png")
        Image.fromarray(classes).save(folder / f"mask-{number}.png")

    def __getitem__(self, index):
        image, mask = self.open("image", index).convert("RGB"), self.open("mask", index)
        side = image.height // 2 + draw(image.height * 3 // 2 + 1)
        image, mask = F.resize(image, side), F.resize(mask, side, v1.InterpolationMode.NEAREST)
        if draw(2):
            image, mask = F.hflip(image), F.hflip(mask)
        if side < self.CROP:
            margins = [0, 0, 0, self.CROP - side]
            image, mask = F.pad(image, margins), F.pad(mask, margins, IGNORED)
        box = v1.RandomCrop.get_params(image, (self.CROP, self.CROP))
        image, mask = F.crop(image, *box), F.crop(mask, *box)
        labels = torch.as_tensor(np.array(mask), dtype=torch.int64)
        return F.normalize(F.to_tensor(image), MEAN, STD), labels


class SuperResolution(Files):
    """A patch of an image of DIV2K's size, and the same part of its smaller copy."""

    PATCH, SCALE = 256, 4

    @classmethod
    def write(cls, folder, number, tiles):
        image = mosaic((2040, 1356), tiles)
        image.save(folder / f"large-{number}.png")
        small = image.resize([side // cls.SCALE for side in image.size])
        small.save(folder / f"small-{number}.png")

    def __getitem__(self, index):
        small, large = (self.open(name, index).convert("RGB") for name in ("small", "large"))
        box = v1.RandomCrop.get_params(small, (self.PATCH // self.SCALE,) * 2)
        small, large = F.crop(small, *box), F.crop(large, *(self.SCALE * edge for edge in box))
        if draw(2):
            small, large = F.hflip(small), F.hflip(large)
        return F.to_tensor(small), F.to_tensor(large)


def mosaic(size, tiles):
    image = Image.new("RGB", size)
    for corner in itertools.product(range(0, size[0], 500), range(0, size[1], 375)):
        image.paste(Image.open(next(tiles)).convert("RGB").resize((500, 375)), corner)
    return image


def first_batch(loader):
    torch.manual_seed(0)
    return next(iter(loader))


@pytest.mark.parametrize(
    ("kind", "name", "target", "aim"),
    [
        (Segmentation, "2048x1024 and its mask, scaled, 768 px", 3, 4),
        (SuperResolution, "256 px of 2K, and its match", 2.7, 3.6),
    ],
    ids=["segmentation", "patch"],
)
def test_png(race, tmp_path, kind, name, target, aim):
    folder, photos = photo_folder()
    tiles = itertools.cycle(path for path, _ in ImageFolder(folder).samples)
    for number in range(FILES):
        kind.write(tmp_path, number, tiles)
    unchanged = source(kind(tmp_path), batch_size=BATCH)
    with optimize(source(kind(tmp_path), batch_size=BATCH), "cpu") as ours:
        torch.testing.assert_close(first_batch(ours), first_batch(unchanged), rtol=0, atol=0)
        seconds = race(lambda: epoch(ours), unchanged=lambda: epoch(unchanged), rounds=ROUNDS)
    name, speed = f"optimize, PNGs of {photos}, {name}", seconds["unchanged"] / seconds["ours"]
    race.report(f"{name}: x unchanged", speed, at_least=target, aim=aim)
    race.report(f"{name}: samples/s", SAMPLES / seconds["ours"])
