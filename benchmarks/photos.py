"""The photos, transforms and loaders that the benchmarks of `optimize` share.

PREFETCH_PHOTOS and PREFETCH_CAMERA_PHOTOS name folders in ImageFolder's layout: of ImageNet-like
photos, and of photos of 3 to 9 megapixels. Without them, the files are generated.
"""

import itertools
import os
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from prefetch.cli.data.photos import generated_jpegs

WORKERS, BATCH = 2, 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TO_FLOATS = v1.ToTensor(), v1.Normalize(MEAN, STD)
TRAINING = v1.Compose([v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), *TO_FLOATS])
VALIDATION = v1.Compose([v1.Resize(256), v1.CenterCrop(224), *TO_FLOATS])
TRANSFORMS = {"training": TRAINING, "validation": VALIDATION}


class OwnFiles(Dataset):
    def __init__(self, folder):
        self.samples = ImageFolder(folder).samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return TRAINING(Image.open(path).convert("RGB")), label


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


def source(dataset, device="cpu", **options):
    options = {"batch_size": BATCH, "shuffle": True, "persistent_workers": True} | options
    return DataLoader(dataset, num_workers=WORKERS, pin_memory=device == "cuda", **options)


def epoch(loader, device="cpu"):
    for images, labels in loader:
        images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
    torch.get_device_module(device).synchronize()
