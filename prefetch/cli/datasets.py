"""The commands' own datasets: a folder of images, generated photos, and images in memory."""

import copy
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

from prefetch.cli.errors import BadInput
from prefetch.cli.recipes import RECIPES

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
JPEG_COUNT = 256
JPEG_SIZE = (500, 375)  # the commonest in ImageNet


class Folder(Dataset[tuple[Tensor, int]]):
    """Every image below `root`, augmented by a recipe. Its top subfolder is its class.

    Torchvision's ImageFolder needs class folders, and takes hidden files for images.
    """

    def __init__(self, root: Path, size: int, recipe: str = "basic") -> None:
        if not root.is_dir():
            raise BadInput(f"--data {root} is not a folder.")
        self.recipe = recipe
        self.transform = RECIPES[recipe](size, [transforms.PILToTensor()])
        self.plain_transform = RECIPES[recipe](size, _to_normalized_tensor())
        self.files = sorted(_images_below(root))
        if not self.files:
            raise BadInput(f"--data {root} holds no images ({' '.join(EXTENSIONS)}).")
        tops = [file.parent.relative_to(root).parts[:1] for file in self.files]
        classes = {top: index for index, top in enumerate(dict.fromkeys(tops))}
        self.labels = [classes[top] for top in tops]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        try:
            with Image.open(self.files[index]) as image:
                # Pillow warns if a palette with transparency goes straight to RGB.
                rgb = (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
        except Exception as error:  # each decoder has errors of its own
            raise BadInput(f"cannot read the image {self.files[index]}: {error}") from None
        return self.transform(rgb), self.labels[index]


def _images_below(root: Path) -> list[Path]:
    found, seen = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links can form a loop
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        found += [
            Path(folder, name)
            for name in names
            if name.lower().endswith(EXTENSIONS) and not name.startswith(".")
        ]
    return found


class Decoded(Dataset[tuple[Tensor, int]]):
    """Images in memory, laid out as a decoder leaves them."""

    def __init__(self, size: int, count: int = 512) -> None:
        self.pixels = np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)
        self.transform = _channels_first
        self.plain_transform = transforms.Compose(_to_normalized_tensor())

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.pixels[index]), index


def _channels_first(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)


class Detection(Dataset[tuple[Tensor, dict[str, Tensor]]]):
    """Images with sides of two to three times `size`, each with a dict of small tensors."""

    def __init__(self, size: int, count: int = 64) -> None:
        random = np.random.default_rng(0)
        self.transform = torch.tensor  # a copy, as sending a tensor from a worker moves its memory
        to_float = transforms.ConvertImageDtype(torch.float32)
        normalize = transforms.Normalize(MEAN, STD)
        self.plain_transform = transforms.Compose([torch.from_numpy, to_float, normalize])
        self.samples: list[tuple[Any, dict[str, Any]]] = []
        for index in range(count):
            height, width = random.integers(2 * size, 3 * size, 2)
            boxes = random.integers(1, 16)
            target = {
                "boxes": random.random((boxes, 4), np.float32) * size,
                "labels": random.integers(0, 80, boxes),
                "area": random.random(boxes, np.float32),
                "iscrowd": np.zeros(boxes, np.int64),
                "image_id": np.array([index]),
            }
            self.samples.append((random.integers(0, 256, (3, height, width), np.uint8), target))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        image, target = self.samples[index]
        return self.transform(image), {name: torch.tensor(value) for name, value in target.items()}


def collate_lists(samples: list[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*samples, strict=True)]


def normalized(dataset: Any) -> Any:
    """A copy of one of these uint8 datasets that gives floats, as an ordinary script's does."""
    other = copy.copy(dataset)
    other.transform = dataset.plain_transform
    return other


def _to_normalized_tensor() -> list[Any]:
    return [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]


def generated_jpegs() -> Path:
    """A kept folder of JPEGs that cost as much to decode as ImageNet's. Writes any it lacks."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = cache / "prefetch" / "jpeg-2"
    try:
        for index in range(JPEG_COUNT):
            file = root / f"class-{index % 8}" / f"{index}.jpg"
            if not file.exists() or not file.stat().st_size:
                _save_atomically(_picture(index), file)
    except OSError as error:
        raise BadInput(
            f"cannot write images to {root}: {error.strerror}. Set XDG_CACHE_HOME."
        ) from error
    return root


def assorted_jpegs(folder: Path, count: int) -> Path:
    """Fill a new folder with JPEGs of odd sizes, in the encodings that are common."""
    encodings: list[tuple[str, dict[str, Any]]] = [
        ("RGB", {"subsampling": "4:2:0"}),
        ("RGB", {"subsampling": "4:4:4"}),
        ("RGB", {"subsampling": "4:2:2", "progressive": True}),
        ("L", {}),
    ]
    folder.mkdir()
    for index in range(count):
        mode, options = encodings[index % len(encodings)]
        picture = _picture(index).crop((0, 0, 333 - 31 * (index % 8), 101 + 29 * (index % 8)))
        picture.convert(mode).save(folder / f"{index}.jpg", quality=90, **options)
    return folder


def _picture(seed: int) -> Image.Image:
    """Smooth shapes, coloured texture and fine grain, for a file of about 105 KB."""
    random = np.random.default_rng(seed)

    def blotches(levels: int, rows: int, columns: int) -> np.ndarray:
        coarse = Image.fromarray(random.integers(0, levels, (rows, columns, 3), np.uint8))
        return np.asarray(coarse.resize(JPEG_SIZE, Image.Resampling.BILINEAR))

    grain = random.integers(0, 10, (*JPEG_SIZE[::-1], 1), np.uint8)
    return Image.fromarray(blotches(224, 12, 16) + blotches(16, 94, 125) + grain)


def _save_atomically(picture: Image.Image, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    hidden = file.with_name(f".{uuid.uuid4().hex}")
    try:
        picture.save(hidden, "JPEG", quality=96, subsampling="4:4:4")  # as most of ImageNet
        hidden.replace(file)
    finally:
        hidden.unlink(missing_ok=True)
