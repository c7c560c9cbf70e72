"""What the augmentations share: the checks of batch and options, and the draws."""

from abc import ABC, abstractmethod
from numbers import Integral, Real

import torch
from torch import Tensor

from prefetch.subclass import like, plain


class Augmentation(ABC):
    def __call__(self, images: Tensor) -> Tensor:
        name = type(self).__name__
        if not isinstance(images, Tensor):
            raise TypeError(
                f"{name} takes the image tensor, got {type(images).__name__}. Pick it out of the "
                "batch, as in `lambda batch: (augment(batch[0]), batch[1])`"
            )
        if images.ndim != 4 or 0 in images.shape[1:]:
            raise ValueError(
                f"{name} takes a batch (N, C, H, W), got shape {tuple(images.shape)}; "
                "for one image, pass image[None]"
            )
        if not (images.is_floating_point() or images.dtype == torch.uint8):
            raise TypeError(f"{name} takes uint8 or floats, got {images.dtype}; cast it first")
        source = plain(images)
        result = self._apply(source)
        if result is source:  # edited in place
            return images
        return like(result.contiguous(memory_format=layout_of(source)), images)

    @abstractmethod
    def _apply(self, images: Tensor) -> Tensor: ...


def uniform(images: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """One draw for each image, shaped to broadcast over the batch."""
    return images.new_empty((len(images), 1, 1, 1), dtype=torch.float32).uniform_(low, high)


def layout_of(images: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(images) else torch.contiguous_format


def is_channels_last(images: Tensor) -> bool:
    return images.shape[1] > 1 and images.stride(1) == 1 and not images.is_contiguous()


def is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def check_probability(p: object) -> None:
    if not (isinstance(p, Real) and 0 <= float(p) <= 1):
        raise ValueError(f"p must be a probability from 0 to 1, got {p!r}")


def check_fits(name: str, value: float, dtype: torch.dtype) -> None:
    if dtype == torch.uint8 and value not in range(256):
        raise ValueError(f"{name}={value} is not a uint8 value; pass a whole number from 0 to 255")
