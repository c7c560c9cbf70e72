"""The loader from timm's `create_loader`: we read its DataLoader, and do its work on the device."""

import copy
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prefetch.normalize import Normalize
from prefetch.transport.collate import stack

_MODULE = "timm.data.loader"


def is_prefetcher(loader: Any) -> bool:
    return type(loader) is getattr(sys.modules.get(_MODULE), "PrefetchLoader", None)


def faster(collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return _fast_collate if collate is _timms_fast_collate() else collate


def _timms_fast_collate() -> Any:
    return importlib.import_module(_MODULE).fast_collate


def _fast_collate(samples: Any) -> Any:
    """Copies each image as it lies in memory, and into the shared buffer. timm's reorders it."""
    images = [sample[0] for sample in samples]
    if not all(_is_like(image, images[0]) for image in images):
        return _timms_fast_collate()(samples)
    nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
    _, targets = _timms_fast_collate()([(nothing, sample[1]) for sample in samples])
    return stack(images, keep_layout=True), targets


def _is_like(image: Any, first: Any) -> bool:
    return type(image) is Tensor and image.dtype is torch.uint8 and image.shape == first.shape


class Finish:
    """Normalizes with the loader's statistics and dtype, then runs its own random erasing."""

    def __init__(self, *, channels_last: bool) -> None:
        self._channels_last = channels_last
        self._settings: tuple[Any, ...] = (None, None, None)
        self.normalize = Normalize()

    def __call__(self, loader: Any, images: Tensor) -> Tensor:
        mean, std, dtype = settings = loader.mean, loader.std, loader.img_dtype
        if any(map(operator.is_not, settings, self._settings)):  # the user may assign to them
            options: dict[str, Any] = {"dtype": dtype, "channels_last": self._channels_last}
            self.normalize = Normalize(mean.flatten(), std.flatten(), max_value=1, **options)
            self._settings = settings
        images = self.normalize(images)
        erase = loader.random_erasing
        if erase is None:
            return images
        if erase.device != images.device:
            erase = copy.copy(erase)
            erase.device = images.device
        return erase(images)
