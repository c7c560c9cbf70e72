"""The loader from timm's `create_loader`: we read its DataLoader, and do its work on the device."""

import copy
import operator
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from prefetch.normalize import Normalize


def is_prefetcher(loader: Any) -> bool:
    return type(loader) is getattr(sys.modules.get("timm.data.loader"), "PrefetchLoader", None)


def faster(collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return collate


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
