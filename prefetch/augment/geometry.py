"""Flips and crops."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from prefetch.augment.base import (
    Augmentation,
    check_fits,
    check_probability,
    is_channels_last,
    is_count,
    uniform,
)

_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}


@dataclass(frozen=True)
class RandomHorizontalFlip(Augmentation):
    """Mirrors each image with probability `p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        check_probability(self.p)

    def _apply(self, images: Tensor) -> Tensor:
        columns = torch.arange(images.shape[3], device=images.device)
        columns = torch.where(uniform(images) < self.p, columns.flip(0), columns)
        columns = columns.expand(images.shape)
        if is_channels_last(images):  # gather's result is contiguous
            return images.movedim(1, 3).gather(2, columns.movedim(1, 3)).movedim(3, 1)
        return images.gather(3, columns)


@dataclass(frozen=True)
class RandomCrop(Augmentation):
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
        if len(self._window) != 2 or not all(is_count(side, 1) for side in self._window):
            raise ValueError(f"size must be a positive int or (height, width), got {self.size!r}")
        if not is_count(self.padding, 0):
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
        check_fits("fill", self.fill, images.dtype)
        if self.padding:
            images = pad(images, [self.padding] * 4, _PAD_MODES[self.padding_mode], self.fill)
        # A view of every window, so that three indices for each image select its crop.
        windows = images.unfold(2, height, 1).unfold(3, width, 1)
        count, device = len(images), images.device
        top, left = (torch.randint(room, (count,), device=device) for room in windows.shape[2:4])
        return windows[torch.arange(count, device=device), :, top, left]
