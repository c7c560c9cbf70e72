"""`normalize_on_device` against the script that it is added to, on a folder of JPEGs."""

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from prefetch import normalize_on_device

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH, BATCHES, DISTINCT = 128, 6, 32

TRANSFORMS = {
    "v1": v1.Compose(
        [
            v1.RandomResizedCrop(224),
            v1.RandomHorizontalFlip(),
            v1.ToTensor(),
            v1.Normalize(MEAN, STD),
        ]
    ),
    "v2": v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    ),
}


def photo(generator, size):
    """Noise at several scales, which compresses about as a photograph does."""
    layers = []
    for coarseness, weight in ((64, 0.55), (8, 0.3), (2, 0.15)):
        shape = (size[1] // coarseness, size[0] // coarseness, 3)
        noise = PIL.Image.fromarray(generator.integers(256, size=shape, dtype=np.uint8))
        layers.append(weight * np.asarray(noise.resize(size)))
    return PIL.Image.fromarray(sum(layers).astype(np.uint8))


# The usual size of ImageNet's files, and of a copy shrunk beforehand to 256 pixels.
@pytest.fixture(scope="module", params=[(500, 375), (341, 256)], ids="{0[0]}x{0[1]}".format)
def folder(request, tmp_path_factory):
    width, height = request.param
    root = tmp_path_factory.mktemp("jpegs") / f"{width}x{height}"
    (root / "class").mkdir(parents=True)
    generator = np.random.default_rng(0)
    for index in range(BATCH * BATCHES):
        path = root / "class" / f"{index}.jpg"
        if index < DISTINCT:
            photo(generator, request.param).save(path, quality=90)
        else:
            path.hardlink_to(path.with_stem(str(index % DISTINCT)))
    return root


@pytest.mark.parametrize("version", TRANSFORMS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_jpeg_folder(race, folder, version, device):
    def build():
        return DataLoader(
            ImageFolder(folder, TRANSFORMS[version]),
            batch_size=BATCH,
            shuffle=True,
            num_workers=2,
            persistent_workers=True,
            pin_memory=device == "cuda",
        )

    def epoch(loader):
        for images, labels in loader:
            images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        if device == "cuda":
            torch.cuda.synchronize()

    unchanged = build()
    with normalize_on_device(build(), device) as ours:
        seconds = race(lambda: epoch(ours), unchanged=lambda: epoch(unchanged), rounds=5)
    name = f"normalize_on_device, {folder.name} JPEGs, {version} transforms, {device}"
    race.report(f"{name}: images/s", BATCH * BATCHES / seconds["ours"])
    race.report(
        f"{name}: speed over the unchanged script",
        seconds["unchanged"] / seconds["ours"],
        at_least=1.3 if device == "cpu" else None,
    )
