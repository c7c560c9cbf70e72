"""The photos, transforms and loaders that the benchmarks of `optimize` share.

PREFETCH_PHOTOS and PREFETCH_CAMERA_PHOTOS name folders in ImageFolder's layout: of ImageNet-like
photos, and of photos of 3 to 9 megapixels. Without them, the files are generated.
"""

import itertools
import os
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from prefetch import optimize
from prefetch.cli import recipes
from prefetch.cli.datasets import generated_jpegs

WORKERS, BATCH = 2, 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TO_FLOATS = v1.ToTensor(), v1.Normalize(MEAN, STD)
TRAINING = recipes.basic(224, TO_FLOATS)
VALIDATION = recipes.validation(224, TO_FLOATS)
TRANSFORMS = {"training": TRAINING, "validation": VALIDATION}
# How far a normalized value may be from the plain loader's. "draft" has no such bound.
TOLERANCES = {"exact": 0, "close": 1.001 / 255 / min(STD)}


def photo_folder():
    """The folder, and what to call its files beside a figure."""
    if "PREFETCH_PHOTOS" in os.environ:
        return Path(os.environ["PREFETCH_PHOTOS"]), "photos"
    return generated_jpegs(), "generated photos"


def camera_folder(scratch):
    """As `photo_folder`. The generated files are mosaics, so as detailed as the small photos."""
    if "PREFETCH_CAMERA_PHOTOS" in os.environ:
        return Path(os.environ["PREFETCH_CAMERA_PHOTOS"]), "camera photos"
    (scratch / "class").mkdir()
    tiles = itertools.cycle(path for path, _ in ImageFolder(photo_folder()[0]).samples)
    for number, (width, height) in enumerate([(2048, 1536), (3000, 2000), (3464, 2600)] * 4):
        mosaic = Image.new("RGB", (width, height))
        for corner in itertools.product(range(0, width, 500), range(0, height, 375)):
            mosaic.paste(Image.open(next(tiles)).convert("RGB").resize((500, 375)), corner)
        mosaic.save(scratch / "class" / f"{number}.jpg", quality=90)
    return scratch, "camera-sized mosaics"


def spread(dataset, count):
    """`count` samples, spread evenly over the dataset."""
    return Subset(dataset, [index * len(dataset) // count for index in range(count)])


def source(dataset, device="cpu", **options):
    options = {"batch_size": BATCH, "shuffle": True, "persistent_workers": True} | options
    return DataLoader(dataset, num_workers=WORKERS, pin_memory=device == "cuda", **options)


def epoch(loader, device="cpu"):
    for images, labels in loader:
        for tensor in (*views_in(images), labels):
            tensor.to(device, non_blocking=True)
    torch.get_device_module(device).synchronize()


def views_in(images):
    return images if isinstance(images, list) else [images]


def check_a_seeded_batch(dataset, device, fidelity="exact", **options):
    """Assert that `optimize` gives the plain loader's batch, and return its statistics."""

    def first(loader):
        torch.manual_seed(0)
        ((images, labels),) = loader
        return [tensor.cpu() for tensor in (*views_in(images), labels)]

    plain = DataLoader(Subset(dataset, range(BATCH)), BATCH, num_workers=1)
    with optimize(plain, device, fidelity=fidelity, **options) as ours:
        found = first(ours)
    if fidelity in TOLERANCES:
        torch.testing.assert_close(found, first(plain), rtol=0, atol=TOLERANCES[fidelity])
    return ours.stats
