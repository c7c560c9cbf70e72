"""Torchvision's folder of images, whose code is known, and so are the files that a batch reads."""

import os
import sys
from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from prefetch.file_versions import current_status, version_of

_CLASSES = ("DatasetFolder", "ImageFolder", "ImageNet")
_READERS = {
    "torchvision.datasets.folder": ("default_loader", "pil_loader"),
    "torchvision.io": ("decode_image", "read_image"),
    "PIL.Image": ("open",),
}
_REMOTE_SECONDS = 200e-6  # for a file's status. To ask that twice would cost more than it gains


class Folder:
    """An `ImageFolder`, or a `Subset` of one.

    Attributes:
        datasets: From the outermost to the folder.
    """

    def __init__(self, datasets: list[Any]) -> None:
        self.datasets = datasets

    @classmethod
    def of(cls, dataset: Any) -> "Folder | None":
        datasets = [dataset]
        while type(datasets[-1]) is Subset:
            datasets.append(datasets[-1].dataset)
        is_folder = _is_one_of(type(datasets[-1]), "torchvision.datasets", _CLASSES)
        if is_folder and any(_is_one_of(datasets[-1].loader, *each) for each in _READERS.items()):
            return cls(datasets)
        return None

    @property
    def inputs(self) -> list[Any]:
        """All that its samples depend on, besides the files and its datasets' attributes."""
        *subsets, folder = self.datasets
        indices = (subset.indices for subset in subsets)
        return [*indices, folder.samples, folder.transform, folder.target_transform]

    def paths(self, indices: Any) -> list[Any]:
        *subsets, folder = self.datasets
        for subset in subsets:
            indices = [subset.indices[index] for index in indices]
        return [folder.samples[index][0] for index in indices]


def versions(paths: list[Any]) -> list[bytes] | None:
    """None if a file is missing, is too new for its status to tell, or is on a network."""
    found, fastest = [], float("inf")
    for path in paths:
        began = perf_counter()
        try:
            found.append(version_of(current_status(os.fsencode(path))))
        except OSError:
            return None
        fastest = min(fastest, perf_counter() - began)
        if not found[-1] or (fastest > _REMOTE_SECONDS and len(found) >= min(len(paths), 4)):
            return None
    return found


def _is_one_of(value: Any, module: str, names: tuple[str, ...]) -> bool:
    return any(value is getattr(sys.modules.get(module), name, ()) for name in names)
