"""The datasets that are measured: a folder as people have them, and images in memory.

Each gives uint8 images. Its `normalized()` is the same data as an ordinary script loads it.
"""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from prefetch.cli.errors import BadInput

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class Images(Dataset[tuple[Tensor, Any]]):
    transform: Callable[[Any], Tensor]

    def normalized(self) -> Self:
        from torchvision import transforms  # takes a second, which not every command needs

        other = copy.copy(self)
        other.transform = self._transform(transforms, transforms.Normalize(MEAN, STD))
        return other

    def _transform(self, transforms: Any, normalize: Any) -> Any:
        """The whole transform of an ordinary script, which ends in `normalize`."""
        return transforms.Compose([transforms.ToTensor(), normalize])


class Folder(Images):
    """Every image below `root`, augmented by a recipe. Its top subfolder is its class.

    Torchvision's ImageFolder needs class folders, and takes hidden files for images.
    """

    def __init__(self, root: Path, size: int, recipe: str = "basic") -> None:
        from torchvision import transforms

        from prefetch.cli.data.recipes import RECIPES

        if not root.is_dir():
            raise BadInput(f"--data {root} is not a folder.")
        self.recipe, self._ending_in = recipe, partial(RECIPES[recipe], size)
        self.transform = self._ending_in([transforms.PILToTensor()])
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

    def _transform(self, transforms: Any, normalize: Any) -> Any:
        return self._ending_in([transforms.ToTensor(), normalize])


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


class Decoded(Images):
    """Images in memory, laid out as a decoder leaves them."""

    def __init__(self, size: int, count: int = 512) -> None:
        self.pixels = np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)
        self.transform = _channels_first

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.pixels[index]), index


def _channels_first(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)


class Detection(Images):
    """Images with sides of two to three times `size`, each with a dict of small tensors."""

    def __init__(self, size: int, count: int = 64) -> None:
        random = np.random.default_rng(0)
        self.transform = torch.tensor  # a copy, as sending a tensor from a worker moves its memory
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

    def _transform(self, transforms: Any, normalize: Any) -> Any:
        to_float = transforms.ConvertImageDtype(torch.float32)
        return transforms.Compose([torch.from_numpy, to_float, normalize])


def collate_lists(samples: list[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*samples, strict=True)]
