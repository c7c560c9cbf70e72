"""Augmentations of a whole batch (N, C, H, W), with an independent draw for each image.

They run on the batch's device and current stream, draw from that device's torch generator, and
never wait for it. The input is not written; its dtype, class and memory format are kept.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from prefetch.subclass import like, plain

__all__ = ["RandomCrop", "RandomErasing", "RandomHorizontalFlip"]

_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}


class _Augmentation(ABC):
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
        layout = torch.channels_last if _is_channels_last(source) else torch.contiguous_format
        return like(self._apply(source).contiguous(memory_format=layout), images)

    @abstractmethod
    def _apply(self, images: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class RandomHorizontalFlip(_Augmentation):
    """Mirrors each image with probability `p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        _check_probability(self.p)

    def _apply(self, images: Tensor) -> Tensor:
        columns = torch.arange(images.shape[3], device=images.device)
        columns = torch.where(_uniform(images) < self.p, columns.flip(0), columns)
        columns = columns.expand(images.shape)
        if _is_channels_last(images):  # gather's result is contiguous
            return images.movedim(1, 3).gather(2, columns.movedim(1, 3)).movedim(3, 1)
        return images.gather(3, columns)


@dataclass(frozen=True)
class RandomCrop(_Augmentation):
    """Pads the images, then cuts a window of `size` out of each at a place of its own.

    Args:
        size: The side of the result, or its (height, width).
        padding: Pixels added on every side.
        fill: The value of constant padding, in the units of the batch.
        padding_mode: "constant", "edge" or "reflect", as in torchvision.
    """

    size: int | tuple[int, int]
    padding: int = 0
    _: KW_ONLY
    fill: float = 0
    padding_mode: Literal["constant", "edge", "reflect"] = "constant"

    def __post_init__(self) -> None:
        if len(self._window) != 2 or not all(_is_count(side, 1) for side in self._window):
            raise ValueError(f"size must be a positive int or (height, width), got {self.size!r}")
        if not _is_count(self.padding, 0):
            raise ValueError(f"padding must be one int, 0 or more, got {self.padding!r}")
        if not isinstance(self.fill, Real):
            raise TypeError(f"fill must be one number, got {self.fill!r}")
        if self.padding_mode not in _PAD_MODES:
            raise ValueError(
                f"padding_mode must be one of {list(_PAD_MODES)}, got {self.padding_mode!r}"
            )
        if self.fill and self.padding_mode != "constant":
            raise ValueError("fill needs padding_mode='constant'; leave out one of the two")

    @property
    def _window(self) -> tuple[int, ...]:
        return tuple(self.size) if isinstance(self.size, Sequence) else (self.size, self.size)

    def _apply(self, images: Tensor) -> Tensor:
        (height, width), sides = self._window, tuple(images.shape[2:])
        if height > sides[0] + 2 * self.padding or width > sides[1] + 2 * self.padding:
            raise ValueError(
                f"size={self.size} does not fit into images of {sides} with "
                f"padding={self.padding}; pad more or crop less"
            )
        if self.padding_mode == "reflect" and self.padding >= min(sides):
            raise ValueError(
                f"images of {sides} are too small to reflect padding={self.padding}; "
                "pad less, or use padding_mode='edge'"
            )
        _check_fits("fill", self.fill, images.dtype)
        if self.padding:
            images = pad(images, [self.padding] * 4, _PAD_MODES[self.padding_mode], self.fill)
        # A view of every window, so that three indices for each image select its crop.
        windows = images.unfold(2, height, 1).unfold(3, width, 1)
        count, device = len(images), images.device
        top, left = (torch.randint(room, (count,), device=device) for room in windows.shape[2:4])
        return windows[torch.arange(count, device=device), :, top, left]


@dataclass(frozen=True)
class RandomErasing(_Augmentation):
    """Overwrites one rectangle in each image with probability `p`.

    Args:
        p: The chance that an image is erased.
        scale: The range of the rectangle's share of the image, drawn uniformly.
        ratio: The range of its height over its width, drawn log-uniformly. A rectangle that
            would stick out of the image keeps its area and takes the nearest ratio that fits.
        value: A number in the units of the batch, or "random" for noise in every pixel:
            standard normal for floats, uniform for uint8.
    """

    p: float = 0.5
    _: KW_ONLY
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Literal["random"] = 0

    def __post_init__(self) -> None:
        _check_probability(self.p)
        if not (_is_range(self.scale) and self.scale[1] <= 1):
            raise ValueError(f"scale must be (low, high), 0 < low <= high <= 1, got {self.scale!r}")
        if not _is_range(self.ratio):
            raise ValueError(f"ratio must be (low, high), 0 < low <= high, got {self.ratio!r}")
        if not isinstance(self.value, Real | str) or (
            isinstance(self.value, str) and self.value != "random"
        ):
            raise ValueError(f"value must be one number or 'random', got {self.value!r}")

    def _apply(self, images: Tensor) -> Tensor:
        rows, columns = images.shape[2:]
        area = _uniform(images, *(share * rows * columns for share in self.scale))
        ratio = _uniform(images, *map(math.log, self.ratio)).exp_()
        height = (area * ratio).sqrt_().maximum(area / columns).clamp_(1, rows)
        width = (area / height).clamp_(1, columns)
        height *= _uniform(images) < self.p
        erased = _span(images, height.round_(), rows).mT & _span(images, width.round_(), columns)
        return torch.where(erased, self._paint(images), images)

    def _paint(self, images: Tensor) -> Tensor:
        if not isinstance(self.value, str):
            _check_fits("value", self.value, images.dtype)
            return images.new_full((), self.value)
        if not images.is_floating_point():
            return torch.randint_like(images, 256)
        if _is_channels_last(images):  # the CPU draws several times faster into contiguous memory
            return torch.randn_like(images.movedim(1, 3)).movedim(3, 1)
        return torch.randn_like(images)


def _uniform(images: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """One draw for each image, shaped to broadcast over the batch."""
    return images.new_empty((len(images), 1, 1, 1), dtype=torch.float32).uniform_(low, high)


def _span(images: Tensor, length: Tensor, size: int) -> Tensor:
    """For each image, a mask of `size` that is true for `length` in a row, at a random place."""
    start = (_uniform(images) * (size + 1 - length)).floor_()
    position = torch.arange(size, device=images.device)
    return (position >= start) & (position < start + length)


def _is_channels_last(images: Tensor) -> bool:
    return images.shape[1] > 1 and images.stride(1) == 1 and not images.is_contiguous()


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def _is_range(pair: object) -> bool:
    return (
        isinstance(pair, Sequence)
        and len(pair) == 2
        and all(isinstance(end, Real) for end in pair)
        and 0 < pair[0] <= pair[1] < math.inf
    )


def _check_probability(p: object) -> None:
    if not (isinstance(p, Real) and 0 <= float(p) <= 1):
        raise ValueError(f"p must be a probability from 0 to 1, got {p!r}")


def _check_fits(name: str, value: float, dtype: torch.dtype) -> None:
    if dtype == torch.uint8 and value not in range(256):
        raise ValueError(f"{name}={value} is not a uint8 value; pass a whole number from 0 to 255")
