"""Datasets of uint8 images: a folder as people have them, and generated ones."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from prefetch.cli.errors import BadInput

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")


class Folder(Dataset[tuple[Tensor, int]]):
    """Every image below `root`, scaled and cropped. Its top subfolder, if any, is its class.

    Torchvision's ImageFolder needs class folders, and takes hidden files for images.
    """

    def __init__(self, root: Path, size: int) -> None:
        if not root.is_dir():
            raise BadInput(f"--data {root} is not a folder.")
        self.size = size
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
        fitted = ImageOps.fit(rgb, (self.size, self.size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(fitted)).permute(2, 0, 1), self.labels[index]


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

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.from_numpy(self.pixels[index]).permute(2, 0, 1), index


class Detection(Dataset[tuple[Tensor, dict[str, Tensor]]]):
    """Images with sides of two to three times `size`, each with a dict of small tensors."""

    def __init__(self, size: int, count: int = 64) -> None:
        random = np.random.default_rng(0)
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
        # Copies, as sending a tensor from a worker moves its memory.
        return torch.tensor(image), {name: torch.tensor(value) for name, value in target.items()}


def collate_lists(samples: list[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*samples, strict=True)]
