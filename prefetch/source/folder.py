"""Torchvision's folder of images, whose code is known, and so are the files that a batch reads."""

import os
import sys
from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from prefetch.file_versions import current_status, version_of
from prefetch.source.purity import is_constant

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
        """All that its samples depend on, besides its datasets' attributes and `evidence`."""
        *subsets, folder = self.datasets
        lookups = *(subset.indices for subset in subsets), folder.samples
        others = (lookup for lookup in lookups if type(lookup) is not list)
        return [*others, folder.transform, folder.target_transform]

    def evidence(self, indices: Any) -> list[Any] | None:
        """A value that changes with these samples' labels and files. None if it might not."""
        *subsets, folder = self.datasets
        try:
            for subset in subsets:
                indices = [subset.indices[index] for index in indices]
            samples = [folder.samples[index] for index in indices]
            versions = _versions([sample[0] for sample in samples])
        except (LookupError, TypeError):  # A read fails of it too.
            return []
        if versions is None or not all(map(is_constant, samples)):
            return None
        return [*versions, *map(id, samples), *samples]  # by identity, as 1 equals 1.0


def _versions(paths: list[Any]) -> list[bytes] | None:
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
